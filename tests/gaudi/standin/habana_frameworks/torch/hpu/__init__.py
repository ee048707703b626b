import contextlib
import functools

import habana_frameworks
from habana_frameworks import card

from . import metrics, random

__all__ = ["metrics", "random"]
memory = {"InUse": 2**30, "MaxInUse": 2**31, "Limit": 96 * 2**30}
const_sections = []


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    if not habana_frameworks.lazy:
        raise card.DeviceError("HPU graphs need PT_HPU_LAZY_MODE=1 before torch is imported")
    graphs, original = {}, module.forward

    @functools.wraps(original)
    def forward(*args, bypass_hpu_graphs=False, **kwargs):
        key = card.graph_key((args, kwargs))
        if bypass_hpu_graphs or (key not in graphs and len(graphs) == max_graphs):
            return original(*args, **kwargs)
        if key in graphs:
            return graphs[key].replay((args, kwargs))
        graphs[key] = card.Graph(original, (args, kwargs))
        return graphs[key].outputs

    module.forward, module.clear_cache, module.clear_inputs = forward, graphs.clear, lambda: None
    return module


class Stream:
    """dynamo looks for these two."""


class Event:
    pass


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
    card.flush()


def memory_stats(device=None):
    return dict(memory)


def enable_const_section_serialization(path, clear_path, use_compression):
    const_sections.append(path)


def sdp_kernel(enable_recompute=True):
    return contextlib.nullcontext()
