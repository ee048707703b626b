"""torch.compile by layer."""

import habana_frameworks
import pytest
import torch
from habana_frameworks import card

from gaudi_spec.gaudi.runner import HpuRunner
from gaudi_spec.runners.base import Window
from tests.gaudi.on_card.models import load, save_family


@pytest.mark.both_envs
def test_all_layers_share_one_graph_for_each_shape(tmp_path, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    monkeypatch.setattr(habana_frameworks, "lazy", False)
    folder, _ = save_family(tmp_path, "llama", 0, num_hidden_layers=4, max_position_embeddings=512)
    before = card.counts["graphs"]
    runner = load(folder, torch_compile=True).target
    assert "torch.compile" in runner.description
    assert card.counts["graphs"] - before == 4  # the self-check's shapes
    runner.reserve(5, 320)
    runner.step([Window(0, 300, [5, 6, 7], 1), Window(1, 0, [5], 1)])
    assert card.counts["graphs"] - before == 5  # and one over pages


@pytest.mark.parametrize("regional", [False, True])
def test_an_assistant_drafts_in_one_launch_unless_all_is_to_be_regional(
    upstream_torch, tmp_path, monkeypatch, regional
):
    monkeypatch.setattr(HpuRunner, "check", lambda _: None)  # each shape is slow to trace
    folder, reference = save_family(tmp_path, "llama", 0, num_hidden_layers=2)
    runner = load(folder, folder, regional_compile=regional).assistant
    runner.reserve(1, 64)
    before = card.counts["launches"]
    logits = runner.step([Window(0, 0, [5, 6], 1)])
    assert (card.counts["launches"] - before > 2) == regional
    torch.testing.assert_close(logits, reference(torch.tensor([[5, 6]])).logits[:, -1], atol=2e-4, rtol=2e-4)
