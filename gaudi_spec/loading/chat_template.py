"""A chat template that the user gives in a file."""

from __future__ import annotations

import json

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import _compile_jinja_template

from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.host.files import user_path

_MAX_CHARACTERS = 1 << 20


def read_template(name: str) -> str:
    """From a Jinja file, or from the "chat_template" of a JSON file, as checkpoints have them."""
    where = f"--chat_template {name:.200}"
    try:
        with user_path(name).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
        require(len(text) <= _MAX_CHARACTERS, f"{where} has over {_MAX_CHARACTERS:,} characters. Give a Jinja file.")
        template = json.loads(text)["chat_template"] if name.lower().endswith(".json") else text
        require(
            isinstance(template, str) and "messages" in template and ("{{" in template or "{%" in template),
            f"{where} is no template that reads `messages`. Give a Jinja file in UTF-8.",
        )
        _compile_jinja_template(template)
    except OSError as error:
        raise InputError(f"Cannot read {where}: {error.strerror}. Give the path of a Jinja file.") from None
    except UnicodeError:
        raise InputError(f"{where} is not in UTF-8. Save it so.") from None
    except (json.JSONDecodeError, LookupError, TypeError):
        raise InputError(f'{where} is no JSON object with a "chat_template". Give a Jinja file.') from None
    except TemplateSyntaxError as error:
        raise InputError(f"{where}, line {error.lineno}: {first_line(error)} Mend it.") from None
    return str(template)
