"""Exports, made once and kept in the cache. A folder gets its name only when it is whole."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.host import cache
from gaudi_spec.host.extras import require_extra
from gaudi_spec.host.files import cache_dir
from gaudi_spec.host.memory import require_memory
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.models.checkpoint import Checkpoint, is_plain
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.weights import read_model

_log = logging.getLogger(__name__)
_FORMAT = "v2"  # changes with the way that exports are made
_EXPORTER = Path(__file__).with_name("exporter.py")


def cached_export(checkpoint: Checkpoint, options: LoadOptions, quantize: str) -> Path:
    """The folder of the checkpoint's export at this precision, made now if there is none."""
    source = Path(checkpoint.name) if checkpoint.from_hub else checkpoint.path.resolve()
    label = re.sub(r"[^A-Za-z0-9._-]+", "-", source.name)
    folder = cache_dir() / "openvino" / _FORMAT / f"{label[:60]}-{quantize}-{_fingerprint(checkpoint)}"
    if folder.is_dir():
        _log.info("Using the export in %s.", folder)
        cache.use(folder, checkpoint.weight_files[0])
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _acquire(FileLock(f"{folder}.lock")):
            if not folder.is_dir():
                _log.info("Exporting %s for OpenVINO, once, to %s.", checkpoint.name, folder)
                _export_atomically(checkpoint, options, quantize, folder)
    except OSError as error:
        raise GaudiSpecError(
            f"Cannot store the export of {checkpoint.name} in {folder.parent}: {error.strerror}. "
            "Set GAUDI_SPEC_CACHE to another folder."
        ) from None
    cache.use(folder, checkpoint.weight_files[0])
    return folder


def export(checkpoint: Checkpoint, options: LoadOptions, quantize: str, output: Path) -> None:
    """Run the exporter, which fills the folder `output`."""
    tools = ["nncf"] if checkpoint.exported_for else ["nncf", "optimum.intel" if find_spec("optimum") else "optimum"]
    require_extra("openvino", f"Exporting {checkpoint.name} for OpenVINO", *tools)
    size = sum(file.stat().st_size for file in checkpoint.weight_files)
    require_memory(size, f"exporting {checkpoint.name}", "export it on a larger machine with optimum-cli")
    flags = {"--trust_remote_code": options.trust_remote_code, "--exported": checkpoint.exported_for}
    with _source(checkpoint, options, output.parent) as source, tempfile.TemporaryFile(dir=output.parent) as log:
        command = [sys.executable, *map(str, (_EXPORTER, source, output, quantize))]
        command += [flag for flag, given in flags.items() if given]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log) as process:
            try:
                _wait(process)
            finally:
                process.kill()
                process.wait()
        log.seek(0)
        lines = log.read().decode(errors="replace").strip().splitlines()
    if process.returncode < 0:
        raise GaudiSpecError(
            f"The export of {checkpoint.name} was ended by signal {-process.returncode}, perhaps for lack of memory. "
            "Free some, or export it on a larger machine with optimum-cli."
        )
    if process.returncode:
        reason = (lines or ["no reason is given"])[-1].split(". ")[0].rstrip(".")
        raise GaudiSpecError(
            f"Cannot export {checkpoint.name} for OpenVINO: {reason}. Check that optimum-intel supports the model and "
            "that the disk has room, or use --runner auto."
        )


@contextmanager
def _source(checkpoint: Checkpoint, options: LoadOptions, scratch: Path) -> Iterator[Path]:
    """A folder from which transformers, and so the exporter, reads the model that the other runners execute."""
    if checkpoint.exported_for or is_plain(checkpoint):
        if not (checkpoint.exported_for or checkpoint.quantized):
            read_model(checkpoint, replace(options, bf16=True))  # the exporter would not say that a tensor is left over
        yield checkpoint.path.resolve()
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        read_model(checkpoint, options).save_pretrained(folder)
        yield Path(folder)


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Of all that the graph is traced from. A Hub snapshot's path names its commit; other files may be rewritten."""
    described = [] if checkpoint.gguf else [checkpoint.path / "config.json", *sorted(checkpoint.path.glob("*.py"))]
    files = [*described, *checkpoint.weight_files]
    stamps = (
        [] if checkpoint.from_hub else [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    )
    return hashlib.sha256(json.dumps([str(checkpoint.place), stamps]).encode()).hexdigest()[:16]


def _acquire(lock: FileLock) -> AcquireReturnProxy:
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        _log.info("Waiting for another process that is making the same export.")
        return lock.acquire()


def _export_atomically(checkpoint: Checkpoint, options: LoadOptions, quantize: str, folder: Path) -> None:
    prefix = f".{folder.name}.partial-"
    for abandoned in folder.parent.glob(f"{prefix}*"):  # by a process that was killed; we hold the lock now
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch:
        partial = Path(scratch) / "model"
        partial.mkdir()
        export(checkpoint, options, quantize, partial)
        for file in filter(Path.is_file, partial.iterdir()):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        partial.rename(folder)


def _wait(process: subprocess.Popen[bytes]) -> None:
    """The exporter does not say how far it is, so the bar shows only the time."""
    with progress_bar(description="Exporting", bar_format="{desc}: {elapsed}") as bar:
        while True:
            try:
                process.wait(timeout=0.5)
                return
            except subprocess.TimeoutExpired:
                bar.update()
