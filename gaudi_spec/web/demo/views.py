"""The page's HTML. Templates escape every value, so a prompt or an answer stays text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from itertools import groupby
from operator import itemgetter
from typing import Any

from jinja2 import Environment, StrictUndefined

from gaudi_spec.bench.race import first_difference, speedup
from gaudi_spec.decoding.request import Token
from gaudi_spec.decoding.text import TextStream
from gaudi_spec.web.demo.comparison import Comparison, Side

Board = tuple[str, str, str]  # the verdict, the plain panel and the assisted panel

_FILES = files(__package__)
STYLE = (_FILES / "page.css").read_text(encoding="utf-8")
_MACROS = Environment(autoescape=True, undefined=StrictUndefined).from_string(
    (_FILES / "page.html").read_text(encoding="utf-8")
)


def header(models: list[tuple[str, str, str]]) -> str:
    """Each model is its role, its name and how it runs."""
    return _render("header", models)


def blank_board(refusal: str | None = None) -> Board:
    verdict = _render("refusal", refusal) if refusal else _render("introduction")
    plain, assisted = (_render("panel", title, "", None, [], {}) for title in ("Plain", "Assisted"))
    return verdict, plain, assisted


def board(comparison: Comparison, tokenizer: Any, ahead: int = 0) -> Board:
    """`ahead` counts the comparisons that this one waits for."""
    over, plain, assisted = comparison.over, comparison.plain, comparison.assisted
    if not over:
        verdict = _render("progress", ahead, assisted if plain.finished else plain, plain.finished)
    elif comparison.finished:
        runs = assisted.run, plain.run
        verdict = _render("verdict", comparison, speedup(*runs), first_difference(*runs))
    else:
        verdict = _render("stopped")
    return verdict, _panel("Plain", plain, over, tokenizer), _panel("Assisted", assisted, over, tokenizer)


def _panel(title: str, side: Side, over: bool, tokenizer: Any) -> str:
    state = "done" if side.finished else "stopped" if over else "running" if side.stopwatch else "waiting"
    tokens = side.tokens.copy()
    pieces = groupby(_own_texts(tokens, tokenizer), itemgetter(0))
    spans = [(origin, "".join(text for _, text in group)) for origin, group in pieces]
    return _render("panel", title, state, side.run if tokens else None, spans, Counter(one.origin for one in tokens))


def _own_texts(tokens: list[Token], tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Each token's origin and text. What might have begun a stop text is shown only with a later token."""
    if not (tokens and tokens[0].request.settings.stop):
        yield from ((token.origin, token.text) for token in tokens)
        return
    shown, unheld = "".join(token.text for token in tokens), TextStream(tokenizer, tokens[0].request.prompt_ids, ())
    for token in tokens:
        length = len(shown) if token is tokens[-1] else len(unheld.push(token.id))
        if shown[:length]:
            yield token.origin, shown[:length]
        shown = shown[length:]


def _render(macro: str, *arguments: object) -> str:
    return str(getattr(_MACROS.module, macro)(*arguments))
