"""An exported model, read and checked."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any

from gaudi_spec.errors import InputError, require
from gaudi_spec.models.checkpoint import OPENVINO_FILES
from gaudi_spec.runners.openvino.devices import core

_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}
_KEYS_OR_VALUES = re.compile(r"past_key_values\.\d+\.(key|value)")
_PRECISIONS = {"u8": "int8", "i8": "int8", "u4": "int4", "i4": "int4"}
_REMEDY = "Export it with: optimum-cli export openvino --task text-generation-with-past"


class Graph:
    """A stateful decoder: each call appends to the keys and values that it keeps."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        try:
            self.model = core().read_model(*(folder / file for file in OPENVINO_FILES))
        except RuntimeError as error:
            raise InputError(
                f"The OpenVINO model in {folder} is truncated or damaged: {cause(error)} "
                "Delete it, then export or copy it again."
            ) from None
        self.inputs = {port.any_name for port in self.model.inputs}
        self._check()
        self.vocab_size: int = self.model.output(0).partial_shape[2].get_length()
        weights: Counter[str] = Counter()
        for node in self.model.get_ops():
            if node.get_type_name() == "Constant":
                weights[node.get_element_type().get_type_name()] += node.get_byte_size()
        self.weight_bytes = (folder / OPENVINO_FILES[1]).stat().st_size
        # The narrowest type names the format: the embeddings of an int4 model are int8, and may outweigh the rest.
        main = [kind for kind, size in weights.items() if size > self.weight_bytes / 20]
        narrowest = min(main, key=_bits, default="f32")
        self.precision = _PRECISIONS.get(narrowest, narrowest)
        self.quantized = _bits(narrowest) < 16

    @property
    def slot_elements(self) -> int:
        """The numbers that the cache holds for one token."""
        shapes = (variable.get_info().data_shape for variable in self.model.get_variables())
        return sum(shape[1].get_length() * shape[3].get_length() for shape in shapes)

    @property
    def fuses_attention(self) -> bool:
        return any(node.get_type_name() == "ScaledDotProductAttention" for node in self.model.get_ops())

    def _check(self) -> None:
        states = [variable.get_info() for variable in self.model.get_variables()]
        require(states, f"{self.name} keeps no KV cache of its own. {_REMEDY}, and without --disable-stateful.")
        require(
            all(_KEYS_OR_VALUES.match(state.variable_id) for state in states),
            f"{self.name} keeps a recurrent state, which cannot be rolled back after a rejected draft. "
            "Give the original model, without --runner openvino.",
        )
        logits = self.model.output(0).partial_shape
        require(
            {"input_ids", "attention_mask"} <= self.inputs <= _INPUTS
            and all(_is_by_head_then_slot(state.data_shape) for state in states)
            and len(logits) == 3
            and logits[2].is_static,
            f"{self.name} is not laid out as a text decoder; it takes {', '.join(sorted(self.inputs))}. {_REMEDY}",
        )


def cause(error: Exception) -> str:
    """OpenVINO's message, without the lines that only say where in its source it was raised."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not re.search(r"pp:\d+:?$", line)]
    return (lines[0] if lines else "no reason is given").rstrip(".:!") + "."


def _bits(kind: str) -> int:
    return int(re.findall(r"\d+", kind + " 64")[0])


def _is_by_head_then_slot(shape: Any) -> bool:
    """[batch, heads, slots, head size]"""
    return [size.is_static for size in shape][1:] == [True, False, True]
