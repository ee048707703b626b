"""A model that gets no drafts, behind the server and the demo page."""

from argparse import ArgumentParser

import pytest

from gaudi_spec.cli import hosting, serve
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model
from tests.web.rig import Running, serving

PROMPT = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    parser = ArgumentParser()
    serve.add_arguments(parser)
    folder = tiny_checkpoint(tmp_path_factory.mktemp("rwkv"), "rwkv")
    with hosting.loaded(parser.parse_args(["--model", folder, "--device", "cpu"])) as (engine, _):
        yield engine


def test_the_server_answers_and_streams_as_transformers_would(engine):
    answer = engine.generate(PROMPT, max_new_tokens=6)
    assert answer.token_ids == greedy_reference(tiny_model("rwkv"), PROMPT, 6)
    expected = answer.text
    request = {"model": "tiny", "prompt": PROMPT, "max_tokens": 6, "temperature": 0}
    with serving(engine) as api:
        assert [choice.text for choice in api.client.completions.create(**request, n=2).choices] == [expected] * 2
        chunks = api.client.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_the_demo_page_says_that_nothing_drafts(engine):
    import httpx

    from gaudi_spec.web.demo.page import build_demo

    with Running(lambda listener: build_demo(engine, ("rwkv", None), 128, listener)) as running:
        assert "without drafts" in httpx.get(f"{running.url}/config", trust_env=False).text
