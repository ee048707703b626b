"""The stand-in's own likeness to the bridge."""

import gc
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from habana_frameworks import card, meter
from habana_frameworks.clock import clock
from habana_frameworks.torch import core, hpu

from gaudi_spec.decoding.noise import exponentials
from tests.gaudi.rig import card_environment


def after_loading_the_bridge(code, **environment):
    command = [sys.executable, "-c", f"import habana_frameworks, signal; habana_frameworks.autoload(); {code}"]
    unblock = lambda: signal.pthread_sigmask(signal.SIG_SETMASK, [])  # noqa: E731
    return subprocess.run(command, env=card_environment(**environment), capture_output=True, preexec_fn=unblock)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE])
def test_the_bridge_takes_signals_from_python(number):
    assert after_loading_the_bridge(f"signal.raise_signal({int(number)})").returncode == number


def test_upstreams_torch_has_no_lazy_mode_and_no_graphs(upstream_torch):
    assert b"no lazy mode" in after_loading_the_bridge("", upstream=True, PT_HPU_LAZY_MODE="1").stderr
    with pytest.raises(card.DeviceError):
        hpu.wrap_in_hpu_graph(torch.nn.Identity())


def test_every_thread_sees_the_card():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.ones(2).to("hpu").device.type).result() == "hpu"


def graphed(function, **options):
    module = torch.nn.Module()
    module.forward = function
    return hpu.wrap_in_hpu_graph(module, **options)


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x + torch.ones(4),
        lambda x: (x > 0).cumsum(0),
        lambda x: x.sort(stable=True),
        lambda x: x.index_copy_(0, x.long(), x + 1),
        lambda x: x.scatter_(0, x.long(), 1.0),
        lambda x: x.index_select(0, x.long() + 9),
        lambda x: x.to(torch.float8_e4m3fn).gather(0, x.long()),
    ],
)
def test_the_stand_in_refuses_what_a_graph_cannot_hold(forbidden):
    with pytest.raises((card.DeviceError, IndexError)):
        graphed(forbidden)(torch.ones(4).to("hpu"))


def test_after_a_dry_run_that_raised_nothing_is_computed_until_another_capture_ends():
    ones = torch.ones(1).to("hpu")
    with pytest.raises(ZeroDivisionError) as raised:
        graphed(lambda x: 1 / 0, disable_tensor_cache=True)(ones)
    with pytest.raises(card.DeviceError, match="during capture"):
        ones.item()
    del raised  # and the graph with it
    gc.collect()
    assert (ones + 1).item() == 0
    graphed(lambda x: x + 1)(ones)
    assert (ones + 1).item() == 2


def test_the_least_draws_of_the_noise_keep_their_precision_though_log1p_does_not():
    ids, key = np.arange(200_000, dtype=np.int32), np.array([[1], [2]], np.int32)
    assert torch.tensor([-1e-8]).to("hpu").log1p().item() == 0
    draws = exponentials(torch.tensor(ids).to("hpu"), *torch.tensor(key).to("hpu")).cpu().numpy()
    np.testing.assert_allclose(draws, exponentials(ids, *key), rtol=1e-4)


def test_the_stand_in_replays_without_python_and_overwrites_its_output():
    offsets = [1]
    module = graphed(lambda x: x + offsets[0])
    first = module(torch.zeros(2).to("hpu"))
    offsets[0] = 100
    assert module(torch.ones(2).to("hpu")) is first
    assert first.tolist() == [2, 2]


def test_the_source_of_an_upload_may_change_only_once_the_host_has_waited():
    source = torch.zeros(2)
    source.to("hpu", non_blocking=True)
    hpu.synchronize()
    source += 1
    source.to("hpu", non_blocking=True)
    source += 1
    with pytest.raises(card.DeviceError, match="under way"):
        hpu.synchronize()


def test_integers_have_32_bits():
    large = torch.tensor([2**30]).to("hpu")
    assert (large * 6).tolist() == graphed(lambda x: x * 6)(large).tolist() == [-(2**31)]


@pytest.mark.parametrize(("bind", "launches"), [(False, 3), (True, 2)])
def test_a_replay_is_a_launch_for_each_recipe_and_one_for_copied_inputs(bind, launches):
    module = graphed(lambda x: (x + 1, core.mark_step(), x + 2), disable_tensor_cache=bind)
    module(torch.zeros(2).to("hpu"))
    before = card.counts.copy()
    module(torch.ones(2).to("hpu", non_blocking=bind))
    spent = card.counts - before
    assert (spent["launches"], spent["uploads"], spent["blocking_uploads"]) == (launches, 1, not bind)


def test_a_read_back_that_does_not_block_arrives_with_its_event_and_ahead_of_later_work():
    hpu.synchronize()
    began, host, event = clock.now(), torch.empty(2, pin_memory=True), hpu.Event()
    meter.charge(100)
    host.copy_(torch.ones(2).to("hpu"), non_blocking=True)
    event.record()
    meter.charge(1000)
    core.mark_step()
    assert (host.tolist(), clock.now() - began < 100) == ([0, 0], True)
    event.synchronize()
    assert (host.tolist(), 100 < clock.now() - began < 1000) == ([1, 1], True)
    hpu.synchronize()
    assert clock.now() - began > 1100
