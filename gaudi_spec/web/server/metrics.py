"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from gaudi_spec.decoding.request import Completion
from gaudi_spec.engine.statistics import Statistics

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_TOTALS = {  # a field of `Statistics`: its metric, and what that means
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts"),
    "cached_tokens": ("cached_tokens", "Tokens of prompts that were in the cache already"),
    "tokens": ("generated_tokens", "New tokens"),
    "rounds": ("rounds", "Steps of the target after a sequence's first token"),
    "drafted": ("drafted_tokens", "Drafts that the target verified"),
    "accepted": ("accepted_tokens", "Drafts that it accepted"),
}


class Metrics(Collector):
    """A sequence is one choice of a request. Its tokens are counted when it ends."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"gaudi_spec_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"gaudi_spec_{name}", meaning, buckets=_SECONDS, registry=registry)

        self.responses = counter("responses", "Responses under /v1, by HTTP status", "status")
        self.running = Gauge("gaudi_spec_sequences_running", "Sequences that hold a row", registry=registry)
        self.waiting = Gauge("gaudi_spec_sequences_waiting", "Sequences that wait for a row", registry=registry)
        self.first_token = histogram("first_token_seconds", "From entering the queue to a sequence's first token")
        self.duration = histogram("request_seconds", "From entering the queue to a request's last token")
        self._sequences = counter("sequences", "Sequences, by how they ended", "outcome")
        self._totals = Statistics()
        registry.register(self)

    def ended(self, completion: Completion | None, outcome: str) -> None:
        """There is no completion if the sequence ended before its first token."""
        self._sequences.labels(outcome).inc()
        if completion:
            self._totals.add(completion)

    def collect(self) -> Iterator[CounterMetricFamily]:
        for field, (name, meaning) in _TOTALS.items():
            yield CounterMetricFamily(f"gaudi_spec_{name}", meaning, getattr(self._totals, field))
