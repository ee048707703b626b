"""One `generate` command, checked as far as it can be without a model."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import InputError, require
from gaudi_spec.gaudi.flags import stock_is_baseline
from gaudi_spec.loading.candidates import Demand
from gaudi_spec.options import LoadOptions
from gaudi_spec.workloads.rules import Rules

_NOT_RECORDED = (
    *("options", "output_dir", "output_file", "resume", "from_file", "default_length", "rules"),
    *("bad_words_ids", "eos_token_ids", "logprobs", "logit_bias", "prompt_logprobs", "grammar"),
)


@dataclass(frozen=True)
class Search:
    """Decoding methods that only the library's own `generate` has."""

    num_beams: int = 1
    penalty_alpha: float = 0.0
    force_words: tuple[str, ...] = ()

    @property
    def flag(self) -> str | None:
        """The flag that asks for one of them, if any does."""
        if self.force_words:
            return "--force_words"
        if self.penalty_alpha:
            return "--penalty_alpha"
        return "--num_beams" if self.num_beams > 1 else None


@dataclass(frozen=True)
class Job:
    """Fields are named after their flags."""

    model_name_or_path: str
    assistant_model: str | None
    options: LoadOptions
    settings: Settings
    search: Search = field(default_factory=Search)
    bad_words: tuple[str, ...] = ()
    use_chat_template: bool = False
    system_prompt: str | None = None
    max_input_tokens: int = 0  # 0 keeps prompts whole
    batch_size: int = 1
    num_return_sequences: int = 1
    warmup: int = 0
    n_iterations: int = 1
    simulate_dyn_prompt: tuple[int, ...] = ()
    compare: bool = False
    output_dir: Path | None = None
    resume: bool = False
    output_file: Path | None = None
    from_file: bool = False  # or from a dataset; otherwise the prompts are on the command line
    default_length: bool = False  # no flag has set --max_new_tokens
    rules: Rules = Rules.CURRENT

    def __post_init__(self) -> None:
        search, settings, samples = self.search, self.settings, self.num_return_sequences
        require(
            samples == 1 or not settings.greedy or samples <= search.num_beams,
            f"Greedy decoding has one answer. For {samples}, add --do_sample or --num_beams {samples}.",
        )
        require(
            search.num_beams == 1 or samples <= search.num_beams,
            f"--num_return_sequences {samples} needs --num_beams of at least {samples}.",
        )
        require(0 <= search.penalty_alpha <= 1, f"--penalty_alpha must be from 0 to 1, not {search.penalty_alpha}.")
        require(
            not search.penalty_alpha or (settings.top_k > 1 and settings.greedy and search.num_beams == 1),
            "--penalty_alpha is contrastive search: it needs --top_k of 2 or more, and neither sampling nor beams.",
        )
        require(
            not search.force_words or (search.num_beams > 1 and settings.greedy),
            "--force_words is constrained beam search: it needs --num_beams of 2 or more, and no sampling.",
        )
        require(all(map(str.strip, self.bad_words + search.force_words)), "A bad or forced word cannot be empty.")
        for name in filter(None, (settings.constraint, *settings.biases)):
            require(not search.flag, f"{search.flag} does not go with --{name}. Drop one of the two.")
        require(self.output_dir or not self.resume, "--resume needs the run's --output_dir or --output_file.")
        if self.compare and (why := self.demand().why_no_drafts(self.options)):
            raise InputError(f"--compare needs drafts to compare with, but {why}. Change that, or drop --compare.")

    @property
    def raw(self) -> bool:
        """Whether this is upstream's benchmark: a bare text to continue, from the command line."""
        return not (self.from_file or self.use_chat_template or self.settings.constraint)

    def demand(self, has_lines: bool = False) -> Demand:
        """A bad word may be of several tokens, which only our loop gets right on a card."""
        return Demand(
            self.settings,
            assisted=self.assistant_model is not None,
            search=self.search.flag,
            needs_loop=has_lines or bool(self.bad_words),
            without_drafts="Nothing would draft. Drop --compare." if self.compare else None,
        )

    @property
    def suits_stock(self) -> bool:
        """Whether optimum-habana's `generate` is there, and gets these settings right. A bad word may be long."""
        return not self.bad_words and stock_is_baseline(self.settings)

    @property
    def rows(self) -> int:
        """The sequences to decode at once. A search finds all of a prompt's answers together."""
        return self.batch_size * (self.num_return_sequences if self.search.flag else 1)

    def record(self) -> dict[str, Any]:
        """What is needed to repeat the run, without secrets: a flat mapping from flag names to values."""
        values = asdict(self)
        for name in ("settings", "search"):
            values |= values.pop(name)
        for name in _NOT_RECORDED:
            del values[name]
        return values | self.options.record()
