"""transformers' padded batch, and the unpadded prompts that our loop takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from gaudi_spec.errors import UnsupportedError, require


@dataclass(frozen=True)
class PaddedPrompts:
    ids: torch.Tensor  # [rows, width], on the host
    mask: torch.Tensor  # [rows, width], true for real tokens
    pad: int
    device: torch.device  # where the caller's tensors are

    @classmethod
    def read(cls, inputs: Any, mask: Any, pad: int, mask_pads: bool = False) -> PaddedPrompts:
        """From a tensor, or from lists of ids of any lengths. With `mask_pads`, the pad token is never text."""
        if not isinstance(inputs, torch.Tensor):
            require(
                isinstance(inputs, list | tuple) and all(isinstance(ids, list | tuple) for ids in inputs),
                "generate takes token ids: a 2-D tensor or a list of lists. Tokenize the text first.",
            )
            width = max(map(len, inputs), default=0)
            if mask is None:
                mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in inputs]
            inputs = torch.tensor([[pad] * (width - len(ids)) + list(ids) for ids in inputs])
        require(inputs.ndim == 2 and inputs.numel(), f"input_ids must be [prompts, tokens], not {list(inputs.shape)}.")
        require(not inputs.is_floating_point(), f"input_ids must be whole numbers, not {inputs.dtype}.")
        ids = inputs.cpu().long()
        if mask is None:
            mask = ids != pad if mask_pads else torch.ones_like(ids)
        mask = torch.as_tensor(mask).cpu() != 0
        require(mask.shape == ids.shape, f"attention_mask is {list(mask.shape)}, but input_ids is {list(ids.shape)}.")
        require(mask.any(dim=1).all(), "A prompt is empty. Give it at least one token that the mask leaves in.")
        if not mask[:, -1].all():
            raise UnsupportedError("prompts padded on the right; set the tokenizer's padding_side to 'left'")
        return cls(ids, mask, pad, inputs.device)

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    def __len__(self) -> int:
        return self.ids.shape[0]

    def prompt(self, row: int) -> list[int]:
        return self.ids[row][self.mask[row]].tolist()

    def repeat(self, times: int) -> PaddedPrompts:
        require(isinstance(times, int) and times > 0, f"num_return_sequences must be at least 1, not {times!r}.")
        return PaddedPrompts(
            self.ids.repeat_interleave(times, 0), self.mask.repeat_interleave(times, 0), self.pad, self.device
        )

    def extended(self, answers: list[list[int]], length: int) -> torch.Tensor:
        """The prompts, then `length` new tokens: each answer's first ones, and padding after its end."""
        new = [answer[:length] + [self.pad] * (length - len(answer)) for answer in answers]
        return torch.cat([self.ids, torch.tensor(new, dtype=torch.long)], dim=1).to(self.device)
