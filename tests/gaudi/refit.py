"""The clock's prices from the timings in a doctor's report."""

import numpy as np
from habana_frameworks.clock import Prices

_AROUND = 40  # the operations of a step outside its layers
_IN_PROPORTION = ("head_bandwidth", "fp8_bandwidth", "fp8_head_bandwidth")


def refit(timings):
    """The prices that one card can show, by name. The others keep their values."""
    usual, target = Prices(), timings["target"]
    few, many = timings["top_k"]
    element = max((many["flat"] - few["flat"]) / (many["elements"] - few["elements"]), 0)
    bandwidth, layer = _reading(usual, [model for model in (target, timings["assistant"]) if model])
    # What a window of 64 adds to one of 1 is put down to arithmetic that the reading does not hide.
    added = max(target["windows"]["64"] - target["windows"]["1"], 0)
    fitted = {
        "launch": timings["launch"],
        "top_k_element": element,
        "ranking": max(few["flat"] - element * few["elements"], 0),
        "bandwidth": bandwidth,
        **{name: bandwidth * getattr(usual, name) / usual.bandwidth for name in _IN_PROPORTION},
        "layer": layer,
        "unhidden": added / (2 * 63 * target["weights"] / usual.flops),
    }
    if timings["compiled"]:
        return fitted | {"tracing": timings["graph_seconds"]}
    scale = timings["graph_seconds"] / (usual.recipes + usual.capture)
    return fitted | {"recipes": scale * usual.recipes, "capture": scale * usual.capture}


def _reading(usual, models):
    """A step is its bytes over the bandwidth, and a time for each layer. Two unlike models tell the two apart."""
    sizes = np.array([(_seconds_to_read(usual, model), model["layers"] * usual.layer) for model in models])
    steps = np.array([min(model["windows"].values()) for model in models])
    steps = np.maximum(steps - _AROUND * usual.node, steps / 2)
    scales = np.full(2, steps[0] / sizes[0].sum())
    shares = sizes[:, 0] / sizes.sum(1)
    if np.ptp(shares) > 0.1 and (solved := np.linalg.solve(sizes, steps)).min() > 0:
        scales = solved
    return float(usual.bandwidth / scales[0]), float(usual.layer * scales[1])


def _seconds_to_read(usual, model):
    """Each byte that it has less than in bf16 is a weight in FP8, of a layer or of the output layer."""
    fp8 = np.clip(2 * model["weights"] - model["bytes"], 0, model["bytes"])
    return (model["bytes"] - fp8) / usual.bandwidth + 2 * fp8 / (usual.fp8_bandwidth + usual.fp8_head_bandwidth)
