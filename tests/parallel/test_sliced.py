"""Qwen3.5 and Gemma 4 on two ranks, with transformers 5 and no DeepSpeed."""

from unittest import mock

import pytest
import torch
import transformers

import gaudi_spec
from gaudi_spec.errors import InputError
from gaudi_spec.options import LoadOptions
from gaudi_spec.parallel.config import check_shardable
from gaudi_spec.parallel.sharding import Sharder
from tests.parallel.ranks import insert_card, on_two_ranks, results_of
from tests.support.drafters import mtp
from tests.support.families import new_checkpoint, new_model
from tests.support.tiny import greedy_reference

IDS = [20, 21, 22, 23] * 4
CASES = {name: {} for name in ("qwen3_5_moe", "gemma4-e2b", "gemma4-moe", "gemma4-unified")}
CASES["qwen3_5"] = {"attention_bias": True, "num_key_value_heads": 1}


def decode(rank, pairs, device):
    if device == "hpu":
        insert_card()
        torch.distributed.init_process_group("gloo")
        from gaudi_spec.runners.torch.shapes import CardShapes

        CardShapes.to_warm_up = lambda _: []
    found, build = [], Sharder._build

    def never_whole(sharder, make):  # transformers has saved the experts one by one
        model, names = build(sharder, make)
        assert names
        return model, names

    Sharder._build = never_whole
    for target, assistant in pairs:
        gaudi = gaudi_spec.GaudiOptions(use_hpu_graphs=device == "hpu")
        with gaudi_spec.load(target, assistant, device=device, gaudi=gaudi) as engine:
            shard, drafting = engine.target.shard, {"num_assistant_tokens": 4, "tree_size": 9}
            with mock.patch.object(shard, "_check", wraps=shard._check) as checked:
                answer = engine.generate(IDS, max_new_tokens=8, ignore_eos=True, logprobs=0, **drafting)
            branched = any(call.args[0].parents for call in checked.call_args_list)
            assert branched or not shard.traits.tree_size or device == "hpu" or assistant == "mtp"
            found.append((answer.token_ids, answer.logprobs, answer.drafted, shard.weight_bytes))
    return found


def check(model, found):
    tokens, logprobs, drafted, size = found
    assert tokens == greedy_reference(model, IDS, 8) and drafted
    expected = model(torch.tensor([IDS + tokens]), use_cache=False).logits[0, len(IDS) - 1 : -1].log_softmax(-1)
    assert logprobs == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)
    assert size < 0.8 * sum(weight.nbytes for weight in model.parameters())


def test_two_ranks_give_the_whole_models_answer_with_chains_and_trees(tmp_path, tiny_assistant):
    pairs = [(new_checkpoint(tmp_path / name, name, **changes), tiny_assistant) for name, changes in CASES.items()]
    pairs.append((mtp(tmp_path / "mtp").target, "mtp"))
    models = [*(new_model(name, **changes) for name, changes in CASES.items()), new_model("qwen3_5")]
    leader, follower = results_of(on_two_ranks(tmp_path, decode, pairs, "cpu"))
    assert [one[0] for one in leader] == [one[0] for one in follower]
    for model, found in zip(models, leader, strict=True):
        check(model, found)


def test_two_cards_do_so_in_graphs(tmp_path, tiny_assistant):
    names = ("qwen3_5_moe", "gemma4-dense")
    pairs = [(new_checkpoint(tmp_path / name, name), tiny_assistant) for name in names]
    for name, found in zip(names, results_of(on_two_ranks(tmp_path, decode, pairs, "hpu"))[0], strict=True):
        check(new_model(name), found)


def test_eight_ranks_share_four_key_value_heads_and_five_cannot():
    config = transformers.AutoConfig.for_model("qwen3_5_text", num_attention_heads=24, num_key_value_heads=4)
    check_shardable(config, LoadOptions(), 8)
    with pytest.raises(InputError, match="one of 1, 2, 4, 8"):
        check_shardable(config, LoadOptions(), 5)
