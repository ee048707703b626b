"""The step contract of a trained drafter's runner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gaudi_spec.runners.base import Pass, Runner, Window

if TYPE_CHECKING:
    from torch import Tensor

    from gaudi_spec.models.trained.spec import DrafterSpec
    from gaudi_spec.models.trained.tensors import DrafterTensors


class Blocks(NamedTuple):
    """On the host, in float32."""

    logits: Tensor  # [windows, the most drafts, vocab_size]
    hidden: Tensor  # [windows, the most drafts, hidden], after the drafter's final norm


class TrainedRunner(Runner):
    """Runs a drafter beside `target`, which keeps a feature for every slot that it reads, as part of its cache.

    So features are overwritten and copied with the rest of a row, and never leave the device. Both runners have the
    same rows, and the target is reserved first.

    Windows are those of an assistant: the text's tokens at the text's slots. The token at slot s is read together with
    the feature of its parent, and the token at slot 0, which has none, is skipped, except by PARD. The text's last
    token and drafts may want logits. They cover the target's vocabulary, with -inf for the tokens that were not scored.

    A drafter that drafts a token a step then writes its own output over the feature of slot s. That is where its
    children look for it, in a later step, and the target has yet to read that slot. The `kept` of a window of drafts is
    the length of the text.
    """

    target: Runner  # it shares the weights of the runner that the drafter was loaded for, and is to be used instead
    prefill_bytes: int  # the part of `step_bytes` that a token goes through if it wants no logits

    def __init__(self, spec: DrafterSpec, tensors: DrafterTensors) -> None:
        self.spec = spec
        self.token_ids = tensors.token_ids()
        self.host_heads = tensors.host_heads()

    def draft_blocks(self, windows: Sequence[Window], drafts: Sequence[int]) -> Blocks:
        """For a block drafter, whose `step` gives no logits: read the windows, and draft on from their last tokens.

        Each block is as short as gives its number of drafts. It may reach past `capacity`, and is not kept.
        """
        raise NotImplementedError

    def plan_blocks(self, windows: Sequence[Window], drafts: Sequence[int]) -> tuple[Pass, int]:
        """`draft_blocks` as a pass to `launch`, for windows of at most 16 tokens, and its logits for each window.

        Only a runner with a `queue` needs it. Such a runner applies the `host_heads` itself, along the best path, and
        its `Blocks` have no hidden states. For many windows, it may give fewer drafts than are asked for.
        """
        raise NotImplementedError

    def _check_blocks(self, windows: Sequence[Window], drafts: Sequence[int]) -> None:
        self._check_all(windows, least_id=0)
        if len(drafts) != len(windows) or not 0 < min(drafts) <= max(drafts) <= self.spec.most_drafts:
            raise ValueError(f"this drafter has no blocks of {drafts} drafts for {len(windows)} windows")
