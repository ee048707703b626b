import pytest

from gaudi_spec.decoding.reply import ToolCall
from gaudi_spec.errors import InputError
from tests.support.chats import ASKED, TOOLS, Reciter
from tests.support.tiny import EOS, tiny_tokenizer
from tests.support.toy import toy_engine


def answer_to(text, **options):
    tokenizer = tiny_tokenizer(chat_template="{{ tools }}{{ messages[0].content }}<bot>")
    tokenizer.add_tokens(["<bot>", "<mull>", "</mull>", "<use>", "</use>"], special_tokens=True)
    calls = {"open_pattern": r"<use>(?P<name>\w+)", "close": "</use>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "<mull>", "close": "</mull>"}, "tool_calls": calls, "content": {"close": EOS}}
    tokenizer.response_template = {"start_anchor": "<bot>", "fields": fields}
    engine = toy_engine(Reciter(len(tokenizer), tokenizer.encode(text + EOS)), tokenizer=tokenizer, eos=(0,))
    return engine.generate(ASKED, tools=TOOLS, **options)


def test_a_format_that_the_tokenizer_declares_is_parsed_by_transformers():
    answer = answer_to('<mull>Hm.</mull>Wait. <use>weather{"days": 2}</use><use>time{}</use>')
    assert (answer.reasoning, answer.text) == ("Hm.", "Wait.")
    assert answer.tool_calls == [ToolCall("weather", {"days": 2}), ToolCall("time", {})]


@pytest.mark.parametrize("text", ["So <use>time{oops</use> it is", "<use>unknown{}</use>", '<use>time{"a'])
def test_its_malformed_calls_stay_visible(text):
    answer = answer_to(text)
    assert (answer.text, answer.tool_calls) == (text, [])


def test_it_cannot_be_enforced():
    with pytest.raises(InputError, match="read but not enforced"):
        answer_to("", tool_choice="required")
