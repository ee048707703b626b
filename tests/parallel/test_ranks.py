"""Two ranks give one process's answer."""

import itertools
import json
import random
import sys
import time
from datetime import timedelta

import pytest
import torch

import gaudi_spec
from gaudi_spec.parallel.config import SLICED_FAMILIES, TESTED_FAMILIES
from gaudi_spec.runners.base import Window
from tests.parallel.ranks import on_two_ranks, results_of
from tests.support.drafters import rewrite
from tests.support.tiny import SMOL_135M, greedy_reference, tiny_checkpoint, tiny_model

pytestmark = pytest.mark.gaudi_env

PROMPTS = ["The quick brown fox", "A cheap drafter guesses several tokens " * 9, "Rejected"]
GREEDY = gaudi_spec.Settings(max_new_tokens=24, ignore_eos=True)
SEEDED = gaudi_spec.Settings(max_new_tokens=24, ignore_eos=True, do_sample=True, temperature=0.8, seed=3)
SHARING = [[*range(30, 70), last] for last in (1, 2, 3)]
IDS = list(range(20, 32))
SIZES = {
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 192},
    "opt": {"ffn_dim": 192},
    "phi": {"intermediate_size": 192},
    "starcoder2": {"intermediate_size": 192},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}


def answers(engine, prompts=PROMPTS, **changes):
    return [
        [completion.token_ids for completion in engine.generate(prompts, settings, batch_size=2, **changes)]
        for settings in (GREEDY, SEEDED)
    ]


def logits(engine):
    engine.target.reserve(1, 16)
    return engine.target.step([Window(0, 0, IDS, len(IDS))])


def skewed(rank, target, assistant):
    from gaudi_spec.parallel.group import RankGroup

    random.seed(rank)
    torch.manual_seed(rank)
    if rank:
        ticks = itertools.count(step=1000.0)
        time.perf_counter = lambda: next(ticks)
    broadcasts, broadcast = [], RankGroup._broadcast
    RankGroup._broadcast = lambda self, data: broadcasts.append(len(data)) or broadcast(self, data)
    with gaudi_spec.load(target, assistant, device="cpu") as engine:
        found = {"paced": answers(engine), "has_assistant": engine.assistant is not None}
        found["fixed"] = answers(engine, num_assistant_tokens=3)
        found["unseeded"] = engine.generate(PROMPTS[0], do_sample=True, max_new_tokens=12).token_ids
        found["streamed"] = [token.id for token in itertools.islice(engine.stream(PROMPTS[0], GREEDY), 5)]
        found["sharing"] = engine.generate(SHARING, GREEDY, batch_size=2, max_new_tokens=6)
        found["constrained"] = engine.generate(PROMPTS[0], choices=["the fox"], prompt_logprobs=True)
        with pytest.raises(gaudi_spec.GaudiSpecError, match="empty"):
            engine.generate("")
        broadcasts.clear()
        completion = engine.generate(PROMPTS[2], GREEDY, num_assistant_tokens=3, prompt_lookup=False)
        return found | {"broadcasts": broadcasts[:], "completion": completion}


@pytest.fixture(scope="module")
def skewed_ranks(tmp_path_factory, tiny_target, tiny_assistant):
    return results_of(on_two_ranks(tmp_path_factory.mktemp("ranks"), skewed, tiny_target, tiny_assistant))


def test_ranks_with_different_clocks_and_random_states_give_one_process_answer(skewed_ranks, tiny_target):
    expected = answers(gaudi_spec.load(tiny_target, device="cpu", runner="torch"))
    assert [rank[run] for rank in skewed_ranks for run in ("paced", "fixed")] == [expected] * 4
    assert skewed_ranks[0]["unseeded"] == skewed_ranks[1]["unseeded"]


def test_every_rank_copies_a_shared_prefix(skewed_ranks):
    expected = [(greedy_reference(tiny_model(), ids, 6), 40 * bool(at)) for at, ids in enumerate(SHARING)]
    assert [(answer.token_ids, answer.cached_tokens) for answer in skewed_ranks[1]["sharing"]] == expected


def test_a_constrained_and_scored_answer_reaches_every_rank(skewed_ranks):
    answer = skewed_ranks[1]["constrained"]
    assert (answer.text, len(answer.prompt_logprobs)) == ("the fox", len(answer.prompt_ids) - 1)


def test_rank_0_alone_drafts_and_streams(skewed_ranks):
    assert [rank["has_assistant"] for rank in skewed_ranks] == [True, False]
    assert [rank["streamed"] for rank in skewed_ranks] == [skewed_ranks[0]["paced"][0][0][:5], []]


def test_a_round_takes_one_small_broadcast(skewed_ranks):
    completion, broadcasts = skewed_ranks[1]["completion"], skewed_ranks[1]["broadcasts"]
    assert 0 < completion.accepted < completion.drafted
    # The prompt takes one, and the result up to two.
    assert broadcasts[: completion.rounds + 1] == [1024] * (completion.rounds + 1)
    assert len(broadcasts) <= completion.rounds + 3


def smol(rank):
    with gaudi_spec.load(SMOL_135M, device="cpu") as engine:
        tokens = answers(
            engine, ["one two three one two three one", "def add(a, b):"], max_new_tokens=10, prompt_lookup=True
        )
        return tokens, engine.target.cache_bytes(1, 128)


