"""Where the package keeps files, and how it writes them."""

import errno
import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def user_path(name: str | Path) -> Path:
    """A path as a user typed it. `Path.expanduser` would raise for a ~name that is nobody's."""
    return Path(os.path.expanduser(name))


def read_small(name: str, megabytes: int) -> bytes:
    """A file that a user has named, and that may be a model or a device by mistake. Too large is an `OSError` too."""
    with user_path(name).open("rb") as file:
        data = file.read((megabytes << 20) + 1)
    if len(data) > megabytes << 20:
        raise OSError(errno.EFBIG, f"it is larger than {megabytes} MB")
    return data


def cache_dir() -> Path:
    """The folder for all that can be rebuilt. It may not exist yet."""
    if chosen := os.environ.get("GAUDI_SPEC_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gaudi_spec"


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, and leaves nothing behind otherwise."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def file_sha256(path: Path, on_block: Callable[[int], object] = int) -> str:
    """`on_block` is told each block's size. `hashlib.file_digest` needs Python 3.11, and tells no progress."""
    state = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**23):
            state.update(block)
            on_block(len(block))
    return state.hexdigest()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_file(path) as file:
        file.write(text.encode())
