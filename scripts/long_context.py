"""Times the target's windows and the assistant's drafting step at a short and a long context, in turns.

    python scripts/long_context.py --model MODEL --assistant_model MODEL --quantize int8

The assistant is timed through its drafter, so the choice of each token is included. Its reading of the text is not.
"""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

import gaudi_spec
from gaudi_spec.decoding.request import Choice, Request
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.decoding.tree import Tree
from gaudi_spec.drafters.assistant import AssistantModel
from gaudi_spec.drafters.bridge import SameIds
from gaudi_spec.drafters.excerpt import excerpt_limit
from gaudi_spec.options import PRECISIONS
from gaudi_spec.runners.base import Runner, Window

DRAFTS = 5
ONE, WIDE, STEP = "Target, window of 1", f"Target, window of {DRAFTS + 1}", "Assistant, a drafting step"


def window_seconds(target: Runner, row: Row, width: int) -> float:
    window = Window(row.index, len(row.request.prompt_ids), row.ids[:width], width, drafts=width)
    began = time.perf_counter()
    target.step([window])[0, 0].item()  # reading a value waits for the device
    return time.perf_counter() - began


def drafting_seconds(drafter: AssistantModel, row: Row) -> float:
    began = time.perf_counter()
    steps = min(DRAFTS, drafter.room(row))
    node = (tree := Tree(row, steps, 0)).root
    for _ in range(1 if drafter.whole_branch else steps):
        drafter.grow([node], steps)
        node = next(iter(node.children.values()))
    tree.settle()
    seconds = time.perf_counter() - began
    row.commit(Choice(next(iter(tree.root.children))), "assistant")
    return seconds / steps


def timers(target: Runner, drafter: AssistantModel, index: int, context: int) -> dict[str, Callable[[], float]]:
    ids = random.Random(index).choices(range(drafter.choices), k=context)
    for start in range(0, context, target.traits.chunk):
        target.step([Window(index, start, ids[start : start + target.traits.chunk], 0)])
    request = Request(tuple(ids), Settings(max_new_tokens=target.capacity - context))
    drafter.begin(row := Row(request, index, None, target.vocab_size, time.perf_counter))
    drafting_seconds(drafter, row)  # which reads the text
    return {
        ONE: partial(window_seconds, target, row, 1),
        WIDE: partial(window_seconds, target, row, DRAFTS + 1),
        STEP: partial(drafting_seconds, drafter, row),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--assistant_model", required=True)
    parser.add_argument("--quantize", choices=PRECISIONS, default="none")
    parser.add_argument("--assistant_quantize", choices=PRECISIONS)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 4000], help="default: %(default)s")
    parser.add_argument("--turns", type=int, default=21, help="default: %(default)s")
    args = parser.parse_args()
    options = {name: getattr(args, name) for name in ("quantize", "assistant_quantize", "threads")}
    with gaudi_spec.load(args.model, args.assistant_model, **options) as engine:
        target, assistant = engine.target, engine.assistant
        engine.reserve(len(args.contexts), max(args.contexts) + args.turns + 2 * DRAFTS)
        bridge = partial(SameIds, vocab_size=assistant.vocab_size)
        drafter = AssistantModel(assistant, target.vocab_size, bridge, excerpt_limit(assistant, target))
        cases = {context: timers(target, drafter, index, context) for index, context in enumerate(args.contexts)}
        times = defaultdict(list)
        for _ in range(args.turns):
            for context, case in cases.items():
                for name, timer in case.items():
                    times[context, name].append(timer())

    def ratio(above: tuple[int, str], below: tuple[int, str]) -> str:
        return f"{median(a / b for a, b in zip(times[above], times[below], strict=True)):.2f}x"

    first = args.contexts[0]
    for context in args.contexts:
        print(f"At {context:,} tokens of context")
        for name in (ONE, WIDE, STEP):
            ratios = [f"{ratio((context, name), (context, ONE))} a window of 1"] if name != ONE else []
            ratios += [f"{ratio((context, name), (first, name))} its time at {first:,}"] if context != first else []
            print(f"  {name}: " + ", ".join([f"{1000 * median(times[context, name]):.2f} ms", *ratios]))


if __name__ == "__main__":
    main()
