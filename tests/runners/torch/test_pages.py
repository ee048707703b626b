"""Attention over pages, and the card's shapes that use it."""

import random

import pytest
import torch

from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.experts import fix_expert_shapes
from gaudi_spec.runners.torch.launch import Launcher
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.shapes import LEAST_SPAN, PAGE, CardShapes
from gaudi_spec.runners.torch.step import Step
from tests.support.families import new_model
from tests.support.slots import check_against, family_model


class AlwaysPaged(CardShapes):
    def tighten(self, shape, ends):
        return shape._replace(paged=True)


def paged_runner(model):
    fix_expert_shapes(step := Step(model))
    return TorchRunner(model, step, type("Paging", (Launcher,), {"shapes": AlwaysPaged}))


@pytest.mark.parametrize("name", ["llama", "mixtral", "gemma2", "phi3-longrope", "gpt2", "opt", "gpt_neox", "falcon"])
def test_pages_give_transformers_logits(name):
    model = family_model(name)
    check_against(model, paged_runner(model), random.Random(0))


@pytest.mark.parametrize("name", ["gpt_oss", "llama4", "gemma4-e2b", "qwen3_5", "lfm2"])
def test_pages_serve_sinks_chunks_shared_keys_and_hybrids(name):
    model = new_model(name)
    check_against(model, paged_runner(model), random.Random(0))


def test_a_broken_row_leaves_the_others_alone():
    runner = paged_runner(family_model("llama"))
    runner.reserve(2, 128)
    windows = [Window(row, 0, [5, 6, 7], 1) for row in range(2)]
    expected = runner.step(windows)[1]
    keys, _ = runner.module.cache.layer(0)
    keys.lines[10] = torch.nan  # of row 0
    broken, sound = runner.step(windows)
    assert broken.isnan().all()
    torch.testing.assert_close(sound, expected)


@pytest.mark.parametrize("assistant", [False, True])
@pytest.mark.parametrize(("rows", "capacity"), [(2, 300), (5, 1100), (8, 4096), (20, 9000), (32, 131072)])
def test_any_rows_fit_a_warm_shape_that_reads_little_more_than_their_slots(rows, capacity, assistant):
    shapes, draw = CardShapes(rows, capacity, assistant, paging=True), random.Random(0)
    known = set(shapes.to_warm_up())
    edges = [min(end, capacity) for span in {shape.span for shape in known} for end in (span, span + 1)]
    times, least = (4, 2 * LEAST_SPAN) if assistant else (2, LEAST_SPAN)  # an assistant has every other span
    for _ in range(2000):
        pool = [draw.choice([draw.choice(edges), int(capacity ** draw.random())]) for _ in range(rows)]
        ends = draw.choices(pool[: draw.choice([1, 2, rows])], k=draw.randint(1, rows))
        shape = shapes.tighten(shapes.fit(len(ends), draw.randint(1, 16), len(ends), max(ends)), ends)
        read, held = shape.batch * shape.span, sum(ends)
        assert shape in known
        assert read <= times * held or (shape.span <= least and held < read)
        needed = sum(-(-end // PAGE) * PAGE for end in ends) + PAGE * (shape.batch - len(ends))
        assert needed <= read if shape.paged else max(ends) <= shape.span
