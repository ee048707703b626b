"""A device's queue of work. Nothing here waits for the device, except for what `fetch` returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gaudi_spec.runners import tape

Result = TypeVar("Result")


class Queue:
    """This one is a CPU's, which does everything at once."""

    rows = 1  # of the cache, which sets the length of a tape
    sizes: Sequence[int] = ()  # the numbers of positions that a step's logits are padded to
    forms: Sequence[tuple[int, int]] = ()  # of the steps that decode: their lanes, and that number
    # Warm-up clears these if the device chooses other tokens than the host.
    chooses = True
    samples = True

    def upload(self, parts: Sequence[np.ndarray]) -> Tensor:
        """A tape of these inputs."""
        return self.send(tape.write(self.rows, parts))

    def send(self, array: np.ndarray) -> Tensor:
        """The array must not change afterwards."""
        return torch.from_numpy(array)

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run it as one graph for each set of shapes and other arguments. Its next run overwrites the result."""
        return function(*arguments)

    def fetch(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Start reading it back. The result waits for it, and not for work that is queued later."""
        return tensor.numpy
