"""This process's place among the ranks, as its launcher gave it. This module imports nothing heavy."""

import os
import time

from gaudi_spec.errors import GaudiSpecError, require

_GIVE_WAY_SECONDS = 8


class RankLostError(GaudiSpecError):
    """Another rank has stopped, so this one cannot go on."""


def world_size() -> int:
    """The number of ranks; 1 without a launcher."""
    # Clusters export WORLD_SIZE to whole jobs. Only a launcher of ranks adds LOCAL_RANK.
    return max(1, _number("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def rank() -> int:
    return _number("RANK", local_rank()) if world_size() > 1 else 0


def local_rank() -> int:
    """The rank among those on this machine."""
    return _number("LOCAL_RANK", 0) if world_size() > 1 else 0


def local_world_size() -> int:
    """The number of ranks on this machine."""
    # deepspeed sets the first variable, torchrun the second.
    return _number("LOCAL_SIZE", _number("LOCAL_WORLD_SIZE", world_size())) if world_size() > 1 else 1


def is_leader() -> bool:
    """Whether this is the rank that drafts, accepts, prints and writes."""
    return rank() == 0


def give_way(error: BaseException) -> None:
    """Before reporting an error, let rank 0 report it first if it has it too. The launcher then ends this rank."""
    if not is_leader() and not isinstance(error, RankLostError):
        time.sleep(_GIVE_WAY_SECONDS)


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    require(text.isdecimal(), f"The environment has {variable}={text!r}. Unset it, or let the launcher set it.")
    return int(text)
