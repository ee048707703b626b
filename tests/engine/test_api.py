import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gaudi_spec
from gaudi_spec import GaudiSpecError, Settings
from gaudi_spec.engine import arguments

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def engine(tiny_target, tiny_assistant):
    return gaudi_spec.load(tiny_target, tiny_assistant)


def test_importing_the_package_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, gaudi_spec; assert 'torch' not in sys.modules"], cwd=ROOT, check=True
    )


def test_a_stream_that_is_left_open_at_exit_prints_no_traceback(tiny_target):
    program = (
        "import sys, gaudi_spec; e = gaudi_spec.load(sys.argv[1]); s = e.stream('Hi', prompt_lookup=False); next(s)"
    )
    program += "; import torch; torch.kept = lambda: s"  # so that it outlives our modules
    ended = subprocess.run([sys.executable, "-c", program, tiny_target], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr


def test_text_messages_and_ids_are_the_same_prompt(engine):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    first = engine.generate("Hi", system_prompt="Be brief.", max_new_tokens=5)
    others = engine.generate([messages, first.prompt_ids, "<system>Be brief.\n<user>Hi\n<assistant>"], max_new_tokens=5)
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
        ([{"role": "user", "content": [{"type": "image"}]}], 'only those with a "text"'),
        (["", ""], "Prompt at index 0: .*empty"),
        ({"Hi", "Ho"}, "A prompt is text.* not set"),
    ],
    ids=range(12),
)
def test_a_bad_prompt_is_refused_and_the_engine_goes_on(engine, prompt, message):
    with pytest.raises(GaudiSpecError, match=message):
        engine.generate(prompt)
    assert len(engine.generate("Hi", max_new_tokens=2, ignore_eos=True).token_ids) == 2


