"""A GGUF file gives the model that it was made from, and quantized tensors keep their levels."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

import gaudi_spec
from gaudi_spec.models.gguf.blocks import BlockMatrix, Rearranged
from gaudi_spec.models.quantized.matrix import Grid
from gaudi_spec.runners.native.abi import Format
from gaudi_spec.runners.native.abi import Kind as Op
from gaudi_spec.runners.native.levels import Levels
from tests.runners.native import rig
from tests.runners.native.rig import build, load, load_expanded, median_error, read, reference, relative_error, text
from tests.support.gguf_files import contents, gguf_file, write
from tests.support.tiny import VOCAB_SIZE, greedy_reference

IDS = text(40)
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
FAMILIES = {  # in widths of whole blocks
    "llama-3": rig.scaling("llama3", **_LLAMA3) | {"max_position_embeddings": 1 << 17, "attention_bias": True},
    "mixtral": {"sliding_window": None},
    "gemma-3": {"hidden_size": 64, "head_dim": 16, "query_pre_attn_scalar": 16},
    "qwen3_5": {"linear_value_head_dim": 32},
    "gpt_oss": rig.scaling("yarn", factor=8.0, original_max_position_embeddings=32, truncate=False),
}


def model_of(name):
    return build(name, vocab_size=VOCAB_SIZE, intermediate_size=96, **FAMILIES[name])


def formats(runner):
    matrices = (op.weights for op in runner._plan if op.kind in (Op.MATMUL, Op.EMBED))
    return {part.name: weight.format for weight in matrices for part in weight.parts}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_gives_the_logits_of_the_original_and_keeps_its_four_bits(name, tmp_path):
    model = model_of(name)
    assert relative_error(read(load(gguf_file(tmp_path / "f32.gguf", model)), IDS), reference(model, IDS)) < 1e-4
    runner = load(file := gguf_file(tmp_path / "q4.gguf", model, Kind.Q4_1))
    assert {format for format in formats(runner).values() if format.quantized} == {Format.INT4_SHIFTED}
    exact = read(load_expanded(file), IDS)
    assert median_error(read(runner, IDS), exact) < median_error(exact, reference(model, IDS)) / 3


def random_blocks(kind, rows=5, inputs=512):
    """The package cannot make most kinds, but any bytes that give small numbers are a tensor."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (4000, size), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(sizes > 1e-6) & (sizes < 1e4)][: rows * inputs // weights].reshape(rows, -1)


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q4_1, Kind.Q4_K, Kind.IQ4_NL, Kind.IQ4_XS, Kind.MXFP4])
def test_four_bit_codes_stand_for_the_weights_that_the_gguf_package_decodes(kind):
    data, rows = random_blocks(kind), torch.tensor([4, 0, 2])
    columns = torch.arange(512).view(4, 4, 32).transpose(0, 1).flatten()
    matrix = Rearranged(
        [BlockMatrix(data, kind), BlockMatrix(data[::-1], kind)], torch.tensor([9, 1, 7, 3, 0]), columns
    )
    expected = torch.from_numpy(gguf.dequantize(data, kind))[[0, 0, 2]][:, columns]
    assert torch.equal(matrix.floats(rows), expected)
    errors = (Levels(*matrix.codes(rows), table=matrix.table).floats() - expected).view(3, -1, 32)
    assert (errors.abs().amax(2) <= 1e-5 * expected.view(3, -1, 32).abs().amax(2) + 1e-9).all()


@pytest.mark.parametrize("kind", [Kind.Q8_0, Kind.Q5_0, Kind.Q2_K, Kind.Q3_K, Kind.Q5_K, Kind.Q6_K, Kind.IQ3_S])
def test_other_kinds_are_decoded(kind):
    matrix = BlockMatrix(data := random_blocks(kind), kind)
    assert matrix.storage == Grid.OTHER
    assert torch.equal(matrix.floats(), torch.from_numpy(gguf.dequantize(data, kind)))


def test_matrices_that_cannot_share_levels_are_widened():
    one, other = (BlockMatrix(random_blocks(kind), kind) for kind in (Kind.IQ4_NL, Kind.MXFP4))
    assert Rearranged([one, other]).storage == Grid.OTHER
    assert Rearranged([one], columns=torch.arange(512).roll(16)).storage == Grid.OTHER


@pytest.mark.parametrize(
    ("quantize", "wide", "half"),
    [("none", Format.INT8, Format.BF16), ("int8", Format.INT8, Format.INT8), ("int4", Format.INT4, Format.INT4)],
)
def test_each_matrix_has_its_own_format_and_quantize_only_narrows(quantize, wide, half, tmp_path):
    kinds = {"attn_q": Kind.MXFP4, "attn_k": Kind.Q4_1, "attn_v": Kind.Q5_0, "ffn_up": Kind.BF16}
    model = model_of("llama-3")
    file = write(tmp_path / "mixed.gguf", *contents(model), lambda name: kinds.get(name.split(".")[-2], Kind.Q4_0))
    runner = load(file, quantize)
    found = {name.split(".")[-2]: format for name, format in formats(runner).items()}
    assert (found["q_proj"], found["k_proj"], found["lm_head"]) == (Format.INT4_CODED, Format.INT4_SHIFTED, Format.INT4)
    assert (found["v_proj"], found["up_proj"]) == (wide, half)
    assert median_error(read(runner, IDS), read(load_expanded(file), IDS)) < (0.3 if quantize == "int4" else 0.04)


def test_fused_tensors_and_an_mtp_layer_change_nothing(tmp_path):
    metadata, tensors = contents(model := model_of("qwen3_5"))
    for fused, pieces in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        tensors[f"blk.0.{fused}.weight"] = np.concatenate([tensors.pop(f"blk.0.{piece}.weight") for piece in pieces])
    tensors["blk.2.attn_qkv.weight"] = np.concatenate([tensors.pop(f"blk.2.attn_{piece}.weight") for piece in "qkv"])
    tensors |= {name.replace("blk.2.", "blk.4."): one for name, one in tensors.items() if name.startswith("blk.2.")}
    tensors |= {
        f"blk.4.nextn.{norm}.weight": np.ones(64, np.float32) for norm in ("enorm", "hnorm", "shared_head_norm")
    }
    tensors["blk.4.nextn.eh_proj.weight"] = np.eye(64, 128, dtype=np.float32)
    metadata |= {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    file = write(tmp_path / "fused.gguf", metadata, tensors)
    assert relative_error(read(load(file), IDS), reference(model, IDS)) < 1e-4
    drafted = gaudi_spec.load(file, "mtp", threads=1).generate(
        IDS, max_new_tokens=8, num_assistant_tokens=2, ignore_eos=True
    )
    assert drafted.drafted and drafted.token_ids == greedy_reference(model, IDS, 8)
