import pytest

from gaudi_spec import GaudiSpecError
from gaudi_spec.host import memory


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A control group two levels deep, whose parent has the limits."""
    (tmp_path / "pod" / "job").mkdir(parents=True)
    read = memory._read
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(memory, "_TOPOLOGY", tmp_path)
    monkeypatch.setattr(memory, "_read", lambda path: "0::/pod/job\n" if path.name == "cgroup" else read(path))
    monkeypatch.setattr(memory.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name in ("memory.max", "cpu.max"):
        (tmp_path / "pod" / "job" / name).write_text("max 100000" if name == "cpu.max" else "max")
    return tmp_path


def test_a_containers_limit_counts_and_its_page_cache_does_not(container):
    files = {"memory.max": "9000000", "memory.current": "8000000", "memory.stat": "anon 1\ninactive_file 2000000\n"}
    for name, text in files.items():
        (container / "pod" / name).write_text(text)
    assert memory.available_memory() == 3_000_000
    with pytest.raises(GaudiSpecError, match="Too little memory for the weights"):
        memory.require_memory(3_000_001, "the weights")


def test_hyper_threads_count_once_and_a_quota_caps_the_cores(container):
    for cpu in range(8):
        (folder := container / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}")
    assert memory.physical_cores() == 4
    (container / "pod" / "cpu.max").write_text("250000 100000")
    assert memory.physical_cores() == 2
