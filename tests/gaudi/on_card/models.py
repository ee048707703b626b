"""Tiny checkpoints, and engines over them on the stand-in."""

import copy
from unittest import mock

import torch
import transformers

import gaudi_spec
from gaudi_spec.gaudi.classes import unpatched_class
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.shapes import CardShapes
from tests.support.slots import FAMILIES
from tests.support.tiny import tiny_model, tiny_tokenizer

PROMPTS = [list(range(30, 53)), [7, 8, 9], list(range(200, 214))]


def save_family(folder, name, noise, **changes):
    family, config = FAMILIES[name]
    with mock.patch.object(transformers.AutoModelForCausalLM, "from_config", unpatched_class(family)._from_config):
        model = tiny_model(family, noise=noise, attn_implementation="eager", **copy.deepcopy(config) | changes)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder), model


def load(target, assistant=None, *, bf16=False, runner="torch", torch_compile=False, **gaudi):
    options = GaudiOptions(**{"use_hpu_graphs": not torch_compile, **gaudi})
    return gaudi_spec.load(target, assistant, runner=runner, bf16=bf16, torch_compile=torch_compile, gaudi=options)


@torch.no_grad()
def check_pages_against(reference, runner):
    """Three uneven rows of five verify a window, beside a lane of padding."""
    texts = {row: [1 + (7 * slot + row) % 200 for slot in range(length)] for row, length in ((4, 258), (1, 66), (2, 9))}
    runner.reserve(5, 320)
    for row, text in texts.items():
        runner.step([Window(row, 0, text[:-3], 0)])
    windows = [Window(row, len(text) - 3, text[-3:], 3) for row, text in texts.items()]
    assert runner.plan(windows)[0].shape.paged
    expected = [reference(torch.tensor([text]), use_cache=False).logits[0, -3:] for text in texts.values()]
    torch.testing.assert_close(runner.step(windows), torch.cat(expected), atol=2e-4, rtol=2e-4)


def skip_warm_up(monkeypatch):
    monkeypatch.setattr(CardShapes, "to_warm_up", lambda self: [])
