"""What its owner has done to a loaded model."""

import copy
from typing import Any

import torch

_LIBRARIES = ("torch", "transformers", "optimum", "deepspeed", "neural_compressor", "gaudi_spec")
_PEFT_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def state(model: Any) -> tuple[Any, ...]:
    """Changes with the modules, hooks, adapters and weights, except for a write through `.data`."""
    # On an HPU, asking for an address can force a lazy tensor's evaluation.
    weights = [
        (id(weight), weight.device, weight.dtype, weight.is_cpu and weight.data_ptr(), _version(weight))
        for weight in model.parameters()
    ]
    adapters = [repr(vars(part)[name]) for part in model.modules() for name in _PEFT_STATE if name in vars(part)]
    modules = [(id(part), type(part), type(part).forward, id(vars(part).get("forward"))) for part in model.modules()]
    return modules, weights, adapters, _hooks(model)


def is_customized(model: Any) -> bool:
    """Whether the forward pass runs code of the caller's, or adapters."""
    replaced = any("forward" in vars(part) or not _is_library(part.forward) for part in model.modules())
    return replaced or bool(_hooks(model)) or hasattr(model, "peft_config")


def has_routed_adapters(model: Any) -> bool:
    """PEFT tells its layers by hooks which rows (`adapter_names`) or positions (aLoRA, X-LoRA) of a call to adapt."""
    hooks = (hook for part in model.modules() for hook in part._forward_pre_hooks.values())
    return hasattr(model, "peft_config") and any(
        getattr(getattr(hook, "func", hook), "__module__", "").startswith("peft.") for hook in hooks
    )


def is_as_configured(model: Any) -> bool:
    """Whether the model has just the modules that its config builds, with the same activations."""
    if is_customized(model):
        return False
    original = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    with torch.device("meta"):
        fresh = original(copy.deepcopy(model.config))
    return _layout(model) == _layout(fresh)


def _layout(model: Any) -> list[tuple[str, type]]:
    return [(name, type(part)) for name, part in model.named_modules(remove_duplicate=False) if name]


def _is_library(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _hooks(model: Any) -> list[int]:
    """The numbers of the caller's forward hooks."""
    return [
        number
        for part in model.modules()
        for number, hook in (*part._forward_hooks.items(), *part._forward_pre_hooks.items())
        if not _is_library(hook)
    ]
