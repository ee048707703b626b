"""The two ways to get a model with our `generate`."""

from __future__ import annotations

import functools
from dataclasses import fields
from typing import Any, NoReturn, TypeVar

import transformers

from gaudi_spec.engine.engine import Engine
from gaudi_spec.errors import InputError, require
from gaudi_spec.mixin import habana
from gaudi_spec.mixin.generate import AssistedGenerationMixin
from gaudi_spec.mixin.source import LoadedSource, Source, require_assistant, require_causal
from gaudi_spec.options import LoadOptions, read_options

Model = TypeVar("Model")

_OPTIONS = ("runner", "quantize", "assistant_quantize", "threads", "torch_compile", "gaudi")


def adapt(
    model: Model, assistant_model: Any = None, *, tokenizer: Any = None, assistant_tokenizer: Any = None, **options: Any
) -> Model:
    """Make a loaded model's `generate` run the assisted loop, and return the same model.

    The assistant and the tokenizers are defaults for `generate`'s arguments of those names. `options` are those of
    `gaudi_spec.load` that say how to execute a model, such as `runner` and `quantize`.
    """
    for name in options.keys() - set(_OPTIONS):
        known = name in {item.name for item in fields(LoadOptions)}
        reason = "is settled when the model is loaded" if known else "is not an option"
        require(False, f"{name} {reason}. adapt takes {', '.join(_OPTIONS)}.")
    checked = read_options(options)
    require(checked.runner != "stock", "runner='stock' is the model's own generate. Leave the model unadapted for it.")
    require_causal(model, "model")
    if assistant_model is not None:
        require_assistant(assistant_model)
    inner = _unwrap(model)
    require("generate" not in vars(inner), "This model has a generate of its own. Delete it first: del model.generate.")
    if not isinstance(inner, AssistedGenerationMixin):
        inner.__class__ = _adapted(inner.__class__, habana.is_patched())
    inner._gaudi_spec = LoadedSource(checked, tokenizer, assistant_model, assistant_tokenizer)
    return model


def from_engine(engine: Engine) -> Any:
    """An object with `generate` and no weights of its own, for a loaded engine. Its calls must give `settings`."""
    gaudi = habana.generation_module()
    model = _weightless(gaudi.GaudiGenerationMixin if gaudi else _NoParent)()
    model._gaudi_spec = Source(engine, engine.prompts.tokenizer)
    config_class = gaudi.GaudiGenerationConfig if gaudi else transformers.GenerationConfig
    model.generation_config = config_class(eos_token_id=list(engine.prompts.eos_token_ids) or None)
    return model


class _NoParent:
    """In place of transformers' `GenerationMixin`, which needs weights, and is slow to import."""

    def generate(self, inputs: Any = None, **arguments: Any) -> NoReturn:
        raise InputError("Without weights, only the assisted loop can decode. Pass settings.")

    _prepare_generation_config = generate  # the first thing that a call without settings asks of its parent


def _unwrap(model: Any) -> Any:
    """The transformers model to which a wrapper of torch.compile, PEFT or DeepSpeed hands `generate`."""
    if isinstance(model, transformers.PreTrainedModel):
        return model
    if hasattr(model, "_orig_mod"):
        return _unwrap(model._orig_mod)
    if hasattr(model, "get_base_model"):
        require(
            not model.active_peft_config.is_prompt_learning,
            "Prompt-learning adapters change the inputs of every step, so they cannot be adapted. LoRA can.",
        )
        return _unwrap(model.get_base_model())
    require(hasattr(model, "module"), f"adapt takes a transformers model, not {type(model).__name__}.")
    return _unwrap(model.module)


@functools.cache
def _adapted(model_class: type, on_gaudi: bool) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new, (model_class,), self.__getstate__()  # pickle would find the original class under this name

    # GaudiGenerationMixin goes last, so that a model's own overrides still come before its methods.
    gaudi = (habana.generation_module().GaudiGenerationMixin,) if on_gaudi else ()
    # save_pretrained and the pipelines go by the class's name, and transformers reads the source of its module.
    namespace = {"__module__": model_class.__module__, "__doc__": model_class.__doc__, "__reduce_ex__": reduce}
    namespace["_unadapted"] = model_class  # for the runners' twins
    return type(model_class.__name__, (AssistedGenerationMixin, model_class, *gaudi), namespace)


def _new(model_class: type) -> Any:
    return object.__new__(_adapted(model_class, habana.is_patched()))


@functools.cache
def _weightless(parent: type) -> type:
    return type("EngineModel", (AssistedGenerationMixin, parent), {"__module__": __name__})
