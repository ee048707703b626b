"""Where the bridge keeps compiled recipes between runs. This module imports no torch."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from gaudi_spec.errors import GaudiSpecError, require
from gaudi_spec.gaudi import software
from gaudi_spec.host import launch
from gaudi_spec.host.files import user_path
from gaudi_spec.options import LoadOptions

FOLDER, _CONFIG = "GAUDI_SPEC_RECIPES", "PT_HPU_RECIPE_CACHE_CONFIG"
_PACKAGES = ("gaudi-spec", "habana-torch-plugin", "torch", "transformers", "optimum-habana", "neural-compressor-pt")
_MEGABYTES = 8192


def keep_recipes(options: LoadOptions, *models: str | None) -> None:
    """Give each configuration a cache of its own: recipes that another one left have crashed workers on 1.24."""
    if options.device != "hpu" or _CONFIG in os.environ or not (root := os.environ.get(FOLDER)):
        return
    quantization = options.gaudi.quant_config and Path(options.gaudi.quant_config).read_bytes()
    variables = sorted(item for item in os.environ.items() if item[0].startswith("PT_HPU_"))
    versions = [software.installed(name) for name in _PACKAGES]
    key = repr([models, replace(options, threads=None), quantization, variables, versions, launch.world_size()])
    folder = user_path(root).absolute() / hashlib.sha256(key.encode()).hexdigest()[:16]
    require("," not in str(folder), f"The recipe cache cannot have a comma in its path. Set {FOLDER} to another.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GaudiSpecError(f"Cannot make {folder}: {error.strerror}. Set {FOLDER} to another folder.") from error
    os.environ[_CONFIG] = f"{folder},false,{_MEGABYTES}"  # false: it is not emptied first
