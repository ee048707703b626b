"""Recognising an export, and choosing its device. Unmarked tests need no OpenVINO."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gaudi_spec
from gaudi_spec.errors import GaudiSpecError, InputError
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.models.checkpoint import open_checkpoint
from gaudi_spec.options import LoadOptions
from tests.support.tiny import greedy_reference, tiny_model, tiny_tokenizer

with_openvino = pytest.mark.openvino_env


@pytest.fixture
def looks_exported(tiny_target, tmp_path):
    folder = Path(shutil.copytree(tiny_target, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")))
    (folder / "openvino_model.xml").touch()
    return str(folder)


def test_without_openvino_the_extra_is_named(looks_exported, tiny_target, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    for model, runner in ((looks_exported, "auto"), (tiny_target, "openvino")):
        with pytest.raises(GaudiSpecError, match=r"pip install .*\[openvino\]"):
            prepare(model, None, LoadOptions(runner=runner))


@pytest.mark.parametrize("options", [{"runner": "native"}, {"runner": "stock"}, {"peft_model": "adapter"}])
def test_what_needs_the_original_model_is_refused(looks_exported, options):
    with pytest.raises(InputError, match=r"was exported for openvino, and .* needs the original model"):
        prepare(looks_exported, None, LoadOptions(**options))


def test_original_weights_beside_an_export_win_unless_openvino_is_asked_for(looks_exported, tiny_target):
    shutil.copy(Path(tiny_target, "model.safetensors"), looks_exported)
    assert open_checkpoint(looks_exported, LoadOptions()).exported_for is None
    assert open_checkpoint(looks_exported, LoadOptions(runner="openvino")).exported_for == "openvino"


def test_a_device_chooses_the_runner():
    assert LoadOptions(openvino_device="gpu.1").runner == "openvino"
    with pytest.raises(InputError, match="does not go with runner native"):
        LoadOptions(openvino_device="GPU", runner="native")
    with pytest.raises(InputError, match="must be CPU, GPU"):
        LoadOptions(openvino_device="cuda")


@with_openvino
@pytest.mark.parametrize(
    ("present", "asked", "chosen"),
    [
        (["CPU", "NPU"], "auto", "CPU"),
        (["CPU", "NPU"], "npu", "NPU"),
        (["CPU", "GPU"], None, "CPU"),
        (["CPU", "GPU.0", "GPU.1"], "GPU", "GPU.0"),
        (["CPU", "GPU.0", "GPU.1"], "AUTO", "GPU.1"),
        (["CPU", "GPU.0", "GPU.1"], "GPU.2", None),
        (["CPU"], "NPU", None),
    ],
)
def test_the_device_is_one_of_those_present(present, asked, chosen, tiny_target, monkeypatch):
    from gaudi_spec.runners.openvino import devices

    class Core:
        available_devices = present

        def get_property(self, device, name):
            kinds = devices.ov.properties.device.Type
            return kinds.DISCRETE if device == "GPU.1" else kinds.INTEGRATED

    monkeypatch.setattr(devices, "core", Core)
    if chosen:
        assert devices.resolve_device(asked) == chosen
    else:
        with pytest.raises(InputError, match=f"finds no {asked} here. .* one of {', '.join(present)} or AUTO"):
            prepare(tiny_target, None, LoadOptions(openvino_device=asked))


@with_openvino
@pytest.mark.parametrize("file", ["openvino_model.xml", "openvino_model.bin"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_export_is_named(spare_export, file, share):
    os.truncate(spare_export / file, int((spare_export / file).stat().st_size * share))
    with pytest.raises(InputError, match="truncated or damaged") as caught:
        gaudi_spec.load(spare_export)
    assert "\n" not in str(caught.value)


@with_openvino
def test_an_export_without_its_weights_is_named(spare_export):
    (spare_export / "openvino_model.bin").unlink()
    with pytest.raises(InputError, match=r"lacks openvino_model\.bin"):
        gaudi_spec.load(spare_export)


@with_openvino
def test_an_export_without_a_cache_is_refused(exported_target, spare_export):
    import openvino as ov
    from openvino._offline_transformations import stateful_to_stateless_transformation

    model = ov.Core().read_model(Path(exported_target, "openvino_model.xml"))
    stateful_to_stateless_transformation(model)
    ov.save_model(model, spare_export / "openvino_model.xml")
    with pytest.raises(InputError, match="without --disable-stateful"):
        gaudi_spec.load(spare_export)


@with_openvino
def test_a_recurrent_state_is_refused(spare_export):
    graph = spare_export / "openvino_model.xml"
    graph.write_text(graph.read_text().replace("past_key_values.1.key", "cache_params.past.conv.1"))
    with pytest.raises(InputError, match="recurrent state"):
        gaudi_spec.load(spare_export)


@with_openvino
def test_a_quantized_export_is_not_quantized_again(exported_assistant):
    assert gaudi_spec.load(exported_assistant, quantize="int8", threads=1).target.description.startswith("int8")
    with pytest.raises(InputError, match="exported as int8, and cannot be quantized again to int4"):
        gaudi_spec.load(exported_assistant, quantize="int4")


@with_openvino
def test_the_command_line_runs_an_export_with_openvino_alone_and_no_telemetry(exported_target, tmp_path):
    program = (
        "import sys; sys.modules.update(optimum=None, nncf=None)\n"
        "from gaudi_spec.cli import main\n"
        "status = main(sys.argv[1:])\n"
        "import openvino_telemetry; assert openvino_telemetry.Telemetry().opted_out_by_env()\n"
        "assert not openvino_telemetry.Telemetry().consent; sys.exit(status)"
    )
    flags = ["--model", exported_target, "--prompt", "The quick", "--max_new_tokens", "6", "--output_dir", tmp_path]
    # CI keeps the libraries silent even if the package should fail to.
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name} | {"CI": "true"}
    command = [sys.executable, "-c", program, "generate", *flags, "--warmup", "0", "--n_iterations", "1"]
    root = Path(gaudi_spec.__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    results, tokenizer = json.loads((tmp_path / "results.json").read_text()), tiny_tokenizer()
    assert results["runner"] == "openvino"
    expected = tokenizer.decode(greedy_reference(tiny_model(), tokenizer.encode("The quick"), 6))
    assert results["output"] == [[f"The quick{expected}"]]
