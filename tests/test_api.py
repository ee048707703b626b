import subprocess
import sys
from pathlib import Path

import pytest

import gaudi_spec
from gaudi_spec import GaudiSpecError, Settings

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def engine(tiny_target, tiny_assistant):
    return gaudi_spec.load(tiny_target, tiny_assistant)


def test_importing_the_package_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, gaudi_spec; assert 'torch' not in sys.modules"], cwd=ROOT, check=True
    )


def test_text_messages_and_ids_are_the_same_prompt(engine):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    first = engine.generate("Hi", system_prompt="Be brief.", max_new_tokens=5)
    others = engine.generate(
        [messages, first.request.prompt_ids, "<system>Be brief.\n<user>Hi\n<assistant>"], max_new_tokens=5
    )
    assert [other.token_ids for other in others] == [first.token_ids] * 3
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        (None, "A prompt is text"),
        (b"Hi", "A prompt is text"),
        ("\ud800", "not valid Unicode"),
        ("x" * 300, "300 tokens"),
        ("x" * 10**7, "10,000,000 characters"),
        ([5, 320], "outside the model's vocabulary"),
        ([-1], "outside the model's vocabulary"),
        ([{"content": "Hi"}], "role"),
    ],
    ids=range(9),
)
def test_a_bad_prompt_is_refused_and_the_engine_goes_on(engine, prompt, message):
    with pytest.raises(GaudiSpecError, match=message):
        engine.generate(prompt)
    assert len(engine.generate("Hi", max_new_tokens=2, ignore_eos=True).token_ids) == 2


@pytest.mark.parametrize(
    "bad",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 2.5},
        {"min_new_tokens": 101},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"top_p": 1.5},
        {"top_k": True},
        {"repetition_penalty": 0},
        {"num_assistant_tokens": 16},
        {"acceptance": "lenient"},
        {"stop": [""]},
        {"stop": 5},
        {"do_sample": "false"},
        {"eos_token_ids": "2"},
        {"bad_words_ids": [["a"]]},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Settings(**bad)


def test_a_closed_engine_says_so(tiny_target):
    with gaudi_spec.load(tiny_target) as engine:
        engine.generate("Hi", max_new_tokens=1)
    with pytest.raises(GaudiSpecError, match="closed"):
        engine.generate("Hi")
