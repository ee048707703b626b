"""Trained drafters against oracles. A wrong tap or offset leaves the text right, so it is the logits that count."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import gaudi_spec
from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.sampling import host_sampler
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.decoding.tree import Tree
from gaudi_spec.drafters.assistant import AssistantModel
from gaudi_spec.drafters.trained import TrainedDrafter
from gaudi_spec.loading.trained import PreparedDrafter
from gaudi_spec.models.trained.block_heads import BlockHeads
from gaudi_spec.models.trained.spec import Sight
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.runners.native.recorder import Recorder
from gaudi_spec.runners.native.trained.kinds import NativeGemma4
from gaudi_spec.runners.native.trained.recorder import DrafterRecorder
from tests.support import drafters, speculators_cases

# Dialects, traps and decoding settings are handled before any runner, so the slower one takes one case of each network.
ON_TORCH = ["mtp-moe", "dflash-muse", "gemma4", "eagle3-norms-before", "eagle3.1", "dflash", "dspark", "dflash2"]
ON_TORCH += ["pard", "pard2"]
NEW_TOKENS = 14
_SHARED = random.Random(0).choices(range(8, 300), k=70)  # longer than a chunk
PROMPTS = [[*_SHARED, 11, 12, 13], [*_SHARED[:66], 20], [30, *_SHARED[1:17]], [5]]


def _in_its_environment(name, *more):
    marks = pytest.mark.speculators_env if name in speculators_cases.CASES else ()
    return pytest.param(name, *more, marks=marks, id="-".join([name, *more[:1]]))


def _load(case, runner, **options):
    return gaudi_spec.load(case.target, case.assistant, runner=runner, **options)


def _rounds(engine, case, monkeypatch, prompts):
    """The text, the path and the logits of each node that was opened, in trees unless the drafter drafts blocks.

    Its guesses are swapped for two of which one is right, up to a depth that varies.
    """
    same = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "prompt_lookup": False}
    plain = engine.generate(prompts, num_assistant_tokens=0, **same)
    texts = {tuple(prompt): prompt + answer.token_ids for prompt, answer in zip(prompts, plain, strict=True)}
    opened, blocks, depths, right, graft = [], [], {}, itertools.cycle([2, 0, 9, 1]), Tree.graft

    def steered(scores, row, path):
        opened.append((list(row.ids), list(path), torch.from_numpy(scores.copy())))
        if not path:
            depths[row] = next(right)
        token, *_ = texts[tuple(row.request.prompt_ids)][len(row.ids) + len(path) :] or [1]
        guesses = [token ^ (len(path) >= depths[row]), token ^ 2]
        second = not engine._drafter.drafts_blocks and len(row.ids) % 2
        return list(zip(guesses[:: -1 if second else 1], (0.5, 0.4), strict=True)), None

    def noting(tree, chain, *rest):
        blocks.append((list(tree.row.ids), chain))
        graft(tree, chain, *rest)

    monkeypatch.setattr(host_sampler, "guess", steered)
    monkeypatch.setattr(Tree, "graft", noting)
    engine.reset()
    answers = engine.generate(prompts, num_assistant_tokens=case.drafts, tree_size=9, batch_size=2, **same)
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in plain]
    assert 0 < sum(answer.accepted for answer in answers) < sum(answer.drafted for answer in answers)
    assert len(prompts) == 1 or answers[1].cached_tokens or engine.target.traits.checkpoints
    if blocks:  # one pass of the oracle gives a whole block
        lines = iter(logits for *_, logits in opened)
        return [(ids, chain, torch.stack([next(lines) for _ in chain.tokens])) for ids, chain in blocks]
    assert max(len(path) for _, path, _ in opened) >= min(case.drafts - 1, 2)
    return [(ids, Draft([*path, 0]), logits[None]) for ids, path, logits in opened[:: len(opened) // 40 + 1]]


@torch.no_grad()
def _compare(case, rounds):
    for ids, draft, logits in rounds:
        torch.testing.assert_close(logits, case.oracle(ids, draft.tokens)[-len(logits) :], atol=2e-3, rtol=1e-3)
        if case.confidences:
            torch.testing.assert_close(
                torch.tensor(draft.confidences), case.confidences(ids, draft.tokens), atol=1e-3, rtol=0
            )


@pytest.mark.parametrize(
    ("name", "runner"),
    [_in_its_environment(name, "native") for name in drafters.CASES | speculators_cases.CASES]
    + [_in_its_environment(name, "torch") for name in ON_TORCH],
)
def test_draft_logits_are_the_oracles_through_rejections_batches_and_shared_prefixes(
    name, runner, case_named, monkeypatch, caplog
):
    case = case_named(name)
    _compare(case, _rounds(_load(case, runner, assistant_quantize="none"), case, monkeypatch, PROMPTS))
    assert "not used" not in caplog.text


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_a_rows_block_does_not_depend_on_the_length_that_its_neighbour_asks_for(runner, case_named, monkeypatch):
    case, seen, guess = case_named("dflash-muse-long-block"), [], host_sampler.guess

    def noting(scores, row, path):
        if row.request.prompt_ids == PROMPTS[2] and not path:
            seen.append((list(row.ids), Draft([0]), torch.from_numpy(scores.copy())[None]))
        return guess(scores, row, path)

    monkeypatch.setattr(host_sampler, "guess", noting)
    engine, same = _load(case, runner, assistant_quantize="none"), {"ignore_eos": True, "prompt_lookup": False}
    pairs = zip(PROMPTS[2:], (3, 12), strict=True)
    list(engine.run([Request(ids, Settings(6, num_assistant_tokens=k, **same)) for ids, k in pairs], batch_size=2))
    assert seen
    _compare(case, seen)


def _spec(change):
    def plant(monkeypatch):
        load = PreparedDrafter.load
        monkeypatch.setattr(
            PreparedDrafter,
            "load",
            lambda self, to: load(replace(self, spec=replace(self.spec, **change(self.spec))), to),
        )

    return plant


def _tensors(ending, change):
    def plant(monkeypatch):
        get = DrafterTensors.__getitem__
        monkeypatch.setattr(
            DrafterTensors,
            "__getitem__",
            lambda own, key: change(get(own, key)) if key.endswith(ending) else get(own, key),
        )

    return plant


def _flipped(flag):
    return _spec(lambda spec: {flag: not getattr(spec, flag)})


def _sights(**changes):
    return _spec(lambda spec: {"sights": tuple(replace(sight, **changes) for sight in spec.sights)})


def _keep_accepted_slots(monkeypatch):
    def keep(drafter, row, path, tokens):
        AssistantModel._keep(drafter, row, [], tokens)

    monkeypatch.setattr(TrainedDrafter, "_keep", keep)


def _feed_back_the_residual(monkeypatch):
    feed = DrafterRecorder.feed_back
    monkeypatch.setattr(DrafterRecorder, "feed_back", lambda plan, x: feed(plan, plan.residual))


def _advance_positions(monkeypatch):
    monkeypatch.setattr(NativeGemma4, "_position", lambda own, slot, anchor: slot)


_EARLIER_TAPS = _spec(lambda spec: {"taps": tuple(tap - 1 for tap in spec.taps)})


def _norm_the_context_again(monkeypatch):
    norm = Recorder.norm

    def twice(plan, name, *arguments, **numbers):
        normed = norm(plan, name, *arguments, **numbers)
        return norm(plan, "layers.0.input_layernorm", normed, normed) if name == "hidden_norm" else normed

    monkeypatch.setattr(Recorder, "norm", twice)


def _norm_the_embedding(monkeypatch):
    embed = DrafterRecorder.embed

    def normed(plan, out, **numbers):
        embed(plan, out, **numbers)
        plan.normalize(out, out, out.width, None)
        return out

    monkeypatch.setattr(DrafterRecorder, "embed", normed)


def _stay_on_the_anchor(monkeypatch):
    score, anchors = BlockHeads.score, {}  # by the block's memory

    def anchored(heads, logits, hidden, previous, memory):
        return score(heads, logits, hidden, anchors.setdefault(memory, previous), memory)

    monkeypatch.setattr(BlockHeads, "score", anchored)


TRAPS = [
    ("mtp", "state before the final norm", _spec(lambda spec: {"taps": (4,)})),
    ("mtp", "state before the embedding", _tensors("fc.weight", lambda fc: fc.roll(fc.shape[0], 1))),
    ("mtp", "norms that scale by w", _tensors("pre_fc_norm_hidden.weight", lambda gains: gains - 1)),
    ("mtp", "accepted slots kept", _keep_accepted_slots),
    ("mtp", "output fed back before its norm", _feed_back_the_residual),
    ("mtp-qwen4", "streams before the last layer", _EARLIER_TAPS),
    ("gemma4", "position that moves on", _advance_positions),
    ("gemma4", "state before the final norm", _spec(lambda spec: {"taps": (5,)})),
    ("gemma4", "cache of an earlier layer", _spec(lambda spec: {"kv_layers": (0, 0, 2)})),
    ("gemma4", "window that moves on", _sights(anchored=False)),
    (
        "gemma4",
        "unscaled embedding",
        _tensors("pre_projection.weight", lambda w: torch.cat([w[:, :64] / 8, w[:, 64:]], 1)),
    ),
    ("dflash-muse", "taps a layer early", _spec(lambda spec: {"taps": (0, 3, 6)})),
    ("dflash-muse", "context through input_layernorm", _norm_the_context_again),
    ("dflash-muse", "normed embedding", _norm_the_embedding),
    ("dflash-muse", "causal block", _sights(both_ways=False)),
    ("dflash-muse", "rows off by one", _flipped("from_anchor")),
    ("dflash-muse", "no window", _spec(lambda spec: {"sights": (Sight(both_ways=True),) * 2})),
    ("pard2", "taps in rising order", _spec(lambda spec: {"taps": spec.taps[::-1]})),
    ("eagle3", "taps a layer early", _EARLIER_TAPS),
    ("eagle3", "d2t taken for ids", _tensors("d2t", lambda offsets: offsets - torch.arange(len(offsets)))),
    ("eagle3", "normed output fed back", _flipped("norm_output")),
    ("eagle3", "normed residual", _flipped("norm_before_residual")),
    ("eagle3", "accepted slots kept", _keep_accepted_slots),
    ("dflash", "sliding layers both ways", _sights(both_ways=True)),
    ("dspark", "taps a layer early", _EARLIER_TAPS),
    ("dspark", "Markov head that stays on the anchor", _stay_on_the_anchor),
    ("dspark", "rows off by one", _spec(lambda spec: {"from_anchor": False, "block_size": spec.block_size + 1})),
    ("dspark-specforge-interleaved", "the usual RoPE", _flipped("interleaved_rope")),
    ("dflash2", "convolutions swapped", _tensors("base_kernel", lambda kernels: kernels.flip(0))),
]


@pytest.mark.parametrize(("name", "trap", "plant"), [_in_its_environment(*trap) for trap in TRAPS])
def test_a_planted_trap_keeps_the_text_but_fails_the_comparison(name, trap, plant, case_named, monkeypatch):
    case = case_named(name)
    plant(monkeypatch)
    rounds = _rounds(_load(case, "native", assistant_quantize="none"), case, monkeypatch, PROMPTS[2:3])
    with pytest.raises(AssertionError, match="not close"):
        _compare(case, rounds)


@pytest.mark.parametrize(
    ("name", "runner"),
    [_in_its_environment(name, "native") for name in ("mtp", "dflash-muse", "gemma4", "eagle3", "dspark", "pard2")]
    + [("mtp-qwen4", "native"), ("dflash-muse", "torch")],
)
def test_the_text_is_that_of_the_target_alone(name, runner, case_named):
    case, options = case_named(name), {"quantize": "int8"} if runner == "native" else {}
    options |= {"max_context": len(PROMPTS[0]) + 24}  # the longest answer ends in the cache's last slot
    alone, engine = gaudi_spec.load(case.target, runner=runner, **options), _load(case, runner, **options)
    sampled = {"temperature": 1.5, "do_sample": True, "seed": 3}
    penalized = sampled | {"repetition_penalty": 1.3, "top_k": 40}
    for settings, lengths in (({}, [None, 15]), (sampled, [None, 3]), ({"regex": "[a-f ]{30}"}, [3]), (penalized, [3])):
        settings = settings | {"max_new_tokens": 24, "logprobs": 0, "prompt_lookup": False}
        expected = alone.generate(PROMPTS, **settings)
        for length in lengths:
            answers = engine.generate(PROMPTS, num_assistant_tokens=length, batch_size=3, **settings)
            assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected]
            assert runner != "native" or [one.logprobs for one in answers] == [one.logprobs for one in expected]
            assert length is None or "regex" in settings or sum(answer.drafted for answer in answers)
