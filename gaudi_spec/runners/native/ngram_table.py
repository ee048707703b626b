"""Qwen4's embeddings of hashed n-grams.

A table has tens of billions of weights, and a token reads a few rows of it. So it is never packed: it stays mapped in
its checkpoint, and the rows are fetched here before each pass.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from itertools import count, takewhile

import numpy as np
import torch

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.models.quantized.matrix import Matrix
from gaudi_spec.runners.native.architecture import Ngrams
from gaudi_spec.runners.native.tensors import Tensors

_HASHED_ROWS = 1 << 14  # at a time


class NgramTable:
    """Each length of n-gram has several heads, and each head its own span of the rows."""

    def __init__(self, tensors: Tensors, module: str, ngrams: Ngrams) -> None:
        self._ngrams, self._stamp, name = ngrams, tensors.stamp, f"{module}.ngram_embedding"
        names = [*takewhile(tensors.has, (f"{name}.shard_{at}.weight" for at in count()))] or [f"{name}.weight"]
        self._shards = [tensors.table(one, ngrams.width // ngrams.heads) for one in names]
        self._starts = np.cumsum([0, *(shard.shape[0] for shard in self._shards)])
        self._multipliers = tensors.integers(f"{module}.layer_multipliers", ngrams.longest)
        self._sizes = tensors.integers(f"{module}.ngram_heads_vocab_sizes", ngrams.heads)
        self._offsets = tensors.integers(f"{module}.ngram_heads_offsets", ngrams.heads)
        if not np.all((self._sizes > 0) & (self._offsets >= 0) & (self._sizes <= self._starts[-1] - self._offsets)):
            raise UnsupportedError(f"The tensor {name} has {self._starts[-1]} rows, which do not hold all its heads.")

    def __repr__(self) -> str:
        """It tells models apart in a store of prefixes. The rows take minutes to read, so files go by their stamp."""
        hashing = [one.tolist() for one in (self._multipliers, self._sizes, self._offsets)]
        return f"NgramTable{self._ngrams, hashing, self._stamp or self._digest()}"

    def embed(self, tokens: Sequence[Sequence[int]], stored: np.ndarray) -> np.ndarray:
        """[tokens, width], for the tokens of a pass. `stored`, [rows, cells], has the ids of earlier passes."""
        ngrams = self._ngrams
        fresh = {(row, _cell(slot, branch, kept)): token for token, row, slot, _, branch, kept in tokens}
        texts = np.full((len(tokens), ngrams.longest), ngrams.boundary, np.int64)  # the latest token first
        for text, (token, row, slot, _, branch, kept) in zip(texts, tokens, strict=True):
            text[0] = token
            for back in range(1, min(ngrams.longest, slot + 1)):
                place = row, _cell(slot - back, branch, kept)
                text[back] = fresh.get(place, stored[place])
                if text[back] == ngrams.boundary:
                    break
        hashes = np.bitwise_xor.accumulate(texts * self._multipliers, axis=1)[:, 1:]
        rows = hashes.repeat(ngrams.heads_per_length, axis=1) % self._sizes + self._offsets
        return self._rows(rows.ravel()).reshape(len(tokens), ngrams.width)

    def _digest(self) -> str:
        digest, end = hashlib.sha256(), self._starts[-1]
        for start in range(0, end, _HASHED_ROWS):
            digest.update(self._rows(np.arange(start, min(start + _HASHED_ROWS, end))).data)
        return digest.hexdigest()

    def _rows(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), self._shards[0].shape[1]), np.float32)
        owners = np.searchsorted(self._starts, rows, "right") - 1
        for owner in np.unique(owners):
            shard, own = self._shards[owner], torch.from_numpy(rows[owners == owner] - self._starts[owner])
            found[owners == owner] = (shard.floats(own) if isinstance(shard, Matrix) else shard[own].float()).numpy()
        return found


def _cell(slot: int, branch: int, kept: int) -> int:
    """As the kernels' `cell_of`."""
    if not branch or slot < kept:
        return slot
    return kept + [bit for bit in range(32) if branch >> bit & 1][slot - kept]
