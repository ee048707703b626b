import json
import pickle

import pytest

from gaudi_spec import Settings
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError
from tests.support.chats import ASKED, FAMILIES, TOOLS, chat_tokenizer, reciting, tool
from tests.support.toy import toy_pair

WRITTEN = {
    "qwen": '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>',
    "qwen_xml": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "smollm": '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]</tool_call>',
    "llama": '{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}',
    "gemma": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    "harmony": '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo", "days": 2}',
}
WRITTEN["hermes"] = WRITTEN["qwen"]
THOUGHT = {
    "qwen": "<think>\nHm.\n</think>\n\n",
    "hermes": "<think>\nHm.\n</think>\n\n",
    "gemma": "<|channel>thought\nHm.\n<channel|>",
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
}
FINAL = {"harmony": "<|channel|>final<|message|>"}
SHORT = {"type": "string", "maxLength": 3}
NODE = {
    "type": "object",
    "properties": {"name": SHORT, "next": {"$ref": "#/$defs/node"}},
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": SHORT,
        "code": {"type": "string", "pattern": "^[A-C]/[0-9]$"},
        "unit": {"enum": ["C", "F", 3, None]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "maybe": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
    },
    "required": ["code", "unit", "count", "maybe"],
    "$defs": {"node": NODE},
}


def allows(family, answer, settings=None, **options):
    tokenizer = chat_tokenizer(family)
    request = PromptEncoder(tokenizer, 4096, (0,)).request(ASKED, settings or Settings(), chat=ChatOptions(**options))
    matcher, ids = request.matcher.deep_copy(), tokenizer.encode(answer)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.both_envs
@pytest.mark.parametrize("family", FAMILIES)
def test_each_choice_allows_what_it_says_and_no_more(family):
    call, text = WRITTEN[family], FINAL.get(family, "") + "Hello."
    two = call.replace("}]", f"}}, {call[12:-13]}]") if family == "smollm" else f"{call}\n{call}"
    answers = {"text": text, "call": call, "two": two, "wrong": call.replace("2", "x")}
    several = set() if family in ("llama", "harmony") else {"two"}
    strict = [tool("weather", True, city={"type": "string"}, days={"type": "integer"})]
    for options, expected in (
        ({"tool_choice": "none"}, {"text"}),
        ({"tool_choice": "required"}, {"call", *several}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"call"}),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, {"call"}),
        ({"tool_choice": {"type": "function", "function": {"name": "time"}}}, set()),
        ({"parallel_tool_calls": False}, {"text", "call"}),
        ({"tools": strict}, {"text", "call", *several}),
    ):
        for thought in {"", THOUGHT.get(family, "")}:
            allowed = {
                name for name in answers if allows(family, thought + answers[name], **{"tools": TOOLS} | options)
            }
            assert allowed == expected, (options, thought)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_writes_valid_arguments_with_and_without_drafts(family):
    import jsonschema  # the second environment lacks it

    tokenizer = chat_tokenizer(family)
    engine = toy_pair(len(tokenizer), tokenizer=tokenizer, eos=(0,))
    tools = [{"name": "f", "parameters": SCHEMA, "strict": True}]
    thinking = tokenizer.encode(THOUGHT.get(family, ""))
    asked = {"tools": tools, "tool_choice": {"name": "f"}, "max_new_tokens": 600, "do_sample": True, "temperature": 2}
    asked["logit_bias"] = {token: 4 for token in thinking if token in tokenizer.added_tokens_decoder}
    if family == "hermes":  # it would hardly ever spell the end of its reasoning
        asked["reasoning_effort"] = "none"
    for seed in range(5):
        answer = engine.generate(ASKED, seed=seed, num_assistant_tokens=0, **asked)
        assert (answer.finish_reason, answer.text, len(answer.tool_calls)) == ("eos", "", 1)
        jsonschema.validate(answer.tool_calls[0].arguments, SCHEMA)
    assert engine.generate(ASKED, seed=seed, num_assistant_tokens=3, **asked).token_ids == answer.token_ids


