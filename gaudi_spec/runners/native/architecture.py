"""What the native runner needs to know of a model, in terms that hold for every family.

A layer is a mixer, which looks at earlier tokens, and a feed-forward part. Names are those of the checkpoint's
modules, without the model's prefix or the layer's, and the defaults are llama's.
"""

from __future__ import annotations

from dataclasses import dataclass

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.runners.native.abi import MAX_CHOSEN, MAX_EXPERTS, MAX_HEAD, MAX_TAPS, Activation
from gaudi_spec.runners.native.rope import Rope

MAX_WIDTH = 1 << 17  # packing keeps a number for each group of inputs on the stack
MAX_VOCABULARY = 1 << 24
MAX_HEADS = 1024


@dataclass(frozen=True)
class Indexer:
    """Qwen4's choice of the groups of slots that a token attends to."""

    heads: int
    head_size: int
    group: int  # slots
    chosen: int  # groups
    module: str = "self_attn.indexer"

    def __post_init__(self) -> None:
        _heads(self.heads, 1, self.head_size)
        _sizes(MAX_TAPS, indexer_group=self.group)
        _sizes(MAX_WIDTH, indexer_budget=self.chosen)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope | None = None
    query_rope: Rope | None = None  # where it is not the keys'
    window: int = 0  # 0: it sees the whole past
    cap: float = 0.0  # on the scores
    # One name if they are fused. Two if the values are the keys, before those are normed.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qkv_by_head: bool = False  # the fused matrix runs q, k, v for one head, then for the next
    qkv_bias: bool = False
    out: str = "self_attn.o_proj"
    out_bias: bool = False
    qk_norms: tuple[str, ...] = ()
    norms_span_heads: bool = False
    value_norm: bool = False  # it has no gains
    channel_gates: bool = False  # each head's query is followed by a sigmoid gate for each channel of its result
    head_gates: str | None = None  # a sigmoid gate for each head's result
    sinks: str | None = None
    kv_layer: int | None = None  # an earlier layer, whose keys and values it reads instead of having its own
    indexer: Indexer | None = None

    def __post_init__(self) -> None:
        _heads(self.heads, self.kv_heads, self.head_size)
        _need(isinstance(self.window, int) and self.window >= 0, f"its sliding window is {self.window!r}")
        rotated = 2 * self.rope.span if self.rope else 0
        size = min(self.head_size, self.indexer.head_size) if self.indexer else self.head_size
        _need(rotated <= size, f"its RoPE turns {rotated} channels of a head of {size}")


@dataclass(frozen=True)
class Convolution:
    """LFM's gated short convolution."""

    taps: int
    bias: bool
    module: str = "conv"

    def __post_init__(self) -> None:
        _sizes(MAX_TAPS, taps=self.taps)


@dataclass(frozen=True)
class DeltaNet:
    """A short convolution, and then the gated delta rule."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    module: str = "linear_attn"
    gate: Activation = Activation.SILU  # of its result

    def __post_init__(self) -> None:
        _heads(self.heads, self.key_heads, self.key_size)
        _heads(self.heads, self.key_heads, self.value_size)
        _sizes(MAX_TAPS, taps=self.taps)


@dataclass(frozen=True)
class Mamba2:
    """A short convolution, and then a state for each head that decays and takes in outer products."""

    heads: int
    groups: int  # of heads that share B and C, and a norm
    head_size: int
    state_size: int
    taps: int
    module: str
    bias: bool = False
    convolution_bias: bool = True

    def __post_init__(self) -> None:
        _heads(self.heads, self.groups, self.head_size)
        _heads(self.heads, self.groups, self.state_size)
        _sizes(MAX_TAPS, taps=self.taps)


@dataclass(frozen=True)
class Dense:
    width: int
    gate: str | None = "mlp.gate_proj"  # the same as `up` when they are fused
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    bias: bool = False
    out_gate: str | None = None  # one sigmoid gate for the whole result

    def __post_init__(self) -> None:
        _sizes(MAX_WIDTH, intermediate=self.width)


@dataclass(frozen=True)
class Experts:
    """A checkpoint has a module for each expert, or stacks them all in `gate_up_proj` and `down_proj`."""

    count: int
    chosen: int
    width: int
    renormalize: bool = True  # the router's softmax is over the chosen experts alone
    router: str = "mlp.gate"
    module: str = "mlp.experts"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # in one expert's module; two if ungated
    factors: str | None = None  # a further weight for each expert
    bias: bool = False  # in the router too
    interleaved: bool = False  # stacks are stored inputs first, and gate and up channels alternate
    clamp: float = 0.0  # the limit of gpt-oss's SwiGLU
    shared: Dense | None = None  # an expert that every token gets
    ranking_bias: str | None = None  # the scores are then sigmoids, which this is added to only for ranking
    scale: float = 1.0  # of such scores
    latent: int = 0  # the experts' own width, if there are projections around them

    def __post_init__(self) -> None:
        _sizes(MAX_WIDTH, intermediate=self.width)
        _sizes(MAX_WIDTH, latent=self.latent or 1)
        _sizes(MAX_EXPERTS, experts=self.count)
        _sizes(min(MAX_CHOSEN, self.count), chosen_experts=self.chosen)


@dataclass(frozen=True)
class DenseBesideExperts:
    """Gemma 4's sum of the two. Each has its own norms, and so has the router."""

    dense: Dense
    experts: Experts
    dense_out_norm: str = "post_feedforward_layernorm_1"
    router_gains: str = "router.scale"
    experts_norm: str = "pre_feedforward_layernorm_2"
    experts_out_norm: str = "post_feedforward_layernorm_2"


