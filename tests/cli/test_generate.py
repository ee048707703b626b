import ast
import json
import re
import sys

import pytest
import torch
import transformers

from gaudi_spec.engine.engine import Engine
from gaudi_spec.host import launch
from gaudi_spec.jobs import run as running
from gaudi_spec.jobs.outcome import Outcome
from gaudi_spec.mixin.generate import AssistedGenerationMixin
from gaudi_spec.workloads import book
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model, tiny_tokenizer

PROMPTS = ["The quick brown fox", "A cheap drafter guesses several tokens", "Rejected\nslots"]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="module")
def expected(tokenizer):
    """transformers' own twelve greedy tokens for each prompt."""
    model = tiny_model()
    return [greedy_reference(model, tokenizer.encode(prompt), 12) for prompt in PROMPTS]


@pytest.fixture
def drafting(tiny_assistant):
    return ["--assistant_model", tiny_assistant, "--num_assistant_tokens", 3]


@pytest.fixture
def mixin_calls(monkeypatch):
    """The keyword arguments of each call of the mixin's `generate`."""
    calls, original = [], AssistedGenerationMixin.generate

    def spy(self, *args, **kwargs):
        calls.append(kwargs)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(AssistedGenerationMixin, "generate", spy)
    return calls


def stats(run):
    return dict(re.findall(r"^(\S.*?) += (.*)$", run.out[run.out.index("\nStats:\n") :], re.MULTILINE))


@pytest.mark.both_envs
def test_output_and_results_have_upstreams_layout(generate, drafting, tokenizer, expected):
    run = generate(*drafting, "--runner", "torch", "--batch_size", 2, "--token", "hf_secret", "--prompt", *PROMPTS)
    results = run.results
    outputs = [[prompt + tokenizer.decode(ids).rstrip("\ufffd")] for prompt, ids in zip(PROMPTS, expected, strict=True)]
    assert results["token_ids"] == expected
    assert (results["input"], results["output"]) == ([[prompt] for prompt in PROMPTS], outputs)
    assert (results["format_version"], results["runner"], results["errors"]) == (1, "torch", [])
    rounds, drafted, accepted = (results["speculation"][key] for key in ("rounds", "drafted", "accepted"))
    assert 0 < accepted < drafted and rounds < 3 * 11
    assert results["avg_e2e_latency"] == pytest.approx(
        results["avg_first_token_latency"] + 11 * results["avg_rest_token_latency"]
    )
    assert results["settings"].items() >= {"seed": 27, "device": "cpu", "batch_size": 2, "max_new_tokens": 12}.items()
    assert "hf_secret" not in run.out + run.err + json.dumps(results)

    shown = re.findall(r"^(input \d|output \d\.1): (.*)$", run.out, re.MULTILINE)
    assert run.out.startswith("\nInput/outputs:\ninput 1: ")
    assert [ast.literal_eval(text)[0] for _, text in shown[1::2]] == [output for (output,) in outputs]
    assert (
        stats(run).items()
        >= {
            "Throughput (including tokenization)": f"{results['throughput']:.3f} tokens/second",
            "Average rest token latency": f"{results['avg_rest_token_latency'] * 1000:.3f} ms",
            "Acceptance": f"{accepted / drafted:.1%} ({accepted} of {drafted} drafts)",
            "Tokens a round": f"{33 / rounds:.2f}",
        }.items()
    )


@pytest.mark.parametrize("runner", ["native", "torch", "stock"])
def test_prompts_are_decoded_inside_the_mixins_generate(generate, monkeypatch, mixin_calls, expected, runner):
    assert generate("--runner", runner, "--prompt", PROMPTS[0]).results["token_ids"] == expected[:1]
    assert len(mixin_calls) == 1
    monkeypatch.setattr(AssistedGenerationMixin, "generate", lambda *_, **__: None)
    results = generate("--runner", runner, "--prompt", PROMPTS[0]).results
    assert (results["runner"], results["token_ids"]) == (runner, [[]])  # no token comes by another way


def test_throughput_counts_only_the_tokens_produced(generate, tmp_path, expected, monkeypatch):
    end = expected[0][4]
    count = expected[0].index(end) + 1
    flags = ["--model", tiny_checkpoint(tmp_path / "model", eos_token_id=end), "--prompt", PROMPTS[0]]
    assert stats(generate(*flags))["Tokens past the end of text"].startswith(f"{12 - count} (")

    monkeypatch.setattr(Outcome, "throughput", property(lambda outcome: outcome.statistics.tokens / 2))
    run = generate(*flags, "--no-ignore_eos")
    assert run.results["token_ids"] == [expected[0][:count]]
    assert run.results["throughput"] == count / 2
    assert "Tokens past the end of text" not in stats(run)


