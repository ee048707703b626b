"""Tiny trained drafters that transformers' classes save, each with those classes as the oracle of its draft logits."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.families import new_model
from tests.support.tiny import VOCAB_SIZE, tiny_model, tiny_tokenizer

MASK = 7
LAYER = {  # of a drafter for `qwen3_target`
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
}


class Case(NamedTuple):
    target: str
    assistant: str
    # From a text and the drafts that followed it, the logits that each draft was chosen from: [drafts, vocabulary].
    oracle: Callable
    drafts: int = 4  # in a round
    confidences: Callable | None = None  # likewise, where a head estimates them


def randomize(module, seed=3):
    dice = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = 0.15 * torch.randn(parameter.shape, generator=dice) + (parameter.data if is_gain else 0)
    return module.float().eval().requires_grad_(False)


def save_target(model, folder):
    model.save_pretrained(folder / "target")
    tiny_tokenizer().save_pretrained(folder / "target")
    return str(folder / "target")


def qwen3_target(folder, **config):
    model = tiny_model("qwen3", **{"num_hidden_layers": 7} | config)
    return model, save_target(model, folder)


def hidden_states(model, ids):
    return model(torch.tensor([ids]), output_hidden_states=True, use_cache=False).hidden_states


def rewrite(folder, config=None, tensors=None):
    """Pass a checkpoint's config or its tensors through a function."""
    folder = Path(folder)
    if config:
        (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    if tensors:
        stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        changed = {name: tensor.contiguous().clone() for name, tensor in tensors(stored).items()}
        save_file(changed, folder / "model.safetensors", {"format": "pt"})


def renamed(tensors, names):
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def mtp(folder, family="qwen3_5", **changes):
    model = new_model(family, **changes)
    from transformers.modeling_layers import MtpLayer

    target, inner = save_target(model, folder), model.model
    layer = randomize(
        MtpLayer(
            model.config, type(inner.layers[0]), type(inner.norm), model.config.layer_types.index("full_attention")
        )
    )
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
    own = renamed(layer.state_dict(), names | {"mtp_block": "layers.0"})
    rewrite(target, tensors=lambda stored: stored | {f"mtp.{name}": tensor for name, tensor in own.items()})

    def oracle(ids, drafts):
        states = hidden_states(model, ids[:-1])[-1]
        for depth in range(len(drafts)):
            embedded = inner.embed_tokens(torch.tensor([ids[1:] + drafts[:depth]]))
            positions = torch.arange(1, embedded.shape[1] + 1)[None]
            mask = torch.full((positions.shape[1],) * 2, -torch.inf).triu(1)[None, None]
            turns = inner.rotary_emb(embedded, positions.expand(3, 1, -1))
            states = torch.cat([states, layer(embedded, states, turns, mask, positions, None)[:, -1:]], dim=1)
        return model.lm_head(states[0, -len(drafts) :])

    return Case(target, "mtp", oracle)


def qwen4_mtp(folder, family="qwen4-ngrams", **changes):
    model = new_model(family, **changes)
    from transformers.masking_utils import create_compression_mask
    from transformers.modeling_layers import MtpLayerHC

    target, inner, config = save_target(model, folder), model.model, copy.deepcopy(model.config)
    config.num_hidden_layers, config.layer_types, config.ple_layer_ids = 1, ["indexed_attention"], []
    mixer, norm = inner.hyper_connection_mixer, type(inner.hyper_connection_mixer.hc_norm)
    layer = MtpLayerHC(config, type(inner.layers[0]), norm, type(mixer), 0)
    layer.hnorm = norm(config.hc_count * config.hidden_size, eps=config.rms_norm_eps)  # as vLLM and SGLang have it
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "mtp_block": "layers.0"}
    own = renamed(randomize(layer).state_dict(), names)
    own = {f"mtp.{name}": tensor for name, tensor in own.items()}
    own = renamed(own, {"mtp.e_proj": "mtp.fc_embedding", "mtp.h_proj": "mtp.fc_hidden"})
    rewrite(target, tensors=lambda stored: stored | own)
    streams = []  # as they enter the latest mixer
    for last in (mixer, layer.hyper_connection_mixer):
        last.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))

    def oracle(ids, drafts):
        inner(torch.tensor([ids[:-1]]), use_cache=False)
        states, outputs = streams.pop(), []
        for depth in range(len(drafts)):
            embedded = inner.embed_tokens(torch.tensor([ids[1:] + drafts[:depth]]))
            positions = torch.arange(1, embedded.shape[1] + 1)[None]
            mask = create_compression_mask(config=config, inputs_embeds=embedded, attention_mask=None, cache=None)
            turns = inner.rotary_emb(embedded, positions.expand(3, 1, -1))
            outputs.append(layer(embedded, states, turns, mask, positions, None)[0, -1])
            states = torch.cat([states, streams.pop()[:, -1:]], dim=1)
        return model.lm_head(torch.stack(outputs))

    return Case(target, "mtp", oracle)


