"""What the native runner needs to know of a model, in terms that hold for every family."""

from __future__ import annotations

from dataclasses import dataclass

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.runners.native.abi import MAX_HEAD, Activation
from gaudi_spec.runners.native.rope import Rope

MAX_WIDTH = 1 << 17  # packing keeps a number for each group of inputs on the stack
MAX_VOCABULARY = 1 << 24
MAX_HEADS = 1024


@dataclass(frozen=True)
class Names:
    """The checkpoint's modules, without the model's prefix. The defaults are llama's."""

    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table
    project_in: str | None = None
    layers: str = "layers"
    final_norm: str | None = "norm"
    project_out: str | None = None
    head: str = "lm_head"
    # Within a layer:
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    qk_norms: tuple[str, ...] = ()
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"  # the same as `up` when they are fused
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_out_norm: str | None = None


@dataclass(frozen=True)
class Layer:
    scale: float  # of the attention scores
    rope: Rope | None = None
    window: int = 0  # 0: it sees the whole past


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    max_context: int
    hidden: int
    embedding_size: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    activation: Activation
    epsilon: float
    tied: bool
    names: Names = Names()
    layer_norm: bool = False  # centred and with a bias, rather than RMS
    gain_offset: float = 0.0  # added to the norms' gains
    norm_after: bool = False  # norms follow the residual sums instead of preceding the blocks
    parallel_residual: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    transposed: bool = False  # the layers' matrices are stored [inputs, outputs]
    qkv_by_head: bool = False  # the fused matrix runs q, k, v for one head, then for the next
    embedding_scale: float = 1.0
    position_offset: int = 0
    attention_cap: float = 0.0
    logit_cap: float = 0.0

    def __post_init__(self) -> None:
        names = (
            "vocab_size",
            "max_context",
            "hidden",
            "embedding_size",
            "intermediate",
            "heads",
            "kv_heads",
            "head_size",
        )
        sizes = {name: getattr(self, name) for name in names} | {"layers": len(self.layers)}
        for name, size in sizes.items():
            _need(isinstance(size, int) and 0 < size < 1 << 30, f"the config's size for {name} is {size!r}")
        _need(self.heads % self.kv_heads == 0, f"{self.heads} heads cannot share {self.kv_heads} key heads evenly")
        _need(self.heads <= MAX_HEADS, f"it has more than {MAX_HEADS} heads")
        _need(self.head_size <= MAX_HEAD, f"its heads have {self.head_size} channels, and the limit is {MAX_HEAD}")
        widest = max(self.hidden, self.embedding_size, self.intermediate, self.qkv_size)
        _need(widest <= MAX_WIDTH, f"it has a layer {widest} wide, and the limit is {MAX_WIDTH}")
        _need(self.vocab_size <= MAX_VOCABULARY, f"it has more than {MAX_VOCABULARY} tokens")
        for layer in self.layers:
            _need(isinstance(layer.window, int) and layer.window >= 0, f"its sliding window is {layer.window!r}")
            rotated = layer.rope.size if layer.rope else 0
            _need(rotated <= self.head_size, f"its RoPE turns {rotated} channels of a head of {self.head_size}")

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size


def _need(condition: bool, reason: str) -> None:
    if not condition:
        raise UnsupportedError(f"The native runner cannot run this model: {reason}.")