@pytest.mark.parametrize(
    "bad",
    [
        {"max_new_tokens": -1},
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


def test_a_bad_prompt_among_several_is_its_own_error(engine):
    first, bad, last = engine.generate(["Hi", "", "Ho"], max_new_tokens=3, batch_size=2)
    assert (bad.finish_reason, bad.text, bad.error) == ("error", "", "The prompt is empty. Give some text.")
    assert [first.token_ids, last.token_ids] == [
        one.token_ids for one in engine.generate(["Hi", "Ho"], max_new_tokens=3)
    ]


def test_an_answer_has_room_by_default_and_cut_json_is_an_error(engine):
    chat, raw, given = (
        engine.generate("Hi", Settings(eos_token_ids=()), **more)
        for more in ({"chat": True}, {}, {"chat": True, "max_new_tokens": 100})
    )
    assert [len(chat.prompt_ids + chat.token_ids), len(raw.token_ids), len(given.token_ids)] == [256, 100, 100]
    schema = {"type": "object", "properties": {"a": {"type": "string", "minLength": 200}}, "required": ["a"]}
    cut = engine.generate("Hi", json_schema=schema, max_new_tokens=9)
    assert cut.finish_reason == "length" and "JSON was cut after 9 tokens" in cut.error
    assert list(engine.stream("Hi", json_schema=schema, max_new_tokens=9))[-1].completion.error == cut.error
    assert engine.generate("Hi", json_schema={"const": 1}).error is None


def test_each_request_in_a_list_has_its_own_settings(engine):
    chat = [{"role": "user", "content": "Hi"}]
    bodies = [
        {"messages": chat, "max_tokens": 3, "temperature": 0},
        {"custom_id": "a", "params": {"messages": chat, "max_tokens": 5, "seed": 4}},
        {"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"maxOutputTokens": 5, "seed": 4}},
        {"messages": chat, "max_tokens": -1},
        "Hi",
    ]
    greedy, anthropic, gemini, bad, text = engine.generate(bodies, max_new_tokens=7, batch_size=2)
    assert greedy.token_ids == engine.generate(chat, max_new_tokens=3).token_ids and len(text.token_ids) == 7
    assert (
        anthropic.token_ids
        == gemini.token_ids
        == engine.generate(chat, max_new_tokens=5, do_sample=True, seed=4).token_ids
    )
    assert "max_tokens" in bad.error and engine.generate(bodies[0]).token_ids == greedy.token_ids


def test_the_default_length_narrows_a_batch_that_memory_cannot_hold(tiny_target, monkeypatch, caplog):
    engine = gaudi_spec.load(tiny_target)
    monkeypatch.setattr("gaudi_spec.host.memory.available_memory", lambda: engine.target.cache_bytes(2, 256))
    assert len(engine.generate(["Hi"] * 5, batch_size=5, chat=True, stop="e")) == 5
    assert "Memory holds 2 of the 5 rows" in caplog.text


def test_a_closed_engine_says_so(tiny_target):
    with gaudi_spec.load(tiny_target) as engine:
        engine.generate("Hi", max_new_tokens=1)
    with pytest.raises(GaudiSpecError, match="closed"):
        engine.generate("Hi")


def test_prompts_come_in_the_containers_that_people_have(engine):
    def ids(prompt, **more):
        answer = engine.generate(prompt, max_new_tokens=np.int64(3), **more)
        return [one.prompt_ids for one in answer] if isinstance(answer, list) else answer.prompt_ids

    expected = ids(["Hi", "Ho"])
    for prompts in (np.array(["Hi", "Ho"]), iter(["Hi", "Ho"]), torch.tensor(expected), map(np.array, expected)):
        assert ids(prompts, batch_size=np.int64(2)) == expected
    assert ids(torch.tensor(expected[0])) == ids(list(torch.tensor(expected[0]))) == expected[0]
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "Ho"}]
    assert ids([{"role": "user", "content": parts}]) == ids("Hi\nHo", chat=True)


def test_a_column_gives_prompts_and_a_whole_table_is_refused(engine):
    import pyarrow  # only the main environment has it

    table = pyarrow.table({"prompt": ["Hi", "Ho"]})
    answers = engine.generate(table["prompt"], max_new_tokens=1)
    assert [engine.tokenizer.decode(answer.prompt_ids) for answer in answers] == ["Hi", "Ho"]
    with pytest.raises(GaudiSpecError, match="Pass the column"):
        engine.generate(table)


def test_a_prompt_given_twice_is_sampled_twice(engine):
    settings = Settings(max_new_tokens=12, do_sample=True, seed=1, ignore_eos=True)
    first, _, second = engine.generate(["Hi", "Ho", "Hi"], settings, batch_size=3)
    assert engine.generate("Hi", settings).token_ids == first.token_ids != second.token_ids


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.generate("Hi", max_tokens=3), "max_tokens is not a setting. Use max_new_tokens"),
        (lambda engine: engine.stream("Hi", temprature=3), "Use temperature"),
        (lambda engine: engine.generate("Hi", colour=3), "Choose from max_new_tokens"),
        (lambda engine: engine.generate("Hi", {"top_k": 3}), "must be a gaudi_spec.Settings, not dict"),
        (lambda engine: engine.generate("Hi", batch_size=1.5), "batch_size must be a whole number"),
        (lambda engine: engine.stream(["Hi", "Ho"]), "stream takes one prompt, not 2"),
        (lambda _: gaudi_spec.load("any", assistant_model="any"), "Use assistant"),
        (lambda _: gaudi_spec.load("any", use_hpu_graphs=True), r"GaudiOptions\(use_hpu_graphs="),
        (lambda _: gaudi_spec.load("any", gaudi={}), "must be a gaudi_spec.GaudiOptions, not dict"),
        (lambda _: gaudi_spec.load("any", trust_remote_code="false"), "must be True or False"),
        (lambda _: gaudi_spec.load(None), "a Hub name or a folder, not NoneType"),
        (lambda engine: gaudi_spec.load("any", engine), "use gaudi_spec.adapt"),
    ],
    ids=range(12),
)
def test_a_mistaken_call_is_told_the_way_out(engine, call, message):
    with pytest.raises(GaudiSpecError, match=message):
        call(engine)


def test_none_and_auto_leave_the_defaults(tiny_target):
    engine = gaudi_spec.load(tiny_target, quantize=None, device=None, threads=np.int64(1))
    assert engine.generate("Hi", max_new_tokens=1, num_assistant_tokens="auto").token_ids


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_removed_by_its_mask_and_named_without_one(tiny_target, side, caplog):
    engine = gaudi_spec.load(tiny_target)
    tokenizer, texts = engine.tokenizer, ["Hi there", "Ho"]
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    arguments._warn_once.cache_clear()
    assert [one.prompt_ids for one in engine.generate(batch, max_new_tokens=1)] == list(map(tokenizer.encode, texts))
    assert engine.generate(tokenizer("Ho"), max_new_tokens=1).prompt_ids == tokenizer.encode("Ho")
    assert not caplog.messages
    engine.generate(batch.input_ids, max_new_tokens=1)
    assert "look padded" in caplog.text


def test_sampling_settings_without_do_sample_are_named_once(engine, caplog):
    arguments._warn_once.cache_clear()
    for temperature in (0, 0.7, 0.7):
        engine.generate("Hi", max_new_tokens=1, temperature=temperature)
    assert caplog.messages == ["Decoding is greedy without do_sample=True, so it does not use temperature."]


def test_loading_leaves_the_garbage_collector_on():
    with pytest.raises(GaudiSpecError):
        gaudi_spec.load("./no/such/folder")
    assert gc.isenabled()
