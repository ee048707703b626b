"""From a drafter's output to logits, by way of only those rows of its output layer that are likely to matter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gaudi_spec.models.trained.shortlist import shortlist
from gaudi_spec.models.trained.spec import DrafterSpec, Gemma4Assistant
from gaudi_spec.runners.native.abi import PANEL, round_up
from gaudi_spec.runners.native.library import Library
from gaudi_spec.runners.native.recorder import Buffer
from gaudi_spec.runners.native.trained.plans import Plans, output_buffer
from gaudi_spec.runners.native.trained.target import TappedRunner


class Head:
    def __init__(
        self, spec: DrafterSpec, plans: Plans, target: TappedRunner, library: Library, token_ids: np.ndarray | None
    ) -> None:
        """`token_ids` has the token of each row, unless the rows are the vocabulary."""
        self._spec, self._library, self._token_ids = spec, library, token_ids
        self._program = target.bind(plans.head, [])
        self._centroids = target.bind(plans.centroids, []) if plans.centroids else None

    def score(self, outputs: np.ndarray, texts: Sequence[np.ndarray], logits: np.ndarray) -> None:
        """Fills `logits`. Like `outputs`, it is [texts, lines for each, ...]. A text's do not depend on the others'."""
        spec, lines = self._spec, outputs.reshape(-1, outputs.shape[-1])
        chosen = self._choose(lines, texts)
        self._program.vectors(output_buffer(spec))[: len(lines)] = lines
        self._program.multiply(self._library, len(lines), self._panels(chosen))
        scores = self._program.vectors(Buffer("scores", spec.draft_vocab_size))[: len(lines)]
        for rows, own, out in zip(chosen, np.split(scores, len(texts)), logits, strict=True):
            if rows is None and self._token_ids is None:
                out[:] = own
                continue
            picked = slice(None) if rows is None else rows
            ids = picked if self._token_ids is None else self._token_ids[picked]
            out.fill(-np.inf)
            for line, values in zip(out, own, strict=True):
                line[ids] = values[picked]

    def _choose(self, lines: np.ndarray, texts: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """The rows to score for each text, or None for all."""
        spec = self._spec
        if not (self._centroids and isinstance(spec, Gemma4Assistant)):
            return [shortlist(text, spec.draft_vocab_size) if self._token_ids is None else None for text in texts]
        self._centroids.vectors(output_buffer(spec))[: len(lines)] = lines
        self._centroids.multiply(self._library, len(lines), None)
        scores = self._centroids.vectors(Buffer("scores", spec.clusters))[: len(lines)]
        size, count = spec.draft_vocab_size // spec.clusters, spec.chosen_clusters
        return [(best[:, None] * size + np.arange(size)).ravel() for best in scores.argpartition(-count)[:, -count:]]

    def _panels(self, chosen: Sequence[np.ndarray | None]) -> np.ndarray | None:
        needed = np.zeros(round_up(self._spec.draft_vocab_size, PANEL) // PANEL, bool)
        for rows in chosen:
            if rows is None:
                return None
            needed[rows // PANEL] = True
        return np.flatnonzero(needed).astype(np.int32)
