"""The rules for calls, in every format. The model writes a call as its template writes it."""

import itertools
import json

import numpy as np
import pytest

from gaudi_spec import Settings
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.decoding.reply import ToolCall
from gaudi_spec.decoding.text import TextStream
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError
from tests.chat.test_tool_choice import SCHEMA
from tests.support.chats import ASKED, DERIVED, EVERY_FAMILY, Reciter, chat_tokenizer, reciting, tool
from tests.support.toy import toy_engine, toy_pair

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
LONG = 'A line with "quotes", a \\ and é.\n' * 8
every_family = pytest.mark.parametrize("family", EVERY_FAMILY)


@pytest.fixture(autouse=True)
def _no_trial(monkeypatch):
    """Each grammar would start a process."""
    monkeypatch.setattr("gaudi_spec.engine.grammar.danger", lambda *_: None)


def request(family, tools, **options):
    encoder = PromptEncoder(chat_tokenizer(family), 9000, (0,))
    return encoder.request(ASKED, Settings(), chat=ChatOptions(tools, **options))


def written(family, *calls):
    """The ids of these calls of `f`. Tags inside their values are spelled out."""
    encoder = PromptEncoder(chat_tokenizer(family), 9000, (0,))
    message = {"role": "assistant", "tool_calls": [{"id": "a", "name": "f", "arguments": one} for one in calls]}
    ids = encoder.encode([*ASKED, message, {"role": "tool", "content": "b", "tool_call_id": "a"}])
    before = encoder.encode(ASKED, chat=ChatOptions(reasoning_effort="low" if family == "qwen_xml" else None))
    ids = ids[next((at for at, (a, b) in enumerate(zip(ids, before, strict=False)) if a != b), len(before)) :]
    ends = encoder.end_tokens(ids, chat=True)
    return list(itertools.takewhile(lambda token: token not in ends, ids))


def read(family, ids, tools):
    asked = request(family, tools)
    stream, parser = TextStream(chat_tokenizer(family), [], (), asked.reply_format.markers), asked.reply_format.parser()
    return [*(parser.feed(stream.push(token), False) for token in ids), parser.feed("", True)]


def calls_of(deltas):
    return [call.arguments for delta in deltas for call in delta.tool_calls]


def admits(asked, ids):
    matcher = asked.matcher.deep_copy()
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@every_family
def test_a_whole_round(family):
    tools = [tool("f", a=TEXT, b=COUNT)]
    arguments = [{"a": "007", "b": 2}, {"a": "x"}][: 1 if family in ("llama", "harmony") else 2]
    ids = written(family, *arguments)
    engine = reciting(family, [*ids, 0])
    answer = engine.generate(ASKED, tools=tools, max_new_tokens=400)
    assert (answer.text, answer.tool_calls) == ("", [ToolCall("f", one) for one in arguments])
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in answer.tool_calls]
    second = engine.tokenizer.decode(engine.prompts.encode([*ASKED, answer.message, *results], chat=ChatOptions(tools)))
    assert "007" in second and second.count("Rain") == len(arguments)
    assert admits(request(family, tools, tool_choice="required"), ids)
    assert admits(request(family, tools, parallel_tool_calls=False), ids) == (len(arguments) == 1)


@every_family
def test_arguments_may_come_in_any_order_at_any_depth_but_only_once(family):
    inner = {"type": "object", "properties": {"x": COUNT, "y": COUNT}, "required": ["x", "y"]}
    tools = [tool("f", True, a=TEXT, b=COUNT, c={"type": "array", "items": inner})]
    asked = request(family, tools, parallel_tool_calls=False)
    pairs = {"a": "t", "b": 1, "c": [{"y": 1, "x": 2}]}
    for count in range(4):
        for names in itertools.permutations(pairs, count):
            arguments = {name: pairs[name] for name in names}
            ids = written(family, arguments)
            assert admits(asked, ids) == ("a" in names), names
            assert calls_of(read(family, ids, tools)) == [arguments]
    assert not admits(asked, written(family, {"a": "t", "c": [{"y": 1}]}))
    twice = chat_tokenizer(family).decode(written(family, {"a": "t", "b": 1, "Q": 1})).replace("Q", "b")
    assert not admits(asked, chat_tokenizer(family).encode(twice))


