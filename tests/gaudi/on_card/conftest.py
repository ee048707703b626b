"""`pytest --card` runs these tests, in a process that sees the stand-in. Markers choose the environment, as elsewhere.

Where it is installed, optimum-habana patches transformers for the whole process, so references come from
`unpatched_class`, on the host.
"""

import functools
import importlib.metadata
import json

import pytest

from tests.gaudi.rig import UPSTREAM


@pytest.fixture(scope="session", autouse=True)
def _host_takes_no_time():
    """On the simulated clock, which then repeats exactly and costs less."""
    from habana_frameworks.clock import clock

    clock.thread_time = float


@pytest.fixture
def upstream_torch(monkeypatch):
    """For one test, the image with upstream's torch: no lazy mode, and so no HPU graphs."""
    import habana_frameworks

    from gaudi_spec.gaudi import software

    monkeypatch.syspath_prepend(UPSTREAM)
    monkeypatch.setattr(software, "installed", software.installed.__wrapped__)
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    monkeypatch.setattr(habana_frameworks, "lazy", False)


@pytest.fixture
def no_warm_up(monkeypatch):
    """Graphs are captured as they are met, which takes a fraction of the time."""
    from tests.gaudi.on_card.models import skip_warm_up

    skip_warm_up(monkeypatch)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny model of a family, and that model in transformers' own class."""
    import transformers

    from gaudi_spec.gaudi.classes import adapt_transformers
    from tests.gaudi.on_card.models import save_family
    from tests.support.slots import FAMILIES

    for family, _ in FAMILIES.values():  # a run looks its model up before it opens the card
        assert transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]
    if any(importlib.metadata.distributions(name="optimum-habana")):
        adapt_transformers()
    return functools.cache(
        lambda name, noise=0.0, **changes: save_family(tmp_path_factory.mktemp(name), name, noise, **changes)
    )


@pytest.fixture
def generate(tmp_path):
    """Run the command line and return its results.json."""
    from gaudi_spec.cli import main

    def run(*arguments):
        once = ["--warmup", "0", "--n_iterations", "1", "--max_new_tokens", "12"]
        assert main([*once, *map(str, arguments), "--output_dir", str(tmp_path)], command="generate") == 0
        return json.loads((tmp_path / "results.json").read_text())

    return run
