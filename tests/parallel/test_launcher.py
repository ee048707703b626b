"""run_generation.py under DeepSpeed's own launcher."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import gaudi_spec
from tests.parallel.ranks import free_port, shared_memory
from tests.support.tiny import tiny_checkpoint

pytestmark = pytest.mark.gaudi_env

ROOT = Path(__file__).parents[2]
PROMPTS = ["The quick brown fox", "A cheap drafter guesses", "Rejected"]


@contextmanager
def launched(launcher_flags, *arguments):
    command = [
        Path(sys.executable).parent / "deepspeed",
        "--num_gpus",
        2,
        "--master_port",
        free_port(),
        *launcher_flags,
    ]
    command += ["run_generation.py", "--device", "cpu", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_one_copy_of_the_output_and_of_the_results(tmp_path, tiny_target, tiny_assistant):
    models = ["--model_name_or_path", tiny_target, "--assistant_model", tiny_assistant]
    job = ["--prompt", *PROMPTS, "--batch_size", 2, "--max_new_tokens", 20, "--output_dir", tmp_path, "--compare"]
    with launched([], *models, *job, "--deepspeed_config", "ds_configs/cpu_2_fp32.json") as process:
        engine = gaudi_spec.load(tiny_target, device="cpu", runner="torch")
        expected = [one.token_ids for one in engine.generate(PROMPTS, max_new_tokens=20, ignore_eos=True)]
        output, log = process.communicate(timeout=300)
    assert process.returncode == 0, log
    assert [output.count(line) for line in ("Input/outputs:", "Stats:")] == [1, 1]
    assert log.count("sharded over 2 ranks") == 1
    assert os.listdir(tmp_path) == ["results.json"]
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["runner"], results["token_ids"]) == ("torch", expected)


def test_ctrl_c_keeps_the_text_and_leaves_nothing_behind(tmp_path):
    target, before = tiny_checkpoint(tmp_path, max_position_embeddings=65536), shared_memory()
    as_gaudi_spawn = ["--num_nodes", 1, "--no_local_rank"]
    with launched(
        as_gaudi_spawn, "--model_name_or_path", target, "--prompt", "The", "--max_new_tokens", 60000
    ) as process:
        assert any("sharded over 2 ranks" in line for line in process.stderr)
        time.sleep(2)
        processes = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        output, log = process.communicate(timeout=30)  # the pipes close when the last rank has gone
        _, alive = psutil.wait_procs(processes, timeout=1)
        assert len(processes) >= 3
        assert not [one for one in alive if one.status() != psutil.STATUS_ZOMBIE]
    assert process.returncode != 0
    assert output.count("output 1.1:") == 1
    assert "Interrupted" in log
    assert not [name for name in shared_memory() - before if "deepspeed" in name]
