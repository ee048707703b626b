"""An assistant's output layer is read at four bits, and its best rows again at eight."""

import pytest
import torch

from tests.runners.native.rig import build, read, relative_error, start, text

VOCABULARY = 4099  # the last panel is not whole


@pytest.mark.parametrize(("name", "quantize"), [("smollm2", "int8"), ("gemma-2", "int8"), ("llama-3", "int4")])
def test_the_best_logits_are_exact_and_the_rest_near_at_any_width(name, quantize):
    model, ids = build(name, vocab_size=VOCABULARY), text(40)
    whole, assistant = start(model, quantize), start(model, quantize, threads=2, assistant=True)
    expected, found = read(whole, ids), read(assistant, ids)
    best = expected.argmax(1, keepdim=True)
    assert torch.equal(found.argmax(1, keepdim=True), best)
    assert torch.equal(found.gather(1, best), expected.gather(1, best))
    assert 0 < relative_error(found, expected) < 0.15
    assert torch.equal(read(assistant, ids, width=1), found)
    assert assistant.step_bytes < 0.9 * whole.step_bytes and assistant.description.startswith(quantize)


@pytest.mark.parametrize(("vocabulary", "quantize"), [(VOCABULARY, "none"), (301, "int8")])
def test_an_unquantized_or_a_small_layer_is_read_whole(vocabulary, quantize):
    model = build("smollm2", vocab_size=vocabulary)
    assert torch.equal(read(start(model, quantize, assistant=True), text(9)), read(start(model, quantize), text(9)))


def test_a_layer_with_an_outlier_among_its_inputs_is_read_whole():
    model = build("smollm2", vocab_size=VOCABULARY)
    model.model.norm.weight.data[3] = 15
    assert torch.equal(read(start(model, "int8", assistant=True), text(9)), read(start(model, "int8"), text(9)))


def test_a_broken_assistant_gives_nans_and_no_crash():
    model = build("smollm2", vocab_size=VOCABULARY)
    model.model.norm.weight.data.fill_(torch.nan)
    assert read(start(model, "int8", assistant=True), text(3)).isnan().all()
