"""A checkpoint as a transformers model, in the host's memory."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import torch
import transformers

from gaudi_spec.errors import GaudiSpecError, InputError, first_line
from gaudi_spec.host.memory import physical_cores, require_memory
from gaudi_spec.models import leftovers, wrappers
from gaudi_spec.models.checkpoint import Checkpoint, is_plain, open_floats
from gaudi_spec.models.config import quantization_method
from gaudi_spec.models.merge import merge
from gaudi_spec.models.tensors import ExpandedTensors
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.checks import Ranks

DTYPE_KEYWORD = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
# transformers 5 then reports a tensor of the wrong shape. Otherwise it raises an error that names none.
_REPORT = {"output_loading_info": True} | ({"ignore_mismatched_sizes": True} if DTYPE_KEYWORD == "dtype" else {})


class Group(Ranks, Protocol):
    """The ranks that share a target."""

    def load(self, build: Callable[[bool], Any]) -> Any:
        """This rank's shard of `build(meta)`."""


def use_threads(options: LoadOptions) -> None:
    """torch counts the machine's cores, not the container's."""
    if options.threads or "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(options.threads or min(physical_cores(), torch.get_num_threads()))


def model_dtype(options: LoadOptions) -> torch.dtype:
    return torch.bfloat16 if options.bf16 else torch.float32


def read_model(
    checkpoint: Checkpoint,
    options: LoadOptions,
    *,
    group: Group | None = None,
    model_class: Any = None,
    **keywords: Any,
) -> Any:
    """The causal model in evaluation mode, with its adapter merged. `keywords` go to `from_pretrained`."""
    keywords = {DTYPE_KEYWORD: model_dtype(options), "attn_implementation": options.attn_implementation, **keywords}
    if model_class in (None, transformers.AutoModelForCausalLM):
        model_class = wrappers.auto_class(checkpoint.config)
        keywords["trust_remote_code"] = options.trust_remote_code
    adapter = checkpoint.adapter

    def build(meta: bool) -> Any:
        if meta:
            from accelerate import init_empty_weights

            with init_empty_weights(include_buffers=False):  # RoPE's frequencies are in no checkpoint
                return build_empty(model_class, _fresh_config(checkpoint, options), **keywords)
        if not checkpoint.wrapper:
            model = _from_pretrained(model_class, checkpoint, options, keywords)
        else:
            model = _from_wrapper(model_class, checkpoint, options, keywords)
        model = wrappers.text_model(merge(model, adapter) if adapter else model)
        wrappers.drop_towers(model)
        return model.eval()

    return group.load(build) if group else build(False)


def build_empty(model_class: Any, config: Any, **keywords: Any) -> Any:
    """Auto classes and model classes name this differently."""
    return (getattr(model_class, "from_config", None) or model_class._from_config)(config, **keywords).eval()


class _MissingTensorsError(InputError):
    pass


def _from_wrapper(model_class: Any, checkpoint: Checkpoint, options: LoadOptions, keywords: dict[str, Any]) -> Any:
    """Its language model, or all of it where an adapter, a quantizer or the tensors go by the wrapper's own names."""
    has_quantizer = quantization_method(checkpoint.wrapper) and not isinstance(open_floats(checkpoint), ExpandedTensors)
    if not ((checkpoint.adapter and checkpoint.adapter.names_wrapper) or has_quantizer):
        with suppress(_MissingTensorsError):
            return _from_pretrained(model_class, checkpoint, options, keywords)
    whole = replace(checkpoint, config=checkpoint.wrapper, wrapper=None)
    return _from_pretrained(wrappers.whole_class(whole.config), whole, options, keywords)


