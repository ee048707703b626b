import pytest
import torch

from gaudi_spec.runners.native import prefetch
from gaudi_spec.runners.native.abi import Kind
from gaudi_spec.runners.native.build import load_library
from tests.runners.native.rig import build, read, start, text


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The real kernels, on a clock by which weights are best 256 bytes ahead and the past 8192."""
    library = load_library()

    class Machine:
        name, now, distances, matrix_bytes = library.name, 0, None, library.matrix_bytes

        def set_prefetch(self, *distances):
            self.distances = distances

        def replay(self, ops, work):
            library.replay(ops, work)
            self.now += 2 if self.distances[0] == (256 if ops[0].kind == Kind.MATMUL else 8192) else 3

        def tune(self, model_bytes=1 << 30):
            self.now, self.distances = 0, None
            prefetch.tune(self, 2, model_bytes, lambda: self.now)

    (tmp_path / "kernels").mkdir()
    monkeypatch.setenv("GAUDI_SPEC_CACHE", str(tmp_path))
    monkeypatch.setattr(prefetch, "_BYTES", 1 << 20)
    return Machine()


def test_the_fastest_distances_are_measured_once(machine):
    machine.tune()
    assert machine.now and machine.distances == (256, 8192)
    machine.tune(model_bytes=1)
    assert not machine.now and machine.distances == (256, 8192)


def test_a_small_model_measures_nothing(machine):
    machine.tune(model_bytes=1)
    assert not machine.now and machine.distances is None


@pytest.mark.parametrize("damage", [b"", b"256", b"-1 4096", b"\xff\xfe"])
def test_a_damaged_record_is_measured_again(machine, tmp_path, damage):
    machine.tune()
    next(tmp_path.glob("kernels/*.txt")).write_bytes(damage)
    machine.tune()
    assert machine.now and machine.distances == (256, 8192)


def test_distances_change_no_logit():
    runner, results = start(build("smollm2"), "int8"), []
    for distances in ((2048, 8192), (512, 2048)):
        load_library().set_prefetch(*distances)
        results.append(read(runner, text(70)))
    assert torch.equal(*results)


def test_a_step_counts_the_multiplications_by_every_matrix():
    model = build("llama-3")
    matrices = [module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear)]
    assert start(model, "int8").step_multiplications == sum(matrices)
