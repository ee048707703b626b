"""The temporary copies that let a run read its prompts more than once."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from gaudi_spec.errors import GaudiSpecError


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    with writing_scratch():
        file = tempfile.TemporaryFile()  # noqa: SIM115 - closed below
    try:
        yield file
    finally:
        with suppress(OSError):  # closing would repeat a write that has failed, and hide its message
            file.close()


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GaudiSpecError(
            f"Cannot keep a copy of the prompts in {tempfile.tempdir or 'a temporary folder'}: {error.strerror}. "
            "Make room, or set TMPDIR to another folder."
        ) from None
