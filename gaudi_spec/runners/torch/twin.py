"""A private view of a model: the same tensors in modules of our own, which we may change freely."""

from __future__ import annotations

import copy
from types import MethodType
from typing import Any

from torch import nn
from transformers import PretrainedConfig


def twin(model: Any) -> Any:
    """Copy the tree of modules and the configs, and share everything else.

    `deepcopy` would copy the weights, and fails on the process groups in a sharded model.
    """
    copies: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, PretrainedConfig):
            return copy.deepcopy(value, copies)
        if isinstance(value, MethodType) and id(value.__self__) in copies:
            return MethodType(value.__func__, copies[id(value.__self__)])
        if not isinstance(value, nn.Module):
            return value
        if id(value) not in copies:
            # An adapted model's `generate` is our loop, and a self-check needs the library's.
            clone = copies[id(value)] = object.__new__(vars(type(value)).get("_unadapted", type(value)))
            for name, item in vars(value).items():
                # The dicts and sets hold parameters, buffers and hooks.
                vars(clone)[name] = item.copy() if isinstance(item, dict | set) else visit(item)
            vars(clone)["_modules"] = {name: visit(child) for name, child in value._modules.items()}
            if hasattr(value, "clear_cache"):  # `wrap_in_hpu_graph` left a `forward` that calls the original
                vars(clone).pop("forward", None)
        return copies[id(value)]

    return visit(model)
