import errno
import multiprocessing
import os
import random
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.runners.native import backend, store
from tests.runners.native.rig import build, load, read, start, text

IDS = text(12)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A checkpoint, an empty store, and a count of packings."""
    model = build("smollm2")
    model.save_pretrained(tmp_path / "model")
    rig = SimpleNamespace(folder=tmp_path / "model", store=tmp_path / "cache" / "weights", packings=0)
    rig.logits = read(start(model, "int8"), IDS)
    pack = backend.pack

    def counted(*arguments):
        rig.packings += 1
        return pack(*arguments)

    monkeypatch.setattr(backend, "pack", counted)
    monkeypatch.setattr(store, "cache_dir", lambda: tmp_path / "cache")
    return rig


def stored(saved):
    """All but the notes on where each came from."""
    return [path for path in saved.store.iterdir() if path.suffix != ".source"]


def loads_right(saved):
    return torch.equal(read(load(saved.folder, "int8"), IDS), saved.logits)


def test_each_precision_is_packed_once(saved):
    for _ in range(2):
        assert loads_right(saved)
        load(saved.folder, "int4")
    assert saved.packings == len(stored(saved)) == 2


def test_changed_checkpoint_replaces_its_file_even_with_the_same_size_and_date(saved):
    load(saved.folder, "int8")
    file, other = saved.folder / "model.safetensors", build("smollm2", seed=5)
    before = file.stat()
    other.save_pretrained(saved.folder)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert torch.equal(read(load(saved.folder, "int8"), IDS), read(start(other, "int8"), IDS))
    assert len(stored(saved)) == 1


def test_file_of_another_version_is_packed_again(saved, monkeypatch):
    load(saved.folder, "int8")
    monkeypatch.setattr(store, "VERSION", store.VERSION + 1)
    assert loads_right(saved)
    assert saved.packings == 2


def test_any_damage_is_noticed_and_mended(saved):
    load(saved.folder, "int8")
    (file,), dice = stored(saved), random.Random(0)
    whole = file.read_bytes()

    def flip(at):
        return whole[:at] + bytes([whole[at] ^ 1 << dice.randrange(8)]) + whole[at + 1 :]

    damaged = [b"", whole + b"\0", bytes(len(whole)), dice.randbytes(len(whole))]
    damaged += [whole[64:128] + whole[:64] + whole[128:], bytes(4096) + whole[4096:]]
    damaged += [whole[: dice.randrange(len(whole))] for _ in range(5)]
    damaged += [flip(dice.randrange(len(whole))) for _ in range(25)]
    damaged += [flip(len(whole) - back) for back in range(1, 64, 4)]
    for content in damaged:
        file.unlink()
        file.write_bytes(content)
        assert loads_right(saved)
        assert file.read_bytes() == whole
    assert saved.packings == 1 + len(damaged)


def test_processes_that_write_at_once_leave_one_whole_file(saved, monkeypatch):
    forks = multiprocessing.get_context("fork")
    all_written, replace = forks.Barrier(3), Path.replace

    def replace_together(partial, path):
        if path.suffix == ".packed":
            all_written.wait(60)
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", replace_together)
    writers = [forks.Process(target=lambda: sys.exit(not loads_right(saved))) for _ in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 3
    assert loads_right(saved)
    assert saved.packings == 0
    assert len(stored(saved)) == 1


def test_runner_outlives_the_clearing_of_the_store(saved):
    load(saved.folder, "int8")
    mapped = load(saved.folder, "int8")
    shutil.rmtree(saved.store)
    assert torch.equal(read(mapped, IDS), saved.logits)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("length", [0, 5000, None], ids=["emptied", "cut short", "overwritten"])
def test_file_that_changes_while_it_is_mapped_is_an_error_with_a_way_out(saved, length, threads):
    load(saved.folder, "int8")
    (file,), mapped = stored(saved), load(saved.folder, "int8", threads=threads)
    mapped.grain = 1
    mapped.reserve(1, 20)
    file.touch()
    assert torch.equal(read(mapped, IDS), saved.logits)
    time.sleep(0.02)  # a file's times are coarse
    with file.open("r+b") as stream:
        stream.write(bytes(64)) if length is None else stream.truncate(length)
    for _ in range(2):
        with pytest.raises(GaudiSpecError, match=f"{file.name} were cut short or overwritten.*Load the model again"):
            read(mapped, IDS)
    assert loads_right(saved)


@pytest.mark.parametrize("when", ["before", "while writing"])
def test_full_disk_is_a_warning(saved, monkeypatch, caplog, when):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if when == "before":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    else:
        monkeypatch.setattr(os, "fsync", full)
    assert loads_right(saved)
    assert "No space left" in caplog.text
    assert not stored(saved)


def test_file_left_by_a_killed_writer_is_removed_once_it_is_old(saved):
    saved.store.mkdir(parents=True)
    old, fresh = (saved.store / f".model.packed.{name}.partial" for name in ("old", "fresh"))
    old.touch(), fresh.touch()
    os.utime(old, (0, 0))
    load(saved.folder, "int8")
    assert fresh.exists() and not old.exists()
