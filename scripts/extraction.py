"""Measures constrained decoding: made-up orders are extracted into a schema, with and without drafts.

    python scripts/extraction.py --model MODEL --assistant_model MODEL [further flags of `gaudi-spec bench`]

It ends with the time spent on masks, the drafts' included, for each token committed.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from gaudi_spec import cli
from gaudi_spec.decoding.constraint import Constraint
from gaudi_spec.decoding.sampling import host_sampler

_TEXT, _NUMBER = {"type": "string", "maxLength": 60}, {"type": "integer", "minimum": 0}
_FIELDS = {
    "customer_name": _TEXT,
    "city": _TEXT,
    "product": _TEXT,
    "quantity": _NUMBER,
    "unit_price_euros": _NUMBER,
    "delivery_date": {"type": "string", "format": "date"},
    "payment_method": {"enum": ["card", "cash", "bank transfer"]},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_WORDS = {
    "name": ["Customer Alder", "Birch Trading", "Cedar Workshop", "Elm Street Cafe", "Hazel Books", "Rowan Clinic"],
    "city": ["Lisbon", "Tampere", "Graz", "Leiden", "Porto", "Ghent", "Aarhus"],
    "product": ["oak desks", "wool blankets", "steel kettles", "desk lamps", "ceramic bowls", "garden chairs"],
    "method": ["card", "cash", "bank transfer"],
    "month": ["March", "June", "September", "November"],
}
_LETTERS = [
    "{name} in {city} has ordered {count} {product} at {price} euros each, to arrive on {day} {month} 2027. "
    "They pay by {method}.",
    "Please send {count} {product} to {city} by {month} {day}, 2027. We agreed on {price} euros apiece, by {method}. "
    "Regards, {name}",
    "Call from {name} ({city}): wants {product}, {count} of them, {price} euros each. Payment: {method}. "
    "Due {day} {month} 2027.",
]


def prompts(count: int) -> list[str]:
    draw, texts = random.Random(0), []
    for _ in range(count):
        words = {name: draw.choice(choices) for name, choices in _WORDS.items()}
        numbers = {"count": draw.randint(2, 90), "price": draw.randint(5, 400), "day": draw.randint(1, 28)}
        texts.append(f"Extract the order as JSON. {draw.choice(_LETTERS).format(**words, **numbers)}")
    return texts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--records", type=int, default=16, help="default: %(default)s")
    args, flags = parser.parse_known_args()
    spent = {"seconds": 0.0, "tokens": 0}
    commit, shape = Constraint.commit, host_sampler.shape

    def timed_commit(constraint: Constraint, token: int) -> str | None:
        began = time.perf_counter()
        failure = commit(constraint, token)
        spent["seconds"] += time.perf_counter() - began
        spent["tokens"] += 1
        return failure

    def timed_shape(*arguments: object) -> None:
        began = time.perf_counter()
        shape(*arguments)
        spent["seconds"] += time.perf_counter() - began

    Constraint.commit, host_sampler.shape = timed_commit, timed_shape
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "orders.txt")
        file.write_text("\n".join(prompts(args.records)))
        code = cli.main(["bench", "--prompt_file", str(file), "--json_schema", json.dumps(SCHEMA), *flags])
    if spent["tokens"]:
        print(f"Computing and applying masks takes {1000 * spent['seconds'] / spent['tokens']:.2f} ms a token.")
    return code


if __name__ == "__main__":
    sys.exit(main())
