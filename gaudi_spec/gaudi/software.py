"""Which of Intel's software is installed, and which classes and mode follow from it. This module imports no torch."""

from __future__ import annotations

import importlib.metadata
import os
import re
from collections.abc import Iterator
from functools import cache

from gaudi_spec.options import LoadOptions

KNOWN_RELEASE = "1.24"
IMAGE = "vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0"
ANY_VERSION = "GAUDI_SPEC_ANY_VERSION"
_OPTIMUM_RELEASE, _OPTIMUMS_TRANSFORMERS = "1.21", "4.55"


@cache  # each look-up searches `sys.path`, and `generate` asks at every call
def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def bridge_version() -> str | None:
    """The version of Intel's PyTorch bridge, which is that of the Gaudi software."""
    return installed("habana-torch-plugin")


def release(version: str, parts: int = 2) -> str:
    """1.24 from 1.24.0.1007 or 1.24.0-abcdef."""
    match = re.search(r"\d+" + r"\.\d+" * (parts - 1), version)
    return match[0] if match else version


def has_lazy_mode() -> bool:
    """Only Intel's fork of torch has. Its versions look like 2.5.1a0+git6fc067b or 2.9.0+hpu_1.23.0-695.git8598e6d."""
    return (installed("torch") or "").partition("+")[2].startswith(("git", "hpu"))


def why_not_optimum() -> str | None:
    """Why optimum-habana's classes and `generate` are not used; None if they are."""
    if installed("optimum-habana") is None:
        return "optimum-habana is not installed"
    transformers = installed("transformers") or "none"
    if release(transformers) != _OPTIMUMS_TRANSFORMERS:
        return f"optimum-habana needs transformers {_OPTIMUMS_TRANSFORMERS}, not {transformers}"
    return None


def uses_optimum() -> bool:
    return why_not_optimum() is None


def compiles(options: LoadOptions) -> bool:
    """Whether steps go through `torch.compile`, which takes the place of HPU graphs where there is no lazy mode."""
    return options.torch_compile or not has_lazy_mode()


def captures_graphs(options: LoadOptions) -> bool:
    return options.gaudi.use_hpu_graphs and not compiles(options)


def choices() -> Iterator[str]:
    """For the log: what the installed software decides, and why."""
    if reason := why_not_optimum():
        yield f"Using transformers' own classes, since {reason}."
    if not has_lazy_mode():
        yield (
            f"Using eager mode with torch.compile, since torch {installed('torch')} is upstream's, "
            "which has no lazy mode and no HPU graphs."
        )


def cautions() -> Iterator[str]:
    """A warning for each release that this project was not written against."""
    if os.environ.get(ANY_VERSION):
        return
    found = {
        "Gaudi software": (bridge_version(), KNOWN_RELEASE),
        "optimum-habana": (installed("optimum-habana") if uses_optimum() else None, _OPTIMUM_RELEASE),
    }
    for name, (version, known) in found.items():
        if version and release(version) != known:
            yield (
                f"{name} {version} is installed, and gaudi-spec was written for {known}. Each model that takes drafts "
                f"must pass the self-check on it. {ANY_VERSION}=1 silences this."
            )
