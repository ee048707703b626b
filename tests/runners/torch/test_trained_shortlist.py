"""On a CPU, a drafter with the whole vocabulary scores the common tokens and the text's own."""

import pytest
import torch

import gaudi_spec
from gaudi_spec.errors import InputError
from gaudi_spec.models.trained.shortlist import COMMON
from gaudi_spec.runners.base import Window
from tests.support.random_drafters import random_drafter
from tests.support.tiny import tiny_checkpoint, tiny_model

SIZE, RARE = COMMON + 1000, COMMON + 7


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_shortlist_has_the_logits_of_the_whole_vocabulary(kind, tmp_path):
    target = tiny_checkpoint(tmp_path / "target", vocab_size=SIZE)
    drafter = random_drafter(tmp_path / "drafter", kind, tiny_model(vocab_size=SIZE).config)
    engine = gaudi_spec.load(target, drafter, runner="torch")
    engine.reserve(1, 64)
    text = [RARE, *range(20, 40)]

    def logits():
        engine.target.step([Window(0, 0, text[:-1], 0)])
        if kind == "eagle3":
            return engine.assistant.step([Window(0, 0, text, 1)])
        return engine.assistant.draft_blocks([Window(0, 0, text, 0)], [3]).logits[0]

    short = logits()
    engine.assistant.model.shortens, engine.assistant.model.shortlist = False, None
    scored = short[0].isfinite()
    assert scored[RARE] and scored[:COMMON].all() and not scored[RARE + 1]
    torch.testing.assert_close(short[:, scored], logits()[:, scored], atol=1e-4, rtol=1e-4)


def test_a_quantized_drafter_is_refused_before_weights_load(tmp_path):
    target, drafter = (
        tiny_checkpoint(tmp_path / "target"),
        random_drafter(tmp_path / "own", "dflash", tiny_model().config),
    )
    (tmp_path / "target/model.safetensors").unlink()
    with pytest.raises(InputError, match="no int8 weights"):
        gaudi_spec.load(target, drafter, runner="torch", assistant_quantize="int8")
