"""What is projected: our speed over optimum-habana's `generate`, the start's length, and the clock's own error."""

import math
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

from habana_frameworks import meter
from habana_frameworks.clock import clock, prices

import gaudi_spec
from gaudi_spec.gaudi.compiling import is_drafting
from gaudi_spec.gaudi.launch import GraphLauncher
from gaudi_spec.loading import starting_table
from gaudi_spec.loading.candidates import Demand
from gaudi_spec.loading.prepare import prepare
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.shapes import CardShapes
from tests.gaudi.pricing import ASSISTANT, CYCLE, SIZES, Pricing, prompts, save_model, steady_record, upstream_speed
from tests.gaudi.projection.drafter_pricing import DrafterPricing
from tests.gaudi.projection.host_time import host_times
from tests.gaudi.projection.real_text import follow_real_model

# Tokens a second in optimum-habana's CI on Gaudi 2: bf16, 100 new tokens.
PUBLISHED = [
    ("Llama-3-8B", 1, 129),
    ("CodeLlama-34B", 1, 32.6),
    ("Llama-2-7B", 1, 141),
    ("Mistral-7B", 1, 135),
    ("Llama-2-7B", 512, 12808),
    ("Llama-2-70B", 1, 64),
]
CACHES = [(1, 128), (8, 4096)]  # the README's command, and a server
PROMPT_TOKENS, NEW_TOKENS = 128, 250
TOP_P = 0.999  # any costs the same, and a sampled record has had its own cut
TARGET = "Llama-3-8B"


class Case(NamedTuple):
    target: str = TARGET
    batch: int = 1
    acceptance: float | None = None  # at every depth, in the place of the record
    kind: str | None = None  # of a trained drafter


# The trained drafters' acceptances give their published tokens a round in chat. PARD has none, and takes DFlash's.
CASES = {
    "8b": Case(),
    "70b": Case("Llama-3-70B"),
    "batch": Case(batch=32),
    "useless": Case(acceptance=0),
    "useless-batch": Case(batch=32, acceptance=0),
    "dflash": Case(acceptance=0.77, kind="dflash"),
    "dflash-batch": Case(batch=32, acceptance=0.77, kind="dflash"),
    "pard": Case(acceptance=0.77, kind="pard"),
    "eagle3": Case(acceptance=0.59, kind="eagle3"),
}


