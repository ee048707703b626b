"""These tests run inside one process that sees the stand-in; `test_on_card.py` starts it.

optimum-habana patches transformers for the whole process, so references come from `unpatched_class`, on the host.
"""

import functools
import json

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny model of a family, and that model in transformers' own class."""
    import transformers

    from gaudi_spec.gaudi.classes import adapt_transformers
    from tests.gaudi.on_card.models import save_family
    from tests.support.slots import FAMILIES

    for family, _ in FAMILIES.values():  # a run looks its model up before it opens the card
        assert transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]
    adapt_transformers()
    return functools.cache(lambda name, noise=0.0: save_family(tmp_path_factory.mktemp(name), name, noise))


@pytest.fixture
def generate(tmp_path):
    """Run the command line and return its results.json."""
    from gaudi_spec.cli import main

    def run(*arguments):
        once = ["--warmup", "0", "--n_iterations", "1", "--max_new_tokens", "12"]
        assert main([*once, *map(str, arguments), "--output_dir", str(tmp_path)], command="generate") == 0
        return json.loads((tmp_path / "results.json").read_text())

    return run
