"""Reads each published way of describing a trained drafter, and refuses one that was made for another target."""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Callable
from typing import Any

import transformers

from gaudi_spec.errors import InputError, first_line, require
from gaudi_spec.models.config import FULL, SLIDING
from gaudi_spec.models.trained.layer_config import SIZES, Keys, flag, layer_config, positive, whole
from gaudi_spec.models.trained.spec import (
    FINAL,
    BlockConvolution,
    DFlash,
    DrafterSpec,
    Eagle3,
    Gemma4Assistant,
    Mtp,
    Pard,
    Qwen4Mtp,
    Sight,
)

_log = logging.getLogger(__name__)

_QWEN3_MTP = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
MTP_FAMILIES = (*_QWEN3_MTP, "qwen4_text", "qwen4_moe_text", "qwen4_exp_text")
_MUSE = "muse_glimmer_assistant"
_MAX_BLOCK = 64
_PADDING = 512  # rows, by which the tables of one tokenizer differ among a family's sizes
_PARD_TEXT = 2048  # tokens; twice the longest text in AMD's recipes for training it
_CHOOSE = "Choose a drafter that was trained for this target, or auto."


def is_trained_drafter(stored: Keys) -> bool:
    """Whether a config.json is that of a drafter, and of no model that could answer by itself."""
    return _reader(stored) not in (None, _pard)


def is_trained_to_draft(stored: Keys) -> bool:
    """Whether it is for `read_drafter`. It may be an ordinary model too."""
    return _reader(stored) is not None


def read_drafter(name: str, stored: Keys, target: Any) -> DrafterSpec:
    """`target` is the config of the target's language model."""
    reader = _reader(stored)
    assert reader
    # Each program nests some of the keys.
    try:
        nested = (stored.get(key) or {} for key in ("transformer_layer_config", "eagle_config", "dflash_config"))
        keys = {key: value for some in (stored, *nested) for key, value in some.items() if value is not None}
        keys.setdefault("vocab_size", target.vocab_size)  # one with no embedding need not state it
        require(not keys.get("quantization_config"), "it is quantized already. Give the one that it was made from.")
        spec = reader(keys, target)
        _require_match(spec, keys, target)
    except InputError as error:
        raise InputError(f"{name} cannot draft for this target: {error}") from None
    except KeyError as error:
        raise InputError(f"The config.json of {name} lacks {error}. Mend it, or choose another drafter.") from None
    except Exception as error:  # transformers validates a config with errors of its own
        raise InputError(f"Cannot read the config.json of {name}: {first_line(error)} Mend the file.") from None
    return spec


def built_in_mtp(target: Any) -> Mtp:
    """One attention layer of the target's family."""
    config = copy.deepcopy(target)
    if config.model_type in _QWEN3_MTP:
        config.num_hidden_layers, config.layer_types = 1, [FULL]
        return Mtp(config=config, taps=(FINAL,), sights=(Sight(),), **_sizes({}, config))
    config.num_hidden_layers, config.layer_types, config.ple_layer_ids = 1, ["indexed_attention"], []
    sizes = _sizes({"target_hidden_size": config.hc_count * config.hidden_size}, config)
    return Qwen4Mtp(config=config, taps=(target.num_hidden_layers,), sights=(Sight(),), **sizes)


def _reader(stored: Keys) -> Callable[[Keys, Any], DrafterSpec] | None:
    if kind := stored.get("speculators_model_type"):
        known = {"eagle3": _eagle3, "mtp": _mtp, "dflash": _dflash, "dspark": _dflash, "dflash2": _dflash}
        return known.get(str(kind), _unknown)
    if stored.get("pard_token") is not None:
        return _pard
    family, architecture = stored.get("model_type"), str(stored.get("architectures")).lower()
    if family in ("gemma4_assistant", "gemma4_unified_assistant"):
        return _gemma4
    # These have the keys of a kind below, and other layers or heads.
    if re.search("peagle|domino|(gemma4|k3)(dspark|eagle3)", architecture):
        return _unknown
    if family == _MUSE or "dflash_config" in stored or "dflash" in architecture or "dspark" in architecture:
        return _dflash
    if "draft_vocab_size" in stored or "eagle3" in architecture:
        return _eagle3
    # EAGLE 1 and 2. Some vision models have the name too, with a family of their own.
    return _unknown if "eagle" in architecture and family in ("llama", "qwen2", "qwen3") else None


