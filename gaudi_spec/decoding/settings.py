"""What one request asks of the loop. This module imports nothing heavy."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from gaudi_spec.errors import require
from gaudi_spec.runners.base import MAX_DRAFTS, MAX_TREE_SIZE

ACCEPTANCE_RULES = ("coupled", "rejection")
# New tokens, where no limit is given. The first is for a bare continuation, as in optimum-habana's script. The second
# lets an answer reach its end, yet bounds the cache and a text that loops.
RAW_LENGTH, ROOM = 100, 4096
MAX_LOGPROBS = 20
MAX_BIAS = 100  # as in OpenAI's API, where it amounts to forcing or banning a token
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # a checkpoint may have its own


class _Unset:
    """A default that reads as its number, yet can be told from the same number given by the user."""


class _UnsetReal(_Unset, float): ...


class _UnsetWhole(_Unset, int): ...


@dataclass(frozen=True)
class Settings:
    """How to decode one prompt. Names follow transformers' `GenerationConfig` where it has one.

    When sampling, the fields in `SAMPLING` that are left out take the checkpoint's values, if it has any.
    """

    max_new_tokens: int = _UnsetWhole(RAW_LENGTH)
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = _UnsetReal(1)  # 0 is greedy
    top_k: int = _UnsetWhole(0)  # 0 is off
    top_p: float = _UnsetReal(1)
    min_p: float = _UnsetReal(0)
    repetition_penalty: float = _UnsetReal(1)
    bad_words_ids: Sequence[Sequence[int]] = ()
    seed: int | None = None  # None draws one for each request
    stop: Sequence[str] = ()
    eos_token_ids: Sequence[int] | None = None  # None: the checkpoint's
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's log-probability, with this many top alternatives
    acceptance: str = "coupled"
    num_assistant_tokens: int | None = None  # None is paced; 0 is plain decoding
    prompt_lookup: bool | None = None  # None: on with an assistant, off without
    presence_penalty: float = 0.0  # taken off the logit of each token that the answer has already
    frequency_penalty: float = 0.0  # and this for each time that it has it
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    prompt_logprobs: bool = False  # score the prompt's tokens too, with `logprobs` alternatives
    # At most one of these constrains the answer.
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    regex: str | None = None
    choices: Sequence[str] = ()
    grammar: str | None = None  # in llguidance's dialect of Lark
    past_answers: bool | None = None  # draft from the engine's earlier answers; None: wherever lookup drafts
    tree_size: int | None = None  # the most drafts in a round's tree. Without it, a fixed draft length is a chain

    def __post_init__(self) -> None:
        self._whole("max_new_tokens", 0)
        self._whole("min_new_tokens", 0, self.max_new_tokens)
        self._whole("top_k", 0)
        self._real("temperature", 0)
        self._real("top_p", 0, 1)
        self._real("min_p", 0, 1)
        self._real("repetition_penalty", 1e-3, 1e3)
        self._real("presence_penalty", -2, 2)
        self._real("frequency_penalty", -2, 2)
        optional = (
            ("seed", -(2**63), 2**64 - 1),
            ("logprobs", 0, MAX_LOGPROBS),
            ("num_assistant_tokens", 0, MAX_DRAFTS),
            ("tree_size", 1, MAX_TREE_SIZE),
        )
        for name, low, high in optional:
            if getattr(self, name) is not None:
                self._whole(name, low, high)
        require(
            self.acceptance in ACCEPTANCE_RULES,
            f"acceptance must be {' or '.join(ACCEPTANCE_RULES)}, not {self.acceptance!r}.",
        )
        for name in ("do_sample", "ignore_eos", "prompt_lookup", "prompt_logprobs", "past_answers"):
            require(getattr(self, name) in (True, False, None), f"{name} must be True or False.")
        # Callers pass lists, a lone stop string or a lone id as readily as tuples.
        object.__setattr__(self, "stop", _items(self.stop))
        require(all(isinstance(text, str) and text for text in self.stop), "Each stop must be a non-empty string.")
        object.__setattr__(
            self, "bad_words_ids", tuple(_ids("bad_words_ids", word) for word in _items(self.bad_words_ids))
        )
        require(all(self.bad_words_ids), "Each of bad_words_ids needs at least one token.")
        if self.eos_token_ids is not None:
            object.__setattr__(self, "eos_token_ids", _ids("eos_token_ids", self.eos_token_ids))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _biases(self.logit_bias))
        self._check_constraint()

    @property
    def constraint(self) -> str | None:
        """The name of the field that constrains the answer, if any does."""
        return next(iter(self._constraints()), None)

    @property
    def biases(self) -> list[str]:
        """The names of the fields that add to logits."""
        return [name for name in ("presence_penalty", "frequency_penalty", "logit_bias") if getattr(self, name)]

    @property
    def greedy(self) -> bool:
        # Dividing logits by a smaller temperature could overflow, and picks the same token.
        return not self.do_sample or self.temperature < 1e-6

    @property
    def given(self) -> dict[str, Any]:
        """The fields that say more than their defaults do."""
        defaults = {one.name: one.default for one in fields(self)}
        return {
            name: value
            for name, value in vars(self).items()
            if (not isinstance(value, _Unset) if isinstance(defaults[name], _Unset) else value != defaults[name])
        }

    def with_room(self, *, chat: bool) -> Settings:
        """With `ROOM` for an answer that has an end to reach, unless a limit was given."""
        ends = self.constraint or (chat and not self.ignore_eos)
        return replace(self, max_new_tokens=ROOM) if ends and isinstance(self.max_new_tokens, _Unset) else self

    def with_defaults(self, sampling: Mapping[str, float]) -> Settings:
        """With no field of `SAMPLING` left out: when sampling it comes from the mapping, and else it is ours."""
        unset = {name: getattr(self, name).real for name in SAMPLING if isinstance(getattr(self, name), _Unset)}
        taken: dict[str, Any] = {} if self.greedy else {name: sampling[name] for name in unset.keys() & sampling.keys()}
        return replace(self, **unset | taken) if unset else self

    def _constraints(self) -> list[str]:
        return [name for name in CONSTRAINTS if getattr(self, name) not in (None, ())]

    def _check_constraint(self) -> None:
        object.__setattr__(self, "choices", _items(self.choices))
        require(all(isinstance(text, str) and text for text in self.choices), "Each choice must be a non-empty string.")
        require(
            isinstance(self.json_schema, Mapping | None),
            "json_schema must be a dict. A pydantic model gives one with model_json_schema().",
        )
        for name in ("regex", "grammar"):
            require(isinstance(getattr(self, name), str | None), f"{name} must be a text.")
            require(getattr(self, name) != "", f"{name} is empty. Leave it out.")
        given = self._constraints()
        require(len(given) < 2, f"{' and '.join(given)} each constrain the answer. Keep one.")
        require(
            not (given and self.min_new_tokens), f"{self.constraint} says when the answer may end. Drop min_new_tokens."
        )

    def _whole(self, name: str, low: int, high: float = math.inf) -> None:
        self._within(name, Integral, "a whole number", low, high)
        self._convert(name, int)

    def _real(self, name: str, low: float, high: float = math.inf) -> None:
        self._within(name, Real, "a number", low, high)
        self._convert(name, float)

    def _convert(self, name: str, kind: type) -> None:
        """numpy's integers overflow, and are not JSON."""
        if not isinstance(value := getattr(self, name), _Unset):
            object.__setattr__(self, name, kind(value))

    def _within(self, name: str, kind: type, noun: str, low: float, high: float) -> None:
        value = getattr(self, name)
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        require(
            is_number and low <= value <= high and value != math.inf, f"{name} must be {noun} {bounds}, not {value!r}."
        )


def unescape_stop(typed: str) -> str:
    """A stop text from where a new line is hard to type: a shell, or a field of one line."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], typed)


def unused_sampling(settings: Settings) -> list[str]:
    """The fields that were given although greedy decoding has no use for them."""
    names = ("temperature", "top_p", "min_p", "acceptance", "top_k") if settings.greedy else ()
    return [name for name in names if getattr(settings, name) not in (getattr(Settings, name), 0)]


def _biases(given: Any) -> dict[int, float]:
    require(isinstance(given, Mapping), f"logit_bias must map token ids to numbers, not be a {type(given).__name__}.")
    for bias in given.values():
        usable = isinstance(bias, Real) and abs(float(bias)) <= MAX_BIAS
        require(usable, f"Each logit_bias must be a number from {-MAX_BIAS} to {MAX_BIAS}, not {bias!r:.60}.")
    return dict(zip(_ids("logit_bias", list(given)), map(float, given.values()), strict=True))


def _items(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _ids(name: str, value: Any) -> tuple[int, ...]:
    ids = _items(value.tolist() if hasattr(value, "tolist") else value)
    require(all(isinstance(one, Integral) and int(one) >= 0 for one in ids), f"{name} takes token ids, not {value!r}.")
    return tuple(map(int, ids))
