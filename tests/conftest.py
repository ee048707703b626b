import importlib.metadata
import os
from collections import Counter

import pytest
from hypothesis import settings

# Tiny models gain nothing from threads, and two test processes share the machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--card", action="store_true", help="run tests/gaudi/on_card alone, on the stand-in for a Gaudi")
    parser.addoption("--all_families", action="store_true", help="for tests/runners/general/test_sweep.py")
    parser.addoption("--same_answer_tokens", type=int, default=0, help="for tests/runners/native/test_sessions.py")


def pytest_configure(config):
    """The stand-in and optimum-habana each patch a whole process, so their tests get a run of their own."""
    if config.getoption("card"):
        from tests.gaudi.rig import ROOT, insert_card

        insert_card()
        config.getini("python_files")[:] = ["card_*.py"]
        config.addinivalue_line("filterwarnings", "ignore")
        if config.args_source != pytest.Config.ArgsSource.ARGS:
            config.args = [str(ROOT / "tests/gaudi/on_card")]


def pytest_collection_modifyitems(config, items):
    """Each environment runs its own share of the tests."""
    second = any(importlib.metadata.distributions(name="optimum-habana"))
    exporter = any(importlib.metadata.distributions(name="optimum-intel"))
    trainer = any(importlib.metadata.distributions(name="speculators"))

    def belongs(item):
        if trainer or item.get_closest_marker("speculators_env"):
            return trainer and bool(item.get_closest_marker("speculators_env"))
        if item.get_closest_marker("oracles"):
            return "ORACLES" in os.environ
        if item.get_closest_marker("openvino_env"):
            return exporter
        return bool(item.get_closest_marker("both_envs")) or second == bool(item.get_closest_marker("gaudi_env"))

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("same_answer_tokens"):
        passed = terminalreporter.stats.get("passed", ())
        counts = sum((Counter(dict(report.user_properties).get("tokens")) for report in passed), Counter())
        terminalreporter.section("tokens that were the same")
        for label, count in sorted(counts.items()):
            terminalreporter.line(f"{count:>12,} {label}")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep the user's cache out of the tests, unless they name one."""
    os.environ.setdefault("GAUDI_SPEC_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """The folder of a tiny llama."""
    from tests.support.tiny import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny_assistant(tmp_path_factory):
    """The folder of a model that guesses `tiny_target` partly right."""
    from tests.support.tiny import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("assistant"), noise=0.08)
