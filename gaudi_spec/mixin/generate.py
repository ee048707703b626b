"""The `generate` that runs our loop, and passes the rest to its parent."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.mixin.call import OWN_ARGUMENTS, read_call
from gaudi_spec.mixin.config import UndraftableError
from gaudi_spec.mixin.decode import decode
from gaudi_spec.mixin.parent import can_draft, with_assistant
from gaudi_spec.mixin.source import Source

_ASSISTED_ONLY = ("assistant_model", "assistant_tokenizer")


class AssistedGenerationMixin:
    """`adapt` puts this class first among a model's bases, ahead of `GaudiGenerationMixin` or `GenerationMixin`."""

    _gaudi_spec: Source

    @property
    def engine(self) -> Any:
        """The engine that served the latest call, for its statistics. None before the first."""
        return self._gaudi_spec.engine

    @torch.no_grad()
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The parent's `generate`, with greedy search and sampling done by the assisted loop.

        It also takes `seed`, `acceptance`, `prompt_lookup` and `ignore_eos`, as in `Settings`; `batch_size`, the rows
        to decode at once; `on_token(row, token)`, called with every committed `Token`; and `settings`, a whole
        `Settings` in place of the generation config.
        """
        source = self._gaudi_spec
        parent = super().generate  # type: ignore[misc]
        arguments = _by_name(parent, args, kwargs)
        rest = {name: value for name, value in arguments.items() if value is not None or self._is_field(name)}
        assistant = rest.pop("assistant_model", source.assistant)
        tokenizers = (
            rest.pop("tokenizer", source.tokenizer),
            rest.pop("assistant_tokenizer", source.assistant_tokenizer),
        )
        try:
            call = read_call(self, rest, assistant, tokenizers[0])
            engine = source.acquire(self, call, assistant, *tokenizers)
        except UnsupportedError as error:
            reason = str(error).rstrip(".")
            drafts = not isinstance(error, UndraftableError) and can_draft(self, assistant)
        else:
            try:
                return decode(engine, call)
            finally:
                source.release()

        own = [name for name in OWN_ARGUMENTS if name in rest]
        arguments = {name: value for name, value in arguments.items() if name not in (*_ASSISTED_ONLY, *OWN_ARGUMENTS)}
        if tokenizers[0] is not None:
            arguments["tokenizer"] = tokenizers[0]
        if drafts:
            source.prepare_parent(self, reason, own, loses_drafts=False)
            if (output := with_assistant(parent, self, arguments, assistant, tokenizers[1])) is not None:
                return output
        source.prepare_parent(self, reason, own, loses_drafts=assistant is not None)
        return parent(**arguments)

    def _is_field(self, name: str) -> bool:
        """None overrides a field of the config, as in `top_k=None`. For any other argument it means "not given"."""
        return hasattr(self.generation_config, name)  # type: ignore[attr-defined]


def _by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, positional ones included. The parents do not all order them alike."""
    signature = inspect.signature(function)
    signature.bind(*args, **kwargs)  # for its TypeError
    return dict(zip(signature.parameters, args, strict=False)) | kwargs
