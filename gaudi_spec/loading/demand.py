"""Whether anything drafts, and whether the library's own `generate` would do. Commands say only what they will ask."""

from __future__ import annotations

from dataclasses import dataclass

from gaudi_spec.decoding.settings import Settings
from gaudi_spec.gaudi.flags import stock_decodes_plainly
from gaudi_spec.options import LoadOptions


@dataclass(frozen=True)
class Demand:
    """What will be asked of an engine. The default is anything, as of a server."""

    settings: Settings | None = None
    assisted: bool = False  # an assistant was named
    search: bool = False  # such as by beams, which is beyond our loop
    needs_loop: bool = False  # for more than the settings say, such as streaming, or each row's own settings

    def drafts(self, options: LoadOptions) -> bool:
        if self.search or options.runner == "stock":
            return False
        if (settings := self.settings) is None:
            return True
        free = settings.prompt_lookup or settings.past_answers or settings.constraint
        return bool(self.assisted or free) and settings.num_assistant_tokens != 0

    def suits_optimum(self, options: LoadOptions) -> bool:
        """Whether optimum-habana's `generate` decodes on a card: nothing drafts, and it gets the settings right."""
        if self.settings is None or self.needs_loop or options.runner != "auto":
            return False
        return not self.drafts(options) and stock_decodes_plainly(self.settings)
