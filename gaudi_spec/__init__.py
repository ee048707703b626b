"""Assisted (speculative) decoding for causal language models, on Intel Gaudi and on CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gaudi_spec.decoding.request import Completion, Token
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.engine.statistics import Statistics
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.loading.prepare import load

if TYPE_CHECKING:
    from gaudi_spec.engine.engine import Engine
    from gaudi_spec.mixin.attach import adapt

__version__ = "0.2.0"
__all__ = ["Completion", "Engine", "GaudiOptions", "GaudiSpecError", "Settings", "Statistics", "Token", "adapt", "load"]

# These import torch, which reads Gaudi's environment variables once, so `load` must be able to set them first.
_LAZY = {"Engine": "gaudi_spec.engine.engine", "adapt": "gaudi_spec.mixin.attach"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
