from types import SimpleNamespace

from gaudi_spec.bench.race import Contender, first_difference, race
from gaudi_spec.bench.timing import Run, Stopwatch
from gaudi_spec.decoding.request import Completion, Request, Token
from gaudi_spec.decoding.settings import Settings


def timed(steps, lengths, batch_size):
    """Each step is its seconds, then the sequence of each token that it commits."""
    time = SimpleNamespace(now=0)
    stopwatch = Stopwatch(len(lengths), batch_size, lambda: time.now)
    answers = [Completion(Request((1,), Settings())) for _ in lengths]
    for seconds, *numbers in steps:
        time.now += seconds
        tokens = []
        for number in numbers:
            answers[number].token_ids.append(1)
            reason = "length" if len(answers[number].token_ids) == lengths[number] else None
            tokens.append((number, Token(answers[number], 1, "", "target", reason)))
        for number, token in tokens:
            stopwatch.add(number, token)
    run = stopwatch.read()
    return run.prefill_seconds, run.decoding_seconds, run.decoded_tokens, run.interrupted


def test_tokens_decoded_beside_a_prefill_are_not_free():
    # The step that ends the second prefill also commits two tokens of the first row, handed out after it.
    steps = [(10, 0), (10, 0, 0), (10, 1, 0, 0), (1, 0, 1), (1, 1)]
    assert timed(steps, [6, 3], batch_size=2) == (30, 2, 3, False)
    assert timed(steps[:2], [6, 3], batch_size=2) == (20, 0, 0, True)


def test_prompts_decoded_one_at_a_time_each_have_their_prefill():
    steps = [(10, 0), (1, 0, 0), (10, 1), (10, 2), (1, 2), (1, 2)]
    assert timed(steps, [3, 1, 3], batch_size=1) == (30, 3, 4, False)


def test_contenders_take_turns_until_one_is_interrupted():
    log = []

    def contender(name):
        def decode(batch):
            log.append(name + batch)
            return Run(interrupted=name == "b")

        return Contender(name, decode, lambda: log.append(name))

    assert list(race(map(contender, "abc"), "1")) == ["a", "b"]
    assert log == ["a", "a1", "b", "b1"]


def test_the_first_difference_has_its_sequence_and_position():
    assert first_difference(Run([[1], [2, 3, 4]]), Run([[1], [2, 5]])) == (1, 1)
    assert first_difference(Run([[1]]), Run([[1]])) is None
