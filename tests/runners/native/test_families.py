import pytest
import torch

from gaudi_spec.runners.base import Window
from tests.runners.native.rig import MODELS, build, read, reference, relative_error, start, text

pytestmark = pytest.mark.both_envs


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers_after_rejections_and_past_the_window(name):
    model, ids = build(name), text(150)
    runner, expected = start(model), reference(model, ids)
    torch.testing.assert_close(read(runner, ids), expected, atol=2e-4, rtol=1e-4)

    runner.step([Window(0, 120, text(16, seed=1), 0)])
    torch.testing.assert_close(read(runner, ids, 5, begin=120), expected[120:], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_quantized_logits_stay_close(name):
    model, ids = build(name), text(80)
    expected = reference(model, ids)
    errors = [relative_error(read(start(model, quantize), ids), expected) for quantize in ("int8", "int4")]
    assert 0 < errors[0] < 0.12
    assert errors[0] < errors[1] < 0.6
