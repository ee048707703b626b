import pytest
import torch

import gaudi_spec
from tests.support.tiny import tiny_model, tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    return tokenizer


@pytest.fixture(scope="session")
def reference():
    """The model as transformers has it."""
    return tiny_model()


@pytest.fixture(scope="session")
def assistant():
    return tiny_model(noise=0.08)


@pytest.fixture
def model():
    return gaudi_spec.adapt(tiny_model(), runner="torch")


@pytest.fixture(scope="session")
def one(tokenizer):
    return dict(tokenizer("The quick brown fox", return_tensors="pt"))


@pytest.fixture(scope="session")
def three(tokenizer):
    prompts = ["The quick brown fox", "A cheap drafter guesses several tokens and the", "Rejected"]
    return dict(tokenizer(prompts, return_tensors="pt", padding=True))


@pytest.fixture
def both(model, reference, assistant):
    """Makes one call with drafts and one through transformers, checks that the tokens agree, and returns both."""

    def call(inputs, make=dict, **arguments):
        arguments = {"max_new_tokens": 16, "pad_token_id": 0, **arguments}
        ours = model.generate(**inputs, **arguments, **make(), assistant_model=assistant, num_assistant_tokens=4)
        theirs = reference.generate(**inputs, **arguments, **make())
        assert torch.equal(getattr(ours, "sequences", ours), getattr(theirs, "sequences", theirs))
        assert model.engine.statistics.drafted > 0
        return ours, theirs

    return call
