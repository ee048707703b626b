"""The free drafters need real text, so a real model on the CPU gives a tiny one on the card its logits."""

from dataclasses import replace

import torch
from habana_frameworks.clock import clock
from torch.overrides import _pop_mode_temporarily

from gaudi_spec.runners import tape as tapes
from gaudi_spec.runners.base import Window


def follow_real_model(runner, real):
    """From now on `real` makes each of `runner`'s calls too, in no time."""
    runner.traits = replace(runner.traits, tree_size=min(runner.traits.tree_size, real.traits.tree_size))

    def also(method, mirror):
        own = getattr(runner, method)

        def call(*arguments):
            result = own(*arguments)
            with clock, _pop_mode_temporarily():
                mirror(*arguments, *(result if method == "launch" else ()))
            return result

        setattr(runner, method, call)

    def launch(step, tape, _, logits, __):
        (window,) = step.windows
        tokens = tapes.resolve(torch.tensor(window.tokens).float(), tapes.record(tape)).int().tolist()
        start, chunk = window.start, real.traits.chunk
        while len(tokens) > chunk:
            real.step([Window(window.row, start, tokens[:chunk], 0)])
            start, tokens = start + chunk, tokens[chunk:]
        logits[: window.wanted] = real.step([window._replace(start=start, tokens=tokens)])

    also("launch", launch)
    also("reserve", real.reserve)
    also("_keep", real.keep)
    also("copy_prefix", real.copy_prefix)
