import itertools
import json
import random
import re

import pytest

from gaudi_spec import Settings
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError
from tests.support.chats import ASKED, EVERY_FAMILY, FAMILIES, TOOLS, WEATHER, chat_tokenizer, reciting, tool
from tests.support.fuzz import spoiled
from tests.support.tiny import tiny_tokenizer

pytestmark = pytest.mark.both_envs

CALLS = [
    {"id": "a", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": "Oslo"})}},
    {"id": "b", "type": "function", "function": {"name": "time", "arguments": ""}},
]
CALLED = [
    *ASKED,
    {"role": "assistant", "content": None, "tool_calls": CALLS, "reasoning_content": "Both."},
    {"role": "tool", "tool_call_id": "b", "content": "noon"},
    {"role": "tool", "tool_call_id": "a", "content": {"sky": "grey"}},
]


def rendered(tokenizer, messages, **options):
    tokenizer = chat_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    return tokenizer.decode(PromptEncoder(tokenizer, 4096, ()).encode(messages, chat=ChatOptions(**options)))


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_tools_calls_and_results_all_reach_the_model(family):
    assert "weather" in rendered(family, ASKED, tools=TOOLS)
    assert "weather" not in rendered(family, ASKED, tools=TOOLS, tool_choice="none")
    text = rendered(family, CALLED)
    assert all(part in text for part in ("weather", "time", "noon", '{"sky": "grey"}'))
    assert '\\"' not in text  # the arguments are not encoded twice


@pytest.mark.parametrize("family", ["qwen", "qwen_xml", "llama", "gemma"])
def test_tools_are_written_as_transformers_writes_them(family):
    tools, tokenizer = [tool("f", False, x={"type": "string"})], chat_tokenizer(family)
    expected = tokenizer.apply_chat_template(ASKED, tools=tools, add_generation_prompt=True, tokenize=False)
    assert rendered(family, ASKED, tools=tools) == expected


def test_a_template_that_takes_one_call_a_turn_gets_each_before_its_result():
    text = rendered("harmony", CALLED)
    places = [text.index(part) for part in ("functions.time", "noon", "functions.weather", "grey")]
    assert places == sorted(places) and "Both." in text


def test_an_answers_message_can_be_sent_back():
    engine = reciting("llama", '{"name": "time", "parameters": {}}')
    answer = engine.generate("Hi", tools=TOOLS)
    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "noon"}
    ids = engine.prompts.encode([*ASKED, answer.message, result], chat=ChatOptions(TOOLS))
    assert ids[: len(answer.prompt_ids) + len(answer.token_ids)] == answer.prompt_ids + answer.token_ids


@pytest.mark.parametrize("family", FAMILIES)
def test_a_final_assistant_message_is_continued(family):
    begun = [*ASKED, {"role": "assistant", "content": "It is"}]
    assert rendered(family, begun).endswith("It is")
    assert not rendered(family, begun, continue_final_message=False).endswith("It is")
    assert rendered(family, [*ASKED, {"role": "assistant", "content": ""}]) == rendered(family, ASKED)
    assert reciting(family, " noon.").generate(begun).text == " noon."


def test_a_template_that_reads_only_parts_gets_them():
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert rendered(tiny_tokenizer(chat_template=template), ASKED) == "Hi"


