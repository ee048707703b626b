"""What only a real process shows: imports, signals and pipes."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.tiny import tiny_checkpoint

ROOT = Path(__file__).parents[2]
PATIENCE = 180  # seconds, for a loaded machine

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and pseudo-terminals")


@contextmanager
def started(*flags, **options):
    def hear_ctrl_c():  # a shell's background jobs inherit it as ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, ROOT / "run_generation.py", "--threads", "1", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=hear_ctrl_c, **options) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def interrupted_on_a_terminal(*flags, **options):
    """What the terminal shows and the log, of a run that gets Ctrl-C once its text is streaming."""
    screen, terminal = os.openpty()
    with started(*flags, stdout=terminal, **options) as process, open(screen, "rb", buffering=0) as reader:
        os.close(terminal)
        shown = b""
        while len(shown) < 200:
            shown += reader.read(100)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # Linux reports the hang-up this way
            while more := reader.read(4096):
                shown += more
        log = process.stderr.read().decode()
        assert process.wait() == -signal.SIGINT
    return shown, log


def test_help_and_bad_flags_import_no_torch():
    script = """
import sys
from gaudi_spec.cli import main
assert main(["generate", "--help"]) == 0
assert main(["generate", "--model", "m", "--prompt", ""]) == main(["generate", "--model", "m", "--top_p", "2"]) == 2
assert not {"torch", "transformers", "datasets"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True).returncode == 0


@posix
def test_closed_pipe_ends_quietly():
    script = """
import gaudi_spec.cli, gaudi_spec.cli.generate
gaudi_spec.cli.generate.run = lambda _: print("text" * 100_000)
gaudi_spec.cli.run_program(["generate", "--model", "m"])
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@posix
def test_ctrl_c_on_a_terminal_keeps_the_streamed_text(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", max_position_embeddings=60_000)
    flags = ["--model", model, "--prompt", "The fox", "--max_new_tokens", 50_000, "--output_dir", tmp_path]
    shown, log = interrupted_on_a_terminal(*flags)
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert log.endswith("Interrupted.\n") and "Traceback" not in log
    assert results["interrupted"] and 0 < len(results["token_ids"][0]) < 50_000
    assert b"output 1.1: The fox" in shown and results["output"][0][0].startswith("The fox")


@posix
def test_kill_9_then_resume_gives_the_whole_runs_results(generate, tiny_target, tiny_assistant, tmp_path):
    file, folder = tmp_path / "prompts.txt", tmp_path / "killed"
    file.write_text("".join(f"Prompt {number}: {'dog ' * 40}\n" for number in range(120)))
    flags = ["--model", tiny_target, "--assistant_model", tiny_assistant, "--prompt_file", file, "--batch_size", 3]
    flags += ["--do_sample", "--max_new_tokens", 12]
    journal = folder / "generations.jsonl"
    unread, full = os.pipe()
    if sys.platform == "linux":  # the run then stalls part-way, however late the signal comes
        import fcntl

        fcntl.fcntl(full, fcntl.F_SETPIPE_SZ, 4096)
    with started(*flags, "--output_dir", folder, stdout=full) as process:
        while not journal.exists() or journal.read_bytes().count(b"\n") < 4:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
    os.close(unread)
    os.close(full)
    assert process.returncode == -signal.SIGKILL and journal.read_bytes().count(b"\n") < 120

    resumed, whole = generate(*flags, "--resume", folder=folder), generate(*flags)
    assert [line["index"] for line in resumed.generations] == list(range(120))
    for key in ("input", "output", "token_ids"):
        assert resumed.results[key] == whole.results[key]


def test_a_native_run_leaves_the_slowest_imports_out(tiny_target):
    program = (
        "import sys; from gaudi_spec import cli; "
        "assert cli.main(['generate', '--model', sys.argv[1], '--runner', 'native', '--max_new_tokens', '1']) == 0; "
        "assert not sys.modules.keys() & {'torch._dynamo', 'transformers.generation.utils'}"
    )
    subprocess.run([sys.executable, "-c", program, tiny_target], check=True, capture_output=True)
