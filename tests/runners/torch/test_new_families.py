"""Hybrids, experts and Llama's near relations, with every weight random, against transformers."""

import random

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import gaudi_spec
from gaudi_spec.errors import UnsupportedError
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.backend import TorchBackend
from gaudi_spec.runners.torch.self_check import self_check
from tests.support.families import TORCH_FAMILIES, new_checkpoint, new_model
from tests.support.slots import check_against, fixed_runner

OLD_TRANSFORMERS = transformers.__version__.startswith("4.")
IN_BOTH = ("lfm2", "gpt_oss", "smollm3")
NAMES = [pytest.param(name, marks=pytest.mark.both_envs) if name in IN_BOTH else name for name in TORCH_FAMILIES]
PROMPTS = [[5, 6, 7], list(range(30, 71)), list(range(200, 219))]


def free_runner(model):
    return TorchBackend().from_model(model, LoadOptions(), "none")


@pytest.mark.parametrize("name", NAMES)
def test_uneven_rows_give_transformers_logits_after_rollbacks_and_reused_prefixes(name):
    model = new_model(name, attn_implementation=None)
    check_against(model, free_runner(model), random.Random(1))


@pytest.mark.parametrize("name", NAMES)
def test_fixed_shapes_give_the_same_logits(name):
    model = new_model(name)
    check_against(model, fixed_runner(model), random.Random(2))


@pytest.mark.parametrize("name", TORCH_FAMILIES)
def test_a_batch_with_an_assistant_of_the_same_family_gives_transformers_greedy_tokens(name, tmp_path):
    target, assistant = (new_checkpoint(tmp_path / str(noise), name, noise=noise) for noise in (0, 0.03))
    engine = gaudi_spec.load(target, assistant, runner="torch", device="cpu")
    assert engine.assistant.name == "torch"
    answers = engine.generate(PROMPTS, batch_size=2, max_new_tokens=20, ignore_eos=True, num_assistant_tokens=4)
    assert 0 < sum(answer.accepted for answer in answers) < sum(answer.drafted for answer in answers)
    model = new_model(name)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        # Greedy tokens are the argmax of one uncached pass over themselves.
        logits = model(torch.tensor([prompt + answer.token_ids]), use_cache=False).logits
        assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == answer.token_ids


@pytest.mark.parametrize(("name", "key"), [("qwen3_moe", "num_experts"), ("gpt_oss", "num_local_experts")])
def test_narrow_fixed_steps_read_only_the_chosen_experts_and_give_the_same_logits(name, key):
    model = new_model(name, **{key: 40, "num_experts_per_tok": 2})
    check_against(model, fixed_runner(model), random.Random(3), lengths=(40,))
    few = new_model(name, **{key: 8, "num_experts_per_tok": 2})
    assert step_flops(fixed_runner(model)) < 1.1 * step_flops(fixed_runner(few))


@pytest.mark.parametrize(("name", "key"), [("qwen3_5_moe", "num_experts"), ("llama4", "num_local_experts")])
def test_on_a_cpu_more_experts_cost_no_more_arithmetic(name, key):
    few, many = (step_flops(free_runner(new_model(name, **{key: count}))) for count in (4, 32))
    assert many < 1.1 * few


def step_flops(runner):
    runner.reserve(1, 8)
    with FlopCounterMode(display=False) as counter:
        runner.step([Window(0, 0, [5], 1)])
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4-e2b", "lfm3", "llama4"])
def test_bfloat16_passes_the_self_check_and_the_users_model_is_left_as_it_was(name):
    model, ids = new_model(name).bfloat16(), torch.tensor([PROMPTS[1]])
    before = model(ids).logits
    assert self_check(fixed_runner(model)).passed
    assert torch.equal(model(ids).logits, before)


@pytest.mark.both_envs
def test_llama_4_is_refused_where_transformers_mixes_up_its_experts_scores():
    config = transformers.AutoConfig.for_model("llama4_text")
    if OLD_TRANSFORMERS:
        with pytest.raises(UnsupportedError, match="needs transformers 5"):
            TorchBackend().check(config, LoadOptions(), "none")
    else:
        assert TorchBackend().check(config, LoadOptions(), "none") is None


def test_a_gemma_that_attends_both_ways_is_refused():
    config = transformers.AutoConfig.for_model("gemma4_text", use_bidirectional_attention="all")
    with pytest.raises(UnsupportedError, match="later tokens"):
        TorchBackend().check(config, LoadOptions(), "none")
