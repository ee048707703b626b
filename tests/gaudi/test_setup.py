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

from gaudi_spec.cli import doctor, main
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import GaudiSpecError, InputError
from gaudi_spec.gaudi import detect, signals, software, statistics
from gaudi_spec.gaudi.flags import stock_decodes_plainly, stock_is_baseline, unneeded_flags
from gaudi_spec.gaudi.recipes import keep_recipes
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.host.profiler import FOLDER, Profiler
from gaudi_spec.options import LoadOptions
from tests.gaudi.rig import ROOT, STANDIN

pytestmark = pytest.mark.skipif(os.name != "posix", reason="hl-smi and the scripts are shell scripts")


@pytest.fixture
def machine(monkeypatch):
    """One card and the right packages. Returns their versions, to be changed."""
    versions = {"habana-torch-plugin": "1.24.0.1007", "optimum-habana": "1.21.2", "transformers": "4.55.4"}
    versions["torch"] = "2.9.0+hpu_1.23.0-695.git8598e6d"
    monkeypatch.setattr(software, "installed", versions.get)
    monkeypatch.setattr(signals, "shield", lambda: None)  # the other tests' subprocesses would inherit its mask
    detect.card_count.cache_clear()
    with mock.patch.dict(os.environ, PATH=f"{STANDIN / 'bin'}{os.pathsep}{os.environ['PATH']}"):
        yield versions
    detect.card_count.cache_clear()


def options(torch_compile=False, **gaudi):
    return LoadOptions(torch_compile=torch_compile, gaudi=GaudiOptions(**gaudi))


def test_each_configuration_has_a_recipe_cache_of_its_own_and_the_users_wins(machine, tmp_path):
    def cache(model="a", variables=(), **changes):
        with mock.patch.dict(os.environ, {"GAUDI_SPEC_RECIPES": str(tmp_path), **dict(variables)}):
            keep_recipes(LoadOptions(**{"device": "hpu", **changes}), model, None)
            return os.environ.get("PT_HPU_RECIPE_CACHE_CONFIG")

    first, fp8 = cache(), GaudiOptions(quant_config=str(tmp_path / "fp8.json"))
    assert os.path.isdir(first.split(",")[0]) and first == cache(token="secret", threads=1)
    others = [cache("b"), cache(bf16=True), cache(variables={"PT_HPU_LAZY_MODE": "0"})]
    for text in ("{}", "{ }"):
        (tmp_path / "fp8.json").write_text(text)
        others.append(cache(gaudi=fp8))
    machine["habana-torch-plugin"] = "1.24.1.1"
    assert len({first, *others, cache()}) == 7
    assert cache(variables={"PT_HPU_RECIPE_CACHE_CONFIG": "mine"}) == "mine"
    assert cache(device="cpu") is cache(variables={"GAUDI_SPEC_RECIPES": ""}) is None
    with pytest.raises(GaudiSpecError, match="comma"):
        cache(variables={"GAUDI_SPEC_RECIPES": "a,b"})


@pytest.mark.skipif(detect.card_count() > 0, reason="this machine has a Gaudi")
def test_without_a_gaudi_auto_is_the_cpu_and_hpu_is_one_message(capsys):
    assert detect.prepare_environment(LoadOptions()) == "cpu"
    assert main(["--model_name_or_path", "any", "--device", "hpu"], command="generate") == 1
    assert "No Gaudi was found" in capsys.readouterr().err


def test_a_missing_bridge_is_named_and_not_passed_over_for_the_cpu(machine):
    machine["habana-torch-plugin"] = None
    with pytest.raises(GaudiSpecError, match="lacks Intel's PyTorch bridge"):
        detect.prepare_environment(LoadOptions())
    assert detect.prepare_environment(LoadOptions(device="cpu")) == "cpu"


@pytest.mark.parametrize(("package", "version"), [("habana-torch-plugin", "1.25.0.3"), ("optimum-habana", "1.20.0")])
def test_an_unknown_release_runs_with_a_warning_that_can_be_silenced(machine, package, version):
    assert not list(software.cautions())
    machine[package] = version
    assert detect.prepare_environment(LoadOptions()) == "hpu"
    (caution,) = software.cautions()
    assert version in caution and "self-check" in caution
    os.environ[software.ANY_VERSION] = "1"
    assert (detect.prepare_environment(LoadOptions()), list(software.cautions())) == ("hpu", [])


@pytest.mark.parametrize("override", ["", "1"])
@pytest.mark.parametrize(
    ("package", "version", "reason"),
    [("optimum-habana", None, "not installed"), ("transformers", "5.27.1", "not 5.27")],
)
def test_without_a_usable_optimum_habana_transformers_classes_run(machine, package, version, reason, override):
    os.environ[software.ANY_VERSION] = override
    assert software.uses_optimum() and not list(software.choices())
    machine[package] = version
    assert detect.prepare_environment(LoadOptions()) == "hpu"
    (choice,) = software.choices()
    assert "transformers' own classes" in choice and reason in choice
    assert not stock_is_baseline(Settings())
    with pytest.raises(GaudiSpecError, match="--load_quantized_model_with_inc works only with optimum-habana"):
        detect.prepare_environment(options(load_quantized_model_with_inc=True))


