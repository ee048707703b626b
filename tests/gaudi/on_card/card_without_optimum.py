"""transformers 5 and no optimum-habana, on Intel's torch and on upstream's."""

import json
import logging
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from habana_frameworks import card
from habana_frameworks.torch.hpu import metrics

import gaudi_spec
from gaudi_spec.card.warm_up import warm_up_sampler
from gaudi_spec.cli import main
from gaudi_spec.gaudi import placing
from gaudi_spec.gaudi.compiling import CompiledLauncher
from gaudi_spec.gaudi.runner import HpuRunner
from gaudi_spec.runners.base import Window
from tests.gaudi.on_card.models import PROMPTS, check_pages_against, load, save_family
from tests.gaudi.rig import ROOT
from tests.support.tiny import greedy_reference, tiny_tokenizer

TEXT = "The quick brown fox jumps over"


@pytest.fixture
def log(caplog):
    placing._log_once.cache_clear()
    caplog.set_level(logging.INFO, "gaudi_spec")
    return caplog


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_transformers_classes_decode_in_graphs_and_the_log_says_why(checkpoint, name, log):
    folder, reference = checkpoint(name)
    engine = load(folder)
    answer = engine.generate(PROMPTS[0], max_new_tokens=12, ignore_eos=True, prompt_lookup=True)
    assert answer.token_ids == greedy_reference(reference, PROMPTS[0], 12)
    assert engine.target.description == "float32, HPU graphs, transformers' class"
    assert type(engine.target.model) is getattr(transformers, type(reference).__name__)
    assert log.text.count("transformers' own classes, since optimum-habana is not installed") == 1


def test_on_upstreams_torch_hpu_graphs_become_torch_compile(upstream_torch, no_warm_up, tmp_path, log):
    folder, reference = save_family(tmp_path, "llama", 0, num_hidden_layers=1)
    engine = load(folder, use_hpu_graphs=True)
    answer = engine.generate(PROMPTS[0], max_new_tokens=4, ignore_eos=True, num_assistant_tokens=0)
    assert answer.token_ids == greedy_reference(reference, PROMPTS[0], 4)
    assert engine.target.description == "float32, torch.compile, transformers' class"
    assert "Using eager mode with torch.compile" in log.text


def test_a_compiled_step_reads_only_its_rows_span_or_pages(upstream_torch, no_warm_up, tmp_path, monkeypatch):
    monkeypatch.setattr(HpuRunner, "check", lambda _: None)  # each shape is slow to trace
    folder, reference = save_family(tmp_path, "llama", 0, num_hidden_layers=1, max_position_embeddings=4096)
    runner = load(folder).target
    assert "torch.compile" in runner.description
    runner.reserve(8, 4096)
    for lengths, slots in (([601], 1024), ([513] * 5, 8 * 384)):
        before = card.counts.copy()
        runner.launch_alone(*runner.plan([Window(7 - row, end - 1, [5], 1) for row, end in enumerate(lengths)]))
        spent = card.counts - before
        assert (spent["cache_bytes"], spent["graphs"]) == (slots * runner.module.cache.slot_bytes, 1)
    check_pages_against(reference, runner)


@pytest.mark.parametrize("drafts_among", [None, 1200], ids=["target", "assistant"])
def test_the_compiled_sampler_makes_the_hosts_choices_in_every_mode(upstream_torch, drafts_among):
    queue, before = CompiledLauncher(SimpleNamespace(step=None), gaudi_spec.GaudiOptions()), card.counts["operations"]
    queue.sizes = [2]
    warm_up_sampler(SimpleNamespace(queue=queue, vocab_size=1300), drafts_among)
    assert (queue.chooses, queue.samples, card.counts["operations"]) == (True, True, before)


@pytest.mark.parametrize("drafts", [False, True])
def test_adapt_decodes_on_our_loop_with_or_without_an_assistant(checkpoint, drafts):
    folder, reference = checkpoint("llama")
    model, assistant = (transformers.AutoModelForCausalLM.from_pretrained(folder).to("hpu") for _ in range(2))
    gaudi_spec.adapt(model, assistant if drafts else None)
    ids = model.generate(torch.tensor(PROMPTS[:1]).to("hpu"), max_new_tokens=6, hpu_graphs=True, eos_token_id=None)
    assert (ids.device.type, ids[0, -6:].tolist()) == ("hpu", greedy_reference(reference, PROMPTS[0], 6))
    assert "HPU graphs, transformers' class" in model.engine.target.description


@pytest.mark.parametrize(
    ("flags", "runner"),
    [("", "torch"), ("--prompt_lookup --compare", "torch"), ("--runner stock --min_new_tokens 2", "stock")],
)
def test_the_command_keeps_fixed_shapes_unless_stock_is_asked_for(checkpoint, generate, flags, runner):
    folder, reference = checkpoint("llama")
    results = generate("--model_name_or_path", folder, "--prompt", TEXT, *flags.split())
    expected = greedy_reference(reference, tiny_tokenizer().encode(TEXT), 12)
    assert (results["runner"], results["token_ids"]) == (runner, [expected])


def test_transformers_generate_searches_beams_on_the_card(checkpoint, generate):
    folder, reference = checkpoint("llama")
    ids = torch.tensor([tiny_tokenizer().encode(TEXT)])
    expected = reference.generate(ids, num_beams=2, max_new_tokens=12, eos_token_id=None)[:, -12:]
    assert (
        generate("--model_name_or_path", folder, "--prompt", TEXT, "--num_beams", 2)["token_ids"] == expected.tolist()
    )


def test_fp8_is_measured_checked_on_real_text_and_decodes_with_drafts(checkpoint, generate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, configs = checkpoint("llama")[0], ROOT / "quantization_config"
    monkeypatch.setenv("QUANT_CONFIG", str(configs / "maxabs_measure.json"))
    assert generate("--model_name_or_path", folder, "--bf16")["runner"] == "torch"
    measured = json.loads(Path("hqt_output/measure_hooks_maxabs.json").read_text())["Nodes"]
    assert "model.layers.1.mlp.down_proj" in measured

    engine = load(folder, folder, bf16=True, quant_config=str(configs / "maxabs_quant.json"))
    assert engine.target.description == "float8, HPU graphs, transformers' class"
    assert engine.target.verdict.tolerance == 0.2
    plain, drafted = (engine.generate(PROMPTS[0], max_new_tokens=8, num_assistant_tokens=count) for count in (0, 3))
    assert plain.token_ids == drafted.token_ids and drafted.accepted


def test_fp8_says_that_fused_experts_are_left_out(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUANT_CONFIG", str(ROOT / "quantization_config/unit_scale_quant.json"))
    assert load(checkpoint("mixtral")[0], bf16=True).target.precision == "float8"
    assert "experts stay out of FP8" in caplog.text


def test_the_doctor_names_the_software_and_counts_fall_backs(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(metrics.fallbacks, "aten::nonzero", 3)
    flags = ["--model_name_or_path", checkpoint("llama")[0], "--max_new_tokens", "2", "--report", f"{tmp_path}/report"]
    assert main(["doctor", *flags]) == 1
    lines = (tmp_path / "report").read_text().splitlines()
    (problem,) = (line for line in lines if line.startswith("PROBLEM"))
    assert "3 (aten::nonzero 3)" in problem
    for part in ("Intel's torch", "transformers' own, since", "Assisted"):
        assert any(part in line for line in lines)
