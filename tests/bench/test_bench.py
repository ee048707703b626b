import json
from itertools import pairwise

import pytest

from gaudi_spec import Settings, Statistics
from gaudi_spec.bench import energy, machine, plan, report
from gaudi_spec.bench.summary import Result, summarize
from gaudi_spec.bench.timing import Run
from gaudi_spec.bench.workload import Case, read_cases
from gaudi_spec.cli import main
from tests.support.tiny import VOCAB_SIZE, tiny_tokenizer
from tests.support.toy import ToyRunner, table, toy_engine


def run(ids, prefill, decoding, *counts, joules=None):
    return Run([ids], prefill, decoding, len(ids) - 1, Statistics(1, len(ids), *counts), joules)


def test_speed_is_total_tokens_over_total_decoding_time():
    results = [
        Result("a", {"plain": run([1] * 11, 9, 10, 10), "fast": run([1] * 11, 1, 2, 2, 10, 8, joules=22)}),
        Result("b", {"plain": run([1] * 31, 9, 30, 30), "fast": run([2] * 31, 3, 18, 18, 30, 12, joules=20)}),
    ]
    summary = summarize(results)
    assert list(summary) == ["fast", "plain"]
    total = summary["fast"]["all"]
    assert (total.tokens_per_second, total.speedup, total.acceptance, total.tokens_per_round) == (2, 2, 0.5, 2)
    assert (total.first_token_seconds, total.joules_per_token, total.identical, total.answers) == (2, 1, 1, 2)
    assert (total.seconds, total.time_ratio) == (24, 24 / 58)
    assert summary["fast"]["a"].speedup == 5
    assert 5 / 3 < total.speedup_low < total.speedup_high < 5
    assert "| fast  | 2.00     | 2.00x " in report.table(results)


@pytest.mark.parametrize("capacity", [8, 40, 256])
def test_steps_are_timed_within_the_step_contract(capacity, monkeypatch):
    runner, windows = ToyRunner(table(8)), []
    runner.reserve(1, capacity)
    step = runner._step
    monkeypatch.setattr(runner, "_step", lambda given: windows.extend(given) or step(given))
    assert list(machine.step_seconds(runner)) == [width for width in (1, 2, 3, 4, 6, 8, 16) if width <= capacity]
    assert all(one.start == 0 or last.kept <= one.start <= last.end for last, one in pairwise(windows))


def test_the_first_prompts_of_each_category_are_taken(tmp_path):
    rows = [
        {"Category": kind.upper() if n else kind, "turns": [f"{kind}{n}", "later"]} for kind in "xy" for n in range(3)
    ]
    (file := tmp_path / "rows.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    cases = read_cases(str(file), None, 2)
    assert [(case.category, case.prompt) for case in cases] == [("x", "x0"), ("x", "x1"), ("y", "y0"), ("y", "y1")]


def test_energy_counts_packages_once_and_survives_a_wrap(tmp_path, monkeypatch):
    monkeypatch.setattr(energy, "_POWERCAP", tmp_path)
    for zone, name in (("intel-rapl:0", "package-0"), ("intel-rapl:0:0", "core")):
        (tmp_path / zone).mkdir()
        for file, text in (("name", name), ("energy_uj", "9000000"), ("max_energy_range_uj", "10000000")):
            (tmp_path / zone / file).write_text(text)
    with energy.measuring_energy("cpu") as meter:
        for counter in tmp_path.glob("*/energy_uj"):
            counter.write_text("2000000")
    assert meter.joules == 3


def test_the_command_ranks_assistants_and_writes_its_files(tiny_target, tiny_assistant, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("gaudi_spec.runners.native.bandwidth._BYTES", 1 << 22)
    flags = ["--model", tiny_target, "--assistant_model", tiny_assistant, "--rivals", "self", "--prompt_lookup"]
    sizes = ["--max_new_tokens", "12", "--num_assistant_tokens", "3", "--ignore_eos"]
    assert main(["bench", *flags, *sizes, "--output_dir", str(tmp_path)]) == 0
    written = json.loads((tmp_path / "bench.json").read_text())
    assert written["summary"].keys() == {"plain", "lookup alone", f"with {tiny_assistant}", "with self"}
    assert all(rows["all"]["identical"] == 6 for rows in written["summary"].values())
    own, counts = written["summary"]["with self"]["all"], [one["runs"]["with self"] for one in written["runs"]]
    accepted, rounds = (sum(one[name] for one in counts) for name in ("accepted", "rounds"))
    assert own["tokens_per_round"] > 1 and sum(own["accepted_per_round"].values()) == pytest.approx(accepted / rounds)
    assert f"assistant {own['accepted_per_round']['assistant']:.2f}" in (tmp_path / "bench.md").read_text()
    assert " ".join(written["runs"][0]["runs"]["plain"]) == (
        "token_ids first_token_seconds decoding_seconds rounds drafted accepted joules decoded_tokens"
    )
    assert list(written["machine"]["step_seconds"]) == ["1", "2", "3", "4", "6", "8", "16"]
    assert written["machine"]["arithmetic_share"] > 0 and "register-only" in (tmp_path / "bench.md").read_text()
    assert (tmp_path / "bench.md").read_text() in capsys.readouterr().out
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_batch_reports_its_whole_time_over_plain(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr("gaudi_spec.runners.native.bandwidth._BYTES", 1 << 22)
    monkeypatch.setattr(report, "draw", lambda *_: None)
    sizes = ["--max_new_tokens", "12", "--ignore_eos", "--batch_size", "3", "--repeats", "2"]
    assert main(["bench", "--model", tiny_target, *sizes, "--output_dir", str(tmp_path)]) == 0
    written = json.loads((tmp_path / "bench.json").read_text())

    def seconds(name):
        return sum(
            one["runs"][name][key] for one in written["runs"] for key in ("first_token_seconds", "decoding_seconds")
        )

    assert written["summary"]["lookup alone"]["all"]["time_ratio"] == pytest.approx(
        seconds("lookup alone") / seconds("plain")
    )
    assert [one["runs"]["plain, one at a time"]["decoded_tokens"] for one in written["runs"]] == [3 * 11] * 4


def test_past_answers_are_raced_against_their_absence():
    toy = toy_engine(ToyRunner(table(VOCAB_SIZE)), tokenizer=tiny_tokenizer())
    settings = Settings(max_new_tokens=20, past_answers=True, num_assistant_tokens=4)
    batches = plan.make_batches([Case("a", "The fox")] * 2, toy.prompts, settings, chat=False, batch_size=1)
    _, again = plan.load_benchmark(toy, {}, batches).run(batches, 1, "cpu")
    assert (
        again.runs["lookup alone"].origins["lookup"]
        > 10
        > again.runs["lookup alone, no past answers"].origins["lookup"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--no-prompt_lookup"], "Nothing would draft"),
        (["--max_new_tokens", "1"], "Raise --max_new_tokens"),
        (["--max_context", "20"], "Prompt 1 (code)"),
        (["--runner", "stock"], "without drafts"),
    ],
)
def test_a_benchmark_that_cannot_work_is_refused(tiny_target, capsys, flags, message):
    assert main(["bench", "--model", tiny_target, *flags]) == 2
    assert message in capsys.readouterr().err
