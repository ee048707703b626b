"""The stand-in's own likeness to the bridge, beyond its tensors."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from habana_frameworks import card
from habana_frameworks.torch import hpu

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
