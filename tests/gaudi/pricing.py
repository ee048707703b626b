"""Tiny models that are charged for as real ones, on the stand-in's simulated clock.

Each has one layer, which stands for all of the real model's, and its next token depends on the last one alone. So an
assistant's acceptance can be set. docs/gaudi-round.md gives the source of each figure.
"""

import contextlib
import random
from typing import NamedTuple

import torch
import transformers
from habana_frameworks import meter
from habana_frameworks.clock import clock
from habana_frameworks.torch import hpu
from torch.nn.modules import module as hooks

from tests.support.tiny import tiny_tokenizer

VOCABULARY = 1009  # a prime, so that no other dimension is taken for it
FLOPS = 260e12
ALL_REDUCE = 29e-6  # of the card
LAUNCHES_A_SHARDED_LAYER = 5
PAGING = 12 * meter.NODE  # the operations that attention over pages has beyond that over whole rows


class Fit(NamedTuple):
    bandwidth: float
    layer: float  # seconds that a layer takes besides reading memory


FITS = {"two-term": Fit(2.375e12, 45e-6), "bandwidth": Fit(1.935e12, 0)}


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
    "Llama-3.2-1B": Size(16, 2048, 8192, 512, 128256),
    "Llama-2-7B": Size(32, 4096, 11008, 4096, 32000),
    "Mistral-7B": Size(32, 4096, 14336, 1024, 32000),
    "Llama-3-8B": Size(32, 4096, 14336, 1024, 128256),
    "CodeLlama-34B": Size(48, 8192, 22016, 1024, 32000),
    "Llama-2-70B": Size(80, 8192, 28672, 1024, 32000, cards=8),
    "Llama-3-70B": Size(80, 8192, 28672, 1024, 128256, cards=8),
}
CYCLE = random.Random(0).sample(range(1, VOCABULARY), VOCABULARY - 1)  # every text is a stretch of this


def save_model(folder, name, acceptance=1.0, vocabulary=VOCABULARY):
    """It continues `CYCLE` after this share of the tokens."""
    shape = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=max(vocabulary, VOCABULARY),
        num_hidden_layers=1,
        max_position_embeddings=8192,
        eos_token_id=0,
        stands_for=name,
        **shape,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    table = torch.nn.functional.normalize(torch.randn(VOCABULARY, 64, generator=torch.Generator().manual_seed(0)))
    wrong = set(random.Random(1).sample(CYCLE, round((1 - acceptance) * len(CYCLE))))
    following = [CYCLE[(at + (2 if token in wrong else 1)) % len(CYCLE)] for at, token in enumerate(CYCLE)]
    model.model.embed_tokens.weight[:VOCABULARY].copy_(table)
    model.lm_head.weight.zero_().index_add_(0, torch.tensor(following), 6 * table[CYCLE])
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def prompts(count, length, shift=0):

    starts = [(shift + 31 * row) % len(CYCLE) for row in range(count)]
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


class Pricing:
    """Hooks on every module. They run when a graph is captured, and its recipes keep the price."""

    def __init__(self, fit):
        self.fit, self.size = fit, None

    @contextlib.contextmanager
    def applied(self):
        with hooks.register_module_forward_pre_hook(self._before), hooks.register_module_forward_hook(self._after):
            yield
        meter.stretch.clear()

    def _before(self, module, arguments):
        if type(module).__name__.endswith("DecoderLayer"):
            self.size = SIZES[module.self_attn.config.stands_for]
            meter.stretch[VOCABULARY] = self.size.vocabulary
            self._marked = not meter.state.recipe.seconds  # a `mark_step` came just before the layer
        if _is_priced(module):
            meter.state.prepaid = True

    def _after(self, module, arguments, _):
        if _is_priced(module):
            meter.state.prepaid = False
            with clock:
                (self._charge_head if isinstance(module, torch.nn.Linear) else self._charge_layers)(*arguments[:2])

    def _charge_head(self, hidden):
        meter.charge(self._product(self.size.hidden * self.size.vocabulary, hidden.shape[:-1].numel()))

    def _charge_layers(self, hidden, mask):
        size, (batch, width, _) = self.size, hidden.shape
        span, paged = mask.shape[-1] * len(mask) / batch, len(mask) > batch  # a mask for each page, or for each row
        cache = 4 * batch * span * size.keys / size.cards / self.fit.bandwidth
        scores = 4 * batch * width * span * size.hidden / size.cards / FLOPS
        layer = self._product(size.layer_weights, batch * width) + max(cache, scores) + self.fit.layer + PAGING * paged
        recipes = size.layers if self._marked else 1
        if size.cards > 1:  # each collective ends a recipe, with or without `mark_step`
            layer, recipes = layer + 2 * ALL_REDUCE, size.layers * LAUNCHES_A_SHARDED_LAYER
        for index in range(recipes):
            if index:
                meter.flush()
            meter.charge(layer * size.layers / recipes)

    def _product(self, weights, positions):
        return max(2 * weights / self.fit.bandwidth, 2 * weights * positions / FLOPS)


def _is_priced(module):
    return type(module).__name__.endswith("DecoderLayer") or getattr(module, "out_features", 0) == VOCABULARY
