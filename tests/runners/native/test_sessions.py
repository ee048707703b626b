"""Requests that come, go and share prefixes, on the real kernels."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gaudi_spec
from gaudi_spec import Settings
from tests.support.families import new_checkpoint
from tests.support.tiny import tiny_checkpoint

PARTS = [[*range(1, 41), 0], [*range(1, 21)], [2, 3, 0], [9], [*range(100, 164)]]  # the last is exactly a chunk


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def engines(request, tmp_path_factory):
    """The target with a partly right assistant, and alone."""
    save = tiny_checkpoint if request.param == "llama" else new_checkpoint
    target, assistant = (save(tmp_path_factory.mktemp("model"), request.param, noise=noise) for noise in (0, 0.03))
    return [gaudi_spec.load(target, drafter, runner="native", threads=1) for drafter in (assistant, None)]


events = st.lists(
    st.tuples(
        st.lists(st.sampled_from(PARTS), min_size=1, max_size=3),
        st.builds(
            Settings,
            max_new_tokens=st.sampled_from([12, 1, 30]),
            ignore_eos=st.just(True),
            do_sample=st.booleans(),
            seed=st.just(1),
            num_assistant_tokens=st.sampled_from([4, 0, 15]),
            logprobs=st.just(0),
            prompt_logprobs=st.sampled_from([False, False, True]),
        ),
        st.integers(0, 5),  # steps until the next event
        st.none() | st.integers(0, 7),  # an earlier request to cancel
    ),
    min_size=3,
    max_size=8,
)


@settings(max_examples=20)
@given(events=events, rows=st.integers(1, 4))
def test_every_row_has_the_bits_of_its_prompt_decoded_alone_and_plainly(engines, events, rows):
    (engine, reference), requests, tokens = engines, [], []
    engine.reset()
    with engine.session(rows, 256) as loop:
        for parts, job, steps, cancelled in events:
            requests.append(engine.prompts.request([token for part in parts for token in part], job))
            loop.submit(requests[-1])
            if cancelled is not None:
                loop.cancel(requests[cancelled % len(requests)])
            tokens += [token for _ in range(steps) for token in loop.advance()]
        while loop.busy:
            tokens += loop.advance()
    for request, answer in {token.request: token.completion for token in tokens}.items():
        reference.reset()
        alone = reference.generate(answer.prompt_ids, request.settings, num_assistant_tokens=0)
        end = None if answer.finish_reason else len(answer.token_ids)
        assert (answer.token_ids, answer.logprobs) == (alone.token_ids[:end], alone.logprobs[:end])
        assert answer.prompt_logprobs == alone.prompt_logprobs
