"""However one rank ends, the others end too, soon and with a message."""

import os
import signal
import sys
import time

import pytest

from gaudi_spec import cli
from tests.parallel.ranks import insert_card, on_two_ranks, shared_memory

pytestmark = pytest.mark.gaudi_env


def failing(rank, target, victim, fault, moment):
    """The command line, with a fault at one rank's tenth step, or between two of rank 0's."""
    from gaudi_spec.decoding.loop import Loop
    from gaudi_spec.errors import GaudiSpecError
    from gaudi_spec.runners.torch.runner import TorchRunner

    owner, name = (Loop, "advance") if fault == "between steps" else (TorchRunner, "_step")
    method, calls = getattr(owner, name), []

    def faulty(*arguments):
        calls.append(None)
        if rank == victim and len(calls) == 10:
            moment.write_text(str(time.monotonic()))
            if fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise GaudiSpecError("The planted fault.")
        return method(*arguments)

    setattr(owner, name, faulty)
    sys.exit(cli.main(["generate", "--device", "cpu", "--model_name_or_path", target, "--prompt", "The quick"]))


@pytest.mark.parametrize(("victim", "fault"), [(1, "killed"), (0, "killed"), (0, "in a step"), (0, "between steps")])
def test_a_fault_on_one_rank_ends_both(tmp_path, tiny_target, victim, fault):
    before = shared_memory()
    outcomes = on_two_ranks(tmp_path, failing, tiny_target, victim, fault, tmp_path / "moment")
    failed, other = outcomes[victim], outcomes[1 - victim]
    assert max(outcome.ended for outcome in outcomes) - float((tmp_path / "moment").read_text()) < 30
    if fault == "killed":
        assert failed.code == -signal.SIGKILL
    else:
        assert failed.code == 1
        assert "The planted fault." in failed.output
    if fault == "between steps":  # rank 0 could still tell it to leave
        assert other.code == 0
    else:
        assert other.code == 1
        assert "Another rank has stopped" in other.output
    assert "Traceback" not in failed.output + other.output
    assert not [name for name in shared_memory() - before if "deepspeed" in name or "torch" in name]


def failing_check(rank, target, device):
    """The command line, with an error in the first step that rank 1 takes as it loads."""
    from gaudi_spec.parallel import group
    from gaudi_spec.runners.torch.step import Step

    if device == "hpu":
        insert_card()
    group._PATIENCE_SECONDS = 1

    def faulty(*arguments):
        raise RuntimeError("The planted fault.")

    if rank == 1:
        Step.forward = faulty
    sys.exit(cli.main(["generate", "--device", device, "--model_name_or_path", target, "--prompt", "The quick"]))


@pytest.mark.parametrize("device", ["cpu", "hpu"])
def test_a_rank_that_alone_fails_its_check_does_not_leave_the_other_waiting(tmp_path, tiny_target, device):
    other, failed = on_two_ranks(tmp_path, failing_check, tiny_target, device, timeout=120)
    assert (other.code, failed.code) == (1, 1)
    assert "Rank 1 stops" in failed.output
    assert "The planted fault." in failed.output
    assert "Another rank has stopped" in other.output
    assert "Traceback" not in failed.output + other.output
