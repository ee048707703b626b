"""optimum-habana's classes and its `generate`, on two ranks that each see the stand-in as their Gaudi."""

import logging
import os
import sys

import pytest
import torch

import gaudi_spec
from tests.gaudi.rig import STANDIN, card_environment
from tests.parallel.ranks import on_two_ranks, results_of
from tests.support.tiny import greedy_reference, tiny_model

pytestmark = pytest.mark.gaudi_env

PROMPTS = [list(range(20, 32)), [7, 8, 9]]


def insert_card():
    """DeepSpeed stays on gloo, whose sum becomes one operation that a graph can record, as hccl's is."""
    os.environ.update(card_environment(PT_HPU_LAZY_MODE="1", DS_ACCELERATOR="cpu"))
    sys.path.insert(0, str(STANDIN))
    import habana_frameworks

    habana_frameworks.autoload()
    all_reduce = torch.distributed.all_reduce

    @torch.library.custom_op("standin::all_reduce", mutates_args=["tensor"])
    def recorded(tensor: torch.Tensor) -> None:
        all_reduce(tensor)

    torch.distributed.all_reduce = lambda tensor, **_: recorded(tensor)


def decode(rank, target, assistant):
    insert_card()
    logging.basicConfig(level=logging.WARNING)
    found = {}
    for name, drafter, rows in (("healthy", assistant, 2), ("fault on rank 1", None, 1)):  # each shape costs seconds
        with gaudi_spec.load(target, drafter, gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True)) as engine:
            completions = engine.generate(
                PROMPTS, batch_size=rows, max_new_tokens=12, ignore_eos=True, num_assistant_tokens=3
            )
            reducer = type(engine.target.shard.model.model.layers[0].mlp.down_proj).__name__
            found[name] = [one.token_ids for one in completions], engine.target.description, reducer
        if rank == 1:
            fail_the_next_check()
    return found


def fail_the_next_check():
    from gaudi_spec.gaudi import loading

    check = loading.self_check

    def once(runner):
        loading.self_check = check
        return check(runner)._replace(error=9.0)

    loading.self_check = once


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, tiny_target, tiny_assistant):
    return results_of(on_two_ranks(tmp_path_factory.mktemp("cards"), decode, tiny_target, tiny_assistant))


@pytest.mark.parametrize(
    ("run", "model_class", "reducer"),
    [
        ("healthy", "optimum-habana's class", "ScopedLinearAllReduce"),
        ("fault on rank 1", "transformers' class", "LinearAllreduce"),
    ],
)
def test_ranks_take_the_same_path_and_give_one_process_answer(ranks, run, model_class, reducer):
    expected = [greedy_reference(tiny_model(), prompt, 12) for prompt in PROMPTS]
    for tokens, description, found_reducer in (rank[run] for rank in ranks):
        assert (tokens, found_reducer) == (expected, reducer)
        assert f"HPU graphs, {model_class}" in description
