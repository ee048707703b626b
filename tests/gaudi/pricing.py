"""Tiny models that are charged for as real ones, on the stand-in's simulated clock.

Each has one layer, which stands for all of the real model's, and its next token depends on the last one alone. So an
assistant's logits can follow a real pair's record. docs/gaudi-round.md gives the source of each figure.
"""

import contextlib
import functools
import random
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from habana_frameworks import card, meter
from habana_frameworks.clock import clock, prices
from habana_frameworks.graph import Recording
from habana_frameworks.torch import hpu
from torch.nn.modules import module as hooks
from torch.utils._python_dispatch import _disable_current_modes

from gaudi_spec.bench.ranks import CHOICES
from gaudi_spec.card import graphs
from gaudi_spec.gaudi import cheaper
from gaudi_spec.runners.torch.cache import SlotCache
from tests.support.tiny import tiny_tokenizer

VOCABULARY = 2003  # a prime, so that no other dimension is taken for it
ASSISTANT = "Llama-3.2-1B"
LAUNCHES_A_SHARDED_LAYER = 5
PAGING = 12  # the operations that attention over pages has beyond that over whole rows


class Size(NamedTuple):
    layers: int
    hidden: int
    feed_forward: int
    keys: int  # the width of a token's keys in one layer
    vocabulary: int
    cards: int = 1

    @property
    def layer_weights(self):
        return self.hidden * (2 * self.hidden + 2 * self.keys + 3 * self.feed_forward) / self.cards

    @property
    def bytes_a_card(self):
        return 2 * (self.layers * self.layer_weights + self.hidden * self.vocabulary)


SIZES = {
    ASSISTANT: Size(16, 2048, 8192, 512, 128256),
    "Llama-2-7B": Size(32, 4096, 11008, 4096, 32000),
    "Mistral-7B": Size(32, 4096, 14336, 1024, 32000),
    "Llama-3-8B": Size(32, 4096, 14336, 1024, 128256),
    "CodeLlama-34B": Size(48, 8192, 22016, 1024, 32000),
    "Llama-2-70B": Size(80, 8192, 28672, 1024, 32000, cards=8),
    "Llama-3-70B": Size(80, 8192, 28672, 1024, 128256, cards=8),
}
CYCLE = random.Random(0).sample(range(1, VOCABULARY), VOCABULARY - 1)  # every text is a stretch of this


def save_model(folder, name, vocabulary=VOCABULARY):
    """It continues `CYCLE`."""
    shape = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        num_hidden_layers=1,
        max_position_embeddings=8192,
        eos_token_id=0,
        stands_for=name,
        **shape,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    table = torch.nn.functional.normalize(torch.randn(vocabulary, 64, generator=torch.Generator().manual_seed(0)))
    following = CYCLE[1:] + CYCLE[:1]
    model.model.embed_tokens.weight.copy_(table)
    model.lm_head.weight.zero_().index_add_(0, torch.tensor(following), 6 * table[CYCLE])
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def steady_record(acceptance):
    """Of a drafter that is always sure, and right at this share of the places."""
    ranks = [0 if at < acceptance * len(CYCLE) else CHOICES for at in range(len(CYCLE))]
    random.Random(1).shuffle(ranks)
    return {"sampled": False, "ranks": ranks, "shares": [[0.99]] * len(ranks)}


