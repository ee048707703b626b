"""transformers' logits processors, run on one row at a time as the loop commits its tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.generation import logits_process

from gaudi_spec.errors import UnsupportedError
from gaudi_spec.mixin.batch import PaddedPrompts

# These keep no state, and treat each row by itself.
_ROW_WISE = {
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "TopHLogitsWarper", "MinPLogitsWarper"),
    *("TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper", "LogitNormalization"),
    *("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor", "ExponentialDecayLengthPenalty"),
    *("NoRepeatNGramLogitsProcessor", "SequenceBiasLogitsProcessor", "NoBadWordsLogitsProcessor"),
    *("ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor", "InfNanRemoveLogitsProcessor"),
    *("SuppressTokensLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor", "RepetitionPenaltyLogitsProcessor"),
}


def check_row_wise(processors: Sequence[Any]) -> None:
    """Rows accept drafts at their own pace, so nothing can be shown one position of the whole batch in time."""
    for processor in processors:
        kind = type(processor)
        per_row = isinstance(getattr(processor, "prompt_ignore_length", None), torch.Tensor)
        if kind.__module__ != logits_process.__name__ or kind.__name__ not in _ROW_WISE or per_row:
            raise UnsupportedError(
                f"a batch with the logits processor {kind.__name__}, which may need all rows in step; "
                "pass one prompt at a time"
            )


class RowProcessor:
    """A `Request.processor`: the chain that transformers would build, shown the row as transformers would show it."""

    def __init__(
        self, model: Any, config: Any, batch: PaddedPrompts, row: int, processors: Sequence[Any], allowed_tokens: Any
    ) -> None:
        self._prompt = batch.ids[row].tolist()
        self._unpadded_length = int(batch.mask[row].sum())
        self._device = batch.device
        ids, mask = (tensor[row : row + 1].to(batch.device) for tensor in (batch.ids, batch.mask))
        self._chain = model._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=batch.width,
            encoder_input_ids=ids,
            prefix_allowed_tokens_fn=allowed_tokens,
            logits_processor=logits_process.LogitsProcessorList(processors),
            device=batch.device,
            model_kwargs={"attention_mask": mask},
        )
        for place, link in enumerate(self._chain):
            if type(link) is logits_process.PrefixConstrainedLogitsProcessor and link not in processors:
                # Alone in its call, the row would be told that it is prompt 0.
                number = row // link._num_beams
                self._chain[place] = type(link)(lambda _, ids, number=number: allowed_tokens(number, ids), 1)
        self._temperature = (config.do_sample and config.temperature) or 1.0
        self._keep_scores = config.return_dict_in_generate and config.output_scores
        self._keep_logits = config.return_dict_in_generate and config.output_logits
        self.scores: list[torch.Tensor] = []  # [vocabulary] for each new token
        self.logits: list[torch.Tensor] = []

    def __call__(self, ids: list[int], logits: torch.Tensor) -> torch.Tensor:
        if self._keep_logits:
            self.logits.append(logits.to(self._device, copy=True))
        text = torch.tensor([self._prompt + ids[self._unpadded_length :]], device=self._device)
        scores = self._chain(text, logits[None].to(self._device, copy=True))[0]
        if self._keep_scores:
            self.scores.append(scores)
        # The chain has divided by the temperature and the loop will again, since it must draft at that temperature.
        return scores.float().cpu() * self._temperature


def stack_column(rows: Sequence[list[torch.Tensor]], position: int) -> torch.Tensor:
    """One position's scores, [rows, vocabulary]. A row that has ended gets zeros."""
    zeros = torch.zeros_like(rows[0][0])
    return torch.stack([row[position] if position < len(row) else zeros for row in rows])
