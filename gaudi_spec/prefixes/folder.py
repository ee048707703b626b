"""Prefixes on disk: a file for each block or state, written by a thread so that no step waits for it.

A file is named after its account and key. It holds a header, and then bytes whose length the reader already knows.
"""

from __future__ import annotations

import errno
import logging
import os
import re
import shutil
import struct
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from gaudi_spec.errors import InputError, require
from gaudi_spec.prefixes.ledger import Entry, Ledger

logger = logging.getLogger(__name__)

VERSION = 1  # of the files, and of how keys are made
_MAGIC = b"gaudi-spec prefix"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sI32sI")  # the magic, the version, the key and the CRC-32
_NAME = re.compile(r"([0-9a-f]{8})-([0-9a-f]{64})\.prefix")
_PARTIAL = ".prefix-partial"
_FILE_BYTES = 4096  # counted for each file beside its content
_LEFT_FREE = 1 << 30


def private_folder(parent: Path) -> Path:
    """Make the folder for the files. The user's own is left as it is, as it may hold other things."""
    path = parent / "gaudi-spec-prefixes"
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        require(
            not path.is_symlink() and path.stat().st_uid == os.geteuid(),
            f"{path} is a link or another user's, and prompts could be read from it. Give another --prefix_cache_dir.",
        )
        path.chmod(0o700)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"Cannot write in {parent}: {error.strerror}. Give another --prefix_cache_dir.") from None
    return path


class Folder:
    def __init__(self, parent: Path, limit: int, most_unwritten: int) -> None:
        self._path = private_folder(parent)
        self.ledger = Ledger(limit, self._delete)
        self._writer = ThreadPoolExecutor(1, "prefixes")  # one, so that a file's write and its deletion keep order
        self._unwritten: dict[Entry, np.ndarray] = {}
        self._most_unwritten = most_unwritten
        self._warned = False
        self._take_stock()

    def admit(self, entry: Entry, size: int, rank: float) -> bool:
        """Whether it wants this entry to be `put`. A disk that falls behind misses some."""
        behind = sum(data.nbytes for data in list(self._unwritten.values())) > self._most_unwritten
        return not behind and self.ledger.admit(entry, size + _FILE_BYTES, rank)

    def put(self, entry: Entry, data: np.ndarray, depth: int) -> None:
        self._unwritten[entry] = data
        self._writer.submit(self._write, entry, data)
        self.touch(entry, depth)

    def touch(self, entry: Entry, depth: int) -> None:
        """Files' times carry their order over a restart. One deeper in its text is dated earlier, to go first."""
        moment = time.time_ns() - depth * 10**9
        self._writer.submit(os.utime, self._file(entry), ns=(moment, moment))  # it may have gone, which is no matter

    def get(self, entry: Entry, size: int) -> np.ndarray | None:
        if (data := self._unwritten.get(entry)) is not None:
            return data
        data = np.empty(size, np.uint8)
        with suppress(OSError), self._file(entry).open("rb") as file:
            header = file.read(_HEADER.size)
            if file.readinto(data.data) == size and header == _header(entry, data):
                return data
            logger.warning("A file in %s is damaged, so its part of a prompt is read again.", self._path)
        self.ledger.remove(entry)
        self._delete(entry)
        return None

    def close(self) -> None:
        self._writer.shutdown()

    def _take_stock(self) -> None:
        """Files of other models count too, and being unused they go first. Nothing of another name is touched."""
        found = []
        for file in os.scandir(self._path):
            with suppress(OSError):
                if file.name.endswith(_PARTIAL):
                    os.unlink(file)
                elif (name := _NAME.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                    found.append((file.stat().st_mtime_ns, file.stat().st_size, Entry(name[1], bytes.fromhex(name[2]))))
        for rank, (_, size, entry) in enumerate(sorted(found), -len(found) - 1):
            if not self.ledger.admit(entry, size - _HEADER.size + _FILE_BYTES, rank):
                self._delete(entry)

    def _write(self, entry: Entry, data: np.ndarray) -> None:
        """Without fsync: the checksum catches what a power cut leaves."""
        partial = self._file(entry).with_suffix(f".{os.getpid()}{_PARTIAL}")
        try:
            if shutil.disk_usage(self._path).free < data.nbytes + _LEFT_FREE:
                raise OSError(errno.ENOSPC, "less than 1 GB is free")
            with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines([_header(entry, data), data.data])
            partial.replace(self._file(entry))
        except OSError as error:
            if not self._warned:
                logger.warning("Cannot keep prefixes in %s: %s. The server goes on.", self._path, error.strerror)
            self._warned = True
            partial.unlink(missing_ok=True)
        finally:
            self._unwritten.pop(entry, None)

    def _delete(self, entry: Entry) -> None:
        self._writer.submit(self._file(entry).unlink, missing_ok=True)

    def _file(self, entry: Entry) -> Path:
        return self._path / f"{entry.account}-{entry.key.hex()}.prefix"


def _header(entry: Entry, data: np.ndarray) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, entry.key, zlib.crc32(data.data))
