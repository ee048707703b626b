"""The owner's one command, and the projection that its report refits."""

import json
import shutil
import time
from dataclasses import asdict

import pytest
from habana_frameworks.clock import Prices, clock, prices
from habana_frameworks.graph import Graph

from gaudi_spec.bench import trial
from gaudi_spec.bench.measurements import read_measurements
from gaudi_spec.bench.ranks import CHOICES, record_ranks
from gaudi_spec.cli import main
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.gaudi import timings
from tests.gaudi import pricing
from tests.gaudi.on_card.models import PROMPTS, load
from tests.gaudi.refit import refit

pytestmark = [pytest.mark.gaudi_env, pytest.mark.usefixtures("no_warm_up")]


def test_the_doctor_tries_the_card_and_its_report_holds_nothing_private(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(trial, "BUILT_IN", trial.BUILT_IN[3:5])
    monkeypatch.setattr(trial, "_REPEATS", 1)
    monkeypatch.setattr(timings, "_REPEATS", 1)
    target = shutil.copytree(checkpoint("llama")[0], tmp_path / "target")
    (target / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 1.1}')
    pair = ["--model_name_or_path", str(target), "--assistant_model", checkpoint("llama", 0.05)[0]]
    assert main(["doctor", *pair, "--max_new_tokens", "3"]) == 0
    report = (tmp_path / "gaudi-spec-report.txt").read_text()
    for part in ("HL-225", "1.21.2", "optimum-habana's class; logits differ", "J a token", "LAZY_MODE=1", "64: "):
        assert part in report
    assert report.count("Plain's tokens") == 8  # optimum-habana's in two races, and both ways of drafting in three
    assert "hf_secret" not in report and tmp_path.parent.name not in report
    measured = read_measurements("gaudi-spec-report.txt")
    assert (len(measured["speedups"]), len(measured["record"]["ranks"])) == (3, 6)
    assert refit(measured["timings"]).keys() < asdict(prices).keys()

    monkeypatch.setattr(Graph, "replay", lambda graph, inputs: graph.outputs)
    monkeypatch.setattr(trial._Race, "findings", lambda _: 1 / 0)
    assert main(["doctor", *pair[:2], "--max_new_tokens", "2"]) == 1
    report = (tmp_path / "gaudi-spec-report.txt").read_text()
    assert "SELF-CHECK FAILED for the target in" in report and 'File "gaudi_spec/bench/trial.py"' in report
    assert tmp_path.parent.name not in report


@pytest.mark.parametrize("sampling", [{}, trial._SAMPLING], ids=["greedy", "sampled"])
def test_answers_may_part_only_at_a_near_tie(checkpoint, monkeypatch, sampling):
    engine = load(checkpoint("llama")[0])
    request = engine.prompts.request(PROMPTS[0], Settings(2, ignore_eos=True, num_assistant_tokens=0, **sampling))
    *_, last = engine.run([request])
    answer = last.completion.token_ids
    (logits,) = trial.logits_along(engine.target, PROMPTS[0] + answer, len(PROMPTS[0]) + 1)
    ids, scores = trial.race_at(request, len(PROMPTS[0]) + 1, logits)
    first, second = ids[(-scores).argsort()[:2]]
    assert first == answer[1]
    parts_at_a_tie = trial._Race(engine, None, [request], 1)._parts_at_a_tie
    assert not parts_at_a_tie(request, answer, [answer[0], logits.argmin()])
    assert not parts_at_a_tie(request, answer, answer[:1])
    monkeypatch.setitem(trial.TOLERANCES, "float32", 2)
    assert parts_at_a_tie(request, answer, [answer[0], second])


def test_timings_on_a_card_with_other_prices_give_those_prices_back(checkpoint, tmp_path, monkeypatch):
    planted = {"bandwidth": 1.5e12, "head_bandwidth": 1.42e12, "layer": 80e-6, "unhidden": 0.5, "top_k_element": 2e-9}
    fp8 = {name: getattr(prices, name) * 1.5e12 / prices.bandwidth for name in ("fp8_bandwidth", "fp8_head_bandwidth")}
    for name, value in (planted | fp8).items():
        monkeypatch.setattr(prices, name, value)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.card_busy)  # which no busy machine disturbs
    monkeypatch.setattr(timings, "_REPEATS", 1)
    names = {"target": "Llama-3-8B", "assistant": pricing.ASSISTANT}
    with pricing.Pricing().applied():
        engine = load(*(pricing.save_model(tmp_path / name, name) for name in names.values()))
        engine.reserve(1, 128)
        timed = json.loads(json.dumps(timings.time_card(engine.target, engine.assistant)))
    for role, size in ((role, pricing.SIZES[name]) for role, name in names.items()):
        timed[role] |= {"layers": size.layers, "bytes": size.bytes_a_card, "weights": size.bytes_a_card / 2}
    timed["assistant"]["bytes"] -= size.hidden * (2 * size.layers * size.feed_forward + size.vocabulary)  # in FP8
    for one in timed["top_k"]:
        one["elements"] *= size.vocabulary / pricing.VOCABULARY
    fitted = refit(timed)
    assert {name: fitted[name] for name in planted} == pytest.approx(planted, rel=0.1)
    assert fitted["ranking"] == pytest.approx(Prices().ranking)


def test_a_scripted_assistant_has_the_right_token_at_its_recorded_rank(checkpoint, tmp_path):
    ranks = [at % (CHOICES + 1) for at in range(len(pricing.CYCLE))]
    shares = [0.4, 0.2, 0.1, 0.08, 0.06, 0.04, 0.02, 0.02]
    with pricing.Pricing().applied() as priced:
        priced.follow({"ranks": ranks, "shares": [shares] * len(ranks)})
        engine = load(*(pricing.save_model(tmp_path / name, name) for name in ("Llama-3-8B", pricing.ASSISTANT)))
        answer = engine.generate(pricing.CYCLE[:20], max_new_tokens=18, do_sample=False, num_assistant_tokens=0)
        record = record_ranks(engine.assistant, [answer])
    assert record["ranks"] == ranks[20:38]
    assert record["shares"][0] == pytest.approx(shares, rel=0.02)
