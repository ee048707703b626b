"""Compiles the kernels for this CPU on first use, into the user's cache."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from gaudi_spec.errors import UnsupportedError, require
from gaudi_spec.host.files import atomic_file, cache_dir
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.self_test import self_test

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("kernels") / "library.c"
# No fast-math and no contraction: the source alone decides the order of every sum.
FLAGS = (
    "-O2 -std=gnu11 -D_GNU_SOURCE -pthread -fPIC -fvisibility=hidden "
    "-ffp-contract=off -fno-math-errno -fno-strict-aliasing"
)


class InstructionSet(NamedTuple):
    needs: str  # the compiler's macros for this CPU
    flags: str


_AVX2 = InstructionSet("__AVX2__ __FMA__ __F16C__", "-DWITH_AVX2 -mavx2 -mfma -mf16c -mtune=native")
_AVX512 = InstructionSet("__AVX512F__ __AVX512BW__", "-DWITH_AVX512 -mavx512f -mavx512bw -mfma -mtune=native")
INSTRUCTION_SETS = {  # the fastest first
    "avx512-vnni": InstructionSet(f"{_AVX512.needs} __AVX512VNNI__", f"{_AVX512.flags} -DWITH_VNNI -mavx512vnni"),
    "avx512": _AVX512,
    "avx2-vnni": InstructionSet(f"{_AVX2.needs} __AVXVNNI__", f"{_AVX2.flags} -DWITH_VNNI -mavxvnni"),
    "avx2": _AVX2,
    "neon": InstructionSet("__aarch64__ __ARM_FEATURE_DOTPROD", "-DWITH_NEON -march=armv8.2-a+dotprod"),
    "portable": InstructionSet("", ""),
}


class Compiler(NamedTuple):
    command: tuple[str, ...]
    macros: str  # what it predefines for this CPU: its own version, and the CPU's model and features

    @property
    def instruction_sets(self) -> list[str]:
        defined = set(self.macros.split())
        return [name for name, candidate in INSTRUCTION_SETS.items() if defined.issuperset(candidate.needs.split())]


def load_library() -> Library:
    """The fastest kernels that build and pass their self-test, or those that GAUDI_SPEC_ISA names."""
    return _first_working(find_compiler(), os.environ.get("GAUDI_SPEC_ISA", "").lower())


def find_compiler() -> Compiler:
    if os.name != "posix" or sys.byteorder != "little" or sys.maxsize < 1 << 32:
        raise UnsupportedError("The native runner needs Linux or macOS on a 64-bit, little-endian processor.")
    chosen = os.environ.get("CC", "").split()
    for name, *arguments in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if (path := shutil.which(name)) and (compiler := _probe((path, *arguments))):
            return compiler
    problem = f"CC={' '.join(chosen)} is not one that works" if chosen else "none was found"
    raise UnsupportedError(f"The native runner needs a C compiler, and {problem}. Install gcc or clang.")


@functools.cache
def _probe(command: tuple[str, ...]) -> Compiler | None:
    for target in (["-march=native"], ["-mcpu=native"], []):
        result = _run([*command, *target, "-dM", "-E", "-x", "c", os.devnull])
        if result.returncode == 0 and "__GNUC__" in result.stdout:
            return Compiler(command, "\n".join(sorted(result.stdout.splitlines())))
    return None


@functools.cache
def _first_working(compiler: Compiler, chosen: str) -> Library:
    available = compiler.instruction_sets
    require(chosen in ("", *available), f"GAUDI_SPEC_ISA is {chosen!r}, but this CPU has only {', '.join(available)}.")
    *preferred, last = [chosen] if chosen else available
    for name in preferred:
        try:
            return _open(compiler, name)
        except UnsupportedError as error:
            logger.warning("%s Trying a plainer instruction set.", error)
    return _open(compiler, last)


def _open(compiler: Compiler, name: str) -> Library:
    flags = f"{FLAGS} {INSTRUCTION_SETS[name].flags} -shared".split()
    sources = [file.read_bytes() for file in sorted(SOURCE.parent.rglob("*.[ch]"))]
    key = _digest(repr((compiler, flags, sources)).encode())
    folder = cache_dir() / "kernels"
    library = _open_cached(folder, name, key) or _build(compiler, flags, folder, name, key)
    if failure := self_test(library):
        raise UnsupportedError(f"The {name} kernels fail their self-test: {failure}.")
    return library


def _open_cached(folder: Path, name: str, key: str) -> Library | None:
    """A file is named after its content too, since loading a damaged one can crash the process."""
    try:
        for path in folder.glob(f"{name}-{key}-*.so"):
            if path.stem.endswith(_digest(path.read_bytes())):
                return Library(path, name)
    except OSError as error:
        logger.debug("Cannot use the cached kernels: %s", error)
    return None


def _build(compiler: Compiler, flags: list[str], folder: Path, name: str, key: str) -> Library:
    logger.info("Compiling the %s kernels. This happens once.", name)
    try:
        with tempfile.TemporaryDirectory(prefix="gaudi_spec-") as scratch:
            built = Path(scratch) / "kernels.so"
            result = _run([*compiler.command, *flags, str(SOURCE), "-o", str(built), "-lm"])
            if result.returncode:
                errors = [line for line in result.stderr.splitlines() if "error" in line]
                raise UnsupportedError(f"Cannot compile the {name} kernels: {(errors or ['no reason given'])[0]}.")
            code = built.read_bytes()
            path = folder / f"{name}-{key}-{_digest(code)}.so"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with atomic_file(path) as file:
                    file.write(code)
                return Library(path, name)
            except OSError as error:
                logger.warning(
                    "Cannot keep the kernels in %s: %s. Set GAUDI_SPEC_CACHE to another folder.", folder, error
                )
                return Library(built, name)
    except OSError as error:
        raise UnsupportedError(f"Cannot build the {name} kernels: {error}.") from None


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", f"error: {error}")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
