"""What a rollback costs on each of the OpenVINO runner's two kinds of cache.

python scripts/openvino_rollback.py EXPORT TOKENS_OF_CONTEXT
"""

import statistics
import sys
import time
from pathlib import Path

from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.openvino.devices import place
from gaudi_spec.runners.openvino.graph import Graph
from gaudi_spec.runners.openvino.paged import PagedRunner
from gaudi_spec.runners.openvino.stateful import StatefulRunner


def time_rollback(export: str, context: int, width: int = 5, repeats: int = 7) -> None:
    """Alternate a window that follows the last one with a window that takes its place."""
    graph = Graph(Path(export), export)
    for kind in (PagedRunner, StatefulRunner):
        runner = kind(graph, place(LoadOptions(), graph.quantized), context + width * repeats)
        runner.reserve(1, runner.max_context)
        for start in range(0, context, runner.traits.chunk):
            runner.step([Window(0, start, [1] * min(runner.traits.chunk, context - start), 0)])
        times: tuple[list[float], ...] = ([], [])
        for start in range(context, runner.max_context, width):
            for seconds in times:
                began = time.perf_counter()
                runner.step([Window(0, start, [1] * width, width)])
                seconds.append(time.perf_counter() - began)
        appending, replacing = (1000 * statistics.median(seconds) for seconds in times)
        print(f"{runner.description}: {appending:.0f} ms for {width} tokens, {replacing:.0f} ms after a rollback")
        runner.close()


if __name__ == "__main__":
    time_rollback(sys.argv[1], int(sys.argv[2]))