@every_family
def test_references_and_unions_hold_at_the_top_too(family):
    def case(kind, **properties):
        return {"properties": {"kind": {"const": kind}, **properties}, "required": ["kind", *properties]}

    union = {
        "anyOf": [{"$ref": "#/$defs/word"}, {"allOf": [case("sum"), {"properties": {"n": {"$ref": "#/$defs/n"}}}]}]
    }
    definitions = {"word": case("word", w=TEXT), "n": {"oneOf": [COUNT, {"type": "null"}]}, "all": union}
    tools = [{"name": "f", "strict": True, "parameters": {"$ref": "#/$defs/all", "$defs": definitions}}]
    asked = request(family, tools, tool_choice="required")
    for arguments in ({"kind": "word", "w": "12"}, {"n": 12, "kind": "sum"}):
        assert admits(asked, ids := written(family, arguments))
        assert calls_of(read(family, ids, tools)) == [arguments]
    for arguments in ({"kind": "word", "n": 1}, {"kind": "sum", "n": "x"}, {}):
        assert not admits(asked, written(family, arguments))


def one_argument(schema, **beside):
    return [{"name": "f", "strict": True, "parameters": {"properties": {"a": schema}, "required": ["a"], **beside}}]


@every_family
@pytest.mark.parametrize(
    ("tools", "allowed", "barred"),
    [
        (one_argument({"type": ["string", "number"]}), ["NaN", "-Infinity", "1e999", '"\\UFFFFFFFF"', 1.5], []),
        (one_argument({"enum": ["1", 2]}), ["1", 2], [3]),
        (one_argument({"$ref": "#/$defs/Box%3CT%3E"}, **{"$defs": {"Box<T>": TEXT}, "$id": "f"}), ["12"], []),
        (one_argument({"anyOf": [False, COUNT]}), [1], ["x"]),
        (one_argument(TEXT | {"pattern": r"^a|[|b]$|^(c|d)\$"}), ["ax", "xb", "d$x"], ["xax", "xc$"]),
        (one_argument(TEXT | {"pattern": "(?i)^a$|^b$"}), ["a", "B"], ["ab"]),
        (one_argument({"type": "object", "additionalProperties": COUNT}), [{"src/a b.py": 1, "x[0]": 2}], [{"x": "y"}]),
    ],
)
def test_a_value_that_the_schema_allows_is_admitted_and_read_back(family, tools, allowed, barred):
    asked = request(family, tools, tool_choice="required")
    for value in allowed:
        ids = written(family, {"a": value})
        assert calls_of(read(family, ids, tools)) == [{"a": value}]
        assert admits(asked, ids) or (family == "qwen_xml" and isinstance(value, dict)), value  # its keys are Python's
    assert not any(admits(asked, written(family, {"a": value})) for value in barred)


@every_family
def test_a_union_of_arguments_gives_each_the_type_of_its_own_case(family):
    def case(kind, value, *others):
        properties = {"kind": {"enum": kind}, "v": value} | dict.fromkeys(others, TEXT)
        return {"properties": properties, "required": list(properties)}

    cases = [case(["w"], TEXT), case(["n"], COUNT), case(["n", "w"], TEXT, "unit")]
    tools = [{"name": "f", "parameters": {"oneOf": cases}}]
    for arguments in ({"kind": "w", "v": "12"}, {"v": "12", "kind": "w"}, {"v": 12, "kind": "n"}):
        assert calls_of(read(family, written(family, arguments), tools)) == [arguments]
    deltas = read(family, written(family, arguments := {"kind": "n", "v": "12", "unit": LONG}), tools)
    streamed = "".join(one.call_piece.arguments for one in deltas if one.call_piece)
    assert calls_of(deltas) == [arguments] and len(streamed) > len(LONG)
    assert json.dumps(calls_of(deltas)[0], ensure_ascii=False).startswith(streamed)


