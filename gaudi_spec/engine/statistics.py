"""Totals over finished requests."""

from dataclasses import dataclass

from gaudi_spec.decoding.request import Completion


@dataclass
class Statistics:
    requests: int = 0
    tokens: int = 0  # new tokens really produced
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    tokens_past_eos: int = 0
    first_token_seconds: float = 0.0
    decoding_seconds: float = 0.0  # summed over requests, so rows of one batch each count

    def add(self, completion: Completion) -> None:
        self.requests += 1
        self.tokens += len(completion.token_ids)
        self.rounds += completion.rounds
        self.drafted += completion.drafted
        self.accepted += completion.accepted
        self.tokens_past_eos += completion.tokens_past_eos
        self.first_token_seconds += completion.first_token_seconds
        self.decoding_seconds += completion.decoding_seconds

    @property
    def acceptance(self) -> float:
        """The share of verified drafts that were committed."""
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_round(self) -> float:
        """1 for plain decoding. First tokens come from reading the prompt, and are left out."""
        return (self.tokens - self.requests) / self.rounds if self.rounds else 0.0

    @property
    def tokens_per_second(self) -> float:
        """One row's speed, from the first token on."""
        return (self.tokens - self.requests) / self.decoding_seconds if self.decoding_seconds else 0.0
