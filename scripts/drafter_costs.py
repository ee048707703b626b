"""What trained drafters cost on the native runner, at int8, with random weights in their published shapes.

python scripts/drafter_costs.py [--threads N] [--layers N] [--cpu_time] [qwen3-4b-dflash] [qwen3.5-4b-mtp]

Costs are measured, in plain steps of the target alone. Speed-ups are projections from those costs and the acceptance
that the drafters' authors publish. Random weights never draft well, so they also show what a useless drafter costs.
Each model takes about 5 GB.
"""

import argparse
import gc
import random
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import transformers
from family_speed import CAPACITY, CONTEXT, Text, random_runner, random_weights, sizes_of, tensor_shapes

from gaudi_spec.decoding.request import Request
from gaudi_spec.decoding.row import Row
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.decoding.tree import Tree
from gaudi_spec.drafters.block import BlockDrafter
from gaudi_spec.drafters.trained import TrainedDrafter
from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.host.memory import physical_cores
from gaudi_spec.models.trained.dialects import built_in_mtp, read_drafter
from gaudi_spec.models.trained.shortlist import COMMON
from gaudi_spec.models.trained.spec import DFlash, DrafterSpec
from gaudi_spec.models.trained.tensors import DrafterTensors
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Runner
from gaudi_spec.runners.native.backend import NativeBackend
from gaudi_spec.runners.trained import TrainedRunner

DRAFTS, COMMITTED, PROMPT = 7, 4, 256  # each timed round first catches up on COMMITTED tokens
_RARE = 0.08  # of a text's tokens, outside the common ones


class Pair(NamedTuple):
    target: Any
    spec: DrafterSpec
    shapes: dict[str, tuple[int, ...]]
    acceptance: dict[str, float]  # of each draft, by task


def acceptance_for(tokens_a_round: float, drafts: int) -> float:
    """The one chance for every depth that gives so many."""
    return min((at / 1000 for at in range(1000)), key=lambda chance: abs(tokens(chance, drafts) - tokens_a_round))


def tokens(acceptance: float, drafts: int) -> float:
    return sum(acceptance**depth for depth in range(drafts + 1))


def layer_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    shapes = {name.removeprefix("model."): shape for name, shape in tensor_shapes(config).items()}
    return {name: shape for name, shape in shapes.items() if name.startswith(("layers.", "norm."))}


def qwen3_dflash(layers: int = 36) -> Pair:
    sizes = sizes_of(layers, 2560, 9728, 32, 8, head_dim=128, tie_word_embeddings=True)
    target, own = transformers.AutoConfig.for_model("qwen3", **sizes), {"block_size": 16, "mask_token_id": 151669}
    spec = read_drafter("DFlash", sizes | {"num_hidden_layers": 5, "dflash_config": own}, target)
    shapes = layer_shapes(spec.config) | {"fc.weight": (2560, 5 * 2560), "hidden_norm.weight": (2560,)}
    published = {"maths": 5.4, "code": 4.7, "chat": 3.1}  # DeepSpec's tokens a round, at 7 drafts and temperature 1
    return Pair(target, spec, shapes, {task: acceptance_for(count, 7) for task, count in published.items()})


def qwen3_5_mtp(layers: int = 32) -> Pair:
    sizes = sizes_of(layers, 2560, 9216, 16, 4, tie_word_embeddings=True)
    spec = built_in_mtp(target := transformers.AutoConfig.for_model("qwen3_5_text", **sizes))
    norms = {f"pre_fc_norm_{side}.weight": (2560,) for side in ("embedding", "hidden")}
    # speculators reports 4.8 tokens a round. Taking its drafts to be without end gives the lowest acceptance.
    shapes = layer_shapes(spec.config) | norms | {"fc.weight": (2560, 2 * 2560)}
    return Pair(target, spec, shapes, {"maths": acceptance_for(4.8, 100)})


PAIRS: dict[str, Callable[..., Pair]] = {"qwen3-4b-dflash": qwen3_dflash, "qwen3.5-4b-mtp": qwen3_5_mtp}


def random_text(length: int, vocab_size: int, dice: random.Random) -> list[int]:
    return [dice.randrange(vocab_size if dice.random() < _RARE else COMMON) for _ in range(length)]


def drafting_timer(runner: TrainedRunner, clock: Callable[[], float]) -> Callable[[int], float]:
    """Times the drafter's part of a round of so many drafts, the host's work included."""
    runner.reserve(1, CAPACITY)
    drafter, dice = (BlockDrafter if isinstance(runner.spec, DFlash) else TrainedDrafter)(runner), random.Random(0)
    prompt = tuple(random_text(CONTEXT, runner.vocab_size, dice))
    drafter.begin(row := Row(Request(prompt, Settings(max_new_tokens=CAPACITY)), 0, None, runner.vocab_size, clock))

    def seconds(drafts: int) -> float:
        row.ids += random_text(COMMITTED, runner.vocab_size, dice)
        row.cached = len(row.ids) - 1
        began = clock()
        drafter.room(row)
        node = (tree := Tree(row, drafts, 0)).root
        for _ in range(1 if drafter.whole_branch else drafts):
            drafter.grow([node], drafts)
            node = next(iter(node.children.values()))
        tree.settle()
        return clock() - began

    seconds(1)
    return seconds


