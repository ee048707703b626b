"""Trains a DFlash and an EAGLE-3 drafter with `speculators`, and sets our acceptance at each depth against its own.

    tests/drafters/make_env.sh && .venv-speculators/bin/python scripts/check_trained_acceptance.py

The target is a tiny Qwen3 that first learns Python's own help texts, and the drafters learn its greedy answers. Rounds
start after rejections, where text is harder, so both sides are judged at the tokens where our rounds started. It exits
with 1 if they differ by more than 3 points.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import speculators
import torch
import transformers
from loguru import logger
from speculators.losses.eager import ce_loss
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
import gaudi_spec
from tests.support.tiny import tiny_tokenizer

PROMPT, ANSWER, DEPTH, TAPS = 16, 48, 4, [1, 2, 3]
TRAINED_ON, HELD_OUT = 400, 40  # answers
TOLERANCE = 0.03
LOSS = {"ce": (ce_loss, 1.0)}  # the default needs Triton
LAYER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=250, help="of each of the three trainings")
    args = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)
    transformers.logging.disable_progress_bar()
    logger.disable("speculators")
    worst = 0.0
    with tempfile.TemporaryDirectory() as name:
        target, texts = train_target(folder := Path(name) / "target", args.steps)
        states = tapped_states(target, texts)
        print(f"{'acceptance at depth':36}" + "".join(f"{depth + 1:7}" for depth in range(DEPTH)))
        for kind in ("DFlash", "Eagle3"):
            drafter = train_drafter(kind, folder, texts[:TRAINED_ON], states, args.steps)
            drafter.save_pretrained(saved := Path(name) / kind)
            held_out = texts[TRAINED_ON:]
            drafts = [their_drafts(drafter, text, own) for text, own in zip(held_out, states[TRAINED_ON:], strict=True)]
            for runner in ("native", "torch"):
                ours, anchors = our_acceptance(folder, saved, runner, held_out)
                theirs = acceptance(held_out, drafts, anchors)
                for who, shares in ((f"ours, {runner}", ours), ("speculators", theirs)):
                    print(f"{kind:8}{who:28}" + "".join(f"{share:7.1%}" for share in shares), flush=True)
                worst = max(worst, *(abs(one - other) for one, other in zip(ours, theirs, strict=True)))
    print(f"The largest difference is {100 * worst:.1f} points.")
    return int(worst > TOLERANCE)


def train_target(folder: Path, steps: int) -> tuple[Any, Tensor]:
    """Also returns distinct prompts with its answers to them."""
    tokenizer = tiny_tokenizer()
    ids = torch.tensor(tokenizer.encode(" ".join(" ".join(topics.values()).split())[:60_000]))
    model = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=4, **LAYER)
    )

    def loss() -> Tensor:
        batch = ids.unfold(0, PROMPT + ANSWER, 1)[torch.randint(len(ids) - PROMPT - ANSWER, (8,))]
        return model(batch, labels=batch).loss

    fit(model, loss, steps)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    prompts = ids.unfold(0, PROMPT, PROMPT).unique(dim=0)
    prompts = prompts[torch.randperm(len(prompts))[: TRAINED_ON + HELD_OUT]]
    return model, model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=ANSWER).clone()


@torch.no_grad()
def tapped_states(target: Any, texts: Tensor) -> Tensor:
    """The taps side by side, and then the state before the final norm."""
    last: list[Tensor] = []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        hidden = target.model(texts, output_hidden_states=True).hidden_states
    return torch.cat([*(hidden[tap] for tap in TAPS), *last], -1)


def train_drafter(kind: str, target: Path, texts: Tensor, states: Tensor, steps: int) -> Any:
    vocabulary, blocks = transformers.AutoConfig.from_pretrained(target).vocab_size, kind == "DFlash"
    layers = transformers.AutoConfig.for_model(
        "qwen3" if blocks else "llama", vocab_size=vocabulary, num_hidden_layers=1, attn_implementation="eager", **LAYER
    )
    about = speculators.SpeculatorsConfig(
        algorithm=kind.lower(),
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig.from_pretrained(str(target)),
    )
    own = {"eagle_aux_hidden_state_layer_ids": TAPS}
    if blocks:
        own = {"aux_hidden_state_layer_ids": TAPS, "block_size": DEPTH + 1, "mask_token_id": vocabulary - 1}
    config = getattr(speculators, f"{kind}SpeculatorConfig")(
        transformer_layer_config=layers, speculators_config=about, draft_vocab_size=vocabulary, **own
    )
    drafter = getattr(speculators, f"{kind}DraftModel")(config)
    drafter.load_verifier_weights()

    def loss() -> Tensor:
        some = random.sample(range(len(texts)), 3)
        return drafter(**inputs(blocks, texts[some], states[some]), max_anchors=40, loss_config=LOSS)[1]

    return fit(drafter, loss, steps)


def fit(model: Any, loss: Any, steps: int) -> Any:
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


def inputs(blocks: bool, texts: Tensor, states: Tensor) -> dict[str, Tensor]:
    """Texts packed into one sequence. EAGLE-3 reads each token with the taps of the one before."""
    taps, last = states.split([len(TAPS) * LAYER["hidden_size"], LAYER["hidden_size"]], -1)
    positions = torch.arange(texts.shape[1]).expand_as(texts)
    values = {"input_ids": texts, "verifier_last_hidden_states": last, "position_ids": positions}
    values |= {"loss_mask": positions >= PROMPT - 1, "document_ids": torch.arange(len(texts))[:, None].expand_as(texts)}
    if not blocks:
        values, taps = {name: value[:, 1:] for name, value in values.items()}, taps[:, :-1]
    return {name: value.flatten(0, 1)[None].clone() for name, value in (values | {"hidden_states": taps}).items()}


@torch.no_grad()
def their_drafts(drafter: Any, text: Tensor, states: Tensor) -> dict[int, list[int]]:
    """By the position of the anchor, from the pass that its trainer scores."""
    blocks = isinstance(drafter, speculators.DFlashDraftModel)
    given = inputs(
        blocks, *(torch.cat([one, one[: DEPTH + 1]])[None] for one in (text, states))
    )  # room for the last block
    if not blocks:
        return dict(enumerate(torch.cat(drafter(**given, ttt_steps=DEPTH, loss_config=LOSS)[0]).T.tolist(), 1))
    _, logits, _, _, places = drafter._backbone_forward(**given, max_anchors=ANSWER + 1)
    return dict(
        zip(places[:: DEPTH + 1].tolist(), logits.argmax(-1).reshape(-1, DEPTH + 1)[:, 1:].tolist(), strict=True)
    )


def our_acceptance(target: Path, drafter: Path, runner: str, texts: Tensor) -> tuple[list[float], list[list[int]]]:
    """Also returns, for each text, the tokens after which a round started."""
    settings = gaudi_spec.Settings(ANSWER, ignore_eos=True, num_assistant_tokens=DEPTH, prompt_lookup=False)
    anchors = []
    with gaudi_spec.load(target, drafter, device="cpu", runner=runner) as engine:
        for text in texts.tolist():
            tokens = list(engine.stream(text[:PROMPT], settings))
            if [token.id for token in tokens] != text[PROMPT:]:
                sys.exit("Our text is not the target's.")
            anchors.append([at for at, token in enumerate(tokens, PROMPT) if token.origin == "target"])
        return engine.acceptance_by_depth(), anchors


def acceptance(texts: Tensor, drafts: list[dict[int, list[int]]], anchors: list[list[int]]) -> list[float]:
    """At each depth, among the drafts that were right up to there."""
    tries, hits = [0] * DEPTH, [0] * DEPTH
    for text, own, starts in zip(texts.tolist(), drafts, anchors, strict=True):
        for start in starts:
            for depth, (guess, token) in enumerate(zip(own[start], text[start + 1 : -1], strict=False)):
                tries[depth] += 1
                if guess != token:
                    break
                hits[depth] += 1
    return [right / max(count, 1) for right, count in zip(hits, tries, strict=True)]


if __name__ == "__main__":
    sys.exit(main())
