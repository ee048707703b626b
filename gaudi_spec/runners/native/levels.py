"""Four-bit weights whose codes are chosen already, by a checkpoint or by calibration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from gaudi_spec.runners.native.abi import GROUP, PANEL, SHIFT_UNIT, Format

_ZERO = 8
_MAX_FACTOR = 127
_MAX_ENTRY = 45  # of a table: 16 such weights keep the bound on their length in kernels/quantize.h


@dataclass(frozen=True)
class Levels:
    """A weight is `step * (code - 8) + shift`, or with a table `step * table[code]`."""

    codes: torch.Tensor  # uint8 [outputs, inputs], from 0 to 15
    steps: torch.Tensor  # float32 [outputs, groups of 32 inputs]
    shifts: torch.Tensor | None = None  # like the steps
    table: Sequence[float] | None = None  # 16 numbers

    def __post_init__(self) -> None:
        outputs, inputs = self.codes.shape
        if any(x is not None and x.shape != (outputs, -(-inputs // GROUP)) for x in (self.steps, self.shifts)):
            raise ValueError(f"{outputs} by {inputs} codes need a step and a shift for each {GROUP} inputs")
        if self.table is not None and (self.shifts is not None or len(self.table) != 16):
            raise ValueError("A table has 16 entries, and no shifts beside it")

    @property
    def format(self) -> Format:
        if self.table is not None:
            return Format.INT4_CODED
        return Format.INT4 if self.shifts is None else Format.INT4_SHIFTED

    def floats(self) -> torch.Tensor:
        """The weights, before packing rounds the steps, the shifts and the table."""
        table = torch.arange(16.0) - _ZERO if self.table is None else torch.as_tensor(self.table, dtype=torch.float32)
        inputs = self.codes.shape[1]
        weights = table[self.codes.int()] * self.steps.repeat_interleave(GROUP, 1)[:, :inputs]
        return weights if self.shifts is None else weights + self.shifts.repeat_interleave(GROUP, 1)[:, :inputs]

    def whole(self) -> list[torch.Tensor | None]:
        """The codes, factors, shifts, scales and table that the kernels pack, padded to whole panels and groups."""
        outputs, inputs = self.codes.shape
        codes = pad(self.codes, (0, -inputs % GROUP, 0, -outputs % PANEL), value=_ZERO).contiguous()
        (factors, shifts, scales), table = _factored(self.steps, self.shifts), None
        if self.table is not None:
            entries, unit = _whole_entries(self.table)
            scales, table = scales * unit, entries.to(torch.int8)

        def padded(x: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
            return None if x is None else pad(x, (0, 0, 0, -outputs % PANEL)).to(dtype).contiguous()

        return [codes, padded(factors, torch.int8), padded(shifts, torch.int8), padded(scales, torch.float32), table]


def stored(steps: torch.Tensor, shifts: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The steps and shifts that the kernels will see."""
    factors, shift_factors, scales = _factored(steps, shifts)
    return factors * scales, None if shift_factors is None else shift_factors * scales * SHIFT_UNIT


def _factored(
    steps: torch.Tensor, shifts: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """Whole factors for the steps and the shifts, and a scale for each output, in which a NaN stays visible."""
    sizes = steps.abs() if shifts is None else torch.maximum(steps.abs(), shifts.abs() / SHIFT_UNIT)
    top = sizes.float().amax(1, keepdim=True)
    in_twos = (sizes.frexp().mantissa == 0.5).all(1, keepdim=True)  # as in MXFP4, whose steps then stay exact
    scales = top / torch.where(in_twos, 64, _MAX_FACTOR)

    def whole(x: torch.Tensor) -> torch.Tensor:
        return (x / scales).nan_to_num(0, 0, 0).round().clamp(-_MAX_FACTOR, _MAX_FACTOR)

    return whole(steps), None if shifts is None else whole(shifts / SHIFT_UNIT), scales


def _whole_entries(table: Sequence[float]) -> tuple[torch.Tensor, float]:
    """Small whole numbers and the unit that makes them most like the table. MXFP4's come out exact."""
    exact = torch.as_tensor(table, dtype=torch.float64)
    trials = (exact / exact.abs().max() * torch.linspace(_MAX_ENTRY, 32, 53, dtype=torch.float64)[:, None]).round()
    units = trials @ exact / trials.square().sum(1)
    best = (trials * units[:, None] - exact).square().sum(1).argmin()
    return trials[best], units[best].item()
