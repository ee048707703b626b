"""A target's checkpoint with its adapter, and how its prompts are encoded. This module imports torch."""

from __future__ import annotations

import json
from dataclasses import replace

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import _compile_jinja_template

from gaudi_spec.decoding.settings import SAMPLING, Settings
from gaudi_spec.engine.prompts import PromptEncoder
from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.host.files import user_path
from gaudi_spec.models.adapter import open_adapter
from gaudi_spec.models.checkpoint import Checkpoint, load_generation_config, load_tokenizer, open_checkpoint
from gaudi_spec.models.config import max_context
from gaudi_spec.options import LoadOptions

_NO_ADAPTER = "none"  # as --peft_model
_MAX_CHARACTERS = 1 << 20  # of a chat template


def open_target(name: str, options: LoadOptions) -> Checkpoint:
    target = open_checkpoint(name, options, revision=options.revision)
    if options.peft_model == _NO_ADAPTER and not user_path(_NO_ADAPTER).is_dir():
        require(not target.adapter, f"{name} is an adapter. Give the model itself, or drop --peft_model {_NO_ADAPTER}.")
        return target
    if options.peft_model and not target.exported_for:
        require(not target.adapter, f"{name} is an adapter already. Give the model itself, or drop --peft_model.")
        return replace(target, adapter=open_adapter(options.peft_model, options.token))
    require(
        not target.has_stray_adapter or target.adapter,
        f"{name} holds an adapter beside its weights, and nothing says whether they include it. To apply it, add "
        f"--peft_model {name}. If it is merged into them already, add --peft_model {_NO_ADAPTER}.",
    )
    return target


def prompt_encoder(target: Checkpoint, options: LoadOptions) -> PromptEncoder:
    tokenizer, config = load_tokenizer(target, options), target.config.get_text_config()
    if options.chat_template is not None:
        tokenizer.chat_template = _read_template(options.chat_template)
    limit = max_context(config)
    require(
        (options.max_context or limit) <= limit,
        f"--max_context {options.max_context} is more than the {limit} tokens that {target.name} can read. Lower it.",
    )
    ends = load_generation_config(target).eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    ends = [] if ends is None else [ends] if isinstance(ends, int) else ends
    ends = [token for token in ends if token != -1]  # some configs' way of saying that there is none
    if target.tokenizer_folder != target.path and tokenizer.eos_token_id not in (None, *ends):
        ends = [*ends, tokenizer.eos_token_id]  # the adapter has learned to end with its own tokenizer's
    vocab_size = (target.adapter and target.adapter.vocab_size) or getattr(config, "vocab_size", None)
    context, sampling = options.max_context or limit, _sampling_defaults(target)
    return PromptEncoder(tokenizer, context, tuple(ends), vocab_size, options.parse_special_tokens, sampling)


def _sampling_defaults(target: Checkpoint) -> dict[str, float]:
    """Those that generation_config.json states. In transformers 4 its class has a top_k of 50 of its own."""
    file = target.generation_config_file
    stated = json.loads(file.read_bytes()) if file else {}
    sampling = {name: stated[name] for name in SAMPLING if stated.get(name) is not None}
    if sampling.get("top_k") == -1:  # vLLM's way to turn it off
        del sampling["top_k"]
    try:
        Settings(**sampling)
    except InputError as error:
        raise InputError(f"In the generation_config.json of {target.name}, {error} Mend or remove it.") from None
    return sampling


def _read_template(name: str) -> str:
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
