"""Hybrids, experts and Gemma 4 in HPU graphs, on transformers 5."""

from dataclasses import replace

import habana_frameworks.torch  # noqa: F401
import pytest
import torch
from habana_frameworks import card

from gaudi_spec import Settings
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.angles import within_a_turn
from gaudi_spec.runners.torch.recurrent import Recurrence
from gaudi_spec.runners.torch.step import Step
from tests.gaudi.on_card.models import PROMPTS, load
from tests.support.families import new_checkpoint, new_model

_FULL = "full_attention"
LAYERS = {  # as few as show every kind, since the stand-in is slow
    "qwen3_5_moe": {"num_hidden_layers": 2, "layer_types": ["linear_attention", _FULL]},
    "gemma4-e2b": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", _FULL, _FULL],
        "num_kv_shared_layers": 1,
    },
}


@pytest.mark.parametrize("name", LAYERS)
def test_drafts_and_reused_prefixes_need_no_new_graph_after_warm_up(name, tmp_path, caplog):
    engine = load(*(new_checkpoint(tmp_path / str(noise), name, noise=noise, **LAYERS[name]) for noise in (0, 0.03)))
    engine.reserve(2, 64)
    assert "SELF-CHECK FAILED" not in caplog.text
    assert engine.target.description == engine.assistant.description == "float32, HPU graphs, transformers' class"

    prompts = [*PROMPTS[:2], [*PROMPTS[0], 4, 5], PROMPTS[0]]
    requests = [
        engine.prompts.request(prompt, Settings(max_new_tokens=18, ignore_eos=True, num_assistant_tokens=drafts))
        for prompt, drafts in zip(prompts, (3, 1, 15, 6), strict=True)
    ]
    graphs = card.counts["graphs"]
    answers = {token.request: token.completion for token in engine.run(requests, batch_size=2)}.values()
    assert card.counts["graphs"] == graphs
    assert 0 < engine.statistics.accepted < engine.statistics.drafted
    assert sum(answer.cached_tokens >= len(PROMPTS[0]) - 1 for answer in answers) == 2
    model = new_model(name, **LAYERS[name])
    for answer in answers:  # greedy tokens are the argmax of one uncached pass over themselves
        logits = model(torch.tensor([answer.prompt_ids + answer.token_ids]), use_cache=False).logits
        assert logits[0, len(answer.prompt_ids) - 1 : -1].argmax(-1).tolist() == answer.token_ids

    if engine.target.traits.checkpoints:
        recipes = len(card.recipes)
        engine.target.step([Window(1, 0, PROMPTS[0], 0, checkpoint=True)])
        engine.target.step([Window(1, len(PROMPTS[0]), [5], 0)])
        for row in (0, 1):
            engine.target.copy_prefix(1, row, len(PROMPTS[0]))
        assert len(card.recipes) == recipes


def test_a_step_that_ran_ahead_leaves_a_recurrent_state_fit_to_go_on_from(tmp_path, no_warm_up):
    """A row is cancelled, stopped, or left running, and a new one takes its text as a prefix, up to the last slot."""
    name = "qwen3_5_moe"
    engine, model = load(new_checkpoint(tmp_path, name, **LAYERS[name])), new_model(name, **LAYERS[name])
    settings = Settings(30, ignore_eos=True, num_assistant_tokens=0)
    request, answers = engine.prompts.request(list(range(1, 100)), replace(settings, max_new_tokens=29)), []
    with engine.session(2, 128) as loop:

        def advance(request, tokens):
            while True:
                for token in loop.advance():
                    if token.request is request and (len(token.completion.token_ids) == tokens or token.finish_reason):
                        answers.append(token.completion)
                        return [*request.prompt_ids, *token.completion.token_ids]

        loop.submit(request)
        for ending in ("cancel", "stop", "none", "length"):
            text = advance(request, 30 if ending == "length" else 4)
            if ending == "cancel":
                loop.cancel(request)
            if ending != "length":
                request = engine.prompts.request([*text, 7], replace(settings, max_new_tokens=127 - len(text)))
                if ending == "cancel":
                    request = replace(request, should_stop=lambda ids: len(ids) == 108)
                loop.submit(request)
    assert [answer.cached_tokens for answer in answers] == [0, 102, 107, 112]
    assert [answer.finish_reason for answer in answers[1:]] == ["stop", "length", "length"]
    for answer in answers:
        logits = model(torch.tensor([answer.prompt_ids + answer.token_ids]), use_cache=False).logits
        assert logits[0, len(answer.prompt_ids) - 1 : -1].argmax(-1).tolist() == answer.token_ids


@pytest.mark.parametrize("name", ["gemma4-moe", "lfm3", "gpt_oss", "llama4"])
def test_the_step_can_be_captured_and_passes_the_self_check(name, tmp_path):
    assert load(new_checkpoint(tmp_path, name)).target.description == "float32, HPU graphs, transformers' class"


@pytest.mark.parametrize(("name", "compiled"), [("qwen3_5_moe", False), ("gemma4-e2b", True), ("llama4", False)])
def test_rope_is_exact_at_positions_where_the_cards_sine_is_not(name, compiled, request):
    def rotations(device):
        model = new_model(name, max_position_embeddings=2**20, **LAYERS.get(name, {})).to(device)
        rope = Step(model).model.model.rotary_emb
        kind = [_FULL] if name.startswith("gemma") else []
        call = torch.compile(rope, backend="hpu_backend", fullgraph=True) if compiled and device == "hpu" else rope
        found = call(torch.zeros(1).to(device), torch.tensor([[3, 150_001, 2**20 - 1]]).to(device), *kind)
        return torch.stack(found or (rope.cos, rope.sin)).cpu()

    if compiled:
        request.getfixturevalue("upstream_torch")
    assert torch.allclose(rotations("cpu"), rotations("hpu"), atol=1e-4)


def test_whole_turns_are_taken_off_an_angle_without_moving_its_sine():
    angles = torch.linspace(0, 2**20, 1001)
    assert torch.allclose(within_a_turn(angles).sin().double(), angles.double().sin(), atol=1e-4)


def test_a_recurrent_steps_plan_compiles_for_the_card(upstream_torch):
    recurrence = Recurrence(card.HPU)
    recurrence.allocate(2)
    rows, slots = torch.arange(2).to("hpu"), torch.stack([torch.arange(20), torch.arange(44, 64)]).to("hpu")
    torch.compile(recurrence.move, backend="hpu_backend", fullgraph=True)(rows, slots, 40)
    assert recurrence.advance.tolist() == [[4], [0]]  # the second lane is padding
