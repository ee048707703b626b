import io
import re
import shutil
import signal
import sys

import pytest

import gaudi_spec
from gaudi_spec.cli import main
from gaudi_spec.jobs import chat_run


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(tiny_target, monkeypatch, capsys):
    def run(typed, *flags, stdin=io.StringIO):
        monkeypatch.setattr(sys, "stdin", stdin(typed))
        capsys.readouterr()
        code = main(["chat", "--model", tiny_target, "--threads", "1", "--max_new_tokens", "8", *map(str, flags)])
        out, err = capsys.readouterr()
        counts = re.findall(r"(\d+) of the prompt's (\d+) were cached", err)
        return code, out, err, [tuple(map(int, pair)) for pair in counts]

    return run


def test_with_no_flag_it_takes_the_template_int8_and_drafts_and_reuses_the_cache(chat, tiny_target):
    code, out, err, (first, second, cleared) = chat(
        "The quick\\\nfox\n\nAgain\n/save x\n/clear\nThe quick\\\nfox\n/exit\nNever\n"
    )
    expected = gaudi_spec.load(tiny_target, quantize="int8").generate("The quick\nfox", chat=True, max_new_tokens=8)
    assert code == 0 and out.startswith(chat_run.harmless(expected.text) + "\n")
    assert "its chat template, int8 weights, drafts from lookup, a context of 256 tokens" in err
    assert first == (0, len(expected.prompt_ids)) and second[0] >= first[1] and cleared[1] == first[1]


def test_flags_replace_the_defaults(chat, tiny_assistant):
    assert "unquantized weights, no drafts" in chat("", "--runner", "stock")[2]
    err = chat("", "--assistant_model", tiny_assistant, "--num_assistant_tokens", 0)[2]
    assert "no drafts" in err and "Not needed, since --num_assistant_tokens is 0: --assistant_model." in err
    err = chat("", "--quantize", "none", "--assistant_model", tiny_assistant)[2]
    assert f"unquantized weights, drafts from {tiny_assistant} and lookup" in err


def test_a_conversation_that_outgrows_the_context_loses_its_oldest_exchanges(chat):
    code, _, err, counts = chat("Hello\n" * 8 + "x" * 200 + "\nHello\n", "--max_context", 160, stdin=Keyboard)
    assert code == 0 and len(counts) == 9 and max(length for _, length in counts) <= 160 - 8
    assert "outgrown the context of 160 tokens" in err and "That message does not fit" in err


def test_a_refused_message_from_a_pipe_is_an_error(chat):
    code, _, err, counts = chat("x" * 300 + "\nHello\n")
    assert (code, counts) == (2, []) and "That message does not fit" in err


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_ends_the_answer_and_not_the_chat(chat, monkeypatch, presses):
    shown, show = [], chat_run._show

    def interrupting(token, thinking):
        shown.append(token)
        for _ in range(presses * (len(shown) == 3)):
            signal.raise_signal(signal.SIGINT)
        return show(token, thinking)

    monkeypatch.setattr(chat_run, "_show", interrupting)
    code, _, err, (_, second) = chat("Hello\nAgain\n", "--num_assistant_tokens", 0, stdin=Keyboard)
    assert code == 0 and "Stopped. 3 tokens" in err and len(shown) == 3 + 8
    assert (second[0] > 0) == (presses == 1)  # a second press cuts a step short, and costs the cache


def test_a_model_without_a_template_is_refused(chat, tiny_target, tmp_path):
    shutil.copytree(tiny_target, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja", "*.safetensors"))
    code, _, err, _ = chat("Hello\n", "--model", tmp_path / "base")
    assert code == 2 and "no chat template" in err


def test_typed_special_tokens_are_text_unless_the_flag_says_otherwise(chat, generate):
    typed, lengths = "a<|endoftext|>b", []
    for flags in ([], ["--parse_special_tokens"]):
        lengths.append(chat(f"{typed}\n", *flags)[3][0][1])
        output = generate("--prompt", typed, "--use_chat_template", *flags).results["output"]
        assert (typed in str(output)) == (not flags)
    assert lengths[0] > lengths[1]
