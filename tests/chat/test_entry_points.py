"""Wherever a chat comes in, a special token that is typed in it is text, unless the flag says otherwise."""

import asyncio
import json
from unittest.mock import Mock

import pytest

import gaudi_spec
from gaudi_spec.bench import plan
from gaudi_spec.bench.workload import Case
from gaudi_spec.cli import main
from gaudi_spec.decoding.loop import Loop
from tests.support.tiny import EOS
from tests.web.rig import serving

TYPED = f"a{EOS}b"
MESSAGES = [{"role": "user", "content": TYPED}]
pytestmark = pytest.mark.parametrize("meant", [False, True])


@pytest.fixture
def submitted(monkeypatch):
    """The prompts that have reached the loop."""
    prompts, submit = [], Loop.submit
    monkeypatch.setattr(Loop, "submit", lambda loop, one: (prompts.append(one.prompt_ids), submit(loop, one)))
    return prompts


@pytest.fixture
def engine(tiny_target, meant):
    return gaudi_spec.load(tiny_target, threads=1, parse_special_tokens=meant)


def assert_read(engine, prompts, meant):
    typed = [ids for ids in prompts if TYPED in engine.tokenizer.decode(ids)]
    assert typed and all((engine.tokenizer.eos_token_id in ids) == meant for ids in typed)


@pytest.mark.parametrize(
    "words",
    [
        ["generate", "--use_chat_template", "--prompt", TYPED],
        ["generate", "--system_prompt", TYPED, "--prompt", "Hi"],
        ["generate", "--use_chat_template", "--prompt_file", "a.txt", "--max_input_tokens", "99"],
        ["generate", "--prompt_file", "a.jsonl"],
    ],
    ids=" ".join,
)
def test_the_command_line(words, tiny_target, tmp_path, monkeypatch, engine, submitted, meant):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(TYPED)
    (tmp_path / "a.jsonl").write_text(json.dumps({"system": TYPED, "prompt": TYPED}))
    flags = ["--model", tiny_target, "--threads", "1", "--max_new_tokens", "4", *["--parse_special_tokens"] * meant]
    assert main([*words, *flags]) == 0
    assert_read(engine, submitted, meant)


def test_the_benchmark(engine, meant):
    cases = [Case("text", TYPED), Case("chat", MESSAGES)]
    batches = plan.make_batches(cases, engine.prompts, gaudi_spec.Settings(), chat=True, batch_size=1)
    assert_read(engine, [request.prompt_ids for batch in batches for request in batch.requests], meant)


def test_the_api(engine, submitted, meant):
    engine.generate([TYPED, MESSAGES], chat=True, max_new_tokens=1)
    list(engine.stream("Hi", system_prompt=TYPED, max_new_tokens=1))
    assert len(submitted) == 3
    assert_read(engine, submitted, meant)


def test_the_server(engine, submitted, meant):
    bodies = {
        "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1, "parse_special_tokens": not meant},
        "/v1/responses": {"instructions": TYPED, "input": TYPED, "max_output_tokens": 1},
        "/v1/messages": {"system": TYPED, "messages": MESSAGES, "max_tokens": 1},
    }
    with serving(engine) as api:
        for path, body in bodies.items():
            submitted.clear()
            assert api.ask(path, body)[0] == 200
            assert_read(engine, submitted, meant)
        assert_read(engine, [api.ask("/tokenize", {"messages": MESSAGES})[1]["tokens"]], meant)


def test_the_page(engine, meant):
    pytest.importorskip("gradio")
    from gaudi_spec.web.demo.actions import Actions

    worker = Mock(pending=[])
    asyncio.run(Actions(engine.prompts, worker, 256).compare(Mock(), TYPED, 4, "auto", 0, 1, 0, True, ""))
    assert_read(engine, [worker.submit.call_args.args[0].assisted.request.prompt_ids], meant)
