"""The target's side of a trained drafter: a feature for each slot, kept with its cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.trained.spec import FINAL
from gaudi_spec.runners.torch.cache import SlotBuffer
from gaudi_spec.runners.torch.shapes import SPARE


class Taps:
    """Hooks on a step's twin of the model, and the buffer that their states go to."""

    def __init__(
        self, model: Any, taps: Sequence[int], join: Callable[[list[Tensor]], Tensor], buffer: SlotBuffer
    ) -> None:
        """`join` makes a feature of the tapped states."""
        self._taps, self._join, self.buffer = taps, join, buffer
        self._states: dict[int, Tensor] = {}
        self.on_allocate: Callable[[], None] = lambda: None  # for the drafter, whose graphs hold the old buffer
        count = model.config.get_text_config().num_hidden_layers
        layers = next(
            (part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) == count), None
        )
        if layers is None:
            raise UnsupportedError("The target's layers are not in one list, so their states cannot be read.")
        self._hooks = []
        for tap in set(taps):
            if tap == count:
                hook = layers[-1].register_forward_hook(partial(self._keep_output, tap))
            else:  # the output layer's first, before the step drops the positions that want no logits
                module = model.get_output_embeddings() if tap == FINAL else layers[tap]
                hook = module.register_forward_pre_hook(partial(self._keep_input, tap), prepend=True, with_kwargs=True)
            self._hooks.append(hook)

    def store(self) -> None:
        """After the model has run."""
        states, self._states = self._states, {}
        self.buffer.store(self._join([states[tap] for tap in self._taps])[:, None])

    def read(self, rows: Tensor, slots: Tensor) -> Tensor:
        """rows: [batch]. slots: [batch, width]. Returns [batch, width, feature size]."""
        lines = rows[:, None] * self.buffer.cursor.slot_count + slots
        return self.buffer.lines.index_select(0, lines.reshape(-1)).reshape(*slots.shape, -1)

    def overwrite(self, rows: Tensor, slots: Tensor, features: Tensor) -> None:
        """A negative slot stands for none, and goes to a spare one."""
        count = self.buffer.cursor.slot_count
        spare = count - 1 - torch.arange(len(slots), device=slots.device) % SPARE
        self.buffer.lines.index_copy_(0, rows * count + torch.where(slots < 0, spare, slots), features)

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _keep_input(self, tap: int, _: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
        # A copy, since optimum-habana's layers add to the residual stream in place.
        self._states[tap] = (arguments[0] if arguments else keywords["hidden_states"]).clone()

    def _keep_output(self, tap: int, _: nn.Module, __: Any, output: Any) -> None:
        self._states[tap] = (output if isinstance(output, torch.Tensor) else output[0]).clone()
