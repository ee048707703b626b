"""Keeps the large things in the cache folder within bounds: packed weights and OpenVINO exports.

Beside each lies a note that names the checkpoint's file. The note's time is that of the last use.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from gaudi_spec.errors import require
from gaudi_spec.host.files import cache_dir, write_text

_log = logging.getLogger(__name__)

_VERSION = 1
_NOTE = ".source"
_LIMIT = "GAUDI_SPEC_CACHE_GB"
_USUAL_GB = 100
_GRACE_SECONDS = 24 * 3600  # a checkpoint may only be out of sight, as from another container with the same cache


def size_limit() -> float:
    """In bytes."""
    text, limit = os.environ.get(_LIMIT) or str(_USUAL_GB), -1.0
    with suppress(ValueError):
        limit = float(text)
    require(limit >= 0, f"{_LIMIT} is {text!r}. Set it to a number of gigabytes, such as {_USUAL_GB}.")
    return limit * 1e9


def use(entry: Path, source: Path, coming: int = 0) -> None:
    """Note that an entry is in use, and drop others: those whose checkpoint is gone, then the least recently used.

    `coming` is the size of an entry that is about to be written. A cache that is read-only stays as it is.
    """
    with suppress(OSError):
        write_text(_note(entry), json.dumps({"version": _VERSION, "source": os.path.abspath(source)}))
        trim(coming or _size(entry), but=entry)


def trim(total: int = 0, but: Path | None = None) -> None:
    """`total` bytes are taken already."""
    limit = size_limit()
    with suppress(OSError):
        for other in sorted((other for other in _entries() if other != but), key=_last_used, reverse=True):
            if _is_orphan(other):
                _drop(other, "its checkpoint is gone")
            elif (total := total + _size(other)) > limit:
                _drop(other, f"the cache is over its {limit / 1e9:g} GB ({_LIMIT})")


def _entries() -> list[Path]:
    exports = (path for path in cache_dir().glob("openvino/v*/[!.]*") if (path / "openvino_model.xml").is_file())
    return [*cache_dir().glob("weights/*.packed"), *exports]


def _note(entry: Path) -> Path:
    return entry.with_name(entry.name + _NOTE)


def _last_used(entry: Path) -> float:
    return (_note(entry) if _note(entry).exists() else entry).stat().st_mtime


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in (entry.rglob("*") if entry.is_dir() else [entry]))


def _is_orphan(entry: Path) -> bool:
    try:
        gone = not os.path.exists(json.loads(_note(entry).read_bytes())["source"])
    except (OSError, ValueError, LookupError, TypeError):  # the first release wrote no notes
        return False
    return gone and time.time() - _last_used(entry) > _GRACE_SECONDS


def _drop(entry: Path, reason: str) -> None:
    """A process that has it mapped keeps its bytes."""
    _log.info("Dropping %s, as %s.", entry, reason)
    if entry.is_dir():  # it loses its name first, since a folder that has one is taken to be whole
        shutil.rmtree(entry.rename(entry.with_name(f".{entry.name}.partial-{os.getpid()}")))
    else:
        entry.unlink(missing_ok=True)
    _note(entry).unlink(missing_ok=True)