@pytest.mark.parametrize("family", ["qwen_xml", "glm", "dsml", "gemma"])
@pytest.mark.parametrize("others", [{"additionalProperties": TEXT}, {"patternProperties": {"/": TEXT}}])
def test_arguments_that_are_not_listed_have_any_name_and_their_schemas_type(family, others):
    tools, ids = [{"name": "f", "parameters": others}], written(family, {"src/a b.py": "12"})
    assert admits(request(family, tools, tool_choice="required"), ids)
    assert calls_of(read(family, ids, tools)) == [{"src/a b.py": "12"}]


@pytest.mark.parametrize("family", ["qwen", "glm", "lfm"])
def test_a_tuple_of_the_older_drafts_is_enforced(family):
    pair = {"type": "array", "items": [COUNT, TEXT], "additionalItems": False}
    asked = request(family, one_argument(pair), tool_choice="required")
    values = ([1, "x"], ["x", 1], [1, "x", 2])
    assert [admits(asked, written(family, {"a": value})) for value in values] == [True, False, False]


def test_a_reference_that_is_no_path_is_refused():
    with pytest.raises(InputError, match="refers to #word"):
        request("qwen", one_argument({"$ref": "#word"}, **{"$defs": {"w": TEXT | {"$anchor": "word"}}}))


@every_family
def test_a_value_may_hold_the_formats_own_tags(family):
    tools, tokenizer = [tool("f", a=TEXT, b=COUNT)], chat_tokenizer(family)
    whole = tokenizer.decode(written(family, {"a": "t", "b": 1}))
    asked = request(family, tools, tool_choice="required")
    for text in ("x</parameter> y", "x\n</parameter>\ny", "</tool_call>", "</arg_value>)]}", f"As in {whole}."):
        ids = written(family, {"a": text, "b": 2})
        assert calls_of(read(family, ids, tools)) == [{"a": text, "b": 2}], text
        assert admits(asked, ids) or whole in text, text


@every_family
def test_a_call_that_is_cut_anywhere_is_no_call_or_the_whole_one(family):
    tools, arguments = [tool("f", a=TEXT, b=COUNT)], {"a": "Oslo", "b": 25}
    ids = written(family, arguments)
    for end in range(len(ids)):
        assert calls_of(read(family, ids[:end], tools)) in ([], [arguments])


@every_family
def test_a_long_calls_arguments_are_streamed(family):
    tools, arguments = [tool("f", b=COUNT, a=TEXT)], {"b": 1, "a": LONG}
    deltas = read(family, written(family, arguments), tools)
    pieces, (call,) = [one.call_piece for one in deltas if one.call_piece], sum((one.tool_calls for one in deltas), ())
    streamed, whole = "".join(one.arguments for one in pieces), json.dumps(arguments, ensure_ascii=False)
    assert len(pieces) > 20 and whole.startswith(streamed) and len(whole) - 9 < len(streamed) < len(whole)
    assert ({one[:2] for one in pieces}, call.arguments) == ({(call.id, "f")}, arguments)


