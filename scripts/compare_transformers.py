"""`gaudi-spec bench` with transformers' own assisted generation as a further contender.

python scripts/compare_transformers.py --dtypes float32 bfloat16 BENCH_FLAGS...
"""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any

from gaudi_spec.cli import bench
from gaudi_spec.cli.parser import Parser
from gaudi_spec.errors import GaudiSpecError


class Stopwatch:
    """A streamer. transformers sends it the prompt, and then each round's tokens."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def put(self, tokens: Any) -> None:
        self.marks.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_contender(args: argparse.Namespace, dtype: str) -> Any:
    import torch
    import transformers

    from gaudi_spec.bench.race import Contender, Run
    from gaudi_spec.memory import physical_cores
    from gaudi_spec.runners.torch.weights import DTYPE_KEYWORD

    torch.set_num_threads(args.threads or physical_cores())
    target, assistant = (
        transformers.AutoModelForCausalLM.from_pretrained(name, **{DTYPE_KEYWORD: getattr(torch, dtype)})
        for name in (args.model_name_or_path, args.assistant_model)
    )

    def decode(requests: Sequence[Any]) -> Run:
        (request,), watch = requests, Stopwatch()
        ids = torch.tensor([request.prompt_ids])
        output = target.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            assistant_model=assistant,
            do_sample=False,
            max_new_tokens=request.settings.max_new_tokens,
            eos_token_id=list(request.settings.eos_token_ids),
            streamer=watch,
        )
        # Its first round reads both prompts and may accept drafts too. All that goes untimed, in its favour.
        began, first, last = watch.marks[0], watch.marks[1], watch.marks[-1]
        return Run([output[0, ids.shape[1] :].tolist()], first - began, last - first, rounds=len(watch.marks) - 2)

    return Contender(f"transformers assisted, {dtype}", decode)


def main() -> int:
    parser = Parser(description=__doc__)
    bench.add_arguments(parser)
    parser.add_argument("--dtypes", nargs="+", choices=("float32", "bfloat16"), default=["float32", "bfloat16"])
    args = parser.parse_args()
    if not args.assistant_model or args.batch_size > 1 or args.do_sample or args.ignore_eos:
        parser.error("the comparison needs --assistant_model, and is greedy, at batch 1 and up to the end of the text")
    try:
        return bench.run(args, lambda: [transformers_contender(args, dtype) for dtype in args.dtypes])
    except GaudiSpecError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