@pytest.mark.real_model
def test_three_heads_split_unevenly(tmp_path):
    engine = gaudi_spec.load(SMOL_135M, device="cpu", runner="torch")
    expected = answers(engine, ["one two three one two three one", "def add(a, b):"], max_new_tokens=10)
    head = engine.target.cache_bytes(1, 128) // 3
    assert results_of(on_two_ranks(tmp_path, smol)) == [(expected, 2 * head), (expected, head)]


def each_model(rank, folders, on_host):
    found = {}
    for name, folder in folders.items():
        config = str(on_host) if name == "kept on the host" else None
        with gaudi_spec.load(folder, device="cpu", bf16=name == "bf16", deepspeed_config=config) as engine:
            model = engine.target.shard.model
            views = [key for key, one in model.named_parameters() if one.untyped_storage().nbytes() != one.nbytes]
            assert not views, f"{name} keeps whole tensors behind {views}"
            buffers = {buffer.dtype for buffer in model.buffers()}
            found[name] = engine.together(lambda: logits(engine)), engine.target.weight_bytes, buffers
    return found


def test_each_family_and_layout_gives_the_whole_models_logits(tmp_path):
    uneven = {"intermediate_size": 192, "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
    folders = {
        family: tiny_checkpoint(tmp_path / family, family, **SIZES.get(family, uneven))
        for family in TESTED_FAMILIES
        if family not in SLICED_FAMILIES
    }
    folders["bf16"] = folders["kept on the host"] = folders["llama"]
    (tmp_path / "on_host.json").write_text(json.dumps({"keep_module_on_host": True}))
    for name, saving in {"many files": {"max_shard_size": "20KB"}, "pickle": {"safe_serialization": False}}.items():
        folders[name] = tiny_checkpoint(tmp_path / name, tie_word_embeddings=True)
        (tmp_path / name / "model.safetensors").unlink()
        tiny_model(tie_word_embeddings=True).save_pretrained(folders[name], **saving)
    folders["FP8"], name = tiny_checkpoint(tmp_path / "FP8"), "model.layers.0.self_attn.v_proj.weight"
    fp8 = {name: (tiny_model().state_dict()[name] * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
    settings = {"quantization_config": {"quant_method": "fp8"}}
    rewrite(folders["FP8"], config=lambda stored: stored | settings, tensors=lambda stored: stored | fp8)
    outcomes = on_two_ranks(tmp_path, each_model, folders, tmp_path / "on_host.json")
    for name, (got, weight_bytes, buffers) in results_of(outcomes)[1].items():
        whole = gaudi_spec.load(folders[name], device="cpu", runner="torch", bf16=name == "bf16")
        torch.testing.assert_close(got, logits(whole), atol=0.15 if name == "bf16" else 1e-4, rtol=0, msg=name)
        assert weight_bytes < whole.target.weight_bytes
        assert torch.bfloat16 not in buffers
    assert "whole model" not in outcomes[0].output


def idle(rank, target, notes):
    import deepspeed

    from gaudi_spec.models import checkpoint

    fetch = checkpoint.fetch_weights

    def slow_fetch(*arguments):
        for event in ("starts", "ends"):
            with notes.open("a") as file:
                print(rank, event, file=file)
            time.sleep(0.2)
        return fetch(*arguments)

    checkpoint.fetch_weights = slow_fetch
    with gaudi_spec.load(target, device="cpu") as engine:
        for group in (torch.distributed.group.WORLD, deepspeed.InferenceEngine.inference_mp_group):
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=3), group)
        if rank:
            return engine.follow()
        first = engine.generate(IDS, GREEDY).token_ids
        time.sleep(4)
        return first, engine.generate(IDS, GREEDY).token_ids


def test_followers_wait_for_the_download_and_past_the_collectives_time_out(tmp_path, tiny_target):
    expected = greedy_reference(tiny_model(), IDS, 24)
    assert results_of(on_two_ranks(tmp_path, idle, tiny_target, tmp_path / "notes")) == [(expected, expected), None]
    assert (tmp_path / "notes").read_text().splitlines() == ["0 starts", "0 ends", "1 starts", "1 ends"]


def adapted(rank):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile for minutes
    wrapper = deepspeed.init_inference(tiny_model(), dtype=torch.float32, tensor_parallel={"tp_size": 2})
    model = gaudi_spec.adapt(wrapper, tiny_model(noise=0.08))
    torch.manual_seed(rank)
    prompt, length = torch.tensor([IDS]), {"max_new_tokens": 12}
    scored = model.generate(prompt, **length, num_assistant_tokens=3, return_dict_in_generate=True, output_scores=True)
    sampled = model.generate(prompt, **length, do_sample=True)
    by_parent = model.generate(prompt, **length, do_sample=True, guidance_scale=1.5)
    return scored.sequences.tolist(), torch.cat(scored.scores).argmax(-1).tolist(), sampled.tolist(), by_parent.tolist()


def test_generate_of_a_model_that_the_user_sharded_returns_on_every_rank(tmp_path):
    leader, follower = results_of(on_two_ranks(tmp_path, adapted))
    expected = greedy_reference(tiny_model(), IDS, 12)
    assert leader == follower
    assert leader[:2] == ([IDS + expected], expected)
