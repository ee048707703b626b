"""Two ranks that each see the stand-in as their Gaudi."""

import logging
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import gaudi_spec
from gaudi_spec.host.memory import physical_cores
from tests.parallel.ranks import insert_card, on_two_ranks, results_of
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model

pytestmark = pytest.mark.gaudi_env

PROMPTS = [list(range(20, 32)), [7, 8, 9]]
SAMPLING = {"max_new_tokens": 8, "ignore_eos": True, "do_sample": True, "top_p": 0.9, "seed": 3}


def decode(rank, target, assistant):
    insert_card()
    logging.basicConfig(level=logging.WARNING)
    found = {"seen by DeepSpeed": watch_whole_models()}
    for name, drafter, rows in (("healthy", assistant, 2), ("faults on rank 1", None, 1)):  # each shape costs seconds
        with gaudi_spec.load(target, drafter, gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True)) as engine:
            assert "HPU graphs" in engine.target.description
            completions = engine.generate(
                PROMPTS, batch_size=rows, max_new_tokens=12, ignore_eos=True, num_assistant_tokens=3
            )
            reducer = type(engine.target.shard.model.model.layers[0].mlp.down_proj).__name__
            found[name] = [one.token_ids for one in completions], engine.target.description, reducer
            found[name, "sampled"] = [sample(engine, rows, drafts) for drafts in (0, 2)]
        if rank == 1:
            fail_the_next_checks()
    return found


def sample(engine, rows, drafts):
    """The tokens, and what this rank asked of its card beside launches."""
    from habana_frameworks import card

    before = card.counts.copy()
    shape = {"num_assistant_tokens": drafts, "tree_size": 9 if drafts else None}
    answers = engine.generate(PROMPTS, batch_size=rows, **shape, **SAMPLING)
    spent = card.counts - before
    return [one.token_ids for one in answers], spent["blocking_uploads"] + spent["operations"], spent["read_backs"]


def watch_whole_models():
    """For each model that DeepSpeed is given whole: its number of RoPE tables, and the class of its output layer."""
    import deepspeed

    seen, split = [], deepspeed.init_inference

    def watched(module, **keywords):
        if hasattr(module, "lm_head"):
            tables = sum("_cos_cached" in part._buffers for part in module.modules())
            seen.append((tables, type(module.lm_head).__name__))
        return split(module, **keywords)

    deepspeed.init_inference = watched
    return seen


def fail_the_next_checks():
    """The first self-check, and then the graphs of warm-up."""
    from gaudi_spec.gaudi import graph_runner
    from gaudi_spec.gaudi import runner as runner_module

    graph_runner.distances = lambda got, expected: got.new_ones(1)
    check = runner_module.self_check

    def once(*arguments):
        runner_module.self_check = check
        return check(*arguments)._replace(error=9.0)

    runner_module.self_check = once


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, tiny_target, tiny_assistant):
    return results_of(on_two_ranks(tmp_path_factory.mktemp("cards"), decode, tiny_target, tiny_assistant))


@pytest.mark.parametrize(
    ("run", "path", "reducer"),
    [
        ("healthy", "HPU graphs, optimum-habana's class", "ScopedLinearAllReduce"),
        ("faults on rank 1", "no graphs, transformers' class", "LinearAllreduce"),
    ],
)
def test_ranks_take_the_same_path_and_give_one_process_answer(ranks, run, path, reducer):
    expected = [greedy_reference(tiny_model(), prompt, 12) for prompt in PROMPTS]
    for tokens, description, found_reducer in (rank[run] for rank in ranks):
        assert (tokens, found_reducer) == (expected, reducer)
        assert path in description


def test_rope_tables_are_shared_and_the_output_layer_split_before_deepspeed_moves_the_model(ranks):
    """Habana's fork would leave that layer whole."""
    assert ranks[0]["seen by DeepSpeed"][0] == (1, "LmHeadLinearAllreduce")


