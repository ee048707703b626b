import contextlib
import functools

import habana_frameworks
from habana_frameworks import card
from habana_frameworks.clock import clock
from habana_frameworks.graph import Graph, HPUGraph, graph_key

from . import metrics, random

__all__ = ["HPUGraph", "metrics", "random"]
memory = {"InUse": 2**30, "MaxInUse": 2**31, "Limit": 96 * 2**30}
const_sections = []


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    if not habana_frameworks.lazy:
        raise card.DeviceError("HPU graphs need PT_HPU_LAZY_MODE=1 before torch is imported")
    graphs, original = {}, module.forward

    @functools.wraps(original)
    def forward(*args, bypass_hpu_graphs=False, **kwargs):
        key = graph_key((args, kwargs))  # the bridge does this in Python too, so it takes the host's time
        if bypass_hpu_graphs or (key not in graphs and len(graphs) == max_graphs):
            return original(*args, **kwargs)
        with clock:
            if key in graphs:
                return graphs[key].replay((args, kwargs))
            capture = HPUGraph()
            capture.capture_begin(dry_run or disable_tensor_cache)
            graphs[key] = Graph(original, (args, kwargs), disable_tensor_cache)
            capture.capture_end()  # in no `finally`, like the bridge's
            return graphs[key].outputs

    module.forward, module.clear_cache, module.clear_inputs = forward, graphs.clear, lambda: None
    return module


class Stream:
    """dynamo looks for it."""


class Event:
    def record(self):
        with clock:
            card.flush()
            clock.queue(0)
            self._arrivals, self._moment = list(card.under_way), clock.card_free

    def synchronize(self):
        card.wait_for(self._arrivals, self._moment)


def empty_cache():
    pass


def init():
    pass


def is_available():
    return True


is_initialized = is_bf16_supported = is_available


def device_count():
    return 1


def current_device():
    return 0


def get_device_name(device=None):
    return "GAUDI2"


def synchronize():
    with clock:
        card.flush()
        card.wait_for(list(card.under_way), clock.card_free)


def memory_stats(device=None):
    return dict(memory)


def enable_const_section_serialization(path, clear_path, use_compression):
    const_sections.append(path)


def sdp_kernel(enable_recompute=True):
    return contextlib.nullcontext()
