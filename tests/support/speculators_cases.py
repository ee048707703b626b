"""Tiny drafters that `speculators` saves, with its training pass as the oracle, and respelled in the other dialects."""

import sys
from functools import partial
from unittest import mock

import torch
import transformers

from tests.support.drafters import (
    LAYER,
    MASK,
    Case,
    hidden_states,
    qwen3_target,
    randomize,
    renamed,
    rewrite,
    save_target,
)
from tests.support.families import new_model
from tests.support.tiny import VOCAB_SIZE

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "use_sliding_window": True}
_BLOCK = 5


def _save(kind, folder, target, layers, draft_vocab_size=VOCAB_SIZE, **keys):
    import speculators
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    layers._attn_implementation = "eager"
    about = speculators.SpeculatorsConfig(
        algorithm=kind.lower(),
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=1)],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig.from_pretrained(target),
    )
    keys |= {} if kind == "MTP" else {"draft_vocab_size": draft_vocab_size}
    config = getattr(speculators, f"{kind}SpeculatorConfig")(
        transformer_layer_config=layers, speculators_config=about, **keys
    )
    drafter, ids = randomize(getattr(speculators, f"{kind}DraftModel")(config)), torch.arange(VOCAB_SIZE)
    if draft_vocab_size < VOCAB_SIZE:
        ids = torch.randperm(VOCAB_SIZE, generator=torch.Generator())[:draft_vocab_size].sort().values
        drafter.load_vocab_mappings(torch.isin(torch.arange(VOCAB_SIZE), ids), ids - torch.arange(len(ids)))
    drafter.embed_tokens.weight.fill_(torch.nan)  # which asks for the target's
    drafter.load_verifier_weights()
    drafter.save_pretrained(folder / "drafter")
    return drafter, lambda logits: torch.full((len(logits), VOCAB_SIZE), -torch.inf).index_copy(1, ids, logits)


def _layers(family, count, **changes):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
    return transformers.AutoConfig.for_model(
        family, **LAYER, vocab_size=VOCAB_SIZE, num_hidden_layers=count, **rope | changes
    )


def _taps(model, ids, taps, length):
    """States for the text but its last token, and zeros up to `length`."""
    states = hidden_states(model, ids[:-1])
    return torch.nn.functional.pad(torch.cat([states[tap] for tap in taps], -1), (0, 0, 0, length - len(ids) + 1))


def eagle3(folder, family="llama", layers=None, taps=None, **keys):
    model, target = qwen3_target(folder)
    config = _layers(family, 2, **layers) if layers else _layers(family, 1)
    drafter, spread = _save("Eagle3", folder, target, config, eagle_aux_hidden_state_layer_ids=taps, **keys)

    def oracle(ids, drafts):
        shifted, logits = torch.tensor([ids[1:] + drafts]), []
        states = _taps(model, ids, taps or (2, 3, 4), shifted.shape[1])
        with drafter.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0, len(ids) - 2])):
            drafter(states, shifted, torch.zeros_like(shifted), ttt_steps=len(drafts))
        return spread(torch.stack(logits))

    return Case(target, str(folder / "drafter"), oracle)


def block(folder, kind="DFlash", layers=None, taps=(1, 4, 6), **keys):
    model, target = qwen3_target(folder)
    keys |= {"aux_hidden_state_layer_ids": list(taps), "block_size": _BLOCK, "mask_token_id": MASK}
    drafter, spread = _save(kind, folder, target, _layers("qwen3", 2, **layers or {}), **keys)
    first = int(not drafter.config.sample_from_anchor)

    def run(ids, drafts):
        """What the training pass hands to its loss, for one block at the text's last token."""
        text = torch.tensor([ids + drafts + [0] * _BLOCK])
        anchors, states = torch.arange(text.shape[1])[None] == len(ids) - 1, _taps(model, ids, taps, text.shape[1])
        outputs, loss = [], mock.Mock(return_value=(0, {}))
        with (
            mock.patch.object(sys.modules[type(drafter).__module__], "compute_metrics", loss),
            drafter.norm.register_forward_hook(lambda _, __, out: outputs.append(out[0])),
        ):
            drafter(states, text, anchors, states[..., :64], torch.zeros_like(text), max_anchors=1)
        return loss.call_args, outputs[0], slice(first, first + len(drafts))

    def oracle(ids, drafts):
        call, hidden, rows = run(ids, drafts)
        if kind != "DFlash2":
            return spread(call.args[0][0, rows])
        logits, previous = call.kwargs["unary_logits"][0, rows], torch.tensor([ids[-1], *drafts[:-1]])
        return torch.full_like(logits, -torch.inf).scatter(
            1, *drafter.candidate_selector.select(logits, hidden[rows], previous)
        )

    def confidences(ids, drafts):
        call, _, rows = run(ids, drafts)
        return call.args[2][0, rows].sigmoid()

    return Case(target, str(folder / "drafter"), oracle, _BLOCK - first, confidences if kind == "DSpark" else None)