def test_a_seed_gives_the_cpus_text_and_only_rank_0_reads_back(ranks, tiny_target):
    on_host = gaudi_spec.load(tiny_target, device="cpu", runner="torch").generate(PROMPTS, **SAMPLING)
    for rank, found in enumerate(ranks):
        for tokens, outside_graphs, read_backs in found["healthy", "sampled"]:
            assert (tokens, outside_graphs, bool(read_backs)) == ([one.token_ids for one in on_host], 0, rank == 0)
        assert [run[0] for run in found["faults on rank 1", "sampled"]] == [tokens] * 2


def draft_from_a_starting_table(rank, target, folder):
    insert_card()
    from gaudi_spec.loading import starting_table
    from gaudi_spec.runners.torch.shapes import CardShapes

    CardShapes.to_warm_up = lambda _: []
    vars(starting_table).update(_LEAST_BYTES=0, _CONTEXTS=400, cache_dir=lambda: folder)
    with gaudi_spec.load(target, "auto", gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True)) as engine:
        answer = engine.generate(PROMPTS[1], max_new_tokens=4, ignore_eos=True, num_assistant_tokens=2, tree_size=7)
        return answer.token_ids, answer.drafted, len(engine.recycled.start)


def test_with_no_assistant_the_ranks_write_a_starting_table_for_rank_0(tmp_path, tiny_target):
    first, second = results_of(on_two_ranks(tmp_path, draft_from_a_starting_table, tiny_target, tmp_path))
    assert first[0] == second[0] == greedy_reference(tiny_model(), PROMPTS[1], 4)
    assert first[1] > 0 and first[2] >= 400 and len(list(tmp_path.glob("recycled/*"))) == 1


def decode_on_upstreams_torch(rank, target, with_grain):
    insert_card(upstream=True)
    from deepspeed.inference.config import DeepSpeedTPConfig

    from gaudi_spec.gaudi import software

    installed = software.installed
    software.installed = lambda name: None if name == "optimum-habana" else installed(name)
    torch.use_deterministic_algorithms(True)  # as Habana's DeepSpeed does
    del os.environ["OMP_NUM_THREADS"]
    torch.set_num_threads(64)
    torch.compiler.set_stance("force_eager")  # tracing takes each rank half a minute, and one card's tests trace
    fields = {name: field for name, field in DeepSpeedTPConfig.model_fields.items() if name != "tp_grain_size"}
    as_in_the_fork = mock.patch("deepspeed.inference.config.DeepSpeedTPConfig", SimpleNamespace(model_fields=fields))
    with as_in_the_fork, pytest.raises(gaudi_spec.GaudiSpecError, match="takes no tp_grain_size"):
        gaudi_spec.load(target, deepspeed_config=with_grain)
    with gaudi_spec.load(target, target, gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True)) as engine:
        tokens = engine.generate(PROMPTS[0], max_new_tokens=4, ignore_eos=True, num_assistant_tokens=0).token_ids
        sampled = [sample(engine, 2, drafts)[0] for drafts in (0, 2)]
        host = torch.get_num_threads(), torch.utils.deterministic.fill_uninitialized_memory
        return tokens, sampled, engine.target.description, "optimum.habana" in sys.modules, host


def test_ranks_run_transformers_class_on_upstreams_torch_and_spare_the_host(tmp_path):
    target = tiny_checkpoint(tmp_path / "target", num_hidden_layers=1)
    expected = greedy_reference(tiny_model(num_hidden_layers=1), PROMPTS[0], 4)
    (tmp_path / "grain.json").write_text('{"tensor_parallel": {"tp_grain_size": 32}}')
    outcomes = on_two_ranks(tmp_path, decode_on_upstreams_torch, target, str(tmp_path / "grain.json"))
    on_host = gaudi_spec.load(target, device="cpu", runner="torch").generate(PROMPTS, **SAMPLING)
    for tokens, sampled, description, imported, host in results_of(outcomes):
        assert sampled == [[one.token_ids for one in on_host]] * 2
        assert (tokens, imported, host) == (expected, False, (max(1, physical_cores() // 2), False))
        assert "torch.compile, transformers' class" in description
