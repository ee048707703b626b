"""A trained drafter's tensors under one set of names."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping

import torch

from gaudi_spec.errors import InputError, require
from gaudi_spec.models.quantized.schemes import Module, fp8
from gaudi_spec.models.tensors import EMBEDDING, HEAD, RenamedTensors
from gaudi_spec.models.trained.spec import DrafterSpec

_log = logging.getLogger(__name__)

MTP_PREFIX = "mtp."
_RENAMED = (
    (r"^(model|mtp)\.", ""),
    (r"^target_proj\.", "fc."),
    (r"^midlayer\.", "layers.0."),
    (r"^encoder\.fc\.", "fc."),
    (r"^encoder\.output_norm_enc\.", "hidden_norm."),
    (r"^mtp_layers\.0\.input_proj\.", "fc."),
    (r"^mtp_layers\.0\.token_layernorm\.", "pre_fc_norm_embedding."),
    (r"^mtp_layers\.0\.hidden_layernorm\.", "pre_fc_norm_hidden."),
    (r"^mtp_layers\.0\.final_layernorm\.", "norm."),
    (r"^mtp_layers\.", "layers."),
    (r"(_codebook)\.weight$", r"\1"),
)
_FOR_TRAINING = re.compile(r"t2d|verifier_.*|.*\.inv_freq")
_TURNED = re.compile(r".*\.self_attn\.[qk]_(proj|norm)\.\w+")
_SCALES = re.compile(r"_scale_inv$|(?<=weight)_scale$")
_TABLES = ("embed_tokens.weight", "lm_head.weight")
_ORDERING = "masked_embedding.token_ordering"


class DrafterTensors(RenamedTensors):
    """They are named as in z-lab's DFlash, speculators' EAGLE-3 and Qwen's MTP, with no `model.` or `mtp.` prefix.

    `embed_tokens.weight` and `lm_head.weight` are there only if the checkpoint has its own.
    """

    def __init__(self, name: str, spec: DrafterSpec, stored: Mapping[str, torch.Tensor], prefix: str = "") -> None:
        """Only the stored names that start with `prefix` are the drafter's."""
        self.name, self._spec, self._stored = name, spec, stored
        names = {_uniform(key): key for key in stored if key.startswith(prefix)}
        self._names = {key: stored for key, stored in names.items() if not _FOR_TRAINING.fullmatch(key)}
        if head := self._names.pop(spec.head_name, None):
            self._names.setdefault("embed_tokens.weight" if spec.tied else "lm_head.weight", head)

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self._stored[self._names[name]]
        if self._spec.interleaved_rope and _TURNED.fullmatch(name):  # each head's even channels, then its odd ones
            return tensor.unflatten(0, (-1, self._spec.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        if name in _TABLES and len(tensor) == self._spec.stored_vocab_size != self._spec.config.vocab_size:
            return torch.nn.functional.pad(tensor, (0, 0, 0, self._spec.config.vocab_size - len(tensor)))
        return tensor

    def expanded(self, name: str) -> torch.Tensor:
        """As ordinary floats. The MTP layer of an FP8 target is quantized with the rest."""
        levels, scaled = self[name], any(name + suffix in self for suffix in ("_scale_inv", "_scale"))
        if not scaled and levels.is_floating_point() and levels.element_size() > 1:
            return levels
        try:
            return fp8(Module(self, name), {}).floats()
        except ValueError:
            problem = f"is {levels.dtype}, with no scales that can be read"
            raise InputError(f"The tensor {name} of {self.name} {problem}.") from None

    def drop_copies(self, target: Mapping[str, torch.Tensor]) -> None:
        """Trainers often save the target's embedding and output layer too. Without them, runners use the target's."""
        embedding, head = (next(filter(kind.search, target), None) for kind in (EMBEDDING, HEAD))
        for own, theirs in () if self._spec.tied else zip(_TABLES, (embedding, head or embedding), strict=True):
            if own in self and theirs and torch.equal(self[own], target[theirs].to(self[own].dtype)):
                del self._names[own]

    def warn_of_unused(self, used: Iterable[str]) -> None:
        """They are the mark of a variant that is not known here, which would draft badly and show no other sign."""
        if unused := sorted({_SCALES.sub("", name) for name in self} - {*used, *self.host_heads(), "d2t", _ORDERING}):
            _log.warning("%s has tensors that are not used, such as %s, so it may draft badly.", self.name, unused[0])

    def token_ids(self) -> torch.Tensor | None:
        """The token that each row of its output layer scores. None if the rows are the vocabulary."""
        rows = self._spec.draft_vocab_size
        if rows == self._spec.config.vocab_size:
            return None
        return self._ids("d2t", torch.arange(rows))  # it holds offsets

    def clusters(self) -> torch.Tensor | None:
        """A Gemma 4 assistant's tokens, as [clusters, tokens of each]."""
        if not self._spec.clusters:
            return None
        return self._ids(_ORDERING, torch.zeros(self._spec.config.vocab_size)).view(self._spec.clusters, -1)

    def host_heads(self) -> dict[str, torch.Tensor]:
        """Those of a block drafter's sequential heads."""
        return {name: self._checked(name, shape).detach().cpu() for name, shape in self._spec.head_shapes().items()}

    def _ids(self, name: str, plus: torch.Tensor) -> torch.Tensor:
        ids = self._checked(name, tuple(plus.shape)).cpu().long() + plus.long()
        require(
            ids.min() >= 0 and ids.max() < self._spec.config.vocab_size,
            f"The tensor {name} of {self.name} names tokens outside the vocabulary. Copy the drafter again.",
        )
        return ids

    def _checked(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        require(
            name in self and self[name].shape == shape,
            f"{self.name} has no tensor {name} of {shape}, which its config implies. Copy the drafter again.",
        )
        return self[name]


def _uniform(name: str) -> str:
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name