def report_costs(pair: Pair, alone: Runner, drafter: TrainedRunner, clock: Callable[[], float], turns: int) -> None:
    drafter.target.reserve(1, CAPACITY)
    plain, tapped, draft = Text(alone, clock), Text(drafter.target, clock), drafting_timer(drafter, clock)
    samples = [
        (plain.seconds(1), draft(1), draft(DRAFTS), *(tapped.seconds(1 + drafts) for drafts in range(DRAFTS + 1)))
        for _ in range(turns)
    ]
    step = median(sample[0] for sample in samples)
    _, first, all_drafts, *verify = (median(sample[at] / sample[0] for sample in samples) for at in range(DRAFTS + 4))
    further = (all_drafts - first) / (DRAFTS - 1)
    print(f"  measured: a plain step takes {step * 1e3:.1f} ms, and {verify[0]:.3f} of that with features kept")
    print(f"  measured: {DRAFTS} drafts cost {all_drafts:.3f}; the first {first:.3f}, each further one {further:.3f}")
    print(f"  measured: verifying 1 to {DRAFTS} drafts costs {', '.join(f'{cost:.2f}' for cost in verify[1:])}")
    for task, chance in pair.acceptance.items():
        speedups = {k: tokens(chance, k) / (first + (k - 1) * further + verify[k]) for k in range(1, DRAFTS + 1)}
        best = max(speedups, key=speedups.__getitem__)
        print(f"  projected, {task}: {speedups[best]:.2f}x with {best} drafts, if each is accepted at {chance:.0%}")


def report_idling(
    alone: Runner, drafter: TrainedRunner, clock: Callable[[], float], options: argparse.Namespace
) -> None:
    """The two engines take turns token by token, so that the machine's drift falls on both."""
    prompts, dice = PromptEncoder(None, CAPACITY, ()), random.Random(1)
    engines = Engine(alone, prompts, clock=clock), Engine(alone, prompts, drafter, clock=clock)
    settings = Settings(options.tokens, do_sample=True, top_k=0, seed=0, ignore_eos=True, prompt_lookup=False)
    for answer in range(1, 1 + options.answers):
        request = prompts.request(random_text(PROMPT, alone.vocab_size, dice), settings)
        runs, seconds = [engine.run([request]) for engine in engines], list[list[float]]()
        for _ in range(options.tokens + 1):
            seconds.append([_timed(lambda run=run: next(run, None), clock) for run in runs])
        plain, drafted = map(sum, zip(*seconds[1:], strict=True))
        print(
            f"  measured, with a useless drafter, answer {answer}: {plain / drafted:.3f}x of plain speed, "
            f"and the first token {seconds[0][1] / seconds[0][0]:.3f}x as late"
        )
    print(f"  ({engines[1].statistics.accepted} of its {engines[1].statistics.drafted} verified drafts were accepted)")


def _timed(work: Callable[[], object], clock: Callable[[], float]) -> float:
    began = clock()
    work()
    return clock() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", nargs="*", metavar="PAIR", help=", ".join(PAIRS))
    parser.add_argument("--threads", type=int, default=physical_cores())
    parser.add_argument("--layers", type=int, help="fewer than the targets have, from 4, to try the script")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=128, help="in each answer with the useless drafter")
    parser.add_argument("--answers", type=int, default=2)
    parser.add_argument("--cpu_time", action="store_true", help="for a busy machine: one thread, and its own time")
    options = parser.parse_args()
    if unknown := set(options.pairs) - set(PAIRS):
        parser.error(f"there is no {', '.join(unknown)}. Choose from {', '.join(PAIRS)}.")
    threads, clock = (1, time.thread_time) if options.cpu_time else (options.threads, time.perf_counter)
    for name in options.pairs or PAIRS:
        pair = PAIRS[name](*filter(None, [options.layers]))
        alone, tensors = (
            random_runner(pair.target, threads),
            DrafterTensors(name, pair.spec, random_weights(pair.shapes)),
        )
        drafter = NativeBackend().load_drafter(alone, pair.spec, tensors, LoadOptions(threads=threads), "int8")
        print(f"{name} ({alone.description}, {pair.target.num_hidden_layers} layers)")
        report_costs(pair, alone, drafter, clock, options.turns)
        report_idling(alone, drafter, clock, options)
        del alone, drafter
        gc.collect()


if __name__ == "__main__":
    main()