def _unknown(keys: Keys, target: Any) -> DrafterSpec:
    kind = keys.get("speculators_model_type") or keys["architectures"]
    raise InputError(f"it is of the kind {kind}. Choose one of the kinds in docs/drafters.md, or auto.")


def _mtp(keys: Keys, target: Any) -> Mtp:
    family, values = keys["model_type"], dict(keys["transformer_layer_config"])
    require(family in _QWEN3_MTP, f"it is a {family} layer, and only those of Qwen3-Next and Qwen3.5 to 3.8 are read.")
    return built_in_mtp(transformers.AutoConfig.for_model(**values))


def _eagle3(keys: Keys, target: Any) -> Eagle3:
    layers, speculators = target.num_hidden_layers, "speculators_model_type" in keys
    require(
        flag(keys, "use_aux_hidden_state", True),
        "it reads only the target's last state, as EAGLE 1 does. Choose one with use_aux_hidden_state.",
    )
    if "target_layer_ids" in keys:  # DeepSpec's
        taps = _after_layers(keys["target_layer_ids"], layers)
    elif ids := keys.get("eagle_aux_hidden_state_layer_ids"):
        # SpecForge nests them and counts a layer's output. Exporters for vLLM nest them too, but count its input, which
        # shows where they start at 2, as its default does, or go past the last layer's number.
        nested = "eagle_aux_hidden_state_layer_ids" in keys.get("eagle_config", {}) and not speculators
        taps = _after_layers(ids, layers) if nested and ids[0] != 2 and max(ids) < layers else _entering_layers(ids)
    else:
        taps = _entering_layers([2, layers // 2, layers - 3])
    qk_norms = keys.get("model_type") == "qwen3" and (speculators or "target_layer_ids" in keys)
    config = layer_config(keys, "qwen3" if qk_norms else "llama")
    flags = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
    variant: dict[str, Any] = {key: flag(keys, key) for key in flags}
    return Eagle3(
        config=config,
        taps=taps,
        sights=tuple(Sight(window, anchored=speculators) for window in _windows(keys, config)),
        **variant,
        **_sizes(keys, config),
    )


def _dflash(keys: Keys, target: Any) -> DFlash:
    kind, config = keys.get("speculators_model_type"), layer_config(keys, "qwen3")
    names = f"{kind} {keys.get('architectures')} {keys.get('projector_type')}".lower()
    dspark, second = "dspark" in names, "dflash2" in names
    projector = keys.get("projector_type", "dflash")
    require(projector in ("dflash", "dflash2", "dspark"), f"its projector_type is {projector!r}, which is not known.")
    # z-lab's call the target's embedding module, and Gemma's scales its output.
    scaled = "dflash_config" in keys and not kind and target.model_type.startswith("gemma")
    if kind:
        taps = _entering_layers(keys["aux_hidden_state_layer_ids"])
    else:
        ids = keys.get("target_layer_ids") or _spread(config.num_hidden_layers, target.num_hidden_layers)
        taps = _after_layers(ids, target.num_hidden_layers)

    def sight(window: int) -> Sight:
        if kind:
            both_ways = not window or flag(keys, "sliding_window_non_causal", second)
            return Sight(window and window + 1, anchored=True, both_ways=both_ways)
        if keys.get("model_type") == _MUSE:
            return Sight(window and window + 1, both_ways=True)
        return Sight(window, both_ways=not flag(keys, "is_causal", bool(window)))

    rank = whole(keys, "markov_rank", 256, least=0) if dspark else 0
    markov = keys.get("markov_head_type", "vanilla") if rank else None
    require(markov in (None, "vanilla", "gated", "rnn"), f"its markov_head_type is {markov!r}, which is not known.")
    convolution = BlockConvolution(whole(keys, "conv_kernel_size", 2, 0), whole(keys, "conv_group_size", 16, 0))
    require(
        not second or (convolution.taps > 0 and convolution.group > 0 and config.hidden_size % convolution.group == 0),
        "its conv_kernel_size or conv_group_size does not fit its hidden size. Mend its config.json.",
    )
    spec = DFlash(
        config=config,
        taps=taps,
        sights=tuple(map(sight, _windows(keys, config))),
        block_size=whole(keys, "block_size"),
        mask_token=whole(keys, "mask_token_id", least=0),
        from_anchor=flag(keys, "sample_from_anchor", dspark),
        embedding_scale=positive(keys, "input_embedding_scale", target.hidden_size**0.5 if scaled else 1),
        logit_scale=positive(keys, "output_multiplier", 1),
        logit_cap=positive(keys, "final_logit_softcapping", 1) if keys.get("final_logit_softcapping") else 0,
        convolution=convolution if second else None,
        markov_head=markov,
        markov_rank=rank,
        confidence_head=dspark and flag(keys, "enable_confidence_head", bool(kind)),
        confidence_with_markov=rank > 0 and flag(keys, "confidence_head_with_markov", True),
        selector_rank=whole(keys, "selector_rank", 256, least=0) if second else 0,
        selector_top_k=max(whole(keys, "selector_top_k", 16, least=0), 1) if second else 0,
        interleaved_rope=not flag(keys, "rope_is_neox_style", True),
        **_sizes(keys, config),
    )
    require(0 < spec.most_drafts < _MAX_BLOCK, f"its block_size is {spec.block_size}. Mend its config.json.")
    require(0 <= spec.mask_token < config.vocab_size, f"its mask token {spec.mask_token} is outside the vocabulary.")
    return spec


def _pard(keys: Keys, target: Any) -> Pard:
    family, rows = keys["model_type"], whole(keys, "vocab_size")
    require(
        family in ("llama", "qwen2", "qwen3") and not flag(keys, "use_sliding_window"),
        "PARD is read only for Llama, Qwen2 and Qwen3 layers with full attention.",
    )
    vocabulary = target.vocab_size if abs(rows - target.vocab_size) < _PADDING else rows
    config = layer_config({**keys, "vocab_size": vocabulary}, family)
    mask, taps = whole(keys, "pard_token", least=0), _pard2_taps(keys, target)
    require(mask < min(rows, config.vocab_size), f"its pard_token {mask} is outside the vocabulary.")
    return Pard(
        config=config,
        taps=taps,
        sights=(Sight(),) * config.num_hidden_layers,
        target_hidden=target.hidden_size,
        draft_vocab_size=config.vocab_size,
        tied=flag(keys, "tie_word_embeddings"),
        stored_vocab_size=rows,
        longest_text=None if taps else _PARD_TEXT,
        side_file="warp_model.bin" if taps else None,
        block_size=16,
        mask_token=mask,
        from_anchor=True,
        feature_scale=positive(keys, "pard2_scale", 0.02),
    )


def _pard2_taps(keys: Keys, target: Any) -> tuple[int, ...]:
    """They index transformers' `hidden_states`. It is trained to do without them too, for targets of another size."""
    if not (flag(keys, "pard2") or keys.get("spd_type") == "pard2"):
        return ()
    ids, states = _layer_ids(keys["pard2_target_layers"], least=-(1 << 30)), target.num_hidden_layers + 1
    if len(ids) * target.hidden_size != whole(keys, "pard2_target_dim") or not -states <= min(ids) <= max(ids) < states:
        _log.info("This PARD-2 was trained beside a target of another size, so it drafts from the tokens alone.")
        return ()
    return tuple(FINAL if index % states == states - 1 else index % states for index in ids)


def _gemma4(keys: Keys, target: Any) -> Gemma4Assistant:
    require(
        target.model_type.startswith("gemma4"),
        f"it reads the cache of a Gemma 4, and the target is a {target.model_type} model. Choose another drafter.",
    )
    for key in (*SIZES, "sliding_window"):
        whole(keys["text_config"], key, 1)
    outer: Any = transformers.CONFIG_MAPPING[keys["model_type"]].from_dict(copy.deepcopy(dict(keys)))
    config, writers = outer.text_config, target.num_hidden_layers - target.num_kv_shared_layers
    last_of_kind = {kind: index for index, kind in enumerate(target.layer_types[:writers])}
    require(set(config.layer_types) <= set(last_of_kind), "it has a type of layer that the target lacks.")
    for index, kind in enumerate(config.layer_types):
        made, has = config.per_layer_config[index].head_dim, target.per_layer_config[last_of_kind[kind]].head_dim
        require(made == has, f"it was made for heads of {made} channels in {kind} (not {has}). {_CHOOSE}")
    clusters = outer.num_centroids if outer.use_ordered_embeddings else 0
    require(
        not clusters or (config.vocab_size % clusters == 0 and 0 < outer.centroid_intermediate_top_k <= clusters),
        "its centroids do not divide its vocabulary. Mend its config.json.",
    )
    window = min(config.sliding_window, target.sliding_window)
    return Gemma4Assistant(
        config=config,
        taps=(FINAL,),
        sights=tuple(Sight(window if kind == SLIDING else 0, anchored=True) for kind in config.layer_types),
        target_hidden=outer.backbone_hidden_size,
        draft_vocab_size=config.vocab_size,
        kv_layers=tuple(last_of_kind[kind] for kind in config.layer_types),
        clusters=clusters,
        chosen_clusters=outer.centroid_intermediate_top_k,
    )


def _entering_layers(ids: list[int]) -> tuple[int, ...]:
    return _layer_ids(ids, least=0)


def _after_layers(ids: list[int], layers: int) -> tuple[int, ...]:
    """These dialects index transformers' `hidden_states`, whose last entry is normed."""
    return tuple(FINAL if index + 1 == layers else index + 1 for index in _layer_ids(ids, least=-1))


def _layer_ids(ids: list[int], least: int) -> tuple[int, ...]:
    require(
        isinstance(ids, list) and ids and all(type(index) is int and index >= least for index in ids),
        f"it reads the states of layers {ids!r}, and the target has no such layers. Mend its config.json.",
    )
    return tuple(ids)


def _spread(count: int, layers: int) -> list[int]:
    return [round(1 + index * (layers - 4) / (count - 1)) for index in range(count)] if count > 1 else [layers // 2]


def _windows(keys: Keys, config: Any) -> list[int]:
    kinds = keys.get("layer_types") or [FULL] * config.num_hidden_layers
    count = config.num_hidden_layers
    require(
        isinstance(kinds, list) and len(kinds) >= count, "its layer_types must list every layer. Mend its config.json."
    )
    return [max(whole(keys, "sliding_window", 0, least=-1), 0) if kind == SLIDING else 0 for kind in kinds[:count]]


def _sizes(keys: Keys, config: Any) -> dict[str, Any]:
    return {
        "target_hidden": whole(keys, "target_hidden_size", config.hidden_size),
        "draft_vocab_size": whole(keys, "draft_vocab_size", config.vocab_size),
    }


def _require_match(spec: DrafterSpec, keys: Keys, target: Any) -> None:
    layers, deepest = target.num_hidden_layers, max(spec.taps, default=0)
    # In TorchSpec's and AngelSpec's configs, `num_target_layers` counts the taps.
    stated = whole(
        keys, "target_num_hidden_layers" if "target_num_hidden_layers" in keys else "num_target_layers", 0, 0
    )
    stated = 0 if stated == len(spec.taps) < deepest else stated
    sizes = {
        "a hidden size of {}": (spec.target_hidden, target.hidden_size),
        "a vocabulary of {}": (spec.config.vocab_size, target.vocab_size),
        "{} layers": (stated or layers, layers),
    }
    if not stated and deepest > layers:
        sizes["at least {} layers"] = (deepest, layers)
    differences = [f"{what.format(made)} (not {has})" for what, (made, has) in sizes.items() if made != has]
    trained_for = keys.get("speculators_config", {}).get("verifier", {}).get("name_or_path")
    require(
        not differences,
        f"it was made for {trained_for or 'a model'} with {', '.join(differences)}. {_CHOOSE}",
    )
    require(spec.draft_vocab_size <= target.vocab_size, "its draft_vocab_size is more than the target's vocabulary.")
    require(deepest <= layers, f"it reads the states entering layer {deepest} of {layers}.")
