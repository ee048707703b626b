"""Proof, on the device at hand, that cached steps give what an uncached forward pass gives."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaudi_spec.runners import tape as tapes
from gaudi_spec.runners.base import Path, Window
from gaudi_spec.runners.queue import Queue
from gaudi_spec.runners.torch.experts import fix_expert_shapes
from gaudi_spec.runners.torch.families import adapt_attention
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.shapes import PAGE, Shape
from gaudi_spec.runners.torch.twin import twin

# The distance between two positions' logits, as a share of their spread. On SmolLM2, rounding to bfloat16
# gives under 0.03, and a slot that is off by one 0.2 to 0.66.
TOLERANCES = {"float64": 0.01, "float32": 0.01, "float16": 0.05, "bfloat16": 0.12, "float8": 0.2}
_PROMPTS = (19, 17)  # uneven, and wider than a verified window
_RECURRENT_PROMPTS = (47, 41)  # so that most of each has been folded into the state
_WIDTH = 4
_DECOYS = 12  # drafts that stand before the right ones in a tree
_Pass = Callable[[list[list[int]]], Tensor]  # from texts to logits on the host, [rows, length, vocabulary]
_LIKELY = 8  # the model's own text takes each token from so many of its best


class Verdict(NamedTuple):
    error: float  # the worst step against the uncached pass
    leak: float  # how much rejected drafts changed a later step: none at all in a sound cache, in any precision
    tolerance: float

    @property
    def leak_tolerance(self) -> float:
        """Not zero, since experts that gather their tokens round differently beside other tokens."""
        return min(self.tolerance / 4, 0.03)

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance and self.leak <= self.leak_tolerance  # NaN fails

    def __str__(self) -> str:
        return (
            f"logits differ from an uncached pass by {self.error:.2g} (at most {self.tolerance:g}), "
            f"and rejected drafts move them by {self.leak:.2g} (at most {self.leak_tolerance:g})"
        )


@torch.no_grad()
def self_check(runner: TorchRunner) -> Verdict:
    """Read two prompts, verify windows after rollbacks, then take a single token. Leaves the runner no cache.

    Each shape runs on different tokens, so a graph that replays stale inputs fails. The tokens are the same on
    every rank. For FP8 they are the model's own text, since its scales were measured on text and not on noise.
    A runner that is wrong only about trees is left with chains.
    """
    draw = random.Random(0)

    def noise(count: int) -> list[int]:
        return [draw.randrange(runner.vocab_size // 8, runner.vocab_size // 2) for _ in range(count)]

    recurrent = runner.traits.checkpoints
    prompts = _RECURRENT_PROMPTS if recurrent else _PROMPTS
    needed = max(prompts) + _WIDTH + 1
    texts, uncached = [noise(needed) for _ in prompts], uncached_pass(runner, runner.model)
    if runner.precision == "float8":
        _write_own_text(texts, uncached, draw)
    expected = uncached(texts)
    errors = []

    def read(windows: list[Window], got: Tensor | None = None) -> Tensor:
        got = runner.step(windows) if got is None else got
        ends = [(window, window.start + len(window.tokens)) for window in windows]
        errors.append(distances(got, torch.cat([expected[w.row, end - w.wanted : end] for w, end in ends])).mean())
        return got

    runner.reserve(len(texts), len(texts[0]) + _DECOYS)
    for row, length in enumerate(prompts):
        read([Window(row, 0, texts[row][:length], 1)])
    verified = []
    for _ in range(2):
        for row, length in enumerate(prompts):  # through another shape, which a fault in the narrow one cannot undo
            runner.step([Window(row, 0, texts[row][:length] + noise(_WIDTH), 0, drafts=_WIDTH)])
        runner.step([Window(row, start, noise(_WIDTH), _WIDTH, drafts=_WIDTH) for row, start in enumerate(prompts)])
        windows = [Window(row, start, texts[row][start : start + _WIDTH], _WIDTH) for row, start in enumerate(prompts)]
        verified.append(read([window._replace(checkpoint=recurrent) for window in windows]))
    singles = [Window(row, start + _WIDTH, [texts[row][start + _WIDTH]], 1) for row, start in enumerate(prompts)]
    runner.step([window._replace(tokens=noise(1), drafts=1) for window in singles])
    if runner.queue:  # with the tokens taken from the card, as drafts are
        hidden, drafted = behind_placeholders(runner.queue, singles)
        (step,) = runner.plan(hidden)
        last = read(singles, runner.launch(step, runner.queue.upload([step.inputs]), drafted)[0].cpu()[: len(singles)])
    else:
        last = read(singles)
    if runner.traits.tree_size and not _reads_trees(runner, windows, singles, noise(_DECOYS), [verified[1], last]):
        runner.traits = replace(runner.traits, tree_size=0)
    if recurrent:  # each row goes on from the first one's checkpoint
        runner.step([Window(0, singles[0].end, noise(_WIDTH), 0)])
        for row in (1, 0):
            runner.copy_prefix(0, row, singles[0].start)
        expected[1] = expected[0]
        read([singles[0], singles[0]._replace(row=1)])
    runner.release()
    return Verdict(float(torch.stack(errors).max()), float(distances(*verified).max()), TOLERANCES[runner.precision])


def _reads_trees(
    runner: TorchRunner, chains: list[Window], after: list[Window], decoys: list[int], expected: list[Tensor]
) -> bool:
    """Whether drafts that are stored far from their positions give their chains' logits, and can be kept.

    They do not in a model that takes its keys' positions from their order.
    """
    path = range(len(decoys), len(decoys) + _WIDTH - 1)
    parents = [*[-1] * (len(decoys) + 1), *path[:-1]]
    trees = [
        Window(row, start, [tokens[0], *decoys, *tokens[1:]], 1 + len(parents), False, parents, len(parents))
        for row, start, tokens, *_ in chains
    ]
    got = runner.step(trees).unflatten(0, (len(trees), -1))
    runner.keep([Path(tree.row, tree.kept, path) for tree in trees])
    got = torch.cat([got[:, [0, *(1 + at for at in path)]].flatten(0, 1), runner.step(after)])
    tolerance = TOLERANCES[runner.precision] / (1 if runner.precision == "float8" else 2)  # FP8 magnifies a rounding
    return float(distances(got, torch.cat(expected)).max()) <= tolerance


@torch.no_grad()
def check_pages(runner: TorchRunner, shape: Shape) -> str | None:
    """Hold a step over pages to the same step over whole rows, on the last two rows. It overwrites the cache."""
    draw, vocabulary = random.Random(0), range(runner.vocab_size // 8, runner.vocab_size // 2)
    texts = {runner.rows - 2: draw.choices(vocabulary, k=2 * PAGE + 5), runner.rows - 1: draw.choices(vocabulary, k=21)}
    for row, text in texts.items():
        runner.step([Window(row, 0, text[:-1], 0)])
    windows = [Window(row, len(text) - 1, text[-1:], 1, drafts=1) for row, text in texts.items()]
    got, expected = (runner.step_as(shape._replace(paged=paged), windows) for paged in (True, False))
    error, tolerance = float(distances(got, expected).max()), TOLERANCES[runner.precision]
    return None if error <= tolerance else f"logits differ from whole rows' by {error:.2g} (at most {tolerance:g})."


def behind_placeholders(queue: Queue, windows: list[Window]) -> tuple[list[Window], Tensor]:
    """The windows with a placeholder for their first token, and a tape whose record has those tokens."""
    drafted = tapes.write(queue.rows, [])
    drafted[: len(windows)] = [window.tokens[0] for window in windows]
    hidden = [one._replace(tokens=[tapes.placeholder(cell), *one.tokens[1:]]) for cell, one in enumerate(windows)]
    return hidden, queue.send(drafted)


def _write_own_text(texts: list[list[int]], uncached: _Pass, draw: random.Random) -> None:
    """Go on from each first token. Every pass reads the whole length, so that a card compiles one shape."""
    for at in range(1, len(texts[0])):
        best, ids = uncached(texts)[:, at - 1].topk(_LIKELY)
        for text, tokens, odds in zip(texts, ids.tolist(), best.softmax(-1).nan_to_num(1).tolist(), strict=True):
            (text[at],) = draw.choices(tokens, odds)


def uncached_pass(runner: TorchRunner, model: Any) -> _Pass:
    """Of the runner's model, or of another in the same class."""
    model, step = twin(model).eval(), runner.module
    model.config.get_text_config()._attn_implementation = step.model.config.get_text_config()._attn_implementation
    if on_card := runner.device.type != "cpu":
        fix_expert_shapes(model)  # an HPU has no grouped product, its default for experts
        adapt_attention(model)  # nor complex numbers

    def forward(texts: list[list[int]]) -> Tensor:
        inputs = {"input_ids": torch.tensor(texts).to(runner.device)}
        if on_card:  # transformers builds its own mask with `vmap` and a `cumsum` of bools
            positions = torch.arange(len(texts[0])).repeat(len(texts), 1).to(runner.device)
            inputs |= {"position_ids": positions, "attention_mask": step.attention_mask(positions, positions[0])}
        return model(**inputs, use_cache=False).logits.float().cpu()

    return forward


def distances(got: Tensor, expected: Tensor) -> Tensor:
    """For each position, as a share of the spread of its logits."""
    got, expected = got - got.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    return (got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)
