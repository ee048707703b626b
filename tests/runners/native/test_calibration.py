"""int4 weights are rounded with an eye to what they multiply."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gaudi_spec.runners.native import backend, store
from gaudi_spec.runners.native.abi import Format
from gaudi_spec.runners.native.build import load_library
from gaudi_spec.runners.native.calibration import rounding
from gaudi_spec.runners.native.calibration import text as writing
from gaudi_spec.runners.native.calibration.guide import expert_guides, join, start_guides
from gaudi_spec.runners.native.calibration.inputs import gather_inputs
from gaudi_spec.runners.native.packing import Layout
from tests.runners.native.rig import build, load, read, reference, relative_error, start, text
from tests.runners.native.test_kernels import unpack


def guide_for(x, span):
    with ThreadPoolExecutor(1) as pool:
        return join(start_guides(x, span, pool))


def rounded(matrix, guide=None):
    library = load_library()

    class Guided:
        matrix_bytes = library.matrix_bytes

        def pack(self, *arguments, threads):
            return library.pack(*arguments, threads, guide)

    return torch.from_numpy(unpack(Guided(), matrix, Format.INT4)[1]).float()


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("span", [64, 96, 2048])
def test_feedback_halves_the_error_on_fresh_inputs_that_are_correlated(span):
    matrix, x = normal(40, 160), normal(2000, 3, seed=1) @ normal(3, 160, seed=2) + 0.2 * normal(2000, 160, seed=3)
    seen, fresh = x[:1000], x[1000:]
    plain, guided = ((fresh @ (rounded(matrix, guide) - matrix).T).norm() for guide in (None, guide_for(seen, span)))
    assert guided < 0.5 * plain


def test_feedback_does_no_harm_when_there_are_few_tokens_and_nothing_to_learn():
    matrix = normal(64, 256)
    guided = rounded(matrix, guide_for(normal(512, 256, seed=1), 2048))
    assert relative_error(guided, matrix) < 1.1 * relative_error(rounded(matrix), matrix)


@pytest.mark.parametrize("value", [0, 1e30, 1e-30, np.nan, np.inf])
def test_inputs_that_say_nothing_leave_sound_weights(value):
    matrix, x = normal(16, 64), torch.full((50, 64), float(value))
    for guide in (guide_for(x, 2048), *expert_guides(x[:1])):
        assert relative_error(rounded(matrix, guide), matrix) < 0.15


def test_an_experts_loud_inputs_are_rounded_more_closely():
    matrix, squares = normal(64, 64), torch.ones(1, 64)
    squares[0, ::32] = 1000
    plain, guided = (rounded(matrix, guide)[:, ::32] for guide in (None, *expert_guides(squares)))
    assert relative_error(guided, matrix[:, ::32]) < 0.7 * relative_error(plain, matrix[:, ::32])


def gathered(runner, texts):
    """By the name of each matrix's first tensor."""
    layers = gather_inputs(runner._plan, runner._addresses(), texts, runner._library, 1)
    return {matrix.parts[0].name: inputs for layer in layers for inputs in layer for matrix in inputs.matrices}


@pytest.mark.parametrize("name", ["gpt2", "opt-350m", "pythia", "gemma4-e2b", "qwen3_5_moe", "lfm3", "gpt_oss"])
def test_layer_by_layer_is_the_whole_pass_and_misses_no_matrix(name):
    runner, texts = start(build(name), "int4"), [text(70), text(70, seed=1)]
    found = gathered(runner, texts)
    matrices = {weight for weight in Layout(runner._plan).offsets if weight.format == Format.INT4}
    assert {matrix for inputs in found.values() for matrix in inputs.matrices} == matrices
    read(runner, texts[1], 1)
    last = list(found.values())[-1]
    if last.vectors:
        assert torch.equal(last.vectors[-1][-1], torch.from_numpy(runner._program.vectors(last.buffer)[0]))


def test_each_expert_is_weighed_by_its_own_tokens():
    runner, ids = start(build("gpt_oss"), "int4"), text(9)
    last = list(gathered(runner, [ids]).values())[-1]
    each = [list(gathered(runner, [ids[:end]]).values())[-1].squares for end in (8, 9)]
    assert torch.equal(each[1], last.squares)
    assert ((each[1] - each[0]).abs().sum(1) > 1e-4 * each[1].sum(1)).sum() == last.buffer.lines


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "qwen3_5_moe"])
def test_weights_are_the_same_with_any_threads_or_memory(name, monkeypatch):
    model, threads = build(name), torch.get_num_threads()
    first = start(model, "int4")
    monkeypatch.setattr(writing, "available_memory", lambda: 10 * first.cache_bytes(1, 20))
    assert np.array_equal(start(model, "int4", threads=3)._packed.data, first._packed.data)
    assert torch.get_num_threads() == threads


def test_calibration_brings_a_model_with_loud_channels_closer(monkeypatch):
    model, ids = build("llama-3"), text(100)
    for layer in model.model.layers:
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.weight.data *= torch.where(torch.arange(64) % 32 == 0, 3, 0.3)
    errors = [relative_error(read(start(model, "int4"), ids), reference(model, ids))]
    monkeypatch.setattr(backend, "calibrate", lambda *_: None)
    assert errors[0] < 0.9 * relative_error(read(start(model, "int4"), ids), reference(model, ids))


def test_the_last_feed_forward_and_the_first_values_keep_int8_within_a_budget():
    layout = Layout(start(build("llama-3", num_hidden_layers=17), "int4")._plan)
    wide = {part.name for weight in layout.offsets if weight.format == Format.INT8 for part in weight.parts}
    layers = {"16.mlp.up_proj", "16.mlp.down_proj", *(f"{index}.self_attn.v_proj" for index in range(4))}
    assert wide == {"embed_tokens.weight", "lm_head.weight", *(f"layers.{name}.weight" for name in layers)}


def test_it_is_done_once_and_an_interrupted_one_leaves_nothing(tmp_path, monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    build("gpt_oss").save_pretrained(tmp_path / "model")
    monkeypatch.setattr(store, "cache_dir", lambda: tmp_path / "cache")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rounding, "join", interrupt)
        load(tmp_path / "model", "int4")
    assert not (tmp_path / "cache").exists()

    caplog.clear()
    with caplog.at_level(logging.INFO, "gaudi_spec"):
        first, second = (read(load(tmp_path / "model", "int4"), text(9)) for _ in range(2))
    assert torch.equal(first, second)
    assert caplog.text.count("Calibrating") == caplog.text.count("experts get no error feedback") == 1
