"""The real commands, each in a new process that finds the stand-in as its Gaudi."""

import json
import signal
import subprocess
import sys

import pytest

from tests.cli.test_process import interrupted_on_a_terminal
from tests.gaudi.rig import ROOT, card_environment
from tests.support.tiny import tiny_checkpoint
from tests.web.rig import PATIENCE, Api, command, until

# Each of Intel's images, and what runs the model there. Tracing would take minutes, and has tests of its own.
IMAGES = [
    pytest.param({}, "HPU graphs, optimum-habana's class", marks=pytest.mark.gaudi_env, id="intel"),
    pytest.param({"upstream": True, "TORCHDYNAMO_DISABLE": "1"}, "torch.compile, transformers' class", id="upstream"),
]
DRAFTING = ["--use_hpu_graphs", "--prompt_lookup"]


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


@pytest.mark.gaudi_env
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


@pytest.mark.parametrize(("image", "path"), IMAGES)
def test_ctrl_c_keeps_the_text_so_far_though_the_bridge_would_exit(tmp_path, image, path):
    model = tiny_checkpoint(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=4096)
    flags = ["--model", model, "--prompt", "The fox", "--max_new_tokens", 2000, "--warmup", 0, "--output_dir", tmp_path]
    environment = card_environment(**image, PT_HPU_ERROR_HANDLER="1")  # as if torch had been imported before us
    _, log = interrupted_on_a_terminal(*flags, *DRAFTING, env=environment)
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert path in log and log.endswith("Interrupted.\n")
    assert results["interrupted"] and 0 < len(results["token_ids"][0]) < 2000


@pytest.mark.parametrize(("image", "path"), IMAGES)
def test_the_server_outlives_a_client_that_hangs_up_and_stops_on_ctrl_c(tmp_path, image, path):
    model, log = tiny_checkpoint(tmp_path / "model", num_hidden_layers=1), tmp_path / "log"
    line = ["serve", "--model", model, "--served_model_name", "tiny", "--batch_size", 1, "--max_context", 128]
    with command(log, *line, *DRAFTING, **card_environment(**image)) as (process, url):
        api = Api(url)
        expected = api.text(max_tokens=4).choices[0].text
        stream = api.text(max_tokens=100, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        stream.close()
        process.send_signal(signal.SIGPIPE)  # a write to that socket raises it only if it beats the event loop's read
        until(lambda: api.metric("sequences_running") == 0)
        assert api.text(max_tokens=4).choices[0].text == expected
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    assert path in log.read_text() and "Traceback" not in log.read_text()