def mtp(folder):
    """Its training pass keeps no cache from one depth to the next, so only the first draft is compared."""
    model = new_model("qwen3_5")
    drafter, _ = _save("MTP", folder, target := save_target(model, folder), model.config)
    drafter.lm_head.weight.copy_(model.lm_head.weight)

    def oracle(ids, drafts):
        return drafter(torch.tensor([ids + drafts]), hidden_states(model, ids + drafts)[-1])[0][0][0, -1:]

    return Case(target, str(folder / "drafter"), oracle, drafts=1)


def _respelled(make, keys, names=None, drop=(), tensors=lambda stored: stored):
    """The checkpoint as another program spells it: a layer's config with more keys, and perhaps other names."""

    def case(folder):
        made = make(folder)
        rewrite(
            made.assistant,
            lambda config: config["transformer_layer_config"] | keys,
            lambda stored: tensors(renamed({k: v for k, v in stored.items() if k not in drop}, names or {})),
        )
        return made

    return case


def _interleaved(tensors):
    def pairs(tensor):
        return tensor.unflatten(0, (-1, 2, LAYER["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)

    return {name: pairs(one) if ".q_" in name or ".k_" in name else one for name, one in tensors.items()}


_SMALL = {"draft_vocab_size": 100}
_MIDLAYER = {"layers.0.": "midlayer."}
_Z_LAB = {"mask_token_id": MASK, "target_layer_ids": [0, 3, 5]}
_DSPARK = {"markov_rank": 12, "enable_confidence_head": True, "confidence_head_with_markov": True}
_DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 4, "selector_rank": 12, "selector_top_k": 9}
_dspark, _dflash2 = partial(block, kind="DSpark", **_DSPARK), partial(block, kind="DFlash2", **_DFLASH2)
CASES = {
    "eagle3": partial(eagle3, **_SMALL),
    "eagle3-norms-before": partial(eagle3, taps=[0, 5], norm_before_residual=True, norm_before_fc=True),
    "eagle3.1": partial(eagle3, family="qwen3", layers=_SLIDING, fc_norm=True, norm_output=True, **_SMALL),
    "eagle3-safeailab": _respelled(partial(eagle3, **_SMALL), _SMALL, _MIDLAYER, ["embed_tokens.weight"]),
    "eagle3-specforge": _respelled(
        partial(eagle3, taps=[1, 3, 6], **_SMALL),
        {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}}
        | _SMALL,
        _MIDLAYER,
    ),
    "eagle3-deepspec": _respelled(
        partial(eagle3, family="qwen3", taps=[1, 2, 4, 5, 6]),
        {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 3, 4, 5]},
    ),
    "dflash": partial(block, layers=_SLIDING, **_SMALL),
    "dflash-from-anchor": partial(block, layers=_SLIDING, sample_from_anchor=True, sliding_window_non_causal=True),
    "dflash-z-lab": _respelled(
        block, {"architectures": ["DFlashDraftModel"], "block_size": _BLOCK, "dflash_config": _Z_LAB}
    ),
    "dflash-z-lab-default-taps": _respelled(
        partial(block, taps=(2, 5)),
        {"num_target_layers": 7, "dflash_config": {"mask_token_id": MASK, "block_size": _BLOCK}},
    ),
    "dspark": partial(_dspark, **_SMALL),
    "dspark-gated": partial(_dspark, markov_head_type="gated", confidence_head_with_markov=False, **_SMALL),
    "dspark-rnn": partial(_dspark, markov_head_type="rnn", **_SMALL),
    "dspark-deepspec": _respelled(
        partial(_dspark, taps=(0, 4, 6), **_SMALL),
        {"architectures": ["Qwen3DSparkModel"], "block_size": _BLOCK, "mask_token_id": MASK}
        | {"target_layer_ids": [-1, 3, 5], **_DSPARK, **_SMALL},
    ),
    "dspark-specforge-interleaved": _respelled(
        partial(_dspark, **_SMALL),
        {"block_size": _BLOCK, "rope_is_neox_style": False, **_SMALL}
        | {"dflash_config": {"projector_type": "dspark", **_Z_LAB, **_DSPARK}},
        tensors=_interleaved,
    ),
    "dflash2": partial(_dflash2, layers=_SLIDING),
    "dflash2-z-lab": _respelled(
        _dflash2,
        {"architectures": ["DFlash2DraftModel"], "dflash_config": {"block_size": _BLOCK, **_Z_LAB, **_DFLASH2}},
    ),
    "mtp-speculators": mtp,
}