def scripted_logits(record):
    """[right token, vocabulary]: the record's shares, with that token at its rank and random ones at the others.

    A long record is thinned in stretches of 16 places, so that hits and misses still come in runs.
    """
    draw, length = random.Random(2), len(record["ranks"])
    table = torch.full((VOCABULARY, VOCABULARY), 1e-12)
    for at, right in enumerate(CYCLE):
        place = (int(at // 16 * 16 * max(length / len(CYCLE), 1)) + at % 16) % length
        rank, shares = record["ranks"][place], torch.tensor(record["shares"][place])
        shares = (shares * 0.999 ** torch.arange(len(shares))).clamp(min=1e-9)  # rounding has made ties
        tokens = [token for token in draw.sample(CYCLE, CHOICES + 1) if token != right]
        tokens.insert(rank, right)
        table[right] = ((1 - shares.sum()) / VOCABULARY).clamp(1e-12, shares[-1] / 2)
        table[right, right] = 1e-12
        table[right, tokens[: len(shares)]] = shares
    return table.log()


def prompts(count, length, shift=0):
    starts = [(shift + 61 * row) % len(CYCLE) for row in range(count)]
    return [(CYCLE + CYCLE)[start : start + length] for start in starts]


def upstream_speed(folder, name, batch, prompt_tokens, new_tokens, top_p=None):
    """Tokens a second of optimum-habana's `generate`, with the flags of its published figures."""
    from optimum.habana.transformers.generation import GaudiGenerationConfig

    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(folder / name, name))
    model = hpu.wrap_in_hpu_graph(model.to("hpu"))
    model.generation_config = GaudiGenerationConfig(
        use_cache=True, static_shapes=True, bucket_size=-1, reuse_cache=True, trim_logits=True, attn_softmax_bf16=True,
        max_new_tokens=new_tokens, pad_token_id=0, eos_token_id=0,
        **({"do_sample": True, "top_p": top_p, "top_k": 0} if top_p else {}),
    )  # fmt: skip
    for _ in ("capture", "time"):
        began, ids = clock.now(), torch.tensor(prompts(batch, prompt_tokens)).to("hpu")
        model.generate(ids, attention_mask=torch.ones_like(ids), lazy_mode=True, hpu_graphs=True, ignore_eos=True).cpu()
    return batch * new_tokens / (clock.now() - began)


@contextlib.contextmanager
def prepaid():
    before, meter.state.prepaid = meter.state.prepaid, True
    try:
        yield
    finally:
        meter.state.prepaid = before


def product(weights, positions, bandwidth=None):
    times = 2 * weights / (bandwidth or prices.bandwidth), 2 * weights * positions / prices.flops
    return max(times) + prices.unhidden * min(times)


def fp8_product(weights, positions, bandwidth):
    """Half the bytes at twice the arithmetic's rate, after a cast of the input."""
    return product(weights / 2, positions, bandwidth) + prices.node


@functools.cache
def _real_seconds(function, shape, *arguments):
    """What it takes on a tensor of this shape, aside from the capture that is under way."""
    with _disable_current_modes(), mock.patch.object(meter, "state", type(meter.state)()):
        meter.state.recipe, recording = meter.Recipe(), Recording()
        recording.record(function, card.place(torch.zeros(shape)), *arguments)
    return sum(recipe.seconds for recipe in recording.recipes)


class Pricing:
    """Hooks on every module. They run when a graph is captured, and its recipes keep the price."""

    def __init__(self, vocabulary=VOCABULARY):
        self.size = self._target = self._script = None
        self._vocabulary = vocabulary

    def follow(self, record):
        """From the next capture on, the assistant's logits are this record's."""
        self._script = scripted_logits(record).to("hpu")

    @contextlib.contextmanager
    def applied(self):
        with (
            hooks.register_module_forward_pre_hook(self._before),
            hooks.register_module_forward_hook(self._after),
            mock.patch.object(cheaper, "LEAST_FP8", 0),  # the real assistant's products are past it
            mock.patch.object(graphs, "best", functools.partial(self._at_real_size, graphs.best)),
            mock.patch.object(graphs, "maxima", functools.partial(self._at_real_size, graphs.maxima)),
            mock.patch.object(SlotCache, "move", lambda *given, move=SlotCache.move: self._move(move, *given)),
            mock.patch.object(graphs, "exponentials", functools.partial(self._no_noise, graphs.exponentials)),
            mock.patch("gaudi_spec.engine.engine.warm_up_sampler"),  # its check would miss the noise
        ):
            yield self
        meter.stretch.clear()

    def _at_real_size(self, function, scores, *arguments):
        """Its shapes are not in proportion to the vocabulary, so it is priced at the real one."""
        with clock:
            meter.charge(_real_seconds(function, (len(scores), meter.stretch[self._vocabulary]), *arguments))
        with prepaid():
            return function(scores, *arguments)

    def _no_noise(self, exponentials, *arguments):
        """It is paid for and left out, since a sampled record has the noise in its shares."""
        draws = exponentials(*arguments)
        with prepaid():
            return draws * 0 + 1

    def _before(self, module, arguments):
        if type(module).__name__.endswith("DecoderLayer"):
            self.size = SIZES[module.self_attn.config.stands_for]
            meter.stretch[self._vocabulary] = self.size.vocabulary
            self._target = self._target if self.size is SIZES[ASSISTANT] else self.size
            self._marked = not meter.state.recipe.seconds  # a `mark_step` came just before the layer
        if self._is_priced(module):
            meter.state.prepaid = True

    def _after(self, module, arguments, output):
        if not self._is_priced(module):
            return None
        is_head = hasattr(module, "out_features")
        if is_head and self.size is SIZES[ASSISTANT] and self._script is not None:
            output = self._script.index_select(0, output.argmax(-1).flatten()).view(output.shape)
        meter.state.prepaid = False
        with clock:
            (self._charge_head if is_head else self._charge_layers)(*arguments[:2], {*map(type, module.modules())})
        return output

    def _charge_head(self, hidden, kinds):
        weights, positions = self.size.hidden * self.size.vocabulary, hidden.shape[:-1].numel()
        if cheaper.Fp8Linear in kinds:
            meter.charge(fp8_product(weights, positions, prices.fp8_head_bandwidth))
        else:
            meter.charge(product(weights, positions, prices.head_bandwidth))

    def _charge_layers(self, hidden, mask, kinds=()):
        size, (batch, width, _) = self.size, hidden.shape
        span, paged = mask.shape[-1] * len(mask) / batch, len(mask) > batch  # a mask for each page, or for each row
        cache = 4 * batch * span * size.keys / size.cards / prices.bandwidth
        scores = 4 * batch * width * span * size.hidden / size.cards / prices.flops
        layer = product(size.layer_weights, batch * width) + max(cache, scores) + prices.layer
        if cheaper.Fused in kinds:  # five products have become two
            layer -= 3 * prices.node
        if cheaper.Fp8Linear in kinds:
            gate_up = 2 * size.hidden * size.feed_forward, batch * width
            layer += fp8_product(*gate_up, prices.fp8_bandwidth) - product(*gate_up)
        layer += paged * PAGING * prices.node
        recipes = size.layers if self._marked else 1
        if size.cards > 1:  # each collective ends a recipe, with or without `mark_step`
            layer, recipes = layer + 2 * prices.all_reduce, size.layers * LAUNCHES_A_SHARDED_LAYER
        for index in range(recipes):
            if index:
                meter.flush()
            meter.charge(layer * size.layers / recipes)

    def _is_priced(self, module):
        return type(module).__name__.endswith("DecoderLayer") or getattr(module, "out_features", 0) == self._vocabulary

    def _move(self, move, cache, rows, *slots):
        """Each further layer reads and writes its keys, and its values."""
        size = self._target
        meter.charge(4 * (size.layers - 1) * (prices.node + 4 * len(rows) * size.keys / size.cards / prices.memory))
        move(cache, rows, *slots)