def test_every_repeat_starts_clean(generate, drafting, monkeypatch):
    finished, original = [], Engine.run

    def spy(self, requests, **options):
        for token in original(self, requests, **options):
            finished.extend([token.completion] if token.finish_reason else [])
            yield token

    monkeypatch.setattr(Engine, "run", spy)
    run = generate(*drafting, "--no-prompt_lookup", "--warmup", 2, "--n_iterations", 3, "--prompt", PROMPTS[1])
    assert [completion.cached_tokens for completion in finished] == [0] * 5
    assert run.results["speculation"]["rounds"] == 3 * finished[0].rounds
    assert stats(run)["New tokens"] == "36" and run.out.count("output 1.1") == 1


def test_prompts_are_repeated_to_fill_the_batch(generate, expected):
    results = generate("--batch_size", 3, "--prompt", *PROMPTS[:2]).results
    assert results["token_ids"] == [expected[0], expected[1], expected[0]]
    assert len(generate("--batch_size", 2).results["input"]) == 2


def test_samples_are_distinct_and_repeat_with_their_seed(generate, drafting):
    flags = ["--do_sample", "--num_return_sequences", 3, "--prompt", *PROMPTS[:2]]
    run = generate(*flags)
    samples = run.results["token_ids"]
    assert len(set(map(tuple, samples))) == 6 and len(run.results["input"]) == 2
    assert re.findall(r"^output (\S+):", run.out, re.MULTILINE) == ["1.1", "1.2", "1.3", "2.1", "2.2", "2.3"]
    assert generate(*flags, *drafting, "--batch_size", 2).results["token_ids"] == samples
    assert generate(*flags, "--seed", 1).results["token_ids"] != samples


@pytest.mark.parametrize("flag", ["--temperature=0", "--top_k=1", "--top_p=0.0001", "--min_p=1"])
def test_sampling_flags_take_effect(generate, expected, flag):
    assert generate("--do_sample", flag, "--prompt", PROMPTS[0]).results["token_ids"] == expected[:1]


def test_bad_words_and_stop_strings(generate, tokenizer, expected):
    token = next(token for token in expected[0] if re.fullmatch(" ?[a-zA-Z]+", tokenizer.decode([token])))
    word = tokenizer.decode([token]).strip()
    assert token not in generate("--prompt", PROMPTS[0], "--bad_words", word).results["token_ids"][0]
    whole = tokenizer.decode(expected[0], skip_special_tokens=True)
    results = generate("--prompt", PROMPTS[0], "--stop", word).results
    assert results["output"] == [[PROMPTS[0] + whole[: whole.index(word)]]]


def test_prompt_lengths(generate, tokenizer):
    def as_read(*flags):
        results = generate("--max_new_tokens", 1, "--prompt", PROMPTS[1] * 50, *flags).results
        return results["output"][0][0].removesuffix(tokenizer.decode(results["token_ids"][0]))

    ids = tokenizer.encode(PROMPTS[1])
    assert as_read("--max_input_tokens", 3) == tokenizer.decode(ids[:3])
    assert as_read("--max_input_tokens", 3, "--simulate_dyn_prompt", 5, 2) == tokenizer.decode(ids[:3] + ids[2:3] * 2)
    chat = as_read("--max_input_tokens", 40, "--system_prompt", "Be brief")
    assert re.fullmatch(r"<system>Be brief\n<user>A.*\n<assistant>", chat)


def test_full_context_ends_the_answer_with_a_warning(generate, tokenizer):
    run = generate("--prompt", PROMPTS[0], "--max_context", len(tokenizer.encode(PROMPTS[0])) + 5)
    assert len(run.results["token_ids"][0]) == 5
    assert "The context was full for 1" in run.err


def test_unneeded_flags_are_named_and_change_nothing(generate, expected):
    flags = ["--use_kv_cache", "--use_hpu_graphs", "--trim_logits", "--input_embeds", "--bf16", "--top_p=0.1"]
    flags += ["--column_name=x", "--assistant_quantize=int8", "--num_assistant_tokens=2", "--profiling_record_shapes"]
    run = generate(*flags, "--prompt", PROMPTS[0])
    assert run.results["token_ids"] == expected[:1]
    lines = "\n".join(line.rpartition(": ")[2] for line in run.err.splitlines() if line.startswith("Not needed"))
    assert sorted(re.findall(r"--\w+", lines)) == sorted(flag.partition("=")[0] for flag in flags)


def test_compare_shows_both_texts_and_times(generate, drafting, mixin_calls, expected):
    run = generate(*drafting, "--compare", "--n_iterations", 2, "--prompt", PROMPTS[0])
    comparison = run.results["comparison"]
    assert [call["settings"].num_assistant_tokens for call in mixin_calls] == [3, 0, 3, 0]
    assert comparison["identical"] and comparison["plain_token_ids"] == expected[:1]
    assert comparison["speedup"] == pytest.approx(comparison["plain_seconds"] / comparison["seconds"])
    assert f"output 1.1: {PROMPTS[0]}" in run.out and f"plain 1.1: {PROMPTS[0]}" in run.out
    assert stats(run)["Identical"] == "yes" and stats(run)["Speed-up"].startswith(f"{comparison['speedup']:.2f}x")


