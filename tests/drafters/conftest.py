import functools

import pytest


@pytest.fixture(scope="session")
def case_named(tmp_path_factory):
    """Each tiny trained drafter is made once."""
    from tests.support import drafters, speculators_cases

    cases = drafters.CASES | speculators_cases.CASES
    return functools.cache(lambda name: cases[name](tmp_path_factory.mktemp(name)))
