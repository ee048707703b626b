"""How often each drafter has been right, by the evidence that it had."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gaudi_spec.decoding.draft import Draft

_MEMORY = 0.997  # the weight that an observation keeps at each later one
_PRIOR_WEIGHT = 5  # in observations


class Record(ABC):
    """Maps a drafter's evidence, in a few grades, to the chance that the target agrees."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._chances = list(priors)
        self._hits = [0.0] * len(priors)
        self._tries = [0.0] * len(priors)

    def survival(self, draft: Draft) -> list[float]:
        """For each token, the chance that it and all before it are accepted."""
        chances, alive = [], 1.0
        for evidence in draft.evidence:
            alive *= self._chances[self._grade(evidence)]
            chances.append(alive)
        return chances

    def learn(self, draft: Draft, committed: Sequence[int]) -> None:
        """The committed tokens judge a draft whether or not it was verified."""
        for guess, evidence, token in zip(draft.tokens, draft.evidence, committed, strict=False):
            self._observe(self._grade(evidence), guess == token)
            if guess != token:
                break

    def _observe(self, grade: int, hit: bool) -> None:
        self._hits = [hits * _MEMORY + (hit and at == grade) for at, hits in enumerate(self._hits)]
        self._tries = [tries * _MEMORY + (at == grade) for at, tries in enumerate(self._tries)]
        # A drafter that fails at one grade is likely to fail at the others, so all the priors shrink together.
        promised = sum(prior * tries for prior, tries in zip(self._priors, self._tries, strict=True))
        trust = min((sum(self._hits) + 1.5) / (promised + 1.5), 1)
        self._chances = [
            (hits + _PRIOR_WEIGHT * prior * trust) / (tries + _PRIOR_WEIGHT)
            for hits, tries, prior in zip(self._hits, self._tries, self._priors, strict=True)
        ]

    @abstractmethod
    def _grade(self, evidence: float) -> int: ...


class LookupRecord(Record):
    """By the length of the match."""

    def __init__(self) -> None:
        super().__init__([0.2, 0.35, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9])

    def _grade(self, evidence: float) -> int:
        length = int(evidence)
        return length - 1 if length < 8 else 7 + (length >= 12) + (length >= 20)


class AssistantRecord(Record):
    """By the assistant's confidence. It also says what to expect of a token that is not drafted yet."""

    def __init__(self) -> None:
        super().__init__([0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.7, 0.8, 0.85, 0.95])
        self._summarize()

    def _observe(self, grade: int, hit: bool) -> None:
        super()._observe(grade, hit)
        self._summarize()

    def _summarize(self) -> None:
        usual = [0.03, 0.07, *[0.08] * 7, 0.34]
        counts = [tries + _PRIOR_WEIGHT * share for tries, share in zip(self._tries, usual, strict=True)]
        total = sum(counts)
        # For each grade of confidence, how often it occurs and its chance of acceptance.
        self.outcomes = [(count / total, chance) for count, chance in zip(counts, self._chances, strict=True)]
        self.acceptance = sum(share * chance for share, chance in self.outcomes)

    def _grade(self, evidence: float) -> int:
        return min(int(evidence * 10), 9) if evidence > 0 else 0  # also for NaN, from a broken assistant


class SecondsRecord(Record):
    """By the assistant's confidence in a runner-up."""

    def __init__(self) -> None:
        super().__init__([0.02, 0.04, 0.08, 0.14, 0.2, 0.3, 0.38, 0.45])

    def chances(self, draft: Draft, survival: Sequence[float]) -> dict[tuple[int, int], float]:
        """For each second, the chance that it is accepted. None ranks above the draft that it stands in for."""
        reach = [1.0, *survival]
        return {
            (depth, token): min(reach[depth] * self._chances[self._grade(evidence)], survival[depth])
            for (depth, token), evidence in draft.seconds.items()
            if depth < len(survival)
        }

    def learn(self, draft: Draft, committed: Sequence[int]) -> None:
        for (depth, token), evidence in draft.seconds.items():
            if depth < len(committed) and draft.tokens[:depth] == list(committed[:depth]):
                self._observe(self._grade(evidence), token == committed[depth])

    def _grade(self, evidence: float) -> int:
        return min(max(int(12 * evidence**0.5) - 1, 0), 7)
