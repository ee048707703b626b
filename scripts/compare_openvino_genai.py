"""`gaudi-spec bench` on an OpenVINO export, with OpenVINO GenAI's speculative pipeline as a further contender.

python scripts/compare_openvino_genai.py --model EXPORT --assistant_model MODEL --genai_assistant EXPORT BENCH_FLAGS...
python scripts/compare_openvino_genai.py --model EXPORT --rollback 256

Needs openvino-genai with the release of openvino that it was built for, and folders written by optimum-cli, which adds
the tokenizer in the form that GenAI reads.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gaudi_spec.cli import bench
from gaudi_spec.cli.flags import load_options
from gaudi_spec.cli.parser import Parser, whole_number
from gaudi_spec.errors import GaudiSpecError


def genai_contenders(args: argparse.Namespace) -> list[Any]:
    """One for each draft length, on one pipeline with GenAI's own defaults."""
    from gaudi_spec.runners.openvino.devices import resolve_device  # first, as it switches telemetry off

    # isort: split
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    from gaudi_spec.bench.race import Contender, Run
    from gaudi_spec.memory import physical_cores

    device = resolve_device(args.openvino_device)
    threads = {"INFERENCE_NUM_THREADS": args.threads or physical_cores()} if device == "CPU" else {}
    assistant = genai.draft_model(args.genai_assistant or args.assistant_model, device, **threads)
    scheduler = genai.SchedulerConfig()  # with no prefix caching, or one draft length would read the prompt for all
    scheduler.max_num_batched_tokens = sys.maxsize
    pipeline = genai.LLMPipeline(
        args.model_name_or_path, device, draft_model=assistant, scheduler_config=scheduler, **threads
    )

    def decode(drafts: int, requests: Sequence[Any]) -> Run:
        (request,) = requests
        config = genai.GenerationConfig(
            max_new_tokens=request.settings.max_new_tokens,
            stop_token_ids=set(request.settings.eos_token_ids),
            num_assistant_tokens=drafts,
        )
        began = time.perf_counter()
        result = pipeline.generate(ov.Tensor(np.array([request.prompt_ids], np.int64)), config)
        seconds, first = time.perf_counter() - began, result.perf_metrics.get_ttft().mean / 1000
        # Its assistant reads the prompt before the first token, untimed. Ours reads it on the clock.
        rounds = len(result.perf_metrics.raw_metrics.m_batch_sizes) - 1
        return Run([list(result.tokens[0])], first, seconds - first, rounds=rounds)

    return [Contender(f"GenAI, {drafts} drafts", partial(decode, drafts)) for drafts in args.genai_drafts]


def time_rollback(args: argparse.Namespace, width: int = 5, repeats: int = 7) -> None:
    """Alternate a window that follows the last one with a window that takes its place."""
    from gaudi_spec.runners.base import Window
    from gaudi_spec.runners.openvino.devices import place
    from gaudi_spec.runners.openvino.graph import Graph
    from gaudi_spec.runners.openvino.paged import PagedRunner
    from gaudi_spec.runners.openvino.stateful import StatefulRunner

    graph, context = Graph(Path(args.model_name_or_path), args.model_name_or_path), args.rollback
    for kind in (PagedRunner, StatefulRunner):
        runner = kind(graph, place(load_options(args), graph.quantized), context + width * repeats)
        runner.reserve(1, runner.max_context)
        for start in range(0, context, runner.chunk):
            runner.step([Window(0, start, [1] * min(runner.chunk, context - start), 0)])
        times: tuple[list[float], ...] = ([], [])
        for start in range(context, runner.max_context, width):
            for seconds in times:
                began = time.perf_counter()
                runner.step([Window(0, start, [1] * width, width)])
                seconds.append(time.perf_counter() - began)
        appending, replacing = (1000 * statistics.median(seconds) for seconds in times)
        print(f"{runner.description}: {appending:.0f} ms for {width} tokens, {replacing:.0f} ms after a rollback")
        runner.close()


def main() -> int:
    parser = Parser(description=__doc__)
    bench.add_arguments(parser)
    add = parser.add_argument
    add("--genai_assistant", metavar="EXPORT", help="GenAI's assistant (default: --assistant_model)")
    add("--genai_drafts", type=whole_number(1), nargs="+", default=[2, 3, 5], metavar="N", help="its draft lengths")
    add("--rollback", type=whole_number(1), metavar="TOKENS", help="instead, time a rollback in a text this long")
    args = parser.parse_args()
    try:
        if args.rollback:
            time_rollback(args)
            return 0
        if not args.assistant_model or args.batch_size > 1 or args.do_sample or args.ignore_eos:
            parser.error("the comparison needs --assistant_model, and is greedy, at batch 1 and up to the text's end")
        for folder in (args.model_name_or_path, args.genai_assistant or args.assistant_model):
            if not Path(folder, "openvino_tokenizer.xml").is_file():
                parser.error(f"GenAI cannot read {folder}: give a folder that optimum-cli export openvino wrote")
        return bench.run(args, lambda: genai_contenders(args))
    except GaudiSpecError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
