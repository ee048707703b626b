import runpy
from pathlib import Path

import pytest
import transformers

from gaudi_spec.runners.native.families import describe


@pytest.mark.skipif("qwen4_text" not in transformers.CONFIG_MAPPING, reason="this transformers lacks the families")
def test_the_native_runner_takes_every_shape_that_is_measured():
    families = runpy.run_path(str(Path(__file__).parents[2] / "scripts/family_speed.py"))["FAMILIES"]
    assert [len(describe(shape()).layers) for shape in families.values()] == [24, 35, 16, 8, 8, 8, 10, 32, 10]
