"""Packed weights that stay in their file, which another program may cut short or overwrite at any moment."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.runners.native.arena import address, prefer_huge_pages
from gaudi_spec.runners.native.library import Library, pool_lock
from gaudi_spec.runners.native.packing import Packed


class Mapped(Packed):
    def __init__(self, file: BinaryIO, nbytes: int, library: Library, verify: Callable[[np.ndarray], bool]) -> None:
        memory = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_READ)
        prefer_huge_pages(memory)
        super().__init__(np.frombuffer(memory, np.uint8))
        self._range, self._library, self._verify = (address(self.data), nbytes), library, verify
        self._name, self._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._verified: tuple[int, int] | None = None  # the file's size and time when its checksum was last right

    def intact(self) -> bool:
        """The checksum is taken again only if the file has changed."""
        status = os.fstat(self._descriptor)
        if self._verified != (stamp := (status.st_size, status.st_ctime_ns)):
            with pool_lock:
                self._library.guard(*self._range)
                try:
                    self._verified = stamp if self._verify(self.data) else None
                finally:
                    self._unguard()
        return self._verified is not None

    def reading(self) -> Mapped:
        return self

    def __enter__(self) -> None:
        self._library.guard(*self._range)

    def __exit__(self, *_: object) -> None:
        self._unguard()
        if not self.intact():
            raise GaudiSpecError(
                f"The packed weights in {self._name} were cut short or overwritten while in use. "
                "Load the model again, and they will be packed anew."
            )

    def _unguard(self) -> None:
        if self._library.unguard():
            self._verified = None
