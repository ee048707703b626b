import pytest

import gaudi_spec
from tests.support.tiny import VOCAB_SIZE, tiny_tokenizer
from tests.support.toy import toy_pair
from tests.web.rig import Valve, serving
from tests.web.speaker import speaking


@pytest.fixture(scope="session")
def load_pair(tiny_target, tiny_assistant):
    """On the native runner, whose text does not depend on what shares its step."""
    return lambda: gaudi_spec.load(tiny_target, tiny_assistant, runner="native", threads=1)


@pytest.fixture(scope="session")
def alone(load_pair):
    """Decodes one prompt plainly, on an engine that no server uses."""
    engine = load_pair()
    return lambda prompt, **settings: engine.generate(prompt, num_assistant_tokens=0, **settings)


@pytest.fixture(scope="module")
def api(load_pair):
    with serving(load_pair(), drafting=gaudi_spec.Settings(num_assistant_tokens=3)) as api:
        yield api


@pytest.fixture(scope="module")
def speaker():
    with speaking() as api:
        yield api


@pytest.fixture
def toy():
    """An engine that never ends a text by itself, with a valve on its target."""
    engine = toy_pair(VOCAB_SIZE, tokenizer=tiny_tokenizer())
    engine.valve = Valve(engine.target)
    return engine


def pytest_itemcollected(item):
    """The client calls /v1/completions deprecated, and Gradio uses what pandas does."""
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning", "ignore:::gradio.queueing"))
