"""Rotary position embeddings, as tables of cosines and sines."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.config import rope_switch

# Dynamic scaling starts only past max_position_embeddings, where every runner stops.
_SCALINGS = ("linear", "dynamic", "llama3", "yarn", "longrope")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[tuple[float, ...], ...]  # for short texts and, with LongRoPE, for long ones
    gain: float = 1.0
    switch: int | None = None  # a text longer than this is long
    still: int = 0  # further pairs of channels, after those with a frequency, that do not turn
    growth: tuple[float, int] | None = None  # (b, n): the gain is multiplied by 1 + b log(1 + position // n)
    lag: int = 0  # a token is turned as if it stood this much earlier

    @property
    def size(self) -> int:
        """The channels of a head that are turned."""
        return 2 * len(self.frequencies[0])

    @property
    def span(self) -> int:
        """From a channel to the other one of its pair."""
        return len(self.frequencies[0]) + self.still

    def table(self, capacity: int) -> torch.Tensor:
        """[short and long, capacity, size]. The angles are fp32 products, as in transformers."""
        positions = torch.arange(capacity)[:, None] - self.lag
        angles = positions.float() * torch.tensor(self.frequencies, dtype=torch.float32)[:, None]
        table = torch.cat([angles.cos(), angles.sin()], dim=-1).mul_(self.gain)
        return table.mul_(1 + self.growth[0] * (positions // self.growth[1]).log1p()) if self.growth else table


def read_rope(config: Any, head_size: int, layer_type: str, *, partial: bool = False) -> Rope:
    """The RoPE of one type of layer. `partial` says whether the family can turn only part of a head."""
    parameters, selector = _parameters(config, layer_type)
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind == "proportional":
        frequencies = ROPE_INIT_FUNCTIONS[kind](config, None, **selector)[0]
        turning = frequencies[frequencies != 0]
        return Rope((tuple(turning.tolist()),), still=len(frequencies) - len(turning))
    size = int(head_size * parameters.get("partial_rotary_factor", 1.0))
    if size != head_size and not partial:
        raise UnsupportedError(f"The native runner has no partial RoPE for {config.model_type} models.")
    if kind == "default":
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        return Rope((tuple(frequencies.tolist()),))
    if kind not in _SCALINGS:
        raise UnsupportedError(f"The native runner has no {kind!r} RoPE scaling.")
    short, gain = ROPE_INIT_FUNCTIONS[kind](config, None, **selector)
    if kind != "longrope":
        return Rope((tuple(short.tolist()),), gain)
    switch = rope_switch(config)
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, None, seq_len=switch + 1, **selector)
    return Rope((tuple(short.tolist()), tuple(long.tolist())), gain, switch)


def _parameters(config: Any, layer_type: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings as transformers 5 has them, and the arguments that select them in its functions."""
    if hasattr(config, "standardize_rope_params"):
        if layer_type in config.rope_parameters:
            return config.rope_parameters[layer_type], {"layer_type": layer_type}
        return config.rope_parameters, {}
    if getattr(config, "rope_parameters", None):
        raise UnsupportedError("This config was saved by transformers 5, and transformers 4 misreads its RoPE.")
    if layer_type == "sliding_attention" and hasattr(config, "rope_local_base_freq"):
        return {"rope_theta": config.rope_local_base_freq}, {}
    return {
        **(getattr(config, "rope_scaling", None) or {}),
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": getattr(config, "partial_rotary_factor", 1.0),
    }, {}
