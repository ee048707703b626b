"""Counts what a card charges for, and puts it on the simulated clock."""

import math
from collections import Counter
from dataclasses import dataclass, field

import habana_frameworks
from habana_frameworks.clock import clock, prices

# graphs, replays, launches, operations (outside graphs), uploads, blocking_uploads, bytes_up, read_backs, bytes_down,
# cache_bytes (read from buffers that `index_copy_` has written), sorted and ranked (elements, by `sort` and `topk`)
counts = Counter()
recipes = set()  # each distinct run of operations between two flushes, which lazy mode would compile
capturing = []  # for each capture under way, its recipes so far
stretch = {}  # from the length of a tiny model's dimension to that of the real one that it stands for


@dataclass
class Recipe:
    """What runs between two `mark_step`s, in one launch."""

    seconds: float = 0.0
    counts: Counter = field(default_factory=Counter)
    operations: list = field(default_factory=list)


class _State:
    recipe = Recipe()
    open_capture = dry_run = False  # as `HPUGraph` leaves them
    prepaid = False  # the operations belong to a module that was charged for as a whole


state = _State()


def note(name, inputs, outputs, detail=None):
    """One operation. A view costs the card nothing; any other reads its inputs and writes its outputs, unfused."""
    recipe = state.recipe
    recipe.operations.append((name, detail, *(tensor.shape for tensor in inputs)))
    sources = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    is_view = not name.endswith("_") and all(tensor.untyped_storage().data_ptr() in sources for tensor in outputs)
    if not is_view:
        _price(recipe, name, inputs, outputs)
    if not capturing:
        counts["operations"] += 1
        clock.spend(prices.operation)
        if not (habana_frameworks.lazy or is_view):
            flush()


def charge(seconds):
    state.recipe.seconds += seconds
    state.recipe.operations.append("charged")


def flush():
    recipe, state.recipe = state.recipe, Recipe()
    if not recipe.seconds:
        return
    if capturing:
        capturing[-1].append(recipe)
    else:
        recipes.add(hash(tuple(recipe.operations)))
        launch(recipe)


def launch(recipe):
    counts.update(recipe.counts, launches=1)
    clock.queue(recipe.seconds)


def upload(nbytes, blocking):
    """It has a queue of its own, so even a blocking one does not wait for the recipes."""
    counts.update(uploads=1, blocking_uploads=int(blocking), bytes_up=nbytes)
    clock.spend(prices.launch + prices.transfer * blocking)


def read_back(nbytes, blocking):
    flush()
    counts.update(read_backs=1, bytes_down=nbytes)
    clock.spend(prices.launch)
    if blocking:
        clock.wait_until(clock.card_free)


def _price(recipe, name, inputs, outputs):
    if name == "index_copy_":
        inputs[0].untyped_storage().is_cache = True
        inputs, outputs = inputs[1:], inputs[2:]
    elif name in ("index_select", "gather"):  # these read only what they return
        if _is_cache(inputs[0]):
            recipe.counts["cache_bytes"] += outputs[0].nbytes
        inputs = outputs
    recipe.counts["cache_bytes"] += sum(_bytes(tensor) for tensor in inputs if _is_cache(tensor))
    seconds = prices.node + sum(_bytes(tensor, _real) for tensor in (*inputs, *outputs)) / prices.memory
    if name in ("sort", "argsort", "topk"):
        recipe.counts["ranked" if name == "topk" else "sorted"] += inputs[0].numel()
        element = prices.top_k_element if name == "topk" else prices.sort_element
        seconds = prices.ranking + element * math.prod(map(_real, inputs[0].shape))
    if not state.prepaid:
        recipe.seconds += seconds


def _is_cache(tensor):
    return getattr(tensor.untyped_storage(), "is_cache", False)


def _real(length):
    return stretch.get(length, length)


def _bytes(tensor, length=int):
    """A dimension that is only broadcast takes no memory."""
    sizes = (length(size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()
