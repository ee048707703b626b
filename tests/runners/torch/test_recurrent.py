"""Rollback, checkpoints and the contract, for layers with a state."""

import random

import pytest
import torch

from gaudi_spec.runners.base import MAX_DRAFTS, Window
from gaudi_spec.runners.checkpoints import CHECKPOINTS
from gaudi_spec.runners.torch.delta_rule import Records, fold, read_window
from gaudi_spec.runners.torch.history import RecurrentHistory
from gaudi_spec.runners.torch.recurrent import LAG, Recurrence
from gaudi_spec.runners.torch.self_check import self_check
from tests.support.families import new_model
from tests.support.slots import check_against, fixed_runner
from tests.support.tiny import VOCAB_SIZE

TEXT = random.Random(0).choices(range(VOCAB_SIZE), k=200)


@pytest.fixture(scope="module", params=["qwen3_5", "lfm2"])
def model(request):
    return new_model(request.param)


@pytest.fixture(scope="module")
def expected(model):
    return model(torch.tensor([TEXT]), use_cache=False).logits[0]


@pytest.fixture
def runner(model):
    runner = fixed_runner(model)
    runner.reserve(2, len(TEXT))
    return runner


def read(runner, start, end, row=0, **keywords):
    return runner.step([Window(row, start, TEXT[start:end], 1, **keywords)])[0]


def assert_goes_on(runner, expected, start, row=0):
    torch.testing.assert_close(read(runner, start, start + 1, row), expected[start], atol=2e-4, rtol=2e-4)


def test_a_verified_window_can_be_rejected_at_every_depth(runner, expected):
    read(runner, 0, start := 20)
    for accepted in range(MAX_DRAFTS + 1):
        tokens = TEXT[start : start + accepted + 1] + [7] * (MAX_DRAFTS - accepted)
        got = runner.step([Window(0, start, tokens, len(tokens), drafts=MAX_DRAFTS)])[: accepted + 1]
        torch.testing.assert_close(got, expected[start : start + accepted + 1], atol=2e-4, rtol=2e-4)
        start += accepted + 1


@pytest.mark.parametrize("accepted", [0, 6, MAX_DRAFTS])
def test_an_assistant_goes_back_among_its_single_steps(runner, expected, accepted):
    read(runner, 0, 30)
    for index, token in enumerate(TEXT[30 : 30 + accepted] + [7] * (MAX_DRAFTS - accepted)):
        runner.step([Window(0, 30 + index, [token], 1, drafts=index + 1)])
    assert_goes_on(runner, expected, 30 + accepted)


def test_a_wide_window_is_solved_in_blocks_and_may_end_in_drafts(runner, expected):
    runner.step([Window(0, 0, TEXT[:170] + [7] * MAX_DRAFTS, 0, drafts=MAX_DRAFTS)])
    assert_goes_on(runner, expected, 170)


@pytest.mark.parametrize("start", [35, 41])
def test_a_window_outside_the_last_drafts_raises_and_harms_nothing(runner, expected, start):
    read(runner, 0, 40, drafts=4)
    with pytest.raises(ValueError, match=f"cannot go on from slot {start}"):
        read(runner, start, start + 1)
    assert_goes_on(runner, expected, 36)


def test_what_was_kept_does_not_become_a_draft_again(runner):
    read(runner, 0, 40)
    read(runner, 40, 41, drafts=9)
    assert [runner.reusable(0, length) for length in (39, 40, 41, 99)] == [0, 40, 41, 41]


def test_a_row_keeps_its_earliest_checkpoint_and_the_latest_ones(runner, expected):
    for end in range(20, 140, 20):
        read(runner, end - 20, end, checkpoint=True)
    read(runner, 120, 150)
    assert [runner.reusable(0, length) for length in range(19, 140, 20)] == [0, 20, 20, 20, 80, 100, 120]
    for length in (120, 80, 20):
        runner.copy_prefix(0, 0, length)
        assert runner.reusable(0, 150) == length
        assert_goes_on(runner, expected, length)
    read(runner, 0, 10)
    assert runner.reusable(0, 9) == 0 and runner.reusable(0, 20) == 10


