"""Each matrix of a model may have a format of its own."""

import pytest

from gaudi_spec.runners.native import backend
from gaudi_spec.runners.native.abi import Format, Kind
from gaudi_spec.runners.native.tensors import Tensors
from tests.runners.native.rig import build, read, reference, relative_error, start, text


class Mixed(Tensors):
    def format_of(self, part, asked):
        own = super().format_of(part, asked)
        return Format.INT8 if "k_proj.weight" in part.name else own


@pytest.mark.parametrize("name", ["open-llama", "qwen3_5"])
def test_a_fused_product_is_split_where_its_parts_formats_differ(name, monkeypatch):
    monkeypatch.setattr(backend, "Tensors", Mixed)
    model, ids = build(name), text(20)
    runner = start(model)
    quantized = [op.weights for op in runner._plan if op.kind == Kind.MATMUL and op.weights.format.quantized]
    assert {part.name.split(".")[-2] for weight in quantized for part in weight.parts} == {"k_proj"}
    assert 1e-5 < relative_error(read(runner, ids), reference(model, ids)) < 0.03