class Projection:
    """At the prices of the moment. `model` writes the text of the case without an assistant, after these `texts`."""

    def __init__(self, folder, record, model, texts):
        self._folder, self._record, self._model, self._texts = folder, record, model, texts
        self._upstream = {}

    def lines(self, name):
        others = {"lookup": self._lookup, "warm-up": self._warm_up, "clock": self._clock, "host": self._host}
        # A capture takes no simulated time, so only the start's own case needs them all beforehand.
        with nullcontext() if name == "warm-up" else mock.patch.object(CardShapes, "to_warm_up", lambda _: []):
            yield from [self._assisted(CASES[name])] if name in CASES else others[name]()

    def _assisted(self, case):
        """Paced, with prefill, after a first answer. At batch 1, the answers go once round the models' cycle."""
        record = self._record if case.acceptance is None else steady_record(case.acceptance)
        top_p = TOP_P if record["sampled"] else None
        theirs = self._upstream_speed(case.target, case.batch, PROMPT_TOKENS, NEW_TOKENS, top_p)
        settings = {"batch_size": case.batch, "max_new_tokens": NEW_TOKENS, "ignore_eos": True, "prompt_lookup": False}
        settings |= {"do_sample": True, "top_p": top_p, "top_k": 0, "seed": 0} if top_p else {"do_sample": False}
        shifts = range(0, len(CYCLE) - NEW_TOKENS, NEW_TOKENS) if case.batch == 1 else [0]
        assistant = save_model(self._folder / ASSISTANT, ASSISTANT)
        with (DrafterPricing() if case.kind else Pricing()).applied() as pricing:
            pricing.follow(record)
            with pricing.drafting(case.kind, assistant) if case.kind else nullcontext(assistant) as drafter:
                engine = self._load(case.target, drafter)
                engine.generate(prompts(case.batch, PROMPT_TOKENS, 5), **settings)
                jobs = (engine.generate(prompts(case.batch, PROMPT_TOKENS, at), **settings) for at in shifts)
                return _line(_timed(jobs), lambda _: theirs)

    def _lookup(self):
        """As with `--prompt_lookup`. optimum-habana gets answers and prompts of the mean lengths."""
        options = LoadOptions(device="cpu", runner="native", quantize="int8")
        # A card fills the starting table well within its time, so this CPU is given as long as it needs.
        with mock.patch.multiple(starting_table, _SECONDS=math.inf, cache_dir=lambda: self._folder):
            real = prepare(self._model, None, options, Demand(lookup=True)).load()
        vocabulary, chat = real.target.vocab_size, bool(real.tokenizer.chat_template)
        texts = [list(real.prompts.encode(text, chat=chat)) for text in self._texts]
        settings = gaudi_spec.Settings(128, prompt_lookup=True, eos_token_ids=real.prompts.eos_token_ids)
        with Pricing(vocabulary).applied():
            engine = self._load(TARGET, None, vocabulary)
            follow_real_model(engine.target, real.target)
            engine.recycled.start = real.recycled.start
            engine.reserve(1, max(map(len, texts)) + settings.max_new_tokens)
            jobs = list(_timed(engine.generate([text], settings) for text in texts))

        def theirs(tokens):
            return self._upstream_speed(TARGET, 1, sum(map(len, texts)) // len(texts), tokens // len(texts), None)

        yield _line(jobs, theirs)

    def _warm_up(self):
        """Prices the graphs of loading and warming up in lazy mode. torch.compile meets the same shapes."""
        captured, capture = [], GraphLauncher._capture

        def noting(launcher, function, *arguments):
            captured.append((launcher.assistant, arguments[0]) if function is launcher.step else None)
            return capture(launcher, function, *arguments)

        for rows, capacity in CACHES:
            captured.clear()
            with mock.patch.object(GraphLauncher, "_capture", noting):
                self._load(TARGET, save_model(self._folder / ASSISTANT, ASSISTANT)).reserve(rows, capacity)
            steps, others = list(filter(None, captured)), captured.count(None)
            graphs = len(steps) + prices.small_graph * others
            # To check them, an assistant's steps also run without graphs, in other recipes, as do three full passes.
            ungraphed = 3 + sum(assistant for assistant, _ in steps)
            whole = sum(assistant and is_drafting(shape) for assistant, shape in steps)
            lazy = graphs * (prices.recipes + prices.capture) + ungraphed * prices.recipes
            compiled = (graphs + whole * (SIZES[ASSISTANT].layers - 1)) * prices.tracing
            yield (
                f"{rows} x {capacity}: {len(steps)} steps and {others} other graphs take {lazy:.0f} s in HPU graphs, "
                f"{compiled:.0f} s with torch.compile, {graphs * prices.tracing:.0f} s with --regional_compile"
            )

    def _clock(self):
        for name, batch, published in PUBLISHED:
            speed = self._upstream_speed(name, batch, 7, 100, None)
            yield f"{name} at batch {batch}: {speed:.1f} tokens/s against {published:g}, {speed / published - 1:+.0%}"

    def _host(self):
        with Pricing().applied() as pricing:
            pricing.follow(steady_record(0.8))
            yield from host_times(self._load(TARGET, save_model(self._folder / ASSISTANT, ASSISTANT)))

    def _upstream_speed(self, *job):
        if job not in self._upstream:
            with Pricing().applied():
                self._upstream[job] = upstream_speed(self._folder, *job)
        return self._upstream[job]

    def _load(self, name, assistant, *vocabulary):
        target = save_model(self._folder / name, name, *vocabulary)
        engine = gaudi_spec.load(target, assistant, gaudi=gaudi_spec.GaudiOptions(use_hpu_graphs=True))
        for runner, size in ((engine.target, SIZES[name]), (engine.assistant, SIZES[ASSISTANT]))[: 1 + bool(assistant)]:
            runner.weight_bytes = size.bytes_a_card
        for method in ("launch", "_keep") if SIZES[name].cards > 1 else ():  # one process stands for all the ranks
            setattr(engine.target, method, _announced(getattr(engine.target, method)))
        return gaudi_spec.Engine(engine.target, engine.prompts, engine.assistant, engine.tokenizer, clock=clock.now)


def _announced(method):
    return lambda *arguments: clock.spend(prices.message) or method(*arguments)


def _counts():
    return meter.counts + Counter(seconds=clock.now(), card=clock.card_busy, python=clock.python)


def _timed(jobs):
    """What each batch of answers has taken."""
    before = _counts()
    for answers in jobs:
        tokens, rounds = sum(len(one.token_ids) for one in answers), sum(one.rounds for one in answers)
        spent, before = _counts() - before, _counts()
        yield spent + Counter(tokens=tokens, row_rounds=rounds, rounds=max(one.rounds for one in answers))


def _line(spent, theirs):
    total = sum(spent, Counter())
    ours, upstream = total["tokens"] / total["seconds"], theirs(total["tokens"])
    whole, card, python = (1e3 * total[key] / total["rounds"] for key in ("seconds", "card", "python"))
    return (
        f"{ours / upstream:.2f}x: {ours:.0f} tokens/s over {upstream:.0f}. A round has "
        f"{total['tokens'] / total['row_rounds']:.2f} tokens a row, in {whole:.1f} ms: "
        f"the card is busy for {card:.1f}, and Python for {python:.1f}"
    )