@pytest.mark.parametrize("family", DERIVED)
def test_a_random_model_writes_valid_arguments(family):
    import jsonschema

    tokenizer = chat_tokenizer(family)
    engine = toy_pair(len(tokenizer), tokenizer=tokenizer, eos=(0,))
    asked = {"tools": [{"name": "f", "parameters": SCHEMA, "strict": True}], "tool_choice": {"name": "f"}}
    asked |= {"logit_bias": {tokenizer.encode("<think>")[0]: -100}} if family in ("glm", "smollm3") else {}
    for seed in range(3):
        answer = engine.generate(ASKED, seed=seed, max_new_tokens=900, do_sample=True, temperature=2, **asked)
        assert (answer.finish_reason, answer.text, len(answer.tool_calls)) == ("eos", "", 1)
        jsonschema.validate(answer.tool_calls[0].arguments, SCHEMA)


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("lfm", "<|tool_call_start|>[f(a='it\\'s', b=[True, None, {'k': (1, 2.5)}],)]<|tool_call_end|>"),
        ("olmo", '<function_calls>f(a="""it\'s""", b=[true, null, {"k": [1, 2.5]}])</function_calls>'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a":"it\\u0027s","b":[true,null,{"k":[1,2.5]}]}'),
    ],
)
def test_calls_are_read_as_models_write_them_beside_their_templates(family, said):
    deltas = read(family, chat_tokenizer(family).encode(said), [tool("f", a=TEXT, b={})])
    assert (calls_of(deltas), "".join(one.text for one in deltas)) == (
        [{"a": "it's", "b": [True, None, {"k": [1, 2.5]}]}],
        "",
    )


@pytest.mark.parametrize("parameters", [{"properties": {"a": {"$ref": "other.json"}}}, {"anyOf": 3}])
def test_a_schema_that_cannot_be_read_does_not_cost_a_free_call(parameters):
    tools = [{"name": "f", "parameters": parameters}]
    assert calls_of(read("glm", written("glm", {"a": "t"}), tools)) == [{"a": "t"}]


def test_a_tool_with_more_arguments_than_a_rule_can_count():
    names = [f"p{at}" for at in range(70)]
    parameters = {"properties": dict.fromkeys(names, COUNT), "required": names[:66]}
    asked = request("qwen", [{"name": "f", "parameters": parameters}], tool_choice="required")
    order = [*names[64:66], *names[:65:-1], *names[63::-1]]
    assert admits(asked, written("qwen", dict.fromkeys(order, 1)))
    assert not admits(asked, written("qwen", dict.fromkeys(order[:-1], 1)))


class Wavering(Reciter):
    """Of all that a grammar allows, it likes the start of a call best."""

    def next_logits(self, ids):
        logits = np.array(super().next_logits(ids))
        logits[self.second] = max(logits[self.second], 50) if len(ids) == self.start else logits[self.second]
        return logits


@pytest.mark.parametrize("family", ["qwen", "hermes", "mistral", "lfm"])
@pytest.mark.parametrize(("drafts", "on_device"), [(0, False), (3, False), (3, True)])
def test_with_tools_and_a_schema_a_call_is_made_only_if_the_model_means_to(family, drafts, on_device):
    tokenizer, call = chat_tokenizer(family), written(family, {"a": "t"})
    for script, calls in ((tokenizer.encode("The"), 0), (call, 1)):
        model = Wavering(len(tokenizer), [*script, 0], asynchronous=on_device)
        model.second = call[0]
        answer = toy_engine(model, tokenizer=tokenizer, eos=(0,)).generate(
            ASKED,
            tools=[tool("f", a=TEXT)],
            choices=["yes", "no"],
            reasoning_effort="none" if family == "hermes" else None,
            num_assistant_tokens=drafts,
        )
        assert (len(answer.tool_calls), answer.text in ("yes", "no")) == (calls, not calls)


@pytest.mark.parametrize("prompt", [ASKED, "Hi"])
@pytest.mark.parametrize("text", ["<think>a", "a<|im_end|>b", "<tool_call>"])
def test_a_constraint_may_spell_a_token(prompt, text):
    for constraint in ({"regex": text.replace("|", r"\|")}, {"choices": [text]}):
        answer = reciting("qwen", "x").generate(
            prompt, **constraint, logit_bias={chat_tokenizer("qwen").encode("<think>")[0]: -100}
        )
        assert (answer.text, answer.finish_reason) == (text, "eos")
