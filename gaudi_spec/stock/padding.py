"""Whether the library's `generate` gives the rows of a padded batch their own answers."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor

from gaudi_spec.runners.torch.support import TESTED_FAMILIES
from gaudi_spec.runners.torch.twin import twin
from gaudi_spec.stock.batch import explained, padded

log = logging.getLogger(__name__)

_TEXTS = ([11, 12], [*range(13, 23)])  # a short row shows its padding most
_STEPS = 2  # one reads the prompts, and one goes on from the cache


def takes_batches(model: Any) -> bool:
    """Some recurrent models read the padding into their state, and some older ones count it among their positions."""
    if model.config.get_text_config().model_type in TESTED_FAMILIES:
        return True
    together, alone = _logits(model, _TEXTS)[0], _logits(model, _TEXTS[:1])[0]
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.05
    if (together - alone).norm() <= tolerance * (alone - alone.mean()).norm():
        return True
    log.warning("In a batch, transformers changes this model's answers. Prompts are decoded one at a time.")
    return False


def _logits(model: Any, texts: tuple[list[int], ...]) -> Tensor:
    """[rows, steps, vocabulary]. Every row goes on with one token, so that rounding cannot make the texts part."""
    ids, mask = padded(texts, max(map(len, texts)))
    ids %= model.config.get_text_config().vocab_size  # models of DNA have a handful of tokens
    with explained():
        output = twin(model).generate(
            ids,
            attention_mask=mask,
            max_new_tokens=_STEPS,
            prefix_allowed_tokens_fn=lambda *_: [1],
            pad_token_id=0,
            use_cache=True,
            return_dict_in_generate=True,
            output_logits=True,
        )
    return torch.stack(output.logits, dim=1).float()
