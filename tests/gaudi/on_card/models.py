"""Tiny checkpoints, and engines over them on the stand-in."""

import copy
from unittest import mock

import transformers

import gaudi_spec
from gaudi_spec.gaudi.classes import unpatched_class
from gaudi_spec.gaudi_options import GaudiOptions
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


def skip_warm_up(monkeypatch):
    monkeypatch.setattr(CardShapes, "to_warm_up", lambda self: [])
