"""`bench record`, and `bench gaudi`, which replays what that wrote."""

import re

import pytest

from gaudi_spec.bench.measurements import read_measurements
from gaudi_spec.cli import bench_gaudi, bench_record, main


@pytest.mark.parametrize("sampling", [[], ["--top_p", "0.9"]], ids=["greedy", "sampled"])
def test_a_model_is_its_own_first_choice_and_a_record_is_never_replaced(tiny_target, tmp_path, monkeypatch, sampling):
    monkeypatch.setattr(bench_record, "_NEW_TOKENS", 4)
    path = str(tmp_path / "pair.json")
    line = ["bench", "record", "--model", tiny_target, "--assistant_model", tiny_target, "--record", path, *sampling]
    assert main(line) == 0
    record = read_measurements(path)["record"]
    assert (set(record["ranks"]), record["sampled"]) == ({0}, bool(sampling))
    assert main(line) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cases", "8b"], "needs a --record"),
        (["--cases", "lookup"], "needs --model"),
        (["--cases", "clock", "--model", "gpt2"], "only the case lookup"),
        (["--assumed", "nan"], "from 0 to 100"),
        ([], "in a checkout"),
    ],
)
def test_a_projection_that_cannot_run_says_why(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bench_gaudi, "_CHECKOUT", tmp_path)
    assert main(["bench", "gaudi", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gaudi_env
def test_a_block_drafter_is_projected_at_its_published_tokens_a_round(capfd):
    assert main(["bench", "gaudi", "--cases", "dflash"]) == 0
    out = capfd.readouterr().out
    assert "Projected, not measured" in out
    assert float(re.search(r"([\d.]+) tokens a row", out)[1]) == pytest.approx(4.3, rel=0.1)
