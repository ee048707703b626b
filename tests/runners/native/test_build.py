import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from gaudi_spec.errors import InputError, UnsupportedError
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.native import bandwidth, build
from gaudi_spec.runners.native.abi import Kind
from gaudi_spec.runners.native.backend import NativeBackend
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.self_test import self_test


def check():
    NativeBackend().check(transformers.LlamaConfig(), LoadOptions(), "none")


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty cache, and a compiler that copies a library built already. The commands that it was given."""
    code, commands = Path(build.load_library()._c._name).read_bytes(), []

    def compile_(command):
        commands.append(command)
        Path(command[command.index("-o") + 1]).write_bytes(code)
        return subprocess.CompletedProcess(command, 0, "", "")

    monkeypatch.setattr(build, "_run", compile_)
    monkeypatch.setattr(build, "_first_working", build._first_working.__wrapped__)
    monkeypatch.setenv("GAUDI_SPEC_CACHE", str(tmp_path / "cache"))
    return commands


def test_kernels_are_compiled_once_for_each_compiler_and_cpu(compilations, monkeypatch):
    check(), check()
    assert len(compilations) == 1
    compiler = build.find_compiler()
    monkeypatch.setattr(build, "find_compiler", lambda: compiler._replace(macros=compiler.macros + " __other__"))
    check()
    assert len(compilations) == 2


def test_damaged_library_is_compiled_again(compilations, tmp_path):
    check()
    (file,) = (tmp_path / "cache" / "kernels").iterdir()
    whole = file.read_bytes()
    file.unlink()
    file.write_bytes(whole[:5000])
    check()
    assert len(compilations) == 2
    assert file.read_bytes() == whole


def test_unwritable_cache_is_a_warning(compilations, tmp_path, caplog):
    (tmp_path / "cache").touch()
    check()
    assert "GAUDI_SPEC_CACHE" in caplog.text


def test_kernels_that_fail_their_self_test_give_way_to_plainer_ones(compilations, monkeypatch, caplog):
    compiler = build.find_compiler()._replace(macros="__AVX2__ __FMA__ __F16C__ __AVX512F__ __AVX512BW__")
    monkeypatch.setattr(build, "find_compiler", lambda: compiler)
    monkeypatch.setattr(build, "self_test", lambda library: "wrong" if library.instructions == "avx512" else None)
    assert build.load_library().instructions == "avx2"
    assert "avx512 kernels fail their self-test" in caplog.text

    monkeypatch.setattr(build, "self_test", lambda _: "wrong")
    with pytest.raises(UnsupportedError, match="portable kernels fail"):
        check()


def test_self_test_notices_wrong_weights(monkeypatch):
    library, pack = build.load_library(), Library.pack
    monkeypatch.setattr(Library, "pack", lambda self, matrix, *rest, **k: pack(self, torch.roll(matrix, 1), *rest, **k))
    assert self_test(library) == "a wrong product in f32"


@pytest.mark.parametrize(
    ("kind", "part"),
    [(Kind.STORE, "attention"), (Kind.CONVOLVE, "convolution"), (Kind.DELTA, "recurrence"), (Kind.ROUTE, "routing")],
)
def test_self_test_notices_an_operation_that_goes_wrong(monkeypatch, kind, part):
    library, replay = build.load_library(), Library.replay

    def astray(self, ops, work):
        if ops[0].kind == kind:
            ops[0].inputs -= 1
        replay(self, ops, work)

    monkeypatch.setattr(Library, "replay", astray)
    assert self_test(library) == f"wrong {part}"


def test_compiler_error_is_the_reason(compilations, monkeypatch):
    failure = subprocess.CompletedProcess([], 1, "", "In file\npool.h:7: fatal error: pthread.h: No such file")
    monkeypatch.setattr(build, "_run", lambda _: failure)
    with pytest.raises(UnsupportedError, match=r"Cannot compile.*pthread\.h"):
        check()


@pytest.mark.parametrize("environment", [{"PATH": ""}, {"CC": "no-such-compiler"}, {"CC": "false"}, {"CC": "'"}])
def test_no_compiler_is_unsupported(environment, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UnsupportedError, match="needs a C compiler"):
        check()


def test_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("GAUDI_SPEC_ISA", "mmx")
    with pytest.raises(InputError, match=r"has only .*portable"):
        check()


def test_bandwidth_is_that_of_the_fastest_loop(monkeypatch):
    now = [0]

    def scan(self, data, threads, streams, ahead):
        now[0] += 2 if (streams, ahead) == (2, 256) else 5

    build.load_library()
    monkeypatch.setattr(bandwidth, "_BYTES", 1 << 20)
    monkeypatch.setattr(Library, "scan", scan)
    assert bandwidth.fastest_reader(2, lambda: now[0])() == (1 << 20) / 2
