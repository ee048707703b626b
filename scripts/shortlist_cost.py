"""How much acceptance a drafter loses by scoring a shortlist and not its whole vocabulary, in three languages.

python scripts/shortlist_cost.py [--model NAME] [--assistant_model NAME] [--tokens N]

The assistant stands in for a trained drafter, and guesses each token of the target's greedy answers. The list's common
part is cut to the share that it has of Qwen3's and of Qwen3.5's vocabulary.
"""

import argparse
from collections import Counter
from collections.abc import Iterator

import numpy as np

import gaudi_spec
from gaudi_spec.bench.workload import BUILT_IN
from gaudi_spec.models.trained.shortlist import COMMON, shortlist
from gaudi_spec.runners.base import MAX_DRAFTS, Runner, Window

VOCABULARIES = {"Qwen3": 151_936, "Qwen3.5": 248_320}
PROMPTS = {
    "English": [case.prompt for case in BUILT_IN if case.category in ("code", "math", "question", "writing")],
    "French": [
        "Explique en français pourquoi la mer est salée.",
        "Écris en français le début d'une histoire sur un gardien de phare.",
        "Donne en français la recette d'une soupe à l'oignon.",
        "Décris en français la ville de Lyon à un touriste.",
    ],
    "Chinese": ["请用中文解释海水为什么是咸的。", "请用中文写一个关于灯塔看守人的故事。", "请用中文介绍北京。"],
}


def predictions(runner: Runner, ids: list[int]) -> Iterator[np.ndarray]:
    """The logits after each token."""
    runner.last_user = None  # this overwrites the cache
    for start in range(0, len(ids), MAX_DRAFTS + 1):
        tokens = ids[start : start + MAX_DRAFTS + 1]
        yield from runner.step([Window(0, start, tokens, len(tokens))]).numpy()


def count(runner: Runner, prompt: list[int], answer: list[int]) -> Counter[str]:
    ids, counts = np.array(prompt + answer), Counter[str]()
    for end, logits in enumerate(predictions(runner, ids[:-1].tolist()), 1):
        if end < len(prompt):
            continue
        counts.update({"tokens": 1, "whole": int(logits.argmax() == ids[end])})
        for name, size in VOCABULARIES.items():
            common = len(logits) * COMMON // size
            listed = shortlist(ids[:end], len(logits), common)
            listed = np.arange(len(logits)) if listed is None else listed
            counts[f"{name} list"] += int(listed[logits[listed].argmax()] == ids[end])
            counts[f"{name} fixed"] += int(logits[:common].argmax() == ids[end])
            counts[f"{name} rows"] += len(listed)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--assistant_model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    engine = gaudi_spec.load(options.model, options.assistant_model, quantize="int8", threads=options.threads)
    assert engine.assistant
    for language, prompts in PROMPTS.items():
        answers = engine.generate(prompts, chat=True, max_new_tokens=options.tokens, batch_size=len(prompts))
        counts = sum(
            (count(engine.assistant, [*one.request.prompt_ids], one.token_ids) for one in answers), Counter[str]()
        )
        share = {name: number / counts["tokens"] for name, number in counts.items()}
        print(f"{language}, {counts['tokens']} tokens: {share['whole']:.1%} accepted with the whole vocabulary")
        for name in VOCABULARIES:
            print(
                f"  at {name}'s share: {share[f'{name} list']:.1%} with the shortlist, which scores "
                f"{share[f'{name} rows'] / engine.assistant.vocab_size:.0%} of the rows; "
                f"{share[f'{name} fixed']:.1%} with its common part alone"
            )


if __name__ == "__main__":
    main()
