"""`gaudi-spec bench gaudi`: speeds on a Gaudi 2, projected on the simulated clock of the tests' stand-in card.

The stand-in poses as `habana_frameworks` and as Intel's torch. So it stays out of the package, which is installed
beside the real ones, and it gets a process of its own.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

from gaudi_spec.bench.measurements import read_measurements
from gaudi_spec.bench.workload import read_cases
from gaudi_spec.cli.bench import add_prompt_arguments
from gaudi_spec.cli.parser import Parser
from gaudi_spec.errors import require

_CHECKOUT = Path(__file__).parents[2]
_RECORDED = ("8b", "70b", "batch")  # these follow a record
_USUAL = (*_RECORDED, "useless", "lookup", "dflash", "pard", "eagle3", "warm-up")
_CASES = (*_USUAL, "useless-batch", "dflash-batch", "clock", "host")
_ASSUMED = ("operation", "transfer", "unhidden", "message", "small_graph")


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--record", metavar="FILE", help="from `bench record`; or a doctor's report, which also refits the clock")
    add("--cases", nargs="+", choices=_CASES, help="default: the usual ones that the other flags allow")
    add("--assumed", nargs="+", type=float, default=[1], metavar="X", help="a run with the assumed prices times each")
    add("--prices", nargs="+", choices=_ASSUMED, default=_ASSUMED, help="those that --assumed scales (default: all)")
    group = parser.add_argument_group("the case `lookup`, which has no assistant")
    group.add_argument("--model_name_or_path", "--model", metavar="MODEL", help="writes its text on this CPU, at int8")
    add_prompt_arguments(group)


def run(args: argparse.Namespace) -> int:
    measured = read_measurements(args.record) if args.record else {}
    lacking = {} if args.model_name_or_path else {"lookup": "--model"}
    lacking |= {} if measured.get("record") else dict.fromkeys(_RECORDED, "a --record that holds an assistant's ranks")
    cases = args.cases or [case for case in _USUAL if case not in lacking]
    for case in cases:
        require(case not in lacking, f"The case {case} needs {lacking.get(case)}.")
    text = args.model_name_or_path or args.prompt_file or args.column_name or args.per_category or args.prompt_encoding
    require("lookup" in cases or not text, "A model and its prompts serve only the case lookup. Add it, with --model.")
    require(all(0 <= factor <= 100 for factor in args.assumed), "--assumed takes factors from 0 to 100.")
    prompts = read_cases(args.prompt_file, args.column_name, args.per_category, args.prompt_encoding) if text else []
    baseline = any(importlib.metadata.distributions(name="optimum-habana"))
    require(
        baseline and (_CHECKOUT / "tests/gaudi/projection").is_dir(),
        "A projection runs in a checkout of gaudi_spec, beside optimum-habana. There, run "
        "`scripts/setup.sh .venv-gaudi -r requirements.txt -r tests/requirements-gaudi.txt`, and then "
        "`.venv-gaudi/bin/python -m gaudi_spec bench gaudi`.",
    )
    job = {"cases": cases, "measured": measured, "assumed": args.assumed, "scaled": args.prices}
    job |= {"model": args.model_name_or_path, "texts": [case.prompt for case in prompts]}
    start = f"import sys; sys.path.insert(0, {str(_CHECKOUT)!r}); import tests.gaudi.projection.main as m; m.main()"
    return subprocess.run([sys.executable, "-c", start], input=json.dumps(job).encode(), check=False).returncode