@pytest.mark.parametrize("family", THOUGHT)
@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"json_schema": {"type": "array", "items": {"type": "integer"}}}, json.dumps([1, 2])),
        ({"regex": r"\d/\d"}, "1/2"),
        ({"choices": ["yes", "no"]}, "no"),
        ({"grammar": 'start: "a" B\nB: /b+/'}, "abb"),
    ],
)
def test_a_constraint_holds_after_the_reasoning(family, constraint, text):
    opening = THOUGHT[family] + FINAL.get(family, "")
    answer = reciting(family, opening + text).generate(ASKED, **constraint)
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm.", text, "eos")
    assert not allows(family, f"{opening}Hello.", Settings(**constraint))


@pytest.mark.parametrize("family", FAMILIES)
def test_with_tools_and_a_schema_the_answer_is_a_call_or_matches(family):
    settings = Settings(json_schema={"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})
    answers = [WRITTEN[family], *(FINAL.get(family, "") + text for text in ('{"n": 1}', "Hello."))]
    assert [allows(family, answer, settings, tools=TOOLS) for answer in answers] == [True, True, False]


@pytest.mark.parametrize("family", ["qwen", "qwen_xml", "gemma"])
def test_what_cannot_be_enforced_is_refused_only_for_a_strict_tool(family):
    odd = {"city": {"type": "string"}, "days": {"type": "integer", "not": {"multipleOf": 3}}}
    assert allows(family, WRITTEN[family], tools=[tool("weather", **odd)], tool_choice="required")
    for properties in (odd, {"x": {"$ref": "#/nowhere"}}, {"x": {"enum": 3}}):
        with pytest.raises(InputError, match=r"tool|schema"):
            allows(family, "", tools=[tool("weather", True, **properties)])


def test_a_chat_that_comes_as_ids_may_reason_before_its_constraint_too():
    engine = reciting("harmony", THOUGHT["harmony"] + FINAL["harmony"] + "no")
    answer = engine.generate(engine.prompts.encode(ASKED), choices=["yes", "no"])
    assert (answer.reasoning, answer.text) == ("Hm.", "no")


def test_a_constrained_answer_can_be_sent_to_other_ranks():
    answer = reciting("qwen", WRITTEN["qwen"]).generate(ASKED, tools=TOOLS, tool_choice="required")
    assert answer.tool_calls and pickle.loads(pickle.dumps(answer)).message == answer.message


@pytest.mark.parametrize("family", ["qwen", "gemma", "harmony"])
def test_a_budget_ends_the_reasoning_and_leaves_the_calls_free(family):
    said = THOUGHT[family] + WRITTEN[family]
    engine = reciting(family, said)
    roomy = engine.generate(ASKED, tools=TOOLS, reasoning_budget=20, max_new_tokens=300, num_assistant_tokens=3)
    assert (roomy.reasoning, len(roomy.tool_calls), roomy.finish_reason) == ("Hm.", 1, "eos")
    long = said.replace("Hm.", "The quick brown fox. " * 9)
    cut, drafted = (
        reciting(family, long).generate(
            ASKED, reasoning_budget=20, max_new_tokens=60, num_assistant_tokens=drafts, prompt_lookup=True
        )
        for drafts in (0, 3)
    )
    assert cut.reasoning.startswith("The quick") and len(chat_tokenizer(family).encode(cut.reasoning)) <= 20
    assert cut.token_ids == drafted.token_ids


def test_a_budget_is_refused_where_it_cannot_be_kept_and_idle_without_reasoning():
    with pytest.raises(InputError, match="cannot be limited"):
        allows("hermes", "", reasoning_budget=5)
    assert reciting("smollm", "Hello.").generate(ASKED, reasoning_budget=0).text == "Hello."


def test_a_schema_may_free_its_white_space_after_reasoning_too():
    schema = {"type": "array", "x-guidance": {"whitespace_flexible": True}}
    assert allows("qwen", "[\n1]", Settings(json_schema=schema))


def test_a_flood_of_variables_or_calls_costs_little(caplog):
    encoder = PromptEncoder(chat_tokenizer("llama"), 4096, (0,))
    names = ["sk-0123hush", *(f"{first}{'x' * length}_" for first in "abcd" for length in range(30))]
    encoder.encode(ASKED, chat=ChatOptions(chat_template_kwargs=dict.fromkeys(names, 1)))
    assert len(caplog.messages) == 32 and "hush" not in caplog.text
    with pytest.raises(InputError, match="messages and calls"):
        encoder.encode([{"role": "assistant", "tool_calls": [{"name": "time"}] * 5000}, *ASKED])