@pytest.mark.parametrize("length", [50, 77])
def test_a_copy_brings_a_checkpoint_at_its_end_and_leaves_the_source_alone(runner, expected, length):
    runner.step([Window(1, 0, [7] * 30, 0, checkpoint=True)])
    read(runner, 0, 20, checkpoint=True)
    read(runner, 20, 50, checkpoint=True)
    read(runner, 50, 80, drafts=5)
    runner.copy_prefix(0, 1, length)
    assert_goes_on(runner, expected, length, row=1)
    assert_goes_on(runner, expected, 80)
    assert [runner.reusable(1, most) for most in (49, length)] == [0, length]
    runner.copy_prefix(1, 0, length)
    assert_goes_on(runner, expected, length)


def test_an_interrupted_step_leaves_only_the_checkpoints(runner, expected):
    read(runner, 0, 20, checkpoint=True)
    read(runner, 20, 40)

    def interrupt(*_):
        raise KeyboardInterrupt

    with runner.module.model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        read(runner, 40, 70)
    assert runner.reusable(0, 40) == 20
    runner.copy_prefix(0, 0, 20)
    assert_goes_on(runner, expected, 20)


def test_cache_bytes_counts_the_states_and_their_checkpoints(runner):
    cache = runner.module.cache
    tensors = [buffer.lines for pair in cache.buffers.values() for buffer in pair]
    tensors += [tensor for state in cache.recurrence.states for tensor in (state.live, state.saved)]
    assert runner.cache_bytes(2, len(TEXT)) == sum(tensor.nbytes for tensor in tensors)
    assert all(len(state.saved) == 2 * CHECKPOINTS for state in cache.recurrence.states)


def keep_rejected_drafts(step):
    step.pending = torch.where(step.carried[:, None], LAG, step.pending)
    step.visible = torch.arange(LAG) < step.pending


def take_in_one_too_many(step):
    step.advance = step.advance + 1


def never_start_afresh(step):
    step.carried = torch.ones_like(step.carried)


@pytest.mark.parametrize("fault", [keep_rejected_drafts, take_in_one_too_many, never_start_afresh])
def test_a_planted_fault_in_the_rollback_fails_the_workout_and_the_self_check(model, runner, monkeypatch, fault):
    move = Recurrence.move
    monkeypatch.setattr(Recurrence, "move", lambda step, *arguments: (move(step, *arguments), fault(step)))
    assert not self_check(runner).passed
    with pytest.raises(AssertionError, match="not close"):
        check_against(model, runner, random.Random(0))


def test_the_self_check_notices_a_checkpoint_that_is_not_saved(runner, monkeypatch):
    assert self_check(runner).passed
    monkeypatch.setattr(RecurrentHistory, "_copy", lambda *_: None)
    assert not self_check(runner).passed


def test_a_run_of_equal_keys_that_never_decays_keeps_its_precision():
    """A prompt that repeats one token gives this."""
    keys = torch.nn.functional.normalize(torch.ones(1, 1, 150, 8), dim=-1)
    values, ones = torch.randn(1, 1, 150, 8, generator=torch.Generator().manual_seed(0)), torch.ones(1, 1, 150, 1)
    state, carried = torch.zeros(1, 1, 8, 8), torch.ones(())
    nothing = Records(*(torch.zeros(1, 1, 1, size) for size in (8, 8, 1)))
    outputs, records = read_window(state, carried, nothing, keys, keys, values, 0 * ones, ones)
    torch.testing.assert_close(outputs, values, atol=1e-4, rtol=0)  # with beta at 1, each value replaces the last
    torch.testing.assert_close(keys[:, :, -1:] @ fold(state, carried, records), values[:, :, -1:], atol=1e-4, rtol=0)
