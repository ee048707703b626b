"""The same answer on the real kernels, for every family and drafter, with rows that come, go and share prefixes.

`--same_answer_tokens N` runs it until N tokens have been compared, and the summary says what they covered.
"""

import random
from collections import Counter
from dataclasses import replace
from functools import cache, partial

import transformers

import gaudi_spec
from gaudi_spec import Settings
from gaudi_spec.chat.options import ChatOptions
from gaudi_spec.engine.engine import Engine
from gaudi_spec.engine.prompts import PromptEncoder
from tests.support import drafters
from tests.support.chats import FAMILIES as CHATS
from tests.support.chats import tool
from tests.support.families import NEW_FAMILIES, new_checkpoint, new_model
from tests.support.gguf_files import Kind, gguf_file
from tests.support.random_drafters import random_drafter
from tests.support.sessions import Arrival, assert_as_alone, come_and_go
from tests.support.tiny import CORPUS, VOCAB_SIZE, tiny_checkpoint, tiny_model, tiny_tokenizer

CONTEXT = 768  # enough for sliding layers to keep a ring, and not the whole text
FAMILIES = ("llama", "gpt2", *NEW_FAMILIES)
OTHER_DRAFTERS = ("self", "lookup", "eagle3", "dflash", "another tokenizer", "dspark", "hybrid", "dflash2")
PAIRS = [
    *((family, "sibling") for family in FAMILIES),
    *zip(FAMILIES, OTHER_DRAFTERS * 2, strict=False),
    ("qwen3_5", "mtp"),
    ("qwen3_5_moe", "mtp"),
    ("gemma4-e2b", "gemma4"),
    ("gemma4-dense", "gemma4"),
]
PRECISIONS = ("int8", "int4", "none")
CASES = [(*pair, precision) for pair in PAIRS for precision in PRECISIONS]
GGUF_TYPES = {"llama": "Q4_0", "mixtral": "Q4_1", "qwen3_5": "Q4_1", "gpt_oss": "MXFP4"}  # each kind of four bits
CASES += [(family, "sibling", kind) for family, kind in GGUF_TYPES.items()]
USUAL_CASES = CASES[::11]  # without the option

