"""A trained drafter on rank 0 reads the states of a sharded target."""

import pytest

import gaudi_spec
from tests.parallel.ranks import insert_card, on_two_ranks, results_of
from tests.support.random_drafters import drafts_of, random_drafter, same_drafts
from tests.support.tiny import tiny_checkpoint, tiny_model

pytestmark = pytest.mark.gaudi_env

PROMPTS = [list(range(20, 42)), [7, 8, 9]]


def decode(rank, target, drafters):
    insert_card()
    from tests.gaudi.on_card.models import skip_warm_up

    skip_warm_up(pytest.MonkeyPatch())
    found = []
    for drafter in drafters:
        with gaudi_spec.load(target, drafter, gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True)) as engine:
            found.append(drafts_of(engine, PROMPTS, batch_size=2))
    return found


def test_two_cards_draft_as_one_cpu_does(tmp_path):
    target, config = tiny_checkpoint(tmp_path / "target"), tiny_model().config
    drafters = [random_drafter(tmp_path / kind, kind, config, taps=(1, 2)) for kind in ("eagle3", "dflash", "pard")]
    first, second = results_of(on_two_ranks(tmp_path, decode, str(target), drafters))
    for drafter, (got, drafts), (others, _) in zip(drafters, first, second, strict=True):
        expected, theirs = drafts_of(gaudi_spec.load(target, drafter, runner="torch"), PROMPTS, batch_size=2)
        assert got == others == expected and same_drafts(drafts, theirs)
