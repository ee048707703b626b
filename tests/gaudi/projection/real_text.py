"""The free drafters need real text, so a real model on the CPU gives a tiny one on the card its logits."""

import torch
from habana_frameworks.clock import clock
from torch.overrides import _pop_mode_temporarily

from gaudi_spec.decoding.draft import ROOT
from gaudi_spec.runners import tape as tapes
from gaudi_spec.runners.base import Window


def follow_real_model(runner, real):
    """From now on `real` makes each of `runner`'s calls too, in no time. It reads a large tree in parts."""
    drafts = []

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
        start, chunk, parents = window.start, real.traits.chunk, window.parents
        drafts[:] = tokens[len(tokens) - len(parents) :]
        del tokens[len(tokens) - len(parents) :]
        while len(tokens) > chunk:
            real.step([Window(window.row, start, tokens[:chunk], 0)])
            start, tokens = start + chunk, tokens[chunk:]
        if not parents:
            logits[: window.wanted] = real.step([window._replace(start=start, tokens=tokens)])
        for part in _parts(parents, real.traits.tree_size):
            own = [ROOT if parents[at] == ROOT else part.index(parents[at]) for at in part]
            lines = [0] * bool(tokens) + [1 + at for at in part]
            read = Window(window.row, start, tokens + [drafts[at] for at in part], len(lines), False, own, len(own))
            logits[lines] = real.step([read])
            start, tokens = start + len(tokens), []

    def keep(paths):
        for row, start, path in paths:
            if path and drafts and path[-1] >= real.traits.tree_size:
                real.step([Window(row, start, [drafts[at] for at in path], 0)])
            else:
                real.keep(paths)

    also("launch", launch)
    also("reserve", real.reserve)
    also("keep", keep)
    also("copy_prefix", real.copy_prefix)


def _parts(parents, size):
    """Trees of at most this size that cover these nodes. The first nodes come last, and so stay in the cache."""
    parts, lineages = [set()], {ROOT: set()}
    for at, parent in enumerate(parents):
        lineages[at] = lineages[parent] | {at}
        parts += [set()] * (len(parts[-1] | lineages[at]) > size)
        parts[-1] |= lineages[at]
    return [sorted(part) for part in reversed(parts) if part]
