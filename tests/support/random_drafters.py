"""Tiny drafters of random weights, written by name, so that they need neither transformers 5 nor `speculators`."""

import json
from unittest import mock

import torch
from safetensors.torch import save_file

from gaudi_spec.drafters.assistant import AssistantModel

KINDS = ("eagle3", "dflash", "dspark", "dflash2", "pard", "pard2")
_HEADS, _HEAD, _INNER, _RANK = 2, 8, 24, 6


def random_drafter(folder, kind, target, taps=(0, 1), block_size=5, draft_vocab_size=None):
    """For a target with this config. Those with `draft_vocab_size` have an output layer of their own."""
    hidden, vocabulary, eagle = target.hidden_size, target.vocab_size, kind == "eagle3"
    rows, inputs = draft_vocab_size or vocabulary, 2 * hidden if eagle else hidden
    layer = {"hidden_size": hidden, "intermediate_size": _INNER, "num_hidden_layers": 1, "vocab_size": vocabulary}
    layer |= {"num_attention_heads": _HEADS, "num_key_value_heads": 1, "head_dim": _HEAD, "model_type": "qwen3"}
    config = {"speculators_model_type": kind, "transformer_layer_config": layer, "draft_vocab_size": rows}
    config |= {"eagle_aux_hidden_state_layer_ids": taps, "aux_hidden_state_layer_ids": taps, "mask_token_id": 7}
    config |= {"block_size": block_size, "markov_rank": _RANK, "markov_head_type": "rnn", "selector_rank": _RANK}

    own = {f"self_attn.{side}_proj": (_HEAD, inputs) for side in "kv"} | {
        f"self_attn.{side}_norm": (_HEAD,) for side in "qk"
    }
    own |= {"self_attn.q_proj": (_HEADS * _HEAD, inputs), "self_attn.o_proj": (hidden, _HEADS * _HEAD)}
    own |= {"mlp.gate_proj": (_INNER, hidden), "mlp.up_proj": (_INNER, hidden), "mlp.down_proj": (hidden, _INNER)}
    own |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    modules = {f"layers.0.{name}": shape for name, shape in own.items()}
    modules |= {"fc": (hidden, len(taps) * hidden), "norm": (hidden,), "layers.0." * eagle + "hidden_norm": (hidden,)}
    if kind.startswith("pard"):
        del modules["hidden_norm"]
        modules["embed_tokens"], draft_vocab_size, rows = (vocabulary, hidden), None, vocabulary
        config = layer | {"pard_token": 7, "tie_word_embeddings": True, "pard2": kind == "pard2"}
        config |= {"pard2_target_layers": taps, "pard2_target_dim": len(taps) * hidden, "pard2_scale": 0.5}
    modules |= {"lm_head": (rows, hidden)} if draft_vocab_size else {}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    if kind == "dspark":
        shapes |= {"markov_head.markov_w1.weight": (vocabulary, _RANK), "markov_head.markov_w2.weight": (rows, _RANK)}
        for name, outputs, ranks in (("markov_head.joint_proj", 3 * _RANK, 2), ("confidence_head.proj", 1, 1)):
            shapes |= {f"{name}.weight": (outputs, hidden + ranks * _RANK), f"{name}.bias": (outputs,)}
    if kind == "dflash2":
        shapes |= {f"candidate_selector.{side}cessor_codebook": (vocabulary, _RANK) for side in ("prede", "suc")}
        shapes["candidate_selector.hidden_projection.weight"] = (_RANK, hidden)
        for part in ("layers.0.attention_conv", "layers.0.mlp_conv"):
            shapes |= {f"{part}.base_kernel": (2, 2, hidden), f"{part}.kernel_projection.weight": (hidden // 4, hidden)}

    dice = torch.Generator().manual_seed(0)
    tensors = {name: 0.3 * torch.randn(shape, generator=dice) + (len(shape) == 1) for name, shape in shapes.items()}
    tensors |= {"d2t": torch.arange(rows) // 2} if rows < vocabulary else {}
    folder.mkdir(parents=True, exist_ok=True)
    if kind.startswith("pard"):
        torch.save({"target_proj.weight": tensors.pop("fc.weight")}, folder / "warp_model.bin")
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def drafts_of(engine, prompts, **settings):
    """The answers, and every draft by the text that it follows."""
    drafts = {}
    settings = {"max_new_tokens": 8, "ignore_eos": True, "prompt_lookup": False, "num_assistant_tokens": 4} | settings
    observe = AssistantModel.observe

    def noting(drafter, tree, committed, logits):
        tokens, node = [], tree.root
        while own := {child: child.evidence[drafter] for child in node.children.values() if drafter in child.evidence}:
            node = max(own, key=own.get)
            tokens.append(node.path[-1])
        tokens = tree.unread.chain().tokens if tree.unread else tokens
        drafts[tuple(tree.row.ids[: -len(committed)])] = tokens
        observe(drafter, tree, committed, logits)

    with mock.patch.object(AssistantModel, "observe", noting):
        answers = engine.generate(prompts, **settings)
    return [answer.token_ids for answer in answers], drafts


def same_drafts(got, expected):
    pairs = [pair for text in got.keys() & expected.keys() for pair in zip(got[text], expected[text], strict=False)]
    return len(pairs) > 12 and all(ours == theirs for ours, theirs in pairs)