def test_compare_finds_a_planted_difference_and_its_margin(generate, drafting, monkeypatch, tokenizer, expected):
    token = expected[0][5]
    position = expected[0].index(token)
    plain = running.without_drafts
    monkeypatch.setattr(
        running, "without_drafts", lambda old: plain(type(old)(**vars(old) | {"bad_words_ids": [[token]]}))
    )
    run = generate(*drafting, "--compare", "--prompt", PROMPTS[0])
    difference = run.results["comparison"]["first_difference"]
    context = torch.tensor([tokenizer.encode(PROMPTS[0]) + expected[0][:position]])
    best, second = tiny_model()(context).logits[0, -1].topk(2).values.tolist()
    assert (difference["position"], difference["margin"]) == (position, pytest.approx(best - second, abs=1e-3))
    assert stats(run)["Identical"] == "no" and f"new token {position + 1} of" in stats(run)["First difference"]


SEARCHES = {
    "--num_beams 3 --num_return_sequences 2": {"num_beams": 3, "num_return_sequences": 2},
    "--penalty_alpha 0.6 --top_k 4": {"penalty_alpha": 0.6, "top_k": 4},
    "--num_beams 3 --force_words fox": {"num_beams": 3, "force_words_ids": [tiny_tokenizer().encode(" fox")]},
}


@pytest.mark.both_envs
@pytest.mark.parametrize("flags", SEARCHES)
def test_searches_go_to_the_mixins_parent(generate, tokenizer, mixin_calls, flags):
    run = generate(*flags.split(), "--no-ignore_eos", "--prompt", *PROMPTS[:2])
    if "num_return_sequences" not in flags and not transformers.__version__.startswith("4."):
        assert "transformers 4.55" in run.error
        return
    reference = []
    for ids in map(tokenizer.encode, PROMPTS[:2]):
        found = tiny_model().generate(torch.tensor([ids]), max_new_tokens=12, **SEARCHES[flags])
        reference += found[:, len(ids) :].tolist()
    assert (run.results["runner"], run.results["token_ids"]) == ("stock", reference)
    assert any(call.items() >= SEARCHES[flags].items() for call in mixin_calls)


def test_a_repeated_prompt_gets_the_best_beam_each_time(generate):
    first, *others = generate("--num_beams", 2, "--batch_size", 3, "--prompt", PROMPTS[0]).results["token_ids"]
    assert others == [first, first]


def test_terminal_gets_hints_and_harmless_text(generate, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True, raising=False)
    run = generate("--prompt", "\x1b[2Jclear\x9b")
    assert "output 1.1: \\x1b[2Jclear\\x9b" in run.out
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", run.out)
    assert re.search(r"^Hint: .*--use_chat_template.*--quantize int8", run.err, re.MULTILINE)


def test_advice_is_passed_on(generate, drafting, monkeypatch):
    monkeypatch.setattr(Engine, "advice", lambda _: "The assistant is too slow.")
    assert generate(*drafting, "--prompt", "a").err.endswith("Warning: The assistant is too slow.\n")


def test_device_statistics_and_energy_are_shown(generate, monkeypatch):
    class Meter(running.EnergyMeter):
        joules = property(lambda _: 6.0, lambda *_: None)

    device = {"graphs": 7, "memory_allocated_gb": 1.5, "max_memory_allocated_gb": 2, "total_memory_available_gb": 94.6}
    monkeypatch.setattr(running, "EnergyMeter", Meter)
    monkeypatch.setattr("gaudi_spec.jobs.execute.device_statistics", lambda _: device)
    run = generate("--prompt", "a", "--n_iterations", 2)
    shown = {"Number of HPU graphs": "7", "Max memory allocated": "2.00 GB", "Energy a token": "0.500 J"}
    assert stats(run).items() >= shown.items() and run.results["joules_per_token"] == 0.5


def test_book_source_gives_a_prompt_of_the_asked_length(generate, tokenizer, tmp_path, monkeypatch):
    source = tmp_path / "book.txt"
    source.write_text("The quick brown fox\n" * 100)
    monkeypatch.setattr(book, "BOOK_URL", source.as_uri())
    monkeypatch.setattr(book, "cache_dir", lambda: tmp_path)
    ids = tokenizer.encode("The quick brown fox " * 100)[:50]
    results = generate("--book_source", "--max_input_tokens", 50).results
    assert results["token_ids"] == [greedy_reference(tiny_model(), ids, 12)]


def test_profiling_flags_leave_a_trace(generate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert generate("--runner", "torch", "--profiling_warmup_steps", 1, "--profiling_steps", 2).code == 0
    (trace,) = tmp_path.glob("hpu_profile/generate/*.json")
    assert "aten::" in trace.read_text()


def test_other_ranks_only_follow(generate, monkeypatch):
    followed = []
    monkeypatch.setattr(launch, "is_leader", lambda: False)
    monkeypatch.setattr(Engine, "follow", lambda engine: followed.append(engine), raising=False)
    run = generate("--use_kv_cache", "--prompt_file", "not-on-this-machine.txt")
    assert (run.code, run.out, len(followed), run.folder.exists()) == (0, "", 1, False)
    assert "Not needed" not in run.err and "Not needed" in generate("--use_kv_cache", "--verbose_workers").err
