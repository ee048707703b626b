"""The cache folder drops what belongs to checkpoints that are gone, and keeps to its size."""

import os
import shutil

import pytest

import gaudi_spec
from gaudi_spec.errors import InputError
from gaudi_spec.host import cache
from gaudi_spec.host.files import cache_dir
from gaudi_spec.runners.native.build import load_library


@pytest.fixture
def pack(tmp_path, tiny_target, monkeypatch):
    """Loads a copy of the tiny model by this name, and returns the names whose packed weights are then kept."""
    load_library()
    shutil.copytree(cache_dir() / "kernels", tmp_path / "cache/kernels")  # or they would be compiled again
    monkeypatch.setenv("GAUDI_SPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def run(name):
        if not os.path.exists(name):
            shutil.copytree(tiny_target, name)
        gaudi_spec.load(name, quantize="int8", device="cpu", threads=1).close()
        return sorted(file.name[0] for file in tmp_path.glob("cache/weights/*.packed"))

    return run


def test_the_weights_of_a_checkpoint_that_is_gone_are_dropped_after_a_day(pack, tmp_path):
    pack("a"), pack("b")
    shutil.rmtree("a")
    assert pack("c") == ["a", "b", "c"]
    for note in tmp_path.glob("cache/weights/*.source"):
        os.utime(note, (0, 0))
    assert pack("c") == ["b", "c"] and len([*tmp_path.glob("cache/weights/*")]) == 4


def test_the_least_recently_used_go_first(pack, tmp_path, monkeypatch):
    pack("a")
    (export := tmp_path / "cache/openvino/v2/old").mkdir(parents=True)  # from the first release, so without a note
    size = next(tmp_path.glob("cache/weights/*.packed")).stat().st_size
    (export / "openvino_model.xml").write_bytes(bytes(size))
    monkeypatch.setenv("GAUDI_SPEC_CACHE_GB", str(2.5 * size / 1e9))
    assert [pack(name) for name in "abac"] == [["a"], ["a", "b"], ["a", "b"], ["a", "c"]]
    assert not [*export.parent.iterdir()]
    monkeypatch.setenv("GAUDI_SPEC_CACHE_GB", "0")
    assert pack("d") == []


@pytest.mark.parametrize("text", ["lots", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("GAUDI_SPEC_CACHE_GB", text)
    with pytest.raises(InputError, match="number of gigabytes"):
        cache.size_limit()
