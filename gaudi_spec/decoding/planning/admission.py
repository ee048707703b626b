"""Whether a model may begin a round: it has the prompt to read first, and it may have been idle for a reason."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from gaudi_spec.decoding.drafter import ModelDrafter
from gaudi_spec.decoding.planning.costs import DrafterCosts
from gaudi_spec.decoding.row import Row

# What became of the model in a round that could have used it.
Outcome = Literal["drafted", "no room", "backlog", "not worth it"]

# An answer may end at any token, so the time that is risked on reading its prompt has a limit, in plain steps.
_RISK = 1.75
_RISK_IF_SHORT = 1.0  # while it may still be a short one, which would have no time to repay more
_RISK_A_TOKEN = 0.15  # more for each token that the answer is known to have, once it is not a short one
_RISK_A_DRAFT = 0.5  # and for each accepted draft, which has saved about as much
_SHORT = 10  # tokens. Such an answer to a long prompt is mostly a fact from it, which an excerpt is no help with
_HORIZON = 100  # a young answer is expected to go on for this many tokens
_EXCERPT = 0.2  # the share of what drafting will save that may go into reading more than the least excerpt
_PROBE_SHARE = 0.005  # of decoding time, spent on checking whether an idle model has become useful
_WORTHWHILE = 1.1  # a speed-up


class Admission:
    """One model's. Times are in the unit of its costs."""

    def __init__(self, model: ModelDrafter, costs: DrafterCosts) -> None:
        self._model, self._costs = model, costs
        self._probe_time = 0.0
        self.outcomes = Counter[Outcome]()

    def admits(self, rows: Sequence[Row], saving: float, plain: float) -> bool:
        """Whether it should read these rows' backlogs, or excerpts. It is expected to save this time on each token."""
        model, token = self._model, max(self._costs.prefill(), 1e-9)
        known = max(map(_least_tokens, rows))
        saving *= max(min(row.remaining, max(_HORIZON, known)) for row in rows)  # a long answer tends to go on
        accepted = sum(row.completion.accepted for row in rows) / len(rows)
        steps = _RISK_IF_SHORT if known < _SHORT else _RISK + _RISK_A_TOKEN * (known - _SHORT)
        risk = plain * (steps + _RISK_A_DRAFT * accepted)
        for row in rows if known >= _SHORT else ():
            model.allow(row, int(min(risk / 2, _EXCERPT * saving) / token / len(rows)))
        return token * sum(model.backlog(row) - 1 for row in rows) < min(risk, saving)

    def probes(self, row: Row, plain: float, under_way: bool) -> bool:
        """In a round in which it is idle: whether the time set aside allows it one draft for this row all the same."""
        self._probe_time += _PROBE_SHARE * plain
        if _least_tokens(row) < _SHORT or self._probe_time < self._costs.of_probe(1):
            return False
        self._model.allow(row, 0)
        due = self._probe_time > self._costs.of_probe(self._model.backlog(row))
        self._probe_time *= under_way or not due
        return due

    def advice(self, acceptance: float, doubt: float, rows: int) -> str | None:
        """Why it does not pay in a batch of this size, if it does not."""
        costs, plain = self._costs, self._costs.target.plain(rows)
        step, further = (cost / plain for cost in costs.of_steps(rows, rows))
        verify = {drafts: costs.target.of_windows([drafts + 1] * rows) / plain for drafts in (1, 2, 3, 5, 7)}

        def pays(right: float) -> bool:
            tokens = {drafts: sum(right**depth for depth in range(drafts + 1)) for drafts in verify}
            return any(tokens[k] / (step + (k - 1) * further + verify[k]) > _WORTHWHILE for k in verify)

        if self.outcomes.total() < 25:
            return None
        ((usual, _),) = self.outcomes.most_common(1)
        if usual == "no room":
            why = "the text is longer than its context. Try an assistant with a longer one"
        elif usual == "backlog":
            why = "reading the prompt would cost it more than an answer this short can repay"
        elif pays(acceptance):
            return None
        elif acceptance < 0.45 and pays(0.7):
            why = (
                f"it guesses only {acceptance:.0%} of the target's tokens. Try a small model of the target's own family"
                if acceptance + doubt < 0.6
                else "its few guesses so far were mostly wrong, which may be bad luck. A longer run will tell"
            )
        elif step > verify[1] - 1:
            why = f"each of its steps costs about {step:.0%} of the target's. Try a smaller assistant"
        else:
            why = (
                f"verifying one draft makes the target's step about {verify[1] - 1:.0%} dearer, as the arithmetic "
                "units are busy already. Drafts pay most on a large target and a small batch"
            )
        return f"The assistant is not paying: {why}."


def _least_tokens(row: Row) -> int:
    """A length that the whole answer is sure to reach."""
    settings, done = row.settings, len(row.completion.token_ids)
    if settings.stop:
        return done
    return settings.max_new_tokens if settings.ignore_eos else max(done, settings.min_new_tokens)