def _from_pretrained(model_class: Any, checkpoint: Checkpoint, options: LoadOptions, keywords: dict[str, Any]) -> Any:
    dtype = keywords[DTYPE_KEYWORD]
    tensors = open_floats(checkpoint, dtype)
    if not ({"device_map", "quantization_config"} & keywords.keys()):
        remedy = "use --bf16 or a smaller model" if dtype == torch.float32 else "use a smaller model"
        require_memory(_loaded_bytes(checkpoint, tensors, dtype), f"the weights of {checkpoint.name}", remedy)
    # transformers 5 stacks whatever experts it finds, and its errors name none of them.
    absent, surplus = leftovers.odd_experts(tensors, checkpoint.config)
    if absent and surplus:  # the stack may have the right size, with experts in each other's places
        _refuse(checkpoint, absent, surplus)
    try:
        if is_plain(checkpoint):
            if checkpoint.weight_files:  # a snapshot may hold both kinds, and only one of them whole
                keywords = {"use_safetensors": checkpoint.weight_files[0].suffix == ".safetensors", **keywords}
            model, report = model_class.from_pretrained(checkpoint.path, **_REPORT, **keywords)
        else:
            config = _fresh_config(checkpoint, options)
            for part in (config, config.get_text_config()) if isinstance(tensors, ExpandedTensors) else ():
                vars(part).pop("quantization_config", None)
            model, report = _from_tensors(model_class, config, dict(tensors), keywords)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        if isinstance(error, RuntimeError):
            _refuse(checkpoint, absent, surplus)
        raise GaudiSpecError(f"transformers cannot load {checkpoint.name}: {first_line(error)}") from error
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError) as error:  # it validates little
        _refuse(checkpoint, absent, surplus)
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"transformers cannot build {checkpoint.name}: {reason} Check its config.json.") from error
    # transformers has filled the misshapen and the missing ones with random numbers.
    if misshapen := report.get("mismatched_keys"):
        _refuse(checkpoint, absent, surplus)
        name, stored, implied = min(misshapen)
        raise InputError(
            f"In {checkpoint.name}, {name} is {list(stored)}, but config.json makes it {list(implied)}. "
            "Copy the model again, with its own config.json."
        )
    unread = leftovers.unexplained(report["unexpected_keys"], checkpoint.config, tensors)
    _refuse(checkpoint, sorted(report["missing_keys"]), unread)
    return model


def _refuse(checkpoint: Checkpoint, missing: list[str], unread: list[str]) -> None:
    """If there are any of either."""
    if missing:
        raise _MissingTensorsError(
            f"{checkpoint.name} lacks {len(missing)} of the tensors that its config calls for, such as {missing[:1]}. "
            "Copy the model again, with its own config.json."
        )
    if unread:
        raise InputError(leftovers.complaint(checkpoint.name, unread))


def _from_tensors(model_class: Any, config: Any, tensors: dict[str, torch.Tensor], keywords: dict[str, Any]) -> Any:
    """For a folder that transformers would read otherwise than the other runners do."""
    keywords = dict(keywords)
    trust = {"trust_remote_code": keywords.pop("trust_remote_code")} if "trust_remote_code" in keywords else {}
    with torch.device("meta"):  # an auto class cannot load without a folder
        model_class = type(build_empty(model_class, copy.deepcopy(config), **trust))
    pair = [tensors.get(name) for name in ("lm_head.weight", "model.embed_tokens.weight")]
    if pair[0] is not None and pair[1] is not None and not torch.equal(pair[0], pair[1]):
        config.tie_word_embeddings = False
    return model_class.from_pretrained(None, config=config, state_dict=tensors, **_REPORT, **keywords)


def _fresh_config(checkpoint: Checkpoint, options: LoadOptions) -> Any:
    """Read again, since optimum-habana may have replaced the config's class by now."""
    if checkpoint.gguf:
        return checkpoint.gguf.config()
    config = transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=options.trust_remote_code)
    return wrappers.text_config(config) if checkpoint.wrapper else config


def _loaded_bytes(checkpoint: Checkpoint, weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> int:
    if isinstance(weights, ExpandedTensors):
        return sum(math.prod(tensor.shape) for tensor in weights.stored.values()) * dtype.itemsize
    stored = sum(file.stat().st_size for file in checkpoint.weight_files)
    if hasattr(checkpoint.config, "quantization_config"):
        return stored
    sample = next((weights[name] for name in weights if name.endswith(".weight")), None)
    return stored if sample is None else stored * dtype.itemsize // sample.element_size()
