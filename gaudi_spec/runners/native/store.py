"""Quantized weights, kept on disk so that a model is packed only once.

A file is the packed bytes and then a trailer. It holds no sizes or offsets, which all come from the plan, so nothing
in it can send the kernels astray; a checksum catches wrong numbers.
"""

from __future__ import annotations

import errno
import hashlib
import logging
import os
import re
import shutil
import struct
import time
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import torch

from gaudi_spec.host import cache
from gaudi_spec.host.files import atomic_file, cache_dir
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.runners.native.abi import GROUP, PANEL, Format
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.mapped import Mapped
from gaudi_spec.runners.native.packing import Layout, Packed

logger = logging.getLogger(__name__)

VERSION = 3  # raise it when the same checkpoint would be packed to other bytes
_MAGIC = b"gaudi-spec packed"
_TRAILER = struct.Struct(f"<{len(_MAGIC)}sI32sQ")  # the magic, the version, the key and the checksum
_SEGMENT = 64 << 20  # Python sees Ctrl-C between segments
_ABANDONED_SECONDS = 3600


class Store:
    """The file of one checkpoint at one precision. When the checkpoint changes, the new packing takes its place."""

    def __init__(self, checkpoint: Checkpoint, quantize: str, layout: Layout, library: Library, threads: int) -> None:
        self._nbytes, self._library, self._threads = layout.nbytes, library, threads
        self._source, self._limit = checkpoint.weight_files[0], cache.size_limit()
        label = re.sub(r"[^\w.]+", "-", checkpoint.name, flags=re.ASCII).strip("-.")[-60:]
        place = hashlib.sha256(os.fsencode(checkpoint.place)).hexdigest()[:16]
        self.path = cache_dir() / "weights" / f"{label}-{quantize}-{place}.packed"
        described = checkpoint.stamp(), layout.offsets, _specimens(library)
        self._key = hashlib.sha256(repr(described).encode()).digest()

    def read(self) -> Packed | None:
        """The weights, mapped, or None if they have to be packed."""
        try:
            with self.path.open("rb") as file:
                mapped = self._map(file)
        except (OSError, ValueError):  # missing, unreadable, or cut short just now
            return None
        if mapped and mapped.intact():
            cache.use(self.path, self._source)
            return mapped
        logger.info("%s is out of date or damaged. Packing the weights again.", self.path)
        return None

    def write(self, weights: Packed) -> None:
        packed = weights.data
        if packed.nbytes > self._limit:
            logger.info("The packed weights are not kept, as they are larger than GAUDI_SPEC_CACHE_GB allows.")
            cache.trim()
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._remove_abandoned()
            cache.use(self.path, self._source, coming=packed.nbytes)
            if shutil.disk_usage(self.path.parent).free < 1.1 * packed.nbytes:  # never take a disk's last bytes
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with atomic_file(self.path) as file:
                for segment in progress_bar(_segments(packed), description="Saving the packed weights"):
                    file.write(segment.data)
                    os.fsync(file.fileno())  # one long wait at the end could not be interrupted
                file.write(_TRAILER.pack(_MAGIC, VERSION, self._key, self._checksum(packed)))
        except OSError as error:
            logger.warning(
                "Cannot keep the packed weights in %s (%s), so they will be packed again next time. "
                "Make room, or set GAUDI_SPEC_CACHE to another folder.",
                self.path.parent,
                error.strerror or error,
            )

    def _map(self, file: BinaryIO) -> Mapped | None:
        trailer = os.pread(file.fileno(), _TRAILER.size + 1, self._nbytes)
        if len(trailer) != _TRAILER.size:
            return None
        *header, checksum = _TRAILER.unpack(trailer)
        if header != [_MAGIC, VERSION, self._key]:
            return None
        return Mapped(file, self._nbytes, self._library, lambda data: self._checksum(data) == checksum)

    def _checksum(self, packed: np.ndarray) -> int:
        sums = [self._library.scan(segment, self._threads) for segment in _segments(packed)]
        return sum((2 * index + 1) * value for index, value in enumerate(sums)) % 2**64

    def _remove_abandoned(self) -> None:
        """A process that was killed while writing leaves a large file behind."""
        for partial in self.path.parent.glob(".*.packed.*.partial"):
            with suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()


def _specimens(library: Library) -> list[bytes]:
    """A small matrix as these kernels pack it, so that a file in another layout is never read, whatever its version."""
    matrix = (torch.arange(4 * PANEL * GROUP) ** 2 % 251 - 125.0).view(2 * PANEL, 2 * GROUP)
    specimens = []
    for format in (Format.INT8, Format.INT4):
        packed = np.zeros(library.matrix_bytes(format, *matrix.shape), np.uint8)
        list(library.pack(matrix, format, packed, 1))
        specimens.append(packed.tobytes())
    return specimens


def _segments(packed: np.ndarray) -> list[np.ndarray]:
    return [packed[start : start + _SEGMENT] for start in range(0, packed.nbytes, _SEGMENT)]
