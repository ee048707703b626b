"""--prompt_template: a prompt made of a record's fields."""

from __future__ import annotations

from collections.abc import Sequence
from string import Formatter

from gaudi_spec.errors import InputError, require
from gaudi_spec.workloads import fields

_BRACES = "Write a field as {name}, and a brace that is text as {{ or }}."


class Template:
    """Braces are as in Python's `format`, but all that stands between two is a name."""

    def __init__(self, text: str) -> None:
        try:
            parsed = list(Formatter().parse(text))
        except ValueError:
            raise InputError(f"--prompt_template has a brace without its partner. {_BRACES}") from None
        self._texts, self.names = [""], []
        for literal, name, spec, conversion in parsed:
            self._texts[-1] += literal
            if name is not None:
                name += f"!{conversion}" * bool(conversion) + f":{spec}" * bool(spec)
                require(name.strip()[:1] not in "\"'", f"--prompt_template has {{{name:.40}}}, no name. {_BRACES}")
                self.names.append(name)
                self._texts.append("")
        require(self.names, f"--prompt_template names no field, so every prompt would be the same. {_BRACES}")

    @property
    def column(self) -> str:
        """Its fields, as the readers of files look for them."""
        return fields.joined(self.names)

    def fill(self, values: Sequence[str]) -> str:
        """With one value for each of `names`. Values are never searched for braces."""
        return "".join(text + value for text, value in zip(self._texts, [*values, ""], strict=True))
