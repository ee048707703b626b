import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import transformers

import gaudi_spec
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.loading import choose
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.models.checkpoint import fetch_weights
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.openvino import export as exports
from gaudi_spec.runners.openvino import exporter
from tests.support.slots import check_against
from tests.support.tiny import greedy_reference, tiny_model
from tests.support.wrappers import save, wrapper

pytestmark = pytest.mark.openvino_env


def left_in(cache):
    return [path.name for path in cache.iterdir() if path.suffix not in (".lock", ".source")]


@pytest.fixture
def stand_in(exported_target, tmp_path, monkeypatch):
    """Replace the exporter by a program that copies a finished export, notes the run, and then does as it is told."""

    def install(then=""):
        program = tmp_path / "stand_in.py"
        program.write_text(
            "import os, shutil, signal, sys, time\n"
            f"shutil.copytree({exported_target!r}, sys.argv[2], dirs_exist_ok=True)\n"
            f"print(os.getpid(), file=open({str(tmp_path / 'runs')!r}, 'a'), flush=True)\n{then}"
        )
        monkeypatch.setattr(exports, "_EXPORTER", program)
        return lambda: [int(pid) for pid in (tmp_path / "runs").read_text().split()]

    return install


def test_a_checkpoint_is_exported_once_and_quantized(tiny_target, cache, monkeypatch):
    engine = gaudi_spec.load(tiny_target, runner="openvino", quantize="int8", threads=1)
    assert engine.target.description.startswith("int8, CPU")
    check_against(tiny_model(), engine.target, random.Random(0), tolerance=0.25)
    (name,) = left_in(cache)
    monkeypatch.setattr(exports, "_EXPORTER", "gone.py")
    monkeypatch.setitem(sys.modules, "optimum", None)
    again = gaudi_spec.load(tiny_target, runner="openvino", quantize="int8", threads=1)
    by_folder = gaudi_spec.load(cache / name, threads=1)
    assert len({each.generate("The quick", max_new_tokens=8).text for each in (engine, again, by_folder)}) == 1


def test_a_full_precision_export_can_be_quantized_to_int4(exported_target, cache, monkeypatch):
    def in_process(checkpoint, options, quantize, output):
        exporter.write(checkpoint.path, output, quantize, exported=bool(checkpoint.exported_for))

    monkeypatch.setattr(exports, "export", in_process)
    engine = gaudi_spec.load(exported_target, "self", threads=1)
    assert engine.assistant.description.startswith("int4, CPU")
    assert engine.assistant.weight_bytes < engine.target.weight_bytes / 4
    answer = engine.generate("The quick", max_new_tokens=30, ignore_eos=True, num_assistant_tokens=3)
    assert answer.token_ids == greedy_reference(tiny_model(), answer.request.prompt_ids, 30)
    assert answer.accepted > 5


def test_a_model_in_memory_is_exported_from_its_own_weights(stand_in, tmp_path, cache):
    stand_in(f"shutil.copytree(sys.argv[1], {str(tmp_path / 'seen')!r})")
    model = tiny_model()
    runner = choose.from_model(model, LoadOptions(runner="openvino", device="cpu", threads=1))
    check_against(model, runner, random.Random(0))  # its files are gone by now
    assert type(model).from_pretrained(tmp_path / "seen").lm_head.weight.equal(model.lm_head.weight)


def test_a_wrapper_is_exported_as_its_language_model(stand_in, tmp_path, cache):
    stand_in(f"shutil.copytree(sys.argv[1], {str(tmp_path / 'seen')!r})")
    model = wrapper("llava")
    gaudi_spec.load(save(model, tmp_path / "llava"), runner="openvino", threads=1)
    seen = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "seen")
    assert greedy_reference(seen, [5, 6, 7], 4) == greedy_reference(model, [5, 6, 7], 4)


def test_changed_weights_and_other_precisions_get_their_own_export(tiny_target, stand_in, cache, tmp_path):
    runs, source = stand_in(), Path(shutil.copytree(tiny_target, tmp_path / "my [model]"))
    for quantize in ("none", "none", "int8"):
        gaudi_spec.load(source, runner="openvino", quantize=quantize, threads=1)
    assert len(runs()) == 2
    tiny_model(seed=5).save_pretrained(source)
    gaudi_spec.load(source, runner="openvino", threads=1)
    assert len(runs()) == len(left_in(cache)) == 3


@pytest.mark.parametrize(
    ("then", "message"),
    [
        ("sys.exit('OSError: No space left on device. More.')", "OSError: No space left on device. Check that"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "ended by signal 9, perhaps for lack of memory"),
    ],
)
def test_a_failed_export_leaves_nothing(tiny_target, stand_in, cache, then, message):
    stand_in(then)
    with pytest.raises(GaudiSpecError, match=message):
        gaudi_spec.load(tiny_target, runner="openvino")
    assert left_in(cache) == []


def test_ctrl_c_ends_the_exporter_and_leaves_nothing(tiny_target, stand_in, cache):
    runs = stand_in("time.sleep(0.2); os.kill(os.getppid(), signal.SIGINT); time.sleep(60)")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            gaudi_spec.load(tiny_target, runner="openvino")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert left_in(cache) == []
    assert not psutil.pid_exists(runs()[0])


def test_what_a_killed_run_left_is_not_taken_for_a_model(tiny_target, stand_in, cache):
    runs = stand_in("os.kill(os.getppid(), signal.SIGKILL)")
    prepared = prepare(tiny_target, None, LoadOptions(runner="openvino", threads=1))
    if not (child := os.fork()):
        try:
            exports.cached_export(fetch_weights(prepared.target, prepared.options), prepared.options, "none")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    (abandoned,) = left_in(cache)
    assert "partial" in abandoned
    stand_in()
    prepared.load()
    (whole,) = left_in(cache)
    assert "partial" not in whole
    assert len(runs()) == 2


def test_the_exporter_ends_with_the_process_that_started_it(tiny_target, tmp_path):
    command = [sys.executable, exporter.__file__, tiny_target, tmp_path / "out", "none"]
    assert subprocess.run(command, stdin=subprocess.DEVNULL, timeout=60, check=False).returncode == 1
    assert not (tmp_path / "out").exists()


def test_a_missing_exporter_is_named(tiny_target, cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "optimum", None)
    with pytest.raises(GaudiSpecError, match=r"needs optimum\. .* pip install .*\[openvino\]"):
        gaudi_spec.load(tiny_target, runner="openvino")


def test_a_cache_that_cannot_be_written_is_named(tiny_target, cache):
    cache.parents[1].write_text("a file")
    with pytest.raises(GaudiSpecError, match=r"Cannot store the export .* Set GAUDI_SPEC_CACHE"):
        gaudi_spec.load(tiny_target, runner="openvino")