PARTS = [[*range(1, 41), 0], [*range(1, 21)], [2, 3, 0], [9], [*range(100, 164)]]  # the last is exactly a chunk
RECORD = {
    "type": "object",
    "properties": {"the quick fox": {"enum": ["jumps", "checks"]}, "tokens": {"type": "string", "maxLength": 9}},
    "required": ["the quick fox", "tokens"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    {"json_schema": {"type": "array", "items": RECORD, "minItems": 2}},
    {"regex": r"(the (fox|dog) [a-f]{1,4}, ){5,}\d+"},
    {"choices": ["the quick brown fox", "the quick brown dog", "🙂 at all"]},
    {"grammar": 'start: item item+\nitem: "(" (/[a-c]+/ | item) ") and the target "'},
]
TOOLS = ChatOptions([tool("f", x={"enum": ["the fox", 1]}), tool("g", y={"type": "boolean"})], "required")


def pytest_generate_tests(metafunc):
    cases = CASES if metafunc.config.getoption("same_answer_tokens") else USUAL_CASES
    metafunc.parametrize(("family", "drafter", "precision"), cases)


def test_every_row_has_the_bits_of_its_prompt_decoded_alone_and_plainly(
    family, drafter, precision, tmp_path, pytestconfig, record_property
):
    in_gguf = precision not in PRECISIONS
    target, assistant = _save_gguf(tmp_path, family) if in_gguf else _save_pair(tmp_path, family, drafter)
    options = {"runner": "native", "quantize": "none" if in_gguf else precision, "threads": 1}
    loaded, reference = gaudi_spec.load(target, assistant, **options), gaudi_spec.load(target, **options)
    engine = _with_cheap_drafts(loaded, assistant if drafter == "another tokenizer" else None)
    dice, counts = random.Random(f"{family} {drafter} {precision}"), Counter()
    encoder = PromptEncoder(_tokenizer(), engine.prompts.max_context, (0,), VOCAB_SIZE)
    wanted = max(pytestconfig.getoption("same_answer_tokens") / len(CASES), 400)
    while counts["compared"] < wanted * (5 if counts["from target"] == counts["compared"] else 1):
        arrivals = _arrivals(dice, encoder)
        tokens = come_and_go(engine, arrivals, dice.choice([1, 2, 3, 4, 8]), encoder.max_context)
        assert_as_alone(reference, tokens)
        for request, got in tokens.items():
            counts.update(label for token in got for label in _labels(request, token))
    assert counts["from target"] < counts["compared"]
    assert counts["of rows with rejected drafts"] or (drafter, precision) == ("self", "int4")  # the same weights
    counts |= dict.fromkeys((f"with {drafter}", f"at precision {precision}"), counts["compared"])
    record_property("tokens", dict(counts))


def _save_pair(folder, family, drafter):
    def save(name, family, noise=0.0, **changes):
        maker = new_checkpoint if family in NEW_FAMILIES else tiny_checkpoint
        return maker(folder / name, family, noise=noise, max_position_embeddings=CONTEXT, **changes)

    if drafter in ("mtp", "gemma4"):
        return getattr(drafters, drafter)(folder, family)[:2]
    target = save("target", family)
    makers = {
        "sibling": lambda: save("assistant", family, 0.03),
        "hybrid": lambda: save("assistant", "qwen3_5"),
        "another tokenizer": lambda: save("assistant", "llama", tokenizer=tiny_tokenizer(CORPUS[::-1])),
        "self": lambda: "self",
        "lookup": lambda: None,
    }
    if drafter in makers:
        return target, makers[drafter]()
    return target, random_drafter(folder / "assistant", drafter, transformers.AutoConfig.from_pretrained(target))


def _save_gguf(folder, family):
    make = partial(new_model if family in NEW_FAMILIES else tiny_model, family, max_position_embeddings=CONTEXT)
    target = gguf_file(folder / "target.gguf", make(), Kind[GGUF_TYPES[family]])
    return target, gguf_file(folder / "assistant.gguf", make(), Kind.Q8_0)


def _with_cheap_drafts(loaded, other_tokenizer):
    """On a clock by which the target is dear, so that the planner grows trees, and repeats its choices."""
    now = 0.0

    def clock():
        nonlocal now
        now += 0.001
        return now

    def timed(step, seconds, windows):
        nonlocal now
        now += seconds * max(1, sum(len(window.tokens) for window in windows) / 8)
        return step(windows)

    for runner, seconds in ((loaded.target, 1), (loaded.assistant, 0.15)):
        if runner:
            runner.step = partial(timed, runner.step, seconds)
    tokenizer = other_tokenizer and transformers.AutoTokenizer.from_pretrained(other_tokenizer)
    return Engine(loaded.target, loaded.prompts, loaded.assistant, tokenizer, clock=clock, lookup=True)


@cache
def _tokenizer():
    """One for all cases, since a constraint is compiled once for each."""
    return tiny_tokenizer(chat_template=CHATS["hermes"].template)


def _arrivals(dice, encoder):
    requests = []
    for _ in range(dice.randint(3, 10)):
        if requests and dice.random() < 0.15:  # again, or as another sample: past answers then have it right
            earlier = dice.choice(requests)
            requests.append(replace(earlier, sample=dice.randint(0, 1)))
        elif encoder.max_context == CONTEXT and dice.random() < 0.04:
            requests.append(encoder.request("Hi", Settings(**_settings(dice)), chat=TOOLS))
        else:
            ids = [token for part in dice.choices(PARTS, k=dice.choice([1, 1, 2, 3, 9])) for token in part]
            ids = ids[: encoder.max_context - 30] + dice.choices(range(VOCAB_SIZE), k=dice.randint(0, 4))
            requests.append(encoder.request(ids, Settings(**_settings(dice), **_ending(dice))))
    cancels = [None] * 12 + [0, 1, 2]
    return [Arrival(request, dice.choice([0, 0, 1, 2, 5, 20]), dice.choice(cancels)) for request in requests]


def _settings(dice):
    sampled = {"do_sample": True, "temperature": dice.choice([0.7, 1, 5]), "seed": dice.randrange(1 << 32)}
    cut = dice.choice([{}, {}, {"top_p": 0.9}, {"top_k": 20, "min_p": 0.05}])
    few = {"logit_bias": dict.fromkeys(dice.sample(range(1, VOCAB_SIZE), 3), 30)}  # even a random drafter is then right
    shaping = [few, {"frequency_penalty": 0.7, "presence_penalty": 0.3}, {"repetition_penalty": 1.3}, {}, {}, {}]
    return {
        **dice.choice([{}, sampled | cut]),
        **dice.choice(shaping),
        "max_new_tokens": dice.choice([1, 12, 30, 100, 200]),
        "num_assistant_tokens": dice.choice([*[None] * 10, *[1, 2, 3] * 3, 0, 4, 7, 15]),
        "tree_size": dice.choice([None, None, 3, 9, 31]),
        "prompt_lookup": dice.choice([None, None, False]),
        "past_answers": dice.choice([None, True, False]),
        "logprobs": dice.choice([None, None, 0, 2]),
        "prompt_logprobs": dice.random() < 0.03,
    }


def _ending(dice):
    stops = {"stop": dice.sample(["e", "th", " a", "("], 2), "eos_token_ids": dice.sample(range(VOCAB_SIZE), 6)}
    return dice.choice([{"ignore_eos": True}, {"ignore_eos": True}, stops, dice.choice(CONSTRAINTS)])


def _labels(request, token):
    answer = token.completion
    kinds = {
        "compared": True,
        "greedy" if request.settings.greedy else "sampled": True,
        f"from {token.origin}": True,
        "under a constraint": request.matcher is not None,
        "with log-probabilities": token.logprob is not None,
        "of rows with rejected drafts": answer.accepted < answer.drafted,
        "of rows with a reused prefix": answer.cached_tokens,
        "of rows that were cancelled": not answer.finish_reason,
    }
    return [label for label, holds in kinds.items() if holds]
