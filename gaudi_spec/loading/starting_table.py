"""The tokens that a model without an assistant recycles before a request has taught it any.

The model writes the text for them itself, once, so they belong to nobody. A stale table only makes poorer drafts.
"""

from __future__ import annotations

import hashlib
import logging
import time
from contextlib import closing, suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.drafters.recycled import KEPT, Table
from gaudi_spec.engine.engine import Engine
from gaudi_spec.errors import GaudiSpecError, first_line
from gaudi_spec.host.files import atomic_file, cache_dir
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.models.checkpoint import Checkpoint

_log = logging.getLogger(__name__)

VERSION = 1
_LEAST_BYTES = 100e6  # in a step. A smaller model's is over before many drafts have been found
_CONTEXTS, _SECONDS = 30_000, 60  # whichever comes first
_ROWS, _LENGTH, _ANSWERS = 16, 200, 400
_NONE = -1  # in the place of a token
_PROMPTS = (
    *("Tell a story.", "Explain an idea from science.", "Write a useful Python function.", "Write a letter."),
    *("Give some advice.", "Solve a word problem step by step.", "Report some news.", "Describe an event in history."),
    *("Review a product.", "Plan a trip.", "Compare two things in a table.", "Explain a rule of law or of finance."),
    *("Fix a bug in a program.", "Give a recipe.", "Tell about a famous person.", "Argue for an opinion."),
)


def give_starting_table(engine: Engine, checkpoint: Checkpoint, make: bool) -> None:
    """The one that is stored, or if lookup is going to draft, a new one."""
    target = engine.target
    if engine.assistant or not (target.name == "native" or target.queue) or target.step_bytes < _LEAST_BYTES:
        return
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in checkpoint.weight_files]
    key = hashlib.sha256(ascii((checkpoint.place, files)).encode()).hexdigest()[:16]
    path = cache_dir() / "recycled" / f"{key}-{VERSION}.npy"
    table = _read(path, engine.target.vocab_size)
    if table is None and make:
        try:
            _write(path, table := _learn(engine))
        except (OSError, GaudiSpecError) as error:
            _log.warning("The model's starting table of drafts was not kept: %s", first_line(error))
    engine.recycled.start = table or {}


def _learn(engine: Engine) -> Table:
    _log.info("The model is writing text to draft from. That takes about a minute, once.")
    writer, prompts = Engine(engine.target, engine.prompts, lookup=True), engine.prompts
    texts = [prompts.encode(text, chat=bool(prompts.tokenizer.chat_template)) for text in _PROMPTS]
    # At a fixed length the planner skips no round, so every position is recycled.
    settings = Settings(_LENGTH, do_sample=True, top_p=0.99, seed=0, num_assistant_tokens=1)
    requests = [prompts.request(ids, settings, sample=at) for at, ids in enumerate(islice(cycle(texts), _ANSWERS))]
    table = writer.recycled.shared
    try:
        writer.reserve(_ROWS, max(map(len, texts)) + _LENGTH)
        began = time.monotonic()
        with closing(writer.run(requests, batch_size=_ROWS)) as tokens:
            # Each percent is one of the time or of the table, whichever has got further.
            for percent in progress_bar(range(1, 101), description="Writing", unit="%"):
                while max((time.monotonic() - began) / _SECONDS, len(table) / _CONTEXTS) < percent / 100:
                    if not next(tokens, None):
                        break
    finally:
        engine.target.reserve(1, 1)
    return table


def _write(path: Path, table: Table) -> None:
    """A line has a context of two tokens, the tokens that follow it, and their confidences in millionths."""
    lines = np.full((len(table), 2 + 2 * KEPT), _NONE, np.int32)
    for line, ((_, *context), following) in zip(lines, table.items(), strict=True):
        line[: len(context)] = np.array(context)
        line[2:].reshape(2, KEPT)[:, : len(following)] = list(following), [1e6 * one for one in following.values()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        np.save(file, lines)


def _read(path: Path, vocab_size: int) -> Table | None:
    with suppress(OSError, ValueError, EOFError):
        lines = np.load(path)
        if lines.dtype == np.int32 and lines.shape[1:] == (2 + 2 * KEPT,):
            return {
                (None, *(token for token in line[:2] if token != _NONE)): {
                    token: min(parts / 1e6, 1)
                    for token, parts in zip(line[2 : 2 + KEPT], line[2 + KEPT :], strict=True)
                    if 0 <= token < vocab_size
                }
                for line in lines.tolist()
            }
    return None
