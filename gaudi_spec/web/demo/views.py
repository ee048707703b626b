"""The page's HTML. Templates escape every value, so a prompt or an answer stays text."""

from __future__ import annotations

from collections import Counter
from importlib.resources import files
from itertools import groupby

from jinja2 import Environment, StrictUndefined

from gaudi_spec.web.demo.race import Lane, Race

_FILES = files(__package__)
STYLE = (_FILES / "page.css").read_text(encoding="utf-8")
_MACROS = Environment(autoescape=True, undefined=StrictUndefined).from_string(
    (_FILES / "page.html").read_text(encoding="utf-8")
)


def header(models: list[tuple[str, str, str]]) -> str:
    """Each model is its role, its name and how it runs."""
    return _render("header", models)


def board(race: Race | None) -> tuple[str, str, str]:
    """The verdict, the plain lane and the assisted lane."""
    if race is None:
        return _render("verdict", None, False), _lane("Plain", None, None), _lane("Assisted", None, None)
    over = race.over.is_set()
    return _render("verdict", race, over), _lane("Plain", race.plain, race), _lane("Assisted", race.assisted, race)


def refusal(message: str) -> tuple[str, str, str]:
    return _render("refusal", message), *board(None)[1:]


def _lane(title: str, lane: Lane | None, race: Race | None) -> str:
    tokens = list(lane.tokens) if lane else []
    runs = [(origin, "".join(one.text for one in run)) for origin, run in groupby(tokens, lambda one: one.origin)]
    state = _state(lane, race) if lane and race else ""
    return _render("lane", title, state, lane, tokens, runs, Counter(token.origin for token in tokens))


def _state(lane: Lane, race: Race) -> str:
    if lane.finished:
        return "done"
    if race.over.is_set():
        return "stopped"
    return "running" if lane.started else "waiting"


def _render(macro: str, *arguments: object) -> str:
    return str(getattr(_MACROS.module, macro)(*arguments))
