"""The table in docs/models.md says what the code does."""

import copy
import re
from pathlib import Path

import pytest
import transformers

from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.options import PRECISIONS, LoadOptions
from gaudi_spec.parallel import config as sharding
from gaudi_spec.runners.native.backend import NativeBackend
from gaudi_spec.runners.native.families import FAMILIES
from gaudi_spec.runners.torch.backend import TorchBackend
from gaudi_spec.runners.torch.support import TESTED_FAMILIES
from tests.support.families import TORCH_FAMILIES
from tests.support.zoo import WITHOUT_DRAFTS

PAGE = (Path(__file__).parents[1] / "docs/models.md").read_text(encoding="utf-8")
LINES = [[cell.strip() for cell in line.split("|")[1:-1]] for line in PAGE.splitlines()]
HEADER, _, *ROWS = (cells for cells in LINES if len(cells) == 8)
TABLE = {family: dict(zip(HEADER, row, strict=True)) for row in ROWS for family in re.findall(r"`(\w+)`", row[1])}
CONFIGS = dict(TORCH_FAMILIES.values())  # some families' defaults are of another kind, or not valid
CONFIGS["qwen4_exp_text"] = {
    f"indexer_{name}": value
    for name, value in {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}.items()
}


def passes(check, *arguments):
    try:
        check(*arguments)
    except GaudiSpecError:
        return False
    return True


def test_every_family_that_the_code_names_is_listed():
    causal = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    assert TABLE.keys() >= {*FAMILIES, *TESTED_FAMILIES, *sharding.TESTED_FAMILIES} & causal.keys()


@pytest.mark.parametrize("family", TABLE)
def test_a_row_is_true(family):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS.get(family, {})))
    options = LoadOptions(device="cpu")
    native, torch = (
        [precision for precision in PRECISIONS if passes(backend.check, config, options, precision)]
        for backend in (NativeBackend(), TorchBackend())
    )
    shardable = torch and (family in sharding.SLICED_FAMILIES or passes(sharding.check_family, family))
    found = {
        "Native": "yes" if native else "no",
        "Quantize": ", ".join(precision for precision in native + torch if precision != "none") or "no",
        "Torch": ("yes" if family in TESTED_FAMILIES else "if it passes a check at start-up") if torch else "no",
        "Drafts": "no" if family in WITHOUT_DRAFTS else "yes",
        "Cards": ("yes" if family in sharding.TESTED_FAMILIES else "untested") if shardable else "no",
    }
    assert {column: TABLE[family][column] for column in found} == found