@pytest.mark.parametrize(
    ("version", "torch_compile", "mode"),
    [
        ("2.9.0+hpu_1.23.0-695.git8598e6d", False, "1"),
        ("2.5.1a0+git6fc067b", False, "1"),
        ("2.5.1a0+git6fc067b", True, "0"),
        ("2.11.0+cpu", False, "0"),
        ("2.11.0", False, "0"),
    ],
)
def test_the_mode_follows_the_flags_and_the_torch(machine, version, torch_compile, mode):
    machine["torch"] = version
    given = options(torch_compile, use_hpu_graphs=True)
    detect.prepare_environment(given)
    assert os.environ["PT_HPU_LAZY_MODE"] == mode
    assert (software.captures_graphs(given), software.compiles(given)) == (mode == "1", mode == "0")


def test_lazy_mode_on_upstreams_torch_is_refused_before_the_bridge_asserts(machine):
    machine["torch"] = "2.11.0+cpu"
    os.environ["PT_HPU_LAZY_MODE"] = "1"
    with pytest.raises(GaudiSpecError, match="has no lazy mode"):
        detect.prepare_environment(LoadOptions())


def test_sampling_is_never_left_to_optimum_habana_but_may_race_it(machine):
    assert stock_decodes_plainly(Settings()) and not stock_decodes_plainly(Settings(do_sample=True))
    assert stock_is_baseline(Settings(do_sample=True))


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


def test_a_flag_without_effect_is_named_with_the_reason(machine):
    given = options(use_hpu_graphs=True, trim_logits=True, regional_compile=True)
    assert unneeded_flags(given, "hpu", "stock") == ["Not needed, since --torch_compile is off: --regional_compile."]
    assert "--trim_logits" in unneeded_flags(given, "hpu", "torch")[0]
    assert "--use_hpu_graphs, --trim_logits, --regional_compile" in unneeded_flags(given, "cpu", "native")[0]
    machine["torch"] = "2.11.0+cpu"
    assert unneeded_flags(given, "hpu", "stock") == [
        "Not needed, since torch.compile takes the place of HPU graphs: --use_hpu_graphs."
    ]
    machine["optimum-habana"] = None
    assert "--use_hpu_graphs, --trim_logits, --regional_compile" in unneeded_flags(given, "hpu", "stock")[0]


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


def test_the_doctor_reports_a_driver_of_another_patch_release(machine, tmp_path, monkeypatch):
    monkeypatch.setattr("gaudi_spec.cli.doctor._trial", lambda args: [])
    machine["habana-torch-plugin"] = "1.24.1.482"
    assert main(["doctor", "--report", str(tmp_path / "report.txt")]) == 1
    assert "1.24.0 does not match the software, 1.24.1" in (tmp_path / "report.txt").read_text()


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


@pytest.mark.parametrize(
    ("torch_version", "transformers", "flags", "optimum"),
    [
        ("2.10.0a0+git123", "4.55.4", [], True),
        ("2.10.0+hpu_1.24.0.git123", "5.2.0", [], False),
        ("2.11.0+cpu", "4.55.4", [], False),
        ("2.11.0+cpu", "5.2.0", ["--optimum-habana"], True),
        ("2.10.0a0+git123", "4.55.4", ["--no-optimum-habana"], False),
    ],
)
def test_the_setup_script_suits_the_image_and_pins_its_torch(tmp_path, torch_version, transformers, flags, optimum):
    pip = f'[ "$1" = - ] && exec {sys.executable} "$@"\necho "install $*"; cat "$5"'
    python = executable(tmp_path / "python", pip)
    for name, version in (("torch", torch_version), ("transformers", transformers)):
        (tmp_path / f"{name}-0.dist-info").mkdir()
        (tmp_path / f"{name}-0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    output = script("setup_gaudi.sh", *flags, PYTHON=python, PYTHONPATH=f"{tmp_path}{os.pathsep}{STANDIN}").stdout
    assert output.count("--constraint") == output.count(f"torch==={torch_version}\n") == 2
    assert (".[gaudi]" in output, "transformers>=5" in output) == (optimum, not optimum)
    assert "transformers===" not in output


def test_the_setup_script_refuses_a_python_without_the_bridge():
    done = script("setup_gaudi.sh", PYTHON=sys.executable)
    assert done.returncode == 1 and "has no habana-torch-plugin" in done.stderr


def test_the_doctor_replaces_only_a_report_of_its_own(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_kernels", lambda needed: ())
    notes, report = tmp_path / "notes", tmp_path / "report"
    notes.write_text("mine")
    codes = [main(["doctor", "-d", "cpu", "--report", str(path)]) for path in (notes, tmp_path, report, report)]
    assert (codes, notes.read_text()) == ([2, 2, 0, 0], "mine")
    assert capsys.readouterr().err.count("Give --report another name") == 2
