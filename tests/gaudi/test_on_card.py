"""The real commands, each in a new process that finds the stand-in as its Gaudi."""

import json
import subprocess
import sys

import pytest

from tests.gaudi.rig import ROOT, card_environment
from tests.support.tiny import tiny_checkpoint

pytestmark = pytest.mark.gaudi_env


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=card_environment(**environment),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr[-4000:]
    return done


def test_the_script_finds_the_card_sets_lazy_mode_in_time_and_writes_results(tmp_path):
    """With qwen2, since llama is the one family that optimum-habana also registers with the auto classes."""
    target, assistant = (tiny_checkpoint(tmp_path / str(noise), "qwen2", noise=noise) for noise in (0, 0.05))
    flags = ["--bf16", "--use_hpu_graphs", "--use_kv_cache", "--compare", "--warmup", 1, "--n_iterations", 1]
    pair = ["--model_name_or_path", target, "--assistant_model", assistant, "--num_assistant_tokens", 3]
    job = ["--prompt", "The quick brown fox", "--max_new_tokens", 16, "--output_dir", tmp_path]
    done = run("run_generation.py", *pair, *flags, *job)
    results = json.loads((tmp_path / "results.json").read_text())
    (ours,), (theirs,) = results["token_ids"], results["comparison"]["plain_token_ids"]
    assert (len(ours), ours[:4]) == (16, theirs[:4])  # bf16 may part them later, at a near-tie
    assert (results["runner"], results["speculation"]["accepted"] > 0) == ("torch", True)
    assert done.stderr.count("HPU graphs, optimum-habana's class") == 2
    for line in ("Number of HPU graphs", "Max memory allocated", "Graph compilation duration", "Energy"):
        assert line in done.stdout
