"""Requests that come and go between a session's steps, as a server's do."""

from dataclasses import replace
from typing import NamedTuple

from hypothesis import strategies as st

from gaudi_spec.decoding.request import Request


class Arrival(NamedTuple):
    request: Request
    steps: int  # until the next one
    cancels: int | None  # after those steps, this one or an earlier one is dropped: 0 is this one, 1 the one before


def arrivals(requests, most):
    """A strategy for 2 to `most` of them, from a strategy for requests."""
    return st.lists(
        st.builds(Arrival, requests, st.integers(0, 5), st.none() | st.integers(0, 4)), min_size=2, max_size=most
    )


def come_and_go(engine, arrivals, rows, capacity):
    """Each request's tokens. Only a cancelled one may lack its end."""
    tokens, cancelled = {}, set()
    with engine.session(rows, capacity) as loop:

        def step():
            for token in loop.advance():
                tokens[token.request].append(token)

        for request, steps, cancels in arrivals:
            tokens[request] = []
            loop.submit(request)
            for _ in range(steps):
                step()
            if cancels is not None:
                victim = list(tokens)[-1 - cancels % len(tokens)]
                loop.cancel(victim)
                cancelled.add(victim)
        while loop.busy:
            step()
    assert all(request in cancelled or got[-1].finish_reason for request, got in tokens.items())
    return tokens


def assert_as_alone(reference, tokens):
    """What `come_and_go` gave is, bit for bit, what `reference` gives each request alone, from scratch and plainly."""
    for request, got in tokens.items():
        if got:
            reference.reset()
            stream = reference.run([replace(request, settings=replace(request.settings, num_assistant_tokens=0))])
            alone = [next(stream) for _ in got]
            stream.close()
            assert list(map(_shown, got)) == list(map(_shown, alone)), request
            assert got[0].completion.prompt_logprobs == alone[0].completion.prompt_logprobs, request


def _shown(token):
    calls = [(call.name, call.arguments) for call in token.tool_calls]  # their ids are random
    return token.id, token.text, token.reasoning, calls, token.finish_reason, token.logprob, token.top_logprobs
