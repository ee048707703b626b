"""The kernels under sanitizers, other compilers and emulators, against what they gave in this process."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gaudi_spec.runners.native.build import FLAGS, INSTRUCTION_SETS, SOURCE, find_compiler
from tests.runners.native.recording import record_calls

HERE = Path(__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-psabi"]
# With this set, as it is in CI, a missing tool is a failure.
slow = pytest.mark.skipif(not os.environ.get("GAUDI_SPEC_ALL_BUILDS"), reason="set GAUDI_SPEC_ALL_BUILDS=1")


@pytest.fixture(scope="module")
def repeat(tmp_path_factory):
    calls, driver = record_calls(), tmp_path_factory.mktemp("driver") / "driver"

    def repeat(compiler, flags, launcher=()):
        for tool in (compiler[0], *launcher[:1]):
            assert shutil.which(tool), f"needs {tool}"
        command = [*compiler, *FLAGS.split(), *flags, f"-I{SOURCE.parent}", HERE / "driver.c", "-o", driver, "-lm"]
        built = subprocess.run(command, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # its tracing is refused in many containers
        ran = subprocess.run(
            [*launcher, driver], input=b"".join(call.message for call in calls), capture_output=True, env=environment
        )
        assert ran.returncode == 0, ran.stderr.decode()
        assert len(ran.stdout) == sum(len(call.result) for call in calls)
        at = 0
        for call in calls:
            result, at = ran.stdout[at : at + len(call.result)], at + len(call.result)
            if call.tolerance:
                found, expected = np.frombuffer(result, np.float32), np.frombuffer(call.result, np.float32)
                assert np.linalg.norm(found - expected) <= call.tolerance * np.linalg.norm(expected), call.label
            else:
                assert result == call.result, call.label

    return repeat


def flags_of(name=None):
    return INSTRUCTION_SETS[name or find_compiler().instruction_sets[0]].flags.split()


def test_no_memory_error_or_undefined_behaviour(repeat):
    sanitizers = ["-Og", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    repeat(find_compiler().command, [*flags_of(), *sanitizers, "-DUNROLLED=for"])


@slow
def test_no_data_race(repeat):
    if subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode:
        pytest.skip("ThreadSanitizer needs fixed addresses, which this container does not allow")
    repeat(find_compiler().command, [*flags_of(), "-O1", "-fsanitize=thread", "-DUNROLLED=for"], ["setarch", "-R"])


@slow
@pytest.mark.parametrize("name", [None, "portable"])
def test_clang_gives_the_same_results(repeat, name):
    repeat(["clang"], [*flags_of(name), *WARNINGS])


@slow
def test_neon_gives_the_same_results(repeat):
    repeat(["aarch64-linux-gnu-gcc"], [*flags_of("neon"), "-static", *WARNINGS], ["qemu-aarch64", "-cpu", "max"])


@slow
@pytest.mark.parametrize("name", ["avx512-vnni", "avx512", "avx2-vnni"])
def test_emulated_instruction_set_gives_the_same_results(repeat, name):
    switches = [flag for flag in flags_of(name) if flag.startswith("-D")]
    repeat(find_compiler().command, [*switches, f"-I{HERE / 'emulated'}", "-O0", "-Wno-psabi", "-DUNROLLED=for"])


@slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("name", ["avx512-vnni", "avx512", "avx2-vnni", "avx2"])
def test_instruction_set_compiles_without_warnings(compiler, name):
    command = [compiler, *FLAGS.split(), *flags_of(name), *WARNINGS, "-c", SOURCE, "-o", os.devnull]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
