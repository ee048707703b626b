"""An assistant that takes the card less time: products that share an input become one, and large ones FP8.

FP8 needs no calibration here, since it is given only products that read a norm's output, whose values are near 1.
The output layer stays whole: in FP8, a shortlist of tokens would lose as much in drafts as it saves in time.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import torch
from habana_frameworks.torch import hpu
from torch import Tensor, nn

from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.self_check import TOLERANCES, distances, uncached_pass
from gaudi_spec.runners.torch.twin import twin

ATTENTION, FEED_FORWARD = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
LEAST_FP8 = 1 << 23  # weights. Reading fewer in FP8 saves less time than casting the input takes
_FP8 = torch.float8_e4m3fn
_FP8_TOLERANCE = 0.4  # SmolLM2-135M, whose first choices are then right 1% less often, has 0.24
_LARGEST = 240  # on a Gaudi 2
_SCALES = (2.0**-8, 2.0**-4, 1.0, 2.0**4)  # those that a Gaudi 2 applies for nothing, as a bias of the exponent


@torch.no_grad()
def cheapen(model: Any, *, fp8: bool) -> Any | None:
    """A twin of a model on the card, or None if it has nothing to gain."""
    fp8 = fp8 and hpu.get_device_name() != "GAUDI"  # the first generation has none
    cheap, changed = twin(model), False
    for module in list(cheap.modules()):
        for names in (ATTENTION, FEED_FORWARD):
            if parts := _fusable([getattr(module, name, None) for name in names]):
                fused, changed = Fused(parts, fp8 and names is FEED_FORWARD), True
                for index, name in enumerate(names):
                    setattr(module, name, FusedPart(fused, index))
    head = cheap.get_output_embeddings()
    if fp8 and type(head) is nn.Linear and head.weight.numel() >= LEAST_FP8:
        cheap.set_output_embeddings(Fp8Linear(head.weight, head.bias))
        changed = True
    return cheap if changed else None


@torch.no_grad()
def check_against(original: Any, runner: TorchRunner) -> str | None:
    """The self-check holds a cheaper model to itself. This holds it to the model that it was made from."""
    vocabulary = range(runner.vocab_size // 8, runner.vocab_size // 2)
    texts = [random.Random(row).choices(vocabulary, k=24) for row in range(2)]
    got, expected = (uncached_pass(runner, model)(texts) for model in (runner.model, original))
    error = float(distances(got, expected).mean())
    tolerance = _FP8_TOLERANCE if runner.precision == "float8" else TOLERANCES[runner.precision]
    return None if error <= tolerance else f"logits differ from the original's by {error:.2g} (at most {tolerance:g})."


def _fusable(parts: Sequence[Any]) -> Sequence[nn.Linear]:
    """Quantized, sharded, adapted or hooked layers are left as they are."""
    plain = all(type(part) is nn.Linear and not (part._forward_hooks or part._forward_pre_hooks) for part in parts)
    alike = plain and len({(part.in_features, part.weight.dtype, part.bias is None) for part in parts}) == 1
    return parts if alike else ()


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features = len(weight)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias)


class Fp8Linear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        largest = float(weight.abs().max())
        scale = next((scale for scale in _SCALES if largest <= _LARGEST * scale), _SCALES[-1])
        super().__init__(torch.ops.hpu.cast_to_fp8_v2(weight, 1 / scale, False, False, _FP8)[0], bias)
        self.scale = scale

    def forward(self, hidden: Tensor) -> Tensor:
        cast = torch.ops.hpu.cast_to_fp8_v2(hidden, 1.0, False, False, _FP8)[0]
        return torch.ops.hpu.fp8_gemm_v2(
            cast, False, self.weight, True, None, hidden.dtype, 1.0, self.scale, self.bias, False
        )


class Fused(nn.Module):
    """One product for several layers. The first that is called computes it, and the others take their columns."""

    def __init__(self, parts: Sequence[nn.Linear], fp8: bool) -> None:
        super().__init__()
        weight = torch.cat([part.weight for part in parts])
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        self.product = (Fp8Linear if fp8 and weight.numel() >= LEAST_FP8 else Linear)(weight, bias)
        self.sizes = [part.out_features for part in parts]
        self.waiting: dict[int, Tensor] = {}

    def forward(self, hidden: Tensor, index: int) -> Tensor:
        if index not in self.waiting:
            self.waiting.update(enumerate(self.product(hidden).split(self.sizes, -1)))
        return self.waiting.pop(index)


class FusedPart(nn.Module):
    """Stands where one of those layers did, so that the model's own code runs unchanged."""

    def __init__(self, fused: Fused, index: int) -> None:
        super().__init__()
        self.fused, self.index = fused, index

    @property
    def weight(self) -> Tensor:
        """optimum-habana's attention takes its device and type from `k_proj`'s."""
        return self.fused.product.weight

    def forward(self, hidden: Tensor) -> Tensor:
        return self.fused(hidden, self.index)
