"""The process behind `gaudi-spec bench gaudi`, which has checked the job that it writes to the standard input."""

import json
import logging
import sys
import tempfile
from pathlib import Path

from gaudi_spec.errors import GaudiSpecError
from tests.gaudi.rig import insert_card


def main():
    job = json.load(sys.stdin)
    insert_card()
    import habana_frameworks.torch  # noqa: F401
    import torch
    from habana_frameworks.clock import prices

    from gaudi_spec.gaudi.classes import adapt_transformers
    from tests.gaudi.projection.cases import Projection
    from tests.gaudi.refit import refit

    fitted = refit(job["measured"]["timings"]) if "timings" in job["measured"] else {}
    if fitted:
        print("Refitted:", ", ".join(f"{name} {value:.3g}" for name, value in fitted.items()))
    usual = vars(prices) | fitted
    torch.set_num_threads(1)  # the clock counts this thread's time
    logging.disable(logging.INFO)
    adapt_transformers()
    with tempfile.TemporaryDirectory() as folder:
        for factor in job["assumed"]:
            vars(prices).update(usual | {name: factor * usual[name] for name in job["scaled"]})
            print(f"Projected, not measured, with the assumed prices times {factor:g}:")
            projection = Projection(Path(folder), job["measured"].get("record"), job["model"], job["texts"])
            try:
                for case in job["cases"]:
                    for line in projection.lines(case):
                        print(f"{case:14}{line}", flush=True)
            except GaudiSpecError as error:
                sys.exit(str(error))
