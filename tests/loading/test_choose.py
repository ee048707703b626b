"""The order of the runners, and what happens when one refuses only once it has the weights."""

import logging

import pytest

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import UnsupportedError
from gaudi_spec.loading.candidates import Demand
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.general.backend import GeneralBackend
from gaudi_spec.runners.native.backend import NativeBackend
from gaudi_spec.runners.torch.backend import TorchBackend


@pytest.fixture
def refusing(monkeypatch):
    def refuse(backend, *_, **__):
        raise UnsupportedError(f"{type(backend).__name__} has looked at the weights.")

    return lambda *backends: [monkeypatch.setattr(backend, "load", refuse) for backend in backends]


@pytest.mark.parametrize(("count", "runner"), [(1, "torch"), (2, "general"), (3, "stock")])
def test_the_next_candidate_takes_over_and_the_log_has_every_reason(tiny_target, refusing, caplog, count, runner):
    refusing(*(backends := [NativeBackend, TorchBackend, GeneralBackend][:count]))
    with caplog.at_level(logging.INFO):
        assert prepare(tiny_target, None, LoadOptions(device="cpu")).load().runner_name == runner
    assert all(f"{backend.__name__} has looked" in caplog.text for backend in backends)


def test_a_runner_that_was_asked_for_binds_the_target_but_not_the_assistant(tiny_target, tiny_assistant, refusing):
    refusing(TorchBackend)
    prepared = prepare(tiny_target, tiny_assistant, LoadOptions(device="cpu", runner="torch"))
    with pytest.raises(UnsupportedError, match="Try --runner auto"):
        prepared.load()
    assert prepared.assistant.fetch().load(target=None).name == "native"


def test_a_job_that_needs_drafts_does_not_fall_back_on_the_stock_engine(tiny_target, refusing):
    refusing(NativeBackend, TorchBackend, GeneralBackend)
    with pytest.raises(UnsupportedError, match="Drop --compare"):
        prepare(tiny_target, None, LoadOptions(device="cpu"), Demand(without_drafts="Drop --compare.")).load()


@pytest.mark.parametrize(
    ("assisted", "options", "demand", "drafters"),
    [
        (False, {}, Demand(), ""),
        (True, {}, Demand(), "assistant lookup"),
        (False, {}, Demand(lookup=True), "lookup"),
        (True, {}, Demand(lookup=False), "assistant"),
        (True, {}, Demand(Settings(prompt_lookup=False), lookup=True), "assistant"),
        (False, {}, Demand(Settings(prompt_lookup=True)), "lookup"),
        (True, {}, Demand(Settings(prompt_lookup=True, num_assistant_tokens=0)), ""),
        (True, {}, Demand(Settings(), search="--num_beams"), ""),
        (True, {"runner": "stock"}, Demand(Settings(), lookup=True), ""),
    ],
)
def test_what_drafts(tiny_target, tiny_assistant, assisted, options, demand, drafters):
    prepared = prepare(tiny_target, tiny_assistant if assisted else None, LoadOptions(device="cpu", **options), demand)
    assert ["assistant"] * bool(prepared.assistant) + ["lookup"] * prepared.looks_up(
        prepared.runner
    ) == drafters.split()
