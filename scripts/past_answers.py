"""Measures what past answers gain on the second half of many similar prompts, the made-up orders of extraction.py.

    python scripts/past_answers.py --model MODEL [--assistant_model MODEL] --quantize int8

The first half is answered in batches, off the clock. On each later prompt, two engines take turns that differ only in
whether they use past answers. Both have lookup, and the assistant if there is one.
"""

import argparse

from extraction import SCHEMA, prompts

import gaudi_spec
from gaudi_spec.bench.race import engine_contender, race
from gaudi_spec.bench.timing import total
from gaudi_spec.engine.engine import Engine
from gaudi_spec.options import PRECISIONS

BATCH = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--assistant_model", help="one with the target's tokenizer")
    parser.add_argument("--quantize", choices=PRECISIONS, default="none")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--records", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--timed", type=int, help="stop after this many prompts of the second half")
    parser.add_argument("--schema", action="store_true", help="constrain the answers, which drafts their keys anyway")
    args = parser.parse_args()
    settings = gaudi_spec.Settings(max_new_tokens=128, prompt_lookup=True, json_schema=SCHEMA if args.schema else None)
    texts, half = prompts(args.records), args.records // 2

    with gaudi_spec.load(args.model, args.assistant_model, quantize=args.quantize, threads=args.threads) as engine:
        engine.generate(texts[:half], settings, chat=True, batch_size=BATCH, num_assistant_tokens=0)
        without = Engine(engine.target, engine.prompts, engine.assistant)
        without.recycled.start = engine.recycled.start
        contenders = [  # each empties the caches that the other has used
            engine_contender("Without past answers", without, lambda: None, past_answers=False),
            engine_contender("With past answers", engine, lambda: None),
        ]
        encoded = [engine.prompts.encode(text, chat=True) for text in texts[half:][: args.timed]]
        races = [race(contenders, [engine.prompts.request(ids, settings)]) for ids in encoded]

    before, after = runs = [total([one[contender.name] for one in races]) for contender in contenders]
    for contender, run in zip(contenders, runs, strict=True):
        print(f"{contender.name}: {run.decoding_speed:.1f} tokens/s, {run.statistics.tokens_per_round:.2f} a round")
    same = "identical" if before.token_ids == after.token_ids else "DIFFERENT"
    print(f"{after.decoding_speed / before.decoding_speed:.2f}x on {len(races)} prompts, with {same} text")


if __name__ == "__main__":
    main()
