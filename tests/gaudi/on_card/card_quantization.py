"""FP8 through the real Neural Compressor, and the 4-bit loaders up to the call that needs their own packages."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from habana_frameworks.torch import core, hpu

from gaudi_spec.cli import main
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.gaudi import detect, quantization
from gaudi_spec.runners.torch import weights
from tests.gaudi.on_card.models import PROMPTS, load
from tests.gaudi.rig import ROOT

pytestmark = pytest.mark.gaudi_env
CONFIGS = ROOT / "quantization_config"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUANT_CONFIG", "")  # so that it is restored


def test_measure_then_quantize_with_an_assistant_in_bf16(checkpoint, generate, monkeypatch, capsys):
    target, assistant = checkpoint("llama")[0], checkpoint("llama", 0.02)[0]
    pair = ["--model_name_or_path", target, "--assistant_model", assistant, "--bf16", "--use_hpu_graphs"]
    monkeypatch.setenv("QUANT_CONFIG", str(CONFIGS / "maxabs_quant.json"))
    assert main(pair, command="generate") == 2
    assert "Measure first" in capsys.readouterr().err

    monkeypatch.setenv("QUANT_CONFIG", str(CONFIGS / "maxabs_measure.json"))
    assert generate(*pair)["runner"] == "stock"
    assert (
        "model.layers.1.self_attn.k_cache"
        in json.loads(Path("hqt_output/measure_hooks_maxabs.json").read_text())["Nodes"]
    )

    for config, cache_type in (("maxabs_quant", torch.float8_e4m3fn), ("maxabs_quant_bf16_cache", torch.bfloat16)):
        core.calls.clear()
        engine = load(target, assistant, bf16=True, quant_config=str(CONFIGS / f"{config}.json"))
        assert core.calls == ["hpu_set_env", "hpu_initialize"]
        assert engine.target.description == "float8, HPU graphs, optimum-habana's class"
        assert engine.assistant.precision == "bfloat16"
        assert engine.target.module.cache.layer(0)[0].lines.dtype == cache_type
        settings = {"batch_size": 3, "max_new_tokens": 10, "ignore_eos": True}
        plain, drafted = (engine.generate(PROMPTS, num_assistant_tokens=count, **settings) for count in (0, 3))
        assert [one.token_ids for one in drafted] == [one.token_ids for one in plain]
        assert sum(one.accepted for one in drafted) > 0

    monkeypatch.setenv("QUANT_CONFIG", str(CONFIGS / "maxabs_quant.json"))
    results = generate(*pair, "--compare", "--save_quantized_model_with_inc", "--const_serialization_path", "consts")
    assert (results["runner"], len(results["comparison"]["plain_token_ids"][0])) == ("torch", 12)
    assert Path(hpu.const_sections[-1]).parent.name == "consts"

    monkeypatch.setenv("QUANT_CONFIG", "")
    saved = ["--model_name_or_path", "inc_quantized_model", "--load_quantized_model_with_inc", *pair[2:]]
    assert generate(*saved)["token_ids"] == results["token_ids"]


def test_the_torch_runner_measures_too_and_a_broken_off_run_saves_nothing(checkpoint):
    from gaudi_spec.gaudi.backend import GaudiBackend
    from gaudi_spec.gaudi_options import GaudiOptions
    from gaudi_spec.models.checkpoint import fetch_weights, open_checkpoint
    from gaudi_spec.options import LoadOptions
    from gaudi_spec.runners.base import Window

    folder, measure = checkpoint("llama")[0], str(CONFIGS / "maxabs_measure.json")
    with load(folder, bf16=True, quant_config=measure) as engine:
        stream = engine.stream(PROMPTS[0], max_new_tokens=3)
        next(stream)
        stream.close()
    assert not list(Path().glob("hqt_output/*.npz"))

    options = LoadOptions(bf16=True, gaudi=GaudiOptions(quant_config=measure))
    runner = GaudiBackend().load(fetch_weights(open_checkpoint(folder, options), options), options, "none")
    runner.reserve(1, 32)
    runner.step([Window(0, 0, PROMPTS[0], 1)])
    runner.close()
    assert load(folder, bf16=True, quant_config=str(CONFIGS / "maxabs_quant.json")).target.precision == "float8"


def test_unit_scales_need_no_measurements_and_suit_transformers_class(checkpoint):
    runner = load(checkpoint("opt")[0], bf16=True, quant_config=str(CONFIGS / "unit_scale_quant.json")).target
    assert runner.description == "float8, HPU graphs, transformers' class"


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("load_quantized_model_with_autogptq", {"quant_method": "gptq", "bits": 4, "use_exllama": False}),
        ("load_quantized_model_with_autoawq", {"quant_method": "awq", "bits": 4, "version": "hpu"}),
        ("quantize_with_bnb", {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
    ],
)
def test_a_4_bit_loader_configures_the_target_alone(checkpoint, monkeypatch, flag, expected):
    import importlib.metadata

    version, read, configs = importlib.metadata.version, weights._from_pretrained, []

    def spy(model_class, source, options, keywords):
        configs.append(keywords.pop("quantization_config", None))
        keywords.pop("device_map", None)
        return read(model_class, source, options, keywords)

    folder = checkpoint("llama")[0]
    with pytest.raises(GaudiSpecError, match=r"(?i)gptq|awq|bitsandbytes"):  # its package is missing here
        load(folder, **{flag: True})
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.0" if name == "bitsandbytes" else version(name))
    monkeypatch.setattr(detect, "find_spec", lambda name: True)
    monkeypatch.setattr(weights, "_from_pretrained", spy)
    load(folder, folder, **{flag: True})
    assert {name: getattr(configs[0], name) for name in expected} == expected
    assert configs[1] is None


def test_a_local_checkpoint_is_loaded_with_neural_compressors_own_signature(checkpoint, monkeypatch):
    library, calls = quantization._neural_compressor(), []
    with pytest.raises(GaudiSpecError, match=r"qconfig\.json"):
        load(checkpoint("llama")[0], local_quantized_inc_model_path="nowhere")
    signature = inspect.signature(inspect.getclosurevars(library.load).nonlocals["func"])  # under its logging

    def spy(**keywords):
        calls.append(signature.bind(**keywords).arguments)
        return keywords["original_model"]

    monkeypatch.setattr(library, "load", spy)
    load(checkpoint("llama")[0], local_quantized_inc_model_path="saved")
    assert [calls[0][name] for name in ("model_name_or_path", "format", "device")] == ["saved", "default", "hpu"]
