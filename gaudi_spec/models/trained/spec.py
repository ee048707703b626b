"""What a runner needs to know of each kind of trained drafter, whichever program saved it.

x[t] is the token at position t. The anchor is the last committed token, at position n, which the target has not read.
A position's feature f[t] is all that the drafter needs of the target there: the tapped states side by side, through
`fc` where the kind has one. Tensors are named as in `DrafterTensors`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

# Tap i is the residual stream entering the target's layer i, so 0 is the embedding. This one is after its final norm.
FINAL = -1


@dataclass(frozen=True)
class Sight:
    """Which slots the queries of one layer see."""

    window: int = 0  # how many, back from the query's own and with it; 0 for all
    anchored: bool = False  # every query of a round counts the window from the round's first slot instead
    both_ways: bool = False  # a block's queries see the rest of the block too


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    kind: ClassVar[str]
    # A round figure for how often its first draft is right in greedy text, from its authors' tokens a round.
    usual_acceptance: ClassVar[float]
    stores: ClassVar[bool] = True  # keys and values of its own. Otherwise it reads the target's
    head_name: ClassVar[str] = "lm_head.weight"  # as it is stored

    config: Any  # a transformers config of its layers. For their windows, go by `sights`
    taps: tuple[int, ...]
    sights: tuple[Sight, ...]  # for each layer
    target_hidden: int
    draft_vocab_size: int  # the rows of its output layer. If they are fewer than the vocabulary, `d2t` names them
    interleaved_rope: bool = False  # as it is stored; `DrafterTensors` reorders the channels, so runners need not know
    clusters: int = 0  # `masked_embedding` sorts the vocabulary into so many, of one size; 0 for none
    tied: bool = False  # its own embedding is its output layer too
    stored_vocab_size: int = 0  # the rows of its tables, if those are padded otherwise than the target's
    longest_text: int | None = None  # of a longer one it reads an excerpt. Features would not follow that
    side_file: str | None = None  # it holds `fc`, beside the usual weight files

    @property
    def feature_size(self) -> int:
        return self.config.hidden_size

    @property
    def most_drafts(self) -> int:
        """Of a block. 0 for a kind that drafts a level a step."""
        return 0

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors of `BlockHeads`."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Mtp(DrafterSpec):
    """y = norm(layer(fc([pre_fc_norm_embedding(embed(x[t+1])), pre_fc_norm_hidden(f[t])]))) predicts x[t+2].

    f is the FINAL tap itself, and y stands in for f[t+1] in the next draft.
    """

    kind = "MTP"
    usual_acceptance = 0.8


@dataclass(frozen=True, kw_only=True)
class Qwen4Mtp(Mtp):
    """f is all the target's residual streams after its last layer, and so are the layer's input and its output y.

    Each stream starts as fc_hidden(its part of pre_fc_norm_hidden(f[t])) + fc_embedding(pre_fc_norm_embedding(embed(
    x[t+1]))). hyper_connection_mixer(y) predicts x[t+2], and y stands in for f[t+1]. That first norm is one over all
    the streams, as in vLLM and SGLang. transformers 5.27 norms each by itself.
    """

    kind = "Qwen4 MTP"

    @property
    def feature_size(self) -> int:
        return self.target_hidden


@dataclass(frozen=True, kw_only=True)
class Eagle3(DrafterSpec):
    """The first layer attends on [input_layernorm(embed(x[t+1])), hidden_norm(f[t])], and its residual is f[t].

    With y the last layer's output, norm(y) predicts x[t+2], and y stands in for f[t+1] in the next draft.
    """

    kind = "EAGLE-3"
    usual_acceptance = 0.7

    norm_before_fc: bool = False  # `input_norm` over all the taps
    fc_norm: bool = False  # `fc_norm.N` over each tap
    norm_before_residual: bool = False  # the residual is hidden_norm(f[t])
    norm_output: bool = False  # norm(y) stands in for the feature


@dataclass(frozen=True, kw_only=True)
class Gemma4Assistant(DrafterSpec):
    """y = norm(layers(pre_projection([the target's scaled embed(x[n]), f[n-1]]))) predicts the next token.

    f is the FINAL tap itself, and post_projection(y) stands in for it in the next draft. Every draft has position n,
    and sees what the target's token at n-1 saw in the target's own cache. It stores no keys or values.
    """

    kind = "Gemma 4 assistant"
    usual_acceptance = 0.5
    stores = False
    head_name = "embed_tokens.weight"  # which serves for nothing else

    kv_layers: tuple[int, ...]  # for each layer, the target's layer whose keys and values it reads
    chosen_clusters: int = 0  # only the tokens of the best `clusters` are scored

    @property
    def feature_size(self) -> int:
        return self.target_hidden


@dataclass(frozen=True, kw_only=True)
class BlockSpec(DrafterSpec):
    """The block [x[n], mask, mask, ...] runs through the layers at positions n and on, and predicts them at once."""

    block_size: int
    mask_token: int
    from_anchor: bool = False  # the block's row j predicts x[n+j+1]. Otherwise it predicts x[n+j], and row 0 is unused
    # The rest is for heads that choose one token after another.
    markov_head: Literal["vanilla", "gated", "rnn"] | None = None  # DSpark's
    markov_rank: int = 0
    confidence_head: bool = False
    confidence_with_markov: bool = False
    selector_rank: int = 0  # DFlash2's
    selector_top_k: int = 0

    @property
    def most_drafts(self) -> int:
        return self.block_size - (not self.from_anchor)

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, vocabulary, rank = self.config.hidden_size, self.config.vocab_size, self.markov_rank
        shapes: dict[str, tuple[int, ...]] = {}

        def linear(module: str, outputs: int, inputs: int) -> None:
            shapes.update({f"{module}.weight": (outputs, inputs), f"{module}.bias": (outputs,)})

        if self.markov_head:
            shapes["markov_head.markov_w1.weight"] = (vocabulary, rank)
            shapes["markov_head.markov_w2.weight"] = (self.draft_vocab_size, rank)
        if self.markov_head == "gated":
            linear("markov_head.gate_proj", rank, hidden + rank)
        if self.markov_head == "rnn":
            linear("markov_head.joint_proj", 3 * rank, 2 * rank + hidden)
        if self.confidence_head:
            linear("confidence_head.proj", 1, hidden + rank * self.confidence_with_markov)
        if self.selector_rank:
            shapes["candidate_selector.hidden_projection.weight"] = (self.selector_rank, hidden)
            for side in ("predecessor", "successor"):
                shapes[f"candidate_selector.{side}_codebook"] = (vocabulary, self.selector_rank)
        return shapes


@dataclass(frozen=True)
class BlockConvolution:
    """DFlash2's, before and after each part of a layer. Its weights shift with the input, a group of channels alike."""

    taps: int
    group: int


@dataclass(frozen=True, kw_only=True)
class DFlash(BlockSpec):
    """Each layer stores the keys and values of hidden_norm(f[t]) at each position t < n, with no `input_layernorm`."""

    kind = "DFlash"
    usual_acceptance = 0.75

    embedding_scale: float = 1.0  # in place of any that the target has
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    convolution: BlockConvolution | None = None


@dataclass(frozen=True, kw_only=True)
class Pard(BlockSpec):
    """An ordinary causal model, which reads the text and then the masks. With no `taps`, that is all.

    PARD-2 adds f[t-1] to the embedding of x[t], f[n-1] to those of the masks, and the feature of zeros to that of x[0].
    """

    kind = "PARD"
    usual_acceptance = 0.75

    feature_scale: float = 1.0  # after `fc`
