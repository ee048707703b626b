"""Merges an adapter into a model's weights, and proves that the result is the model that PEFT would run."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gaudi_spec.errors import refusing, require
from gaudi_spec.models.adapter import Adapter

# The distance between the logits before and after, as a share of their spread. Merged weights are rounded once more.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.12}
_PROBE_TOKENS = 8


@torch.no_grad()
def merge(model: Any, adapter: Adapter) -> Any:
    """The model is changed in place. It keeps its own modules, so every runner can take it."""
    dtype, unmergeable = model.dtype, f"{adapter.name} cannot be merged into the weights"
    if adapter.vocab_size not in (None, model.get_input_embeddings().num_embeddings):
        model.resize_token_embeddings(adapter.vocab_size, mean_resizing=False)  # the adapter has every row
    adapted = _apply(model, adapter)
    with _refusing(unmergeable, "Use an adapter that can, such as LoRA."):
        expected = _probe(adapted)
        _unshare(model)
        merged = adapted.merge_and_unload()
        for weight in merged.parameters():  # not `.to(dtype)`, which would round RoPE's frequencies too
            weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
        _tie_if_equal(merged)
        error = (_probe(merged) - expected).norm() / expected.norm()
    require(
        error <= _TOLERANCES.get(dtype, 0.05),
        f"{unmergeable}: PEFT's merge moves the logits by {error:.2g} of their spread. Use another adapter.",
    )
    vars(merged).pop("peft_config", None)
    return merged


def _apply(model: Any, adapter: Adapter) -> Any:
    import peft

    remedy = "Give a PEFT adapter that was trained on this model."
    with _refusing(f"Cannot apply the adapter {adapter.name}", remedy):
        adapted = peft.PeftModel.from_pretrained(model, str(adapter.path), torch_device="cpu")
        # Only this call says which tensors found no place. PEFT itself would go on without them.
        report = adapted.load_adapter(str(adapter.path), adapted.active_adapter, torch_device="cpu")
        # With the embeddings, PEFT saves second copies of some tensors, and does not read them.
        copies = peft.get_peft_model_state_dict(adapted, save_embedding_layers=True)
    stray = [name for name in report.unexpected_keys if name not in copies]
    for names, fault in ((stray, "has no place in this model for"), (report.missing_keys, "lacks")):
        require(not names, f"The adapter {adapter.name} {fault} {len(names)} tensors, such as {names[:1]}. {remedy}")
    return adapted.eval()


@contextmanager
def _refusing(what: str, remedy: str) -> Iterator[None]:
    """Each of PEFT's methods raises its own kinds of error, and warns of what is checked here."""
    with refusing(what, remedy), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _probe(model: Any) -> torch.Tensor:
    """Centred logits, [tokens, vocabulary]. The last ids are among the tokens, as added ones are there."""
    size = model.config.get_text_config().vocab_size
    ids = torch.linspace(size // 8, size - 1, _PROBE_TOKENS).long()[None].to(model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0].float()
    return logits - logits.mean(-1, keepdim=True)


def _unshare(model: Any) -> None:
    """A weight that is tied, or shared by replicated layers, would get the updates of all its users."""
    seen = set()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.data_ptr() in seen and name in ("weight", "bias"):
                setattr(module, name, torch.nn.Parameter(weight.clone(), requires_grad=False))
            seen.add(weight.data_ptr())
    _set_tied(model, False)


def _tie_if_equal(model: Any) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
        _set_tied(model, True)


def _set_tied(model: Any, tied: bool) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
