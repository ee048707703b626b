"""Finding a Gaudi, the environment, the flags, the meter, the doctor and the scripts. None of it needs the bridge."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from gaudi_spec.cli import main
from gaudi_spec.errors import GaudiSpecError, InputError
from gaudi_spec.gaudi import detect, statistics
from gaudi_spec.gaudi.flags import unneeded_flags
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.host.profiler import FOLDER, Profiler
from gaudi_spec.options import LoadOptions
from tests.gaudi.rig import ROOT, STANDIN

pytestmark = pytest.mark.skipif(os.name != "posix", reason="hl-smi and the scripts are shell scripts")


@pytest.fixture
def machine(monkeypatch):
    """One card and the right packages. Returns their versions, to be changed."""
    versions = {"habana-torch-plugin": "1.24.0.1007", "optimum-habana": "1.21.2", "transformers": "4.55.4"}
    monkeypatch.setattr(detect, "installed", versions.get)
    detect.card_count.cache_clear()
    with mock.patch.dict(os.environ, PATH=f"{STANDIN / 'bin'}{os.pathsep}{os.environ['PATH']}"):
        yield versions
    detect.card_count.cache_clear()


def options(torch_compile=False, **gaudi):
    return LoadOptions(torch_compile=torch_compile, gaudi=GaudiOptions(**gaudi))


@pytest.mark.skipif(detect.card_count() > 0, reason="this machine has a Gaudi")
def test_without_a_gaudi_auto_is_the_cpu_and_hpu_is_one_message(capsys):
    assert detect.prepare_environment(LoadOptions()) == "cpu"
    assert main(["--model_name_or_path", "any", "--device", "hpu"], command="generate") == 1
    assert "No Gaudi was found" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("package", "version", "message"),
    [
        ("habana-torch-plugin", "1.19.2.32", r"1\.19\.2\.32 is installed.*made for 1\.24"),
        ("habana-torch-plugin", None, "lacks Intel's PyTorch bridge"),
        ("optimum-habana", None, "needs optimum-habana 1.21"),
        ("transformers", "5.27.1", "needs transformers 4.55"),
    ],
)
def test_the_wrong_software_is_named_and_not_passed_over_for_the_cpu(machine, package, version, message):
    machine[package] = version
    with pytest.raises(GaudiSpecError, match=message):
        detect.prepare_environment(LoadOptions())
    assert detect.prepare_environment(LoadOptions(device="cpu")) == "cpu"
    if version:
        os.environ[detect.OVERRIDE] = "1"
        assert detect.prepare_environment(LoadOptions()) == "hpu"


@pytest.mark.parametrize(("torch_compile", "mode"), [(False, "1"), (True, "0")])
def test_the_mode_follows_the_flags(machine, torch_compile, mode):
    detect.prepare_environment(options(torch_compile, use_hpu_graphs=True))
    assert os.environ["PT_HPU_LAZY_MODE"] == mode


def test_weight_sharing_is_off_in_plain_bf16_too(machine):
    detect.prepare_environment(LoadOptions(bf16=True))
    assert (os.environ["PT_HPU_WEIGHT_SHARING"], os.environ["EXPERIMENTAL_WEIGHT_SHARING"]) == ("0", "FALSE")


def test_the_users_settings_win_and_a_conflict_is_explained(machine):
    os.environ.update(PT_HPU_LAZY_MODE="0", PT_HPU_WEIGHT_SHARING="1", LOCAL_RANK="0", WORLD_SIZE="8")
    detect.prepare_environment(options(quant_config=str(ROOT / "quantization_config/unit_scale_quant.json")))
    names = ("PT_HPU_LAZY_MODE", "PT_HPU_WEIGHT_SHARING", "PT_HPU_ENABLE_LAZY_COLLECTIVES")
    assert [os.environ[name] for name in names] == ["0", "1", "true"]
    with pytest.raises(GaudiSpecError, match="needs lazy mode"):
        detect.prepare_environment(options(use_hpu_graphs=True))
    os.environ["PT_HPU_LAZY_MODE"] = "1"
    with pytest.raises(GaudiSpecError, match="needs eager mode"):
        detect.prepare_environment(options(torch_compile=True))


@pytest.mark.parametrize(
    ("text", "message"), [("{", "Cannot read"), ("[]", "mode"), ('{"mode": "measure"}', "capitals")]
)
def test_a_bad_quant_config_is_refused_before_any_weights(machine, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=message):
        detect.prepare_environment(options(quant_config=str(tmp_path / "config.json")))


@pytest.mark.parametrize("gaudi", [{"quant_config": "fp8.json"}, {"quantize_with_bnb": True}])
def test_gaudis_quantization_is_refused_on_a_cpu(gaudi):
    with pytest.raises(InputError, match="--quantize int8"):
        detect.resolve_device(LoadOptions(device="cpu", gaudi=GaudiOptions(**gaudi)))


def test_a_flag_without_effect_is_named_with_the_reason():
    given = options(use_hpu_graphs=True, trim_logits=True, regional_compile=True)
    assert unneeded_flags(given, "hpu", "stock") == ["Not needed, since --torch_compile is off: --regional_compile."]
    assert "--trim_logits" in unneeded_flags(given, "hpu", "torch")[0]
    assert "--use_hpu_graphs, --trim_logits, --regional_compile" in unneeded_flags(given, "cpu", "native")[0]


def test_energy_is_power_times_time_and_only_for_cards_known_to_be_ours(machine, monkeypatch):
    def joules():
        monkeypatch.setattr(statistics, "time", mock.Mock(perf_counter=mock.Mock(side_effect=[10.0, *[12.0] * 99])))
        with statistics.EnergyMeter("hpu") as meter:
            pass
        return meter.joules

    assert joules() == 2 * 250
    monkeypatch.setattr(statistics, "card_count", lambda: 2)
    monkeypatch.setattr(statistics, "hl_smi", lambda *_: [["0", "100"], ["1", "300"]])
    assert joules() is None
    os.environ["HABANA_VISIBLE_MODULES"] = "1"
    assert joules() == 2 * 300


def test_the_profiler_traces_the_steps_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Profiler(GaudiOptions(profiling_warmup_steps=1, profiling_steps=2), "cpu") as profiler:
        for _ in range(5):
            torch.ones(2).cumsum(0)
            profiler.token()
    (trace,) = Path(FOLDER).iterdir()
    assert [event["name"] for event in json.loads(trace.read_text())["traceEvents"]].count("aten::cumsum") == 2


def test_the_doctor_names_a_missing_compiler_and_its_remedy(capsys, monkeypatch):
    assert main(["doctor", "--device", "cpu"]) == 0
    assert "passed their self-test" in capsys.readouterr().out
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "Install gcc or clang" in capsys.readouterr().out


def test_the_doctor_reports_a_driver_that_does_not_match(machine, tmp_path):
    machine.update({"habana-torch-plugin": "1.22.0", "torch": "2.7.1"})
    assert main(["doctor", "--report", str(tmp_path / "report.txt")]) == 1
    assert "1.24 does not match the software, 1.22.0" in (tmp_path / "report.txt").read_text()


def script(name, *arguments, **environment):
    command = [ROOT / "scripts" / name, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=60)


def executable(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_the_fp8_script_measures_then_quantizes_and_keeps_arguments_whole(tmp_path):
    python = executable(tmp_path / "python", 'basename "$QUANT_CONFIG"; shift; printf "%s|" "$@"; echo')
    said = script("fp8.sh", "both", "--prompt", "a $b; c", PYTHON=python, TMPDIR=str(tmp_path)).stdout
    assert re.sub(r"/tmp\.\w+", "/scratch", said).splitlines() == [
        "maxabs_measure.json",
        f"--device|hpu|--bf16|--prompt|a $b; c|--warmup|0|--n_iterations|1|--output_dir|{tmp_path}/scratch|",
        "maxabs_quant.json",
        "--device|hpu|--bf16|--prompt|a $b; c|",
    ]
    assert script("fp8.sh", "--prompt").returncode == 2


def test_the_setup_script_pins_the_images_torch_for_every_install(tmp_path):
    pip = f'[ "$1" = - ] && exec {sys.executable} -\necho "install $*"; cat "$5"'
    python = executable(tmp_path / "python", pip)
    assert "has no habana-torch-plugin" in script("setup_gaudi.sh", PYTHON=python).stderr

    image = tmp_path / "torch-2.10.0a0+hpu.git123.dist-info"
    image.mkdir()
    (image / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.10.0a0+hpu.git123\n")
    output = script("setup_gaudi.sh", PYTHON=python, PYTHONPATH=f"{tmp_path}{os.pathsep}{STANDIN}").stdout
    assert output.count("--constraint") == output.count("torch===2.10.0a0+hpu.git123\n") == 2
    assert ".[gaudi]" in output
    assert "HabanaAI/DeepSpeed" in output