def test_reasoning_is_set_in_the_templates_own_terms(caplog):
    off = rendered("qwen", ASKED, chat_template_kwargs={"enable_thinking": False})
    assert off.endswith("</think>\n\n") and off == rendered("qwen", ASKED, reasoning_effort="none")
    assert rendered("qwen_xml", ASKED, reasoning_effort="high").endswith("<think>\n")
    assert "Effort: low" in rendered("harmony", ASKED, reasoning_effort="minimal")
    assert not caplog.text
    assert rendered("llama", ASKED, chat_template_kwargs={"mood": 1}) == rendered("llama", ASKED)
    assert "no variable 'mood'" in caplog.text


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        (None, ASKED, {"tools": TOOLS}, "would drop the tools"),
        (None, CALLED, {}, "would drop the tool calls"),
        ("{{ messages[0].content }}", [*ASKED, CALLED[2]], {}, "would drop the tool messages"),
        ("{{ tools }}", ASKED, {"tools": TOOLS}, "unknown format"),
        ("{{ raise_exception(messages[0].content) }}", [{"role": "user", "content": "<|endoftext|>"}], {}, "endoftext"),
    ],
)
def test_what_a_template_cannot_express_is_refused(template, messages, options, message):
    with pytest.raises(InputError, match=message):
        rendered(tiny_tokenizer(chat_template=template) if template else tiny_tokenizer(), messages, **options)


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}], {}, "type image"),
        ([{"role": "user", "content": [{"text": "a"}, {"image": "x"}]}], {}, "type image"),
        ([{"role": "user"}], {}, "needs a"),
        (CALLED[:2], {}, "Add their results"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[1]"}}]}], {}, "JSON object"),
        (ASKED, {"tools": [print]}, "get_json_schema"),
        (ASKED, {"tools": [{"type": "web_search"}]}, "web_search"),
        (ASKED, {"tools": [tool("a b")]}, "needs a name"),
        (ASKED, {"tools": [WEATHER, WEATHER]}, "Two tools"),
        (ASKED, {"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "schema of an object"),
        (ASKED, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "one of the tools"),
        (ASKED, {"tool_choice": "required"}, "needs tools"),
        (ASKED, {"reasoning_effort": "lots"}, "one of none"),
        (ASKED, {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
    ],
)
def test_bad_chats_are_refused_with_the_cause(messages, options, message):
    with pytest.raises(InputError, match=message):
        rendered("qwen", messages, **options)


FIRST_SYSTEM_ONLY = (  # as gpt-oss's and Qwen3-VL's
    "{% for m in messages %}{% if m.role in ('user', 'assistant') or (m.role == 'system' and loop.first) %}"
    "{{ m.role }}: {{ m.content | tojson }}|{% endif %}{% endfor %}"
)
SYSTEM, DEVELOPER = {"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}


@pytest.mark.parametrize("late", ["", "{{ raise_exception('Too late') if messages[1].role == 'system' }}"])
def test_opening_system_messages_are_joined_only_for_a_template_that_takes_one(late):
    tokenizer = tiny_tokenizer(chat_template=late + FIRST_SYSTEM_ONLY)
    assert rendered(tokenizer, [SYSTEM, DEVELOPER, *ASKED]) == 'system: "One.\\n\\nTwo."|user: "Hi"|'
    assert rendered("qwen", [SYSTEM, DEVELOPER, *ASKED]).count("system") == 2


def test_a_message_that_the_template_would_drop_is_refused():
    role, message = "User", "role 'User'. Give it the role"
    tokenizer, messages = tiny_tokenizer(chat_template=FIRST_SYSTEM_ONLY), [*ASKED, {"role": role, "content": "Hi"}]
    with pytest.raises(InputError, match=message):
        rendered(tokenizer, messages)
    assert rendered("qwen", messages).count("Hi") == 2
    assert rendered(tokenizer, [*ASKED, {"role": role, "content": ""}]) == 'user: "Hi"|'


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_spoiled_messages_and_tools_give_a_prompt_or_one_line(family):
    dice, encoder, refused = random.Random(0), PromptEncoder(chat_tokenizer(family), 4096, (0,)), 0
    for _ in range(150):
        messages, tools = dice.choice([(spoiled([SYSTEM, *CALLED], dice), TOOLS), (CALLED, spoiled(TOOLS, dice))])
        try:
            assert encoder.request(messages, Settings(), chat=ChatOptions(tools)).prompt_ids
        except InputError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 0 < refused < 150


STRICT = {
    "late systems are dropped": FIRST_SYSTEM_ONLY,
    "no system": "{% for m in messages %}{{ raise_exception('No') if (m.role == 'user') != (loop.index0 % 2 == 0) "
    "or m.role == 'system' }}{{ m.content }}|{% endfor %}",
    "systems are hoisted": "{% for m in messages | sort(attribute='role', reverse=true) if m.role == 'system' %}"
    "{{ m.content }}{% endfor %}{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}",
    "mistral": EVERY_FAMILY["mistral"].template,
}


@pytest.mark.parametrize("template", STRICT.values(), ids=STRICT)
def test_messages_in_any_order_all_reach_the_model_in_that_order(template):
    encoder = PromptEncoder(tiny_tokenizer(chat_template=template), 4096, ())
    for roles in itertools.product(("developer", "user", "assistant"), repeat=4):
        messages = [{"role": role, "content": f"#{at}"} for at, role in enumerate(roles)]
        text = encoder.tokenizer.decode(encoder.encode(messages, chat=ChatOptions(continue_final_message=False)))
        assert re.findall(r"#(\d)", text) == list("0123"), roles


def test_a_system_message_waits_for_the_results_and_ids_fit_the_template():
    text = rendered("mistral", [*CALLED[:2], SYSTEM, *CALLED[2:], *ASKED], tools=TOOLS)
    assert text.endswith("[INST]One.\n\nHi[/INST]")
    assert re.findall(r"CALL_ID.(\w{9})", text) == re.findall(r"RESULTS.(\w{9})", text)[::-1] != []


@pytest.mark.parametrize(("asked", "taken"), [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low"), ("none", "low")])
def test_an_effort_becomes_the_nearest_that_the_template_knows(asked, taken):
    check = "{% set e = reasoning_effort or 'low' %}{{ e if e in ('low', 'medium', 'xhigh') else raise_exception(e) }}"
    tokenizer = tiny_tokenizer(chat_template=check + " {{ messages[0].content }}")
    assert rendered(tokenizer, ASKED, reasoning_effort=asked) == f"{taken} Hi"


def test_a_template_that_writes_schemas_in_its_own_words_gets_simple_ones():
    own_words = (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% for name, p in t.function.parameters.properties.items() %} {{ name }}: {{ p.type + ' ' + p.description }}"
        "{{ ', default ' + p.default if p.default is defined }}{{ (p.properties or {}) | list | join }}"
        "{% endfor %}{% endfor %}"
    )
    template = own_words + FAMILIES["qwen"].template.partition("{% endif %}")[2]
    properties = {"n": {"enum": [1, 2], "default": 1}, "at": {"$ref": "#/$defs/place"}}
    parameters = {
        "$ref": "#/$defs/all",
        "$defs": {"all": {"properties": properties}, "place": {"properties": {"city": {}}}},
    }
    tools = [
        {"name": "f", "parameters": parameters},
        {"name": "g", "parameters": {"properties": {"n": properties["n"]}}},
    ]
    for one in tools:
        assert "n: integer One of [1, 2]. Default: 1." in rendered(
            tiny_tokenizer(chat_template=template), ASKED, tools=[one]
        )
    assert "at: object city" in rendered(tiny_tokenizer(chat_template=template), ASKED, tools=tools)


def test_a_tools_picture_is_left_out_and_the_model_is_told():
    parts = [{"type": "text", "text": "See."}, {"type": "image_url", "image_url": {"url": "data:"}}]
    for last in ([{"role": "tool", "content": parts}], [CALLED[2], {"role": "user", "content": parts}]):
        assert "See.\n[The image here was left out" in rendered("qwen", [*CALLED[:2], *last])
