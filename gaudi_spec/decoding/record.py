"""How often each drafter has been right, by the evidence that it had."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gaudi_spec.decoding.draft import Draft

_MEMORY = 0.99  # the weight that an observation keeps at each later one


class _Rate:
    def __init__(self, prior: float, weight: float) -> None:
        self.value = prior
        self._weight = weight

    def update(self, hit: bool) -> None:
        self._weight = self._weight * _MEMORY + 1
        self.value += (hit - self.value) / self._weight


class Record(ABC):
    """Maps a drafter's evidence to the chance that the target agrees."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._rates = [_Rate(prior, weight=4) for prior in priors]

    def survival(self, draft: Draft) -> list[float]:
        """For each token, the chance that it and all before it are accepted."""
        chances, alive = [], 1.0
        for evidence in draft.evidence:
            alive *= self._rates[self._grade(evidence)].value
            chances.append(alive)
        return chances

    def learn(self, draft: Draft, committed: Sequence[int]) -> None:
        """The committed tokens judge a draft whether or not it was verified."""
        for guess, evidence, token in zip(draft.tokens, draft.evidence, committed, strict=False):
            self._observe(self._grade(evidence), guess == token)
            if guess != token:
                break

    def _observe(self, grade: int, hit: bool) -> None:
        self._rates[grade].update(hit)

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
        priors = [0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.7, 0.8, 0.85, 0.95]
        super().__init__(priors)
        self._shares = [_Rate(share, weight=6) for share in [0.03, 0.07, *[0.08] * 7, 0.34]]
        self.acceptance = self._mean()

    def outcomes(self) -> list[tuple[float, float]]:
        """For each grade of confidence, how often it occurs and its chance of acceptance."""
        return [(share.value, rate.value) for share, rate in zip(self._shares, self._rates, strict=True)]

    def _observe(self, grade: int, hit: bool) -> None:
        super()._observe(grade, hit)
        for other, share in enumerate(self._shares):
            share.update(other == grade)
        self.acceptance = self._mean()

    def _mean(self) -> float:
        return sum(share * rate for share, rate in self.outcomes())

    def _grade(self, evidence: float) -> int:
        return min(int(evidence * 10), 9) if evidence > 0 else 0  # also for NaN, from a broken assistant
