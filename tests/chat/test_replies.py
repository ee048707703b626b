import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaudi_spec.chat.template import ChatTemplate
from gaudi_spec.decoding.reply import ToolCall
from tests.support.chats import ASKED, FAMILIES, TOOLS, chat_tokenizer, reciting, tool

OSLO, TIME = ToolCall("weather", {"city": "Oslo", "days": 2}), ToolCall("time", {})
ARGUMENTS = '{"city": "Oslo", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TWO = f'<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{{"name": "time", "arguments": {{}}}}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
GEMMA = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
ANALYSIS = "<|channel|>analysis<|message|>Be brief.<|end|><|start|>assistant"
CHANNELS = f"{ANALYSIS}<|channel|>final<|message|>Hello."
ANSWERS = [
    ("qwen", "<think>\nBe brief.\n</think>\n\nHello.", "Be brief.", "Hello.", []),
    ("qwen", " Hello. \n", "", " Hello. \n", []),
    ("qwen", "Write <think> first.</think>", "", "Write <think> first.</think>", []),
    ("qwen", "<think>\nNever done", "Never done", "", []),
    ("qwen", f"<think>\n\n</think>\n\nLet me see.\n{TWO}", "", "Let me see.", [OSLO, TIME]),
    ("qwen", f"Before <tool_call>{CALL}</tool_call>after", "", "Before after", [OSLO]),
    ("qwen", f"<tool_call>{CALL}", "", "", [OSLO]),
    ("hermes", f"<think>a < b</think>Yes <tool\n{TWO}", "a < b", "Yes <tool", [OSLO, TIME]),
    ("qwen_xml", f"{XML}\n<tool_call>\n<function=time>\n</function>\n</tool_call>", "", "", [OSLO, TIME]),
    ("qwen_xml", XML.replace("2\n</parameter>", "2"), "", "", [OSLO]),
    ("qwen_xml", XML.replace("Oslo\n</parameter>", "Oslo"), "", "", [OSLO]),
    ("qwen_xml", f"So.\n{XML[12:-13]} Done.", "", "So.\n Done.", [OSLO]),
    ("qwen_xml", XML[12:], "", "", [OSLO]),
    ("qwen", f'<tool_call>{{"arguments": {json.dumps(ARGUMENTS)}, "name": "weather"}}</tool_call>', "", "", [OSLO]),
    ("qwen", f"<think>Hm.\n{TWO}", "Hm.", "", [OSLO, TIME]),
    ("hermes", f"<think>Hm.\n{TWO}\n</think>\n", "Hm.", "", [OSLO, TIME]),
    ("qwen", f"<think>{TWO} No.</think>Hello.", f"{TWO} No.", "Hello.", []),
    ("qwen", f'<think><tool_call>{{"a</think><tool_call>{CALL}</tool_call>', '<tool_call>{"a', "", [OSLO]),
    ("smollm", f'<tool_call>[{CALL}, {{"name": "time", "arguments": {{}}}}]</tool_call>', "", "", [OSLO, TIME]),
    ("llama", f'{{"name": "weather", "parameters": {ARGUMENTS}}}', "", "", [OSLO]),
    ("llama", f'<|python_tag|>{CALL}; {{"name": "time", "parameters": {{}}}}<|eom_id|>', "", "", [OSLO, TIME]),
    ("llama", 'Use {"name": "time"}', "", 'Use {"name": "time"}', []),
    ("gemma", "<|channel>thought\nBe brief.\n<channel|>Hello.", "Be brief.", "Hello.", []),
    ("gemma", f"{GEMMA}<|tool_call>call:time{{}}<tool_call|><|tool_response>never", "", "", [OSLO, TIME]),
    ("harmony", CHANNELS, "Be brief.", "Hello.", []),
    ("harmony", ANALYSIS + CHANNELS, "Be brief.\n\nBe brief.", "Hello.", []),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>never",
        "Be brief.",
        "",
        [OSLO],
    ),
    ("harmony", " to=functions.time<|channel|>commentary json<|message|>{}<|call|>", "", "", [TIME]),
    ("harmony", "No header.", "", "No header.", []),
]
MALFORMED = [
    ("qwen", 'So <tool_call>{"name": "weather", "arguments": {"city": }}</tool_call> it is'),
    ("qwen", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
    ("qwen", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
    ("qwen", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
    ("qwen", '<tool_call>{"name": "weather", "argu'),
    ("qwen_xml", XML.replace("Oslo\n</parameter>\n<parameter=days>", "Oslo\n<parameter=other>")),
    ("qwen_xml", XML.replace("Oslo\n</parameter>\n", "Oslo")),
    ("qwen_xml", XML.replace("days", "city")),
    ("qwen_xml", XML.partition("<parameter=days>")[0]),
    ("qwen_xml", "<function=unknown>\n</function>"),
    ("qwen", f'<tool_call>{CALL[:-1]}, "more": 1}}</tool_call>'),
    ("smollm", "<tool_call>[]</tool_call>"),
    ("llama", ' {"name": "time", "zone": "UTC"}'),
    ("llama", "<|python_tag|>print(1)"),
    ("gemma", GEMMA.replace('Oslo<|"|>', "Oslo")),
    ("harmony", "<|channel|>commentary to=functions.weather<|message|>{oops"),
    ("harmony", "<|channel|>analysis to=python<|message|>{}"),
]


@pytest.mark.parametrize(
    ("family", "answer", "reasoning", "text", "calls"), ANSWERS + [(*one, "", one[1], []) for one in MALFORMED]
)
def test_an_answer_is_parted_alike_streamed_and_whole(family, answer, reasoning, text, calls):
    tokens = list(reciting(family, answer).stream(ASKED, tools=TOOLS, max_new_tokens=300))
    whole = tokens[-1].completion
    assert (whole.reasoning, whole.text, whole.tool_calls, whole.finish_reason) == (reasoning, text, calls, "eos")
    assert "".join(token.reasoning for token in tokens) == reasoning
    assert "".join(token.text for token in tokens) == text
    assert [call for token in tokens for call in token.tool_calls] == calls
    assert len({call.id for call in whole.tool_calls}) == len(calls)
    assert whole.reasoning_tokens >= len(chat_tokenizer(family).encode(reasoning))


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
def test_the_parts_do_not_depend_on_how_the_text_is_cut(family, data):
    template = ChatTemplate(chat_tokenizer(family))
    examples = [answer for name, answer, *_ in ANSWERS if name == family]
    pieces = [*template.layout.markers, *examples, CALL, " ", "\n", "a", "{", "<"]
    text = template.markers.seen("".join(data.draw(st.lists(st.sampled_from(pieces), max_size=6))))

    def parse(chunks):
        parser = template.layout.parser(template.markers, "", {one["function"]["name"]: {"name": ""} for one in TOOLS})
        deltas = [*(parser.feed(chunk, False) for chunk in chunks), parser.feed("", True)]
        return [sum((delta.tool_calls for delta in deltas), ()), *("".join(d[at] for d in deltas) for at in (0, 1))]

    assert parse(text) == parse([text])


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
def test_a_damaged_answer_gives_only_parts_that_can_be_sent(family, data):
    template = ChatTemplate(chat_tokenizer(family))
    text = data.draw(st.sampled_from([answer for name, answer, *_ in ANSWERS if name == family]))
    scraps = st.sampled_from([*template.layout.markers, *'{}[]",:\\\n', "", "\\ud800", "1e999", "9" * 5000, "[" * 2000])
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(scraps) + text[at + data.draw(st.integers(0, 3)) :]
    functions = {one["function"]["name"]: one["function"] for one in TOOLS}
    delta = template.layout.parser(template.markers, "", functions).feed(template.markers.seen(text), True)
    calls = [(call.name, call.arguments) for call in delta.tool_calls]
    assert json.dumps([delta.text, delta.reasoning, calls], ensure_ascii=False, allow_nan=False).encode()
    assert all(name in functions and isinstance(arguments, dict) for name, arguments in calls)


def test_text_is_streamed_before_the_answer_ends():
    tokens = list(reciting("qwen", "<think>Hm.</think>One. Two.").stream(ASKED, tools=TOOLS))
    assert "".join(token.text for token in tokens[:-1]) == "One. Two."


def test_reasoning_that_the_prompt_has_opened():
    answer = reciting("qwen_xml", "Be brief.\n</think>\n\nHello.").generate(ASKED, reasoning_effort="low")
    assert answer.message == {"role": "assistant", "content": "Hello.", "reasoning_content": "Be brief."}


def test_without_tools_a_call_is_text():
    assert reciting("qwen", TWO).generate(ASKED, max_new_tokens=300).text == TWO


def test_a_marker_that_is_spelled_out_is_text():
    tokenizer = chat_tokenizer("qwen")
    spelled = f"<tool_call>{CALL}</tool_call>"
    script = [*(token for letter in spelled for token in tokenizer.encode(letter)), 0]
    answer = reciting("qwen", script).generate(ASKED, tools=TOOLS, max_new_tokens=300)
    assert (answer.text, answer.tool_calls) == (spelled, [])


def test_xml_arguments_take_their_types_from_the_schema():
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    kinds = {"a": {"type": "string"}, "b": {"type": "boolean"}, "c": {"type": "array"}, "d": optional, "e": optional}
    written = {"a": " 007\n", "b": "True", "c": '["x"]', "d": "null", "e": "12"}
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in written.items())
    engine = reciting("qwen_xml", f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>")
    (call,) = engine.generate(ASKED, tools=[tool("f", **kinds)], max_new_tokens=300).tool_calls
    assert call.arguments == {"a": " 007\n", "b": True, "c": ["x"], "d": None, "e": "12"}


def test_gemmas_strings_may_hold_anything():
    engine = reciting("gemma", '<|tool_call>call:f{a:[{b c:<|"|>x,y:"{\\\n<|"|>},true],d:null}<tool_call|>')
    (call,) = engine.generate(ASKED, tools=[tool("f")]).tool_calls
    assert call.arguments == {"a": [{"b c": 'x,y:"{\\\n'}, True], "d": None}


def test_the_channels_of_an_answer_to_plain_text_keep_their_markers():
    assert (
        reciting("harmony", CHANNELS).generate("<|start|>user<|message|>Hi<|end|><|start|>assistant").text == CHANNELS
    )


@pytest.mark.parametrize(
    ("family", "answer", "stop", "reasoning", "text"),
    [
        ("harmony", CHANNELS, "brief.<|end|>", "Be", ""),
        ("harmony", CHANNELS, "<|message|>Hello", "Be brief.", ""),
        ("harmony", CHANNELS, "o.<|return|>", "Be brief.", "Hell"),
        ("harmony", CHANNELS, "end", "Be brief.", "Hello."),
        ("qwen", "a<|im_start|>b<|im_start|>user c", "<|im_start|>user", "", "ab"),
        ("qwen", "<think>a</think>b", "</think>", "a", ""),
    ],
)
def test_stop_strings_with_special_tokens(family, answer, stop, reasoning, text):
    answer = reciting(family, answer).generate(ASKED, stop=stop)
    assert (answer.reasoning, answer.text) == (reasoning, text)


@pytest.mark.parametrize("family", ["qwen", "hermes", "gemma", "harmony"])
@pytest.mark.parametrize("stop", ["brief", "\n", "<", "e"])
def test_a_stop_string_applies_to_the_text_and_not_to_the_reasoning(family, stop):
    thought = {"gemma": "<|channel>thought\nBe brief.\n<channel|>", "harmony": CHANNELS.removesuffix("Hello.")}
    said = thought.get(family, "<think>\nBe brief.\n</think>\n\n") + f"Hi{stop}you"
    tokens = list(reciting(family, said).stream(ASKED, stop=stop))
    answer = tokens[-1].completion
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Be brief.", "Hi", "stop")
    assert "".join(token.text for token in tokens) == "Hi"


@pytest.mark.parametrize("prompt", [ASKED, "Hi"])
def test_a_stop_string_does_not_count_before_the_least_number_of_tokens(prompt):
    least = len(chat_tokenizer("qwen").encode("a, b,"))
    answer = reciting("qwen", "a, b, c, d").generate(prompt, stop=",", min_new_tokens=least)
    assert (answer.text, answer.finish_reason) == ("a, b, c", "stop")


@pytest.mark.parametrize(
    ("family", "begun", "said"),
    [
        ("qwen", {"content": "<think>\n" + "Long. " * 20 + "It is"}, " so.\n</think>\n\nYes."),
        ("qwen", {"reasoning_content": "It is"}, " so.\n</think>\n\nYes."),
        ("qwen_xml", {"reasoning_content": "It is"}, " so.\n</think>\n\nYes."),
        ("gemma", {"reasoning_content": "It is"}, " so.<channel|>Yes."),
        ("harmony", {"reasoning_content": "It is"}, " so.<|end|><|start|>assistant<|channel|>final<|message|>Yes."),
    ],
)
@pytest.mark.parametrize("constraint", [{}, {"choices": ["Yes.", "No."]}])
def test_a_final_messages_reasoning_is_continued(family, begun, said, constraint):
    engine, chat = reciting(family, said), [*ASKED, {"role": "assistant", **begun}]
    answer = engine.generate(chat, **constraint)
    prompt = engine.tokenizer.decode(answer.prompt_ids)
    assert prompt.endswith("It is") and prompt.count("<think>") < 2
    assert (answer.reasoning, answer.text) == (" so.", "Yes.")
    closed = engine.tokenizer.decode(
        engine.prompts.encode([*ASKED, {"role": "assistant", "content": "Ye", "reasoning": "Hm."}])
    )
    assert "Hm." in closed and closed.endswith("Ye")


def test_reasoning_that_a_user_has_typed_is_not_continued():
    assert reciting("hermes", "Hello.").generate([{"role": "user", "content": "<think>"}]).text == "Hello."