@dataclass(frozen=True)
class Ngrams:
    """Qwen4 embeds the n-grams that end at a token, and adds that to the streams before some layers."""

    longest: int  # the shortest is 2
    heads_per_length: int
    width: int  # of all the heads
    taps: int  # of a convolution, `longest` slots apart
    boundary: int  # the token that no n-gram reaches back past
    module: str = "ple"

    def __post_init__(self) -> None:
        _sizes(MAX_TAPS, ngram_size=self.longest - 1, taps=self.taps)
        _sizes(MAX_WIDTH, ngram_embeddings=self.width, ngram_heads=self.heads)
        _need(self.width % self.heads == 0, f"{self.heads} heads cannot share {self.width} channels evenly")

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length


Mixer = Attention | Convolution | DeltaNet | Mamba2 | None  # a layer of Nemotron-H has only one of the two parts
FeedForward = Dense | Experts | DenseBesideExperts | None


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    ngrams: Ngrams | None = None

    @property
    def kv_layer(self) -> int | None:
        return self.mixer.kv_layer if isinstance(self.mixer, Attention) else None


@dataclass(frozen=True)
class Names:
    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table
    project_in: str | None = None
    layers: str = "layers"
    final_norm: str | None = "norm"
    project_out: str | None = None
    head: str = "lm_head"
    # Within a layer:
    mixer_norm: str | None = "input_layernorm"
    mixer_out_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    mlp_out_norm: str | None = None
    layer_scalar: str | None = None  # it multiplies the layer's output


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    max_context: int
    hidden: int
    embedding_size: int
    layers: tuple[Layer, ...]
    activation: Activation
    epsilon: float
    tied: bool
    names: Names = Names()
    layer_norm: bool = False  # centred and with a bias, rather than RMS
    gain_offset: float = 0.0  # added to the norms' gains
    norm_after: bool = False  # norms follow the residual sums instead of preceding the parts
    parallel_residual: bool = False
    transposed: bool = False  # the layers' matrices are stored [inputs, outputs]
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each part adds
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    position_offset: int = 0
    per_layer_size: int = 0  # of Gemma 4's further embedding for each layer
    streams: int = 1  # of the residual. With several, hyper-connections take the place of the norms
    stream_rank: int = 0  # of their mixing

    def __post_init__(self) -> None:
        _sizes((1 << 30) - 1, max_context=self.max_context, layers=len(self.layers))
        _sizes(MAX_VOCABULARY, vocab_size=self.vocab_size)
        _sizes(MAX_WIDTH, hidden=self.hidden, embedding_size=self.embedding_size)
        _sizes(MAX_WIDTH, streams=self.streams * self.hidden, stream_rank=self.stream_rank if self.streams > 1 else 1)
        if self.per_layer_size:
            _sizes(MAX_WIDTH, per_layer_embeddings=self.per_layer_size * len(self.layers))


def _heads(heads: int, kv_heads: int, size: int) -> None:
    _sizes(MAX_HEADS, heads=heads, kv_heads=kv_heads)
    _sizes(MAX_HEAD, head_size=size)
    _sizes(MAX_WIDTH, all_heads=(heads + 2 * kv_heads) * size)
    _need(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} key heads evenly")


def _sizes(limit: int, **sizes: int) -> None:
    for name, size in sizes.items():
        _need(isinstance(size, int) and size > 0, f"the config's size for {name} is {size!r}")
        _need(size <= limit, f"the config's size for {name} is {size}, and the limit is {limit}")


def _need(condition: bool, reason: str) -> None:
    if not condition:
        raise UnsupportedError(f"The native runner cannot run this model: {reason}.")
