"""The assistant's fused and FP8 products."""

import pytest
import torch
from habana_frameworks import card
from habana_frameworks.torch import hpu

import gaudi_spec
from gaudi_spec.gaudi import cheaper
from gaudi_spec.gaudi.runner import HpuRunner
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.self_check import distances
from tests.gaudi.on_card.models import PROMPTS, load, save_family
from tests.support.tiny import greedy_reference


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch, no_warm_up):
    monkeypatch.setattr(cheaper, "LEAST_FP8", 0)


def products(runner):
    kinds = [type(module) for module in runner.model.modules()]
    return kinds.count(cheaper.Linear), kinds.count(cheaper.Fp8Linear)


@pytest.mark.both_envs
@pytest.mark.parametrize(("name", "made"), [("qwen2", (2, 3)), ("gpt2", (0, 1))])
def test_it_drafts_well_and_the_answer_stays(checkpoint, caplog, name, made):
    folder, reference = checkpoint(name, num_hidden_layers=2)
    engine = load(folder, folder)
    assert (products(engine.target), products(engine.assistant)) == ((0, 0), made)
    assert engine.assistant.description.startswith("float8, HPU graphs") and "FAILED" not in caplog.text
    answer = engine.generate(PROMPTS[0], max_new_tokens=12, ignore_eos=True, num_assistant_tokens=3)
    assert answer.token_ids == greedy_reference(reference, PROMPTS[0], 12) and answer.rounds <= 7


@pytest.mark.gaudi_env
@pytest.mark.parametrize(("device", "quantize"), [("GAUDI", None), ("GAUDI2", "none")])
def test_a_first_gaudi_or_the_option_leaves_fp8_out(checkpoint, monkeypatch, device, quantize):
    monkeypatch.setattr(hpu, "get_device_name", lambda: device)
    folder, _ = checkpoint("qwen2", num_hidden_layers=2)
    assert products(gaudi_spec.load(folder, folder, assistant_quantize=quantize).assistant) == (4, 0)


@pytest.mark.gaudi_env
def test_a_product_that_ignores_its_scale_is_given_up_and_the_graphs_are_not(checkpoint, monkeypatch, caplog):
    product = torch.ops.hpu.fp8_gemm_v2
    monkeypatch.setattr(torch.ops.hpu, "fp8_gemm_v2", lambda *arguments: product(*arguments[:6]))
    folder, _ = checkpoint("qwen2", num_hidden_layers=2)
    assistant = load(folder, folder).assistant
    assert caplog.text.count("SELF-CHECK FAILED") == caplog.text.count("fused or FP8 products") == 1
    assert (products(assistant), assistant.description) == ((0, 0), "float32, HPU graphs, optimum-habana's class")


def test_compiled_layers_still_share_one_graph(upstream_torch, tmp_path, monkeypatch):
    monkeypatch.setattr(HpuRunner, "check", lambda _: None)  # each shape is slow to trace
    folder, reference = save_family(tmp_path, "llama", 0, num_hidden_layers=3)
    runner = load(folder, folder, regional_compile=True).assistant
    runner.reserve(1, 64)
    before = card.counts["graphs"]
    logits = runner.step([Window(0, 0, [5, 6], 1)])
    assert (products(runner), card.counts["graphs"] - before) == ((3, 4), 1)
    assert distances(logits, reference(torch.tensor([[5, 6]])).logits[:, -1]) < 0.15