def muse(folder, block_size=5, **target_config):
    if "muse_glimmer_assistant" not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no DFlash")
    model, target = qwen3_target(folder, **target_config)
    config = transformers.MuseGlimmerAssistantConfig(
        **LAYER,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=9,
        block_size=block_size,
        mask_token_id=MASK,
        target_layer_ids=[0, 3, 6],
    )
    drafter = randomize(transformers.MuseGlimmerAssistantModel(config))
    drafter.save_pretrained(folder / "drafter")
    width = min(block_size, 8)  # on a CPU

    def oracle(ids, drafts):
        states = hidden_states(model, ids[:-1])
        block = model.model.embed_tokens(torch.tensor([[ids[-1], *[MASK] * (width - 1)]]))
        context = torch.cat([states[index + 1] for index in config.target_layer_ids], dim=-1)
        cache = transformers.cache_utils.DFlashCache(config=config)
        cache.set_previous_accepted_tokens(context.shape[1])
        return model.lm_head(drafter(block, context, cache=cache).last_hidden_state[0, 1 : 1 + len(drafts)])

    return Case(target, str(folder / "drafter"), oracle)


def gemma4(folder, family="gemma4-e2b", ordered=True):
    model = new_model(family)
    target, text = save_target(model, folder), copy.deepcopy(model.config.to_dict())
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    text |= {"hidden_size": 32, "num_hidden_layers": 3, "layer_types": kinds, "num_kv_shared_layers": 3}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    if overrides := text.get("per_layer_config"):  # they are those of its full layers
        text["per_layer_config"] = {2: next(iter(overrides.values()))}
    config = transformers.Gemma4AssistantConfig(
        text_config=text,
        backbone_hidden_size=model.config.hidden_size,
        use_ordered_embeddings=ordered,
        num_centroids=16,
        centroid_intermediate_top_k=5,
    )
    drafter = randomize(transformers.Gemma4AssistantForCausalLM(config))
    for layer, scalar in zip(drafter.model.layers, (0.7, 1.1, 0.9), strict=True):
        layer.layer_scalar.fill_(scalar)
    if ordered:
        drafter.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB_SIZE, generator=torch.Generator()))
    drafter.save_pretrained(folder / "drafter")

    def oracle(ids, drafts):
        read = model(torch.tensor([ids[:-1]]), output_hidden_states=True, return_shared_kv_states=True, use_cache=False)
        shared, state, logits = dict(read.shared_kv_states), read.hidden_states[-1][:, -1:], []
        # What the target's cache returns in a plain step.
        shared["sliding_attention"] = [one[:, :, -model.config.sliding_window :] for one in shared["sliding_attention"]]
        for token in [ids[-1], *drafts[:-1]]:
            inputs = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), state], dim=-1)
            out = drafter(inputs_embeds=inputs, position_ids=torch.tensor([[len(ids) - 1]]), shared_kv_states=shared)
            state, scores = out.last_hidden_state, out.logits[0, 0]
            logits.append(scores.masked_fill(scores == scores.min(), -torch.inf) if ordered else scores)
        return torch.stack(logits)

    return Case(target, str(folder / "drafter"), oracle)


def pard(folder, family="llama", taps=None, bias=False, **config):
    """Saved as AMD's trainer saves it. The oracle is one plain pass over the text and the masks."""
    model, target = qwen3_target(folder)
    drafter = randomize(tiny_model(family, hidden_size=32, **config))
    drafter.config.pard_token = MASK
    if taps:
        keys = {"pard2": True, "pard2_target_layers": taps, "pard2_target_dim": 64 * len(taps), "pard2_scale": 0.3}
        drafter.config.update(keys | {"pard2_proj_bias": bias})
    drafter.save_pretrained(folder / "drafter")
    tiny_tokenizer().save_pretrained(folder / "drafter")
    if taps:
        warp = randomize(torch.nn.ModuleDict({"target_proj": torch.nn.Linear(64 * len(taps), 32, bias)}))
        torch.save(warp.state_dict(), folder / "drafter/warp_model.bin")

    def oracle(ids, drafts):
        embedded = drafter.model.embed_tokens(torch.tensor(ids + [MASK] * (len(drafts) - 1)))
        if taps:
            states = torch.cat([hidden_states(model, ids[:-1])[index][0] for index in taps], -1)
            shifted = torch.cat([0 * states[:1], states, states[-1:].expand(len(drafts) - 1, -1)])
            embedded = embedded + 0.3 * warp["target_proj"](shifted)
        logits = drafter(inputs_embeds=embedded[None], use_cache=False).logits[0, -len(drafts) :]
        return torch.nn.functional.pad(logits, (0, VOCAB_SIZE - logits.shape[1]))

    return Case(target, str(folder / "drafter"), oracle)


CASES = {
    "mtp": mtp,
    "mtp-moe": lambda folder: mtp(folder, "qwen3_5_moe"),
    "mtp-qwen4": lambda folder: qwen4_mtp(folder, "qwen4"),
    "mtp-qwen4-moe": lambda folder: qwen4_mtp(folder, "qwen4-ngrams"),
    "dflash-muse": muse,
    "dflash-muse-long-block": lambda folder: muse(folder, block_size=16, tie_word_embeddings=True),
    "gemma4": gemma4,
    "gemma4-dense-head": lambda folder: gemma4(folder, "gemma4-dense", ordered=False),
    "pard": lambda folder: pard(folder, "qwen2", tie_word_embeddings=True, vocab_size=VOCAB_SIZE + 64),
    "pard2": lambda folder: pard(folder, taps=[-1, -4, -8], bias=True),
    "pard2-qwen3": lambda folder: pard(folder, "qwen3", taps=[-1, -2], tie_word_embeddings=True),
}
