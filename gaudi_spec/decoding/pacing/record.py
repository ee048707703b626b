"""How often a drafter has been right, by the evidence that it had."""

from collections.abc import Sequence
from itertools import starmap
from operator import mul

from gaudi_spec.decoding.draft import Draft, RunnerUp
from gaudi_spec.decoding.drafter import Calibration
from gaudi_spec.runners.base import MAX_DRAFTS

_MEMORY = 0.997  # the weight that an observation keeps at each later one
_PRIOR_WEIGHT = 5  # in observations
_ROW_MEMORY = 0.97
_ROW_PRIOR_WEIGHT = 1.5
_BAD_LUCK = 0.7  # a row that gets this share of the hits promised is taken for one like the others


def _runner_up_grade(probability: float) -> int:
    return min(max(int(12 * probability**0.5) - 1, 0), 7)


_RUNNER_UPS = Calibration(_runner_up_grade, (0.02, 0.04, 0.08, 0.14, 0.2, 0.3, 0.38, 0.45))


class _Grades:
    """For each grade of evidence, the chance that the target agrees."""

    def __init__(self, calibration: Calibration) -> None:
        self.grade, self._priors, _ = calibration
        self.chances = list(self._priors)
        self.tries = [0.0] * len(self._priors)
        self._hits = [0.0] * len(self._priors)

    def chance(self, evidence: float) -> float:
        return self.chances[self.grade(evidence)]

    def observe(self, judged: Sequence[tuple[int, bool]]) -> None:
        """Tokens of one round, each with its grade and whether it was right."""
        if not judged:
            return
        memory = _MEMORY ** len(judged)
        self._hits, self.tries = [hits * memory for hits in self._hits], [tries * memory for tries in self.tries]
        for grade, hit in judged:
            self._hits[grade] += hit
            self.tries[grade] += 1
        # A drafter that fails at one grade is likely to fail at the others, so all the priors shrink together.
        promised = sum(map(mul, self._priors, self.tries))
        trust = min((sum(self._hits) + 1.5) / (promised + 1.5), 1)
        self.chances = [
            (hits + _PRIOR_WEIGHT * prior * trust) / (tries + _PRIOR_WEIGHT)
            for hits, tries, prior in zip(self._hits, self.tries, self._priors, strict=True)
        ]


class Record:
    """One drafter's, over all rows."""

    def __init__(self, calibration: Calibration) -> None:
        self._drafts, self._runner_ups = _Grades(calibration), _Grades(_RUNNER_UPS)
        self._shares = calibration.shares or [1 / len(calibration.priors)] * len(calibration.priors)
        self.acceptance = 0.0
        self._unseen: list[float] = []  # the survival of drafts whose evidence is still on a device
        self._summarize()

    def survival(self, draft: Draft) -> list[float]:
        """For each token, the chance that it and all before it are accepted."""
        if draft.unread:
            self._unseen = self._unseen or [self.acceptance**depth for depth in range(1, MAX_DRAFTS + 1)]
            return self._unseen[: len(draft.tokens)]
        chances, alive = [], 1.0
        for evidence in draft.evidence:
            alive *= self._drafts.chance(evidence)
            chances.append(alive)
        return chances

    def runner_up_chances(self, draft: Draft, survival: Sequence[float]) -> dict[RunnerUp, float]:
        """The chance that each is accepted. None ranks above the draft that it stands in for."""
        reach = [1.0, *survival]
        return {
            (depth, token): min(reach[depth] * self._runner_ups.chance(probability), reach[depth + 1])
            for (depth, token), probability in draft.runner_ups.items()
            if depth < len(draft.tokens)
        }

    def learn(self, outcomes: Sequence["Outcome"]) -> None:
        """From one round. The committed tokens judge a draft whether or not it was verified."""
        drafts, runner_ups, grade_of, chances = [], [], self._drafts.grade, self._drafts.chances
        for draft, committed, row in outcomes:
            for guess, evidence, token in zip(draft.tokens, draft.evidence, committed, strict=False):
                grade, hit = grade_of(evidence), guess == token
                row.observe(chances[grade], hit)
                drafts.append((grade, hit))
                if not hit:
                    break
            for (depth, token), probability in draft.runner_ups.items():
                if depth < len(committed) and draft.tokens[:depth] == list(committed[:depth]):
                    runner_ups.append((self._runner_ups.grade(probability), token == committed[depth]))
        self._drafts.observe(drafts)
        self._runner_ups.observe(runner_ups)
        self._summarize()

    def _summarize(self) -> None:
        self._unseen = []
        counts = [tries + _PRIOR_WEIGHT * share for tries, share in zip(self._drafts.tries, self._shares, strict=True)]
        total = sum(counts)
        # What to expect of a token that is not drafted yet: for each grade, how often it occurs and its chance.
        self.outcomes = [(count / total, chance) for count, chance in zip(counts, self._drafts.chances, strict=True)]
        self.acceptance = sum(starmap(mul, self.outcomes))


class RowRecord:
    """How one row's text has kept the promises of the drafter's `Record`."""

    def __init__(self) -> None:
        self._hits = self._promised = 0.0

    @property
    def trust(self) -> float:
        """From 0 for a text that cannot be guessed, to 1."""
        kept = (self._hits + _ROW_PRIOR_WEIGHT) / (self._promised + _ROW_PRIOR_WEIGHT)
        return kept / _BAD_LUCK if kept < _BAD_LUCK else 1

    def observe(self, chance: float, hit: bool) -> None:
        self._hits, self._promised = self._hits * _ROW_MEMORY + hit, self._promised * _ROW_MEMORY + chance


Outcome = tuple[Draft, Sequence[int], RowRecord]  # a draft, the tokens committed in its round, and its row's record
