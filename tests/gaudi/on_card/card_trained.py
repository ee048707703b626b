"""Trained drafters on the card, against the torch runner on a CPU, which tests/drafters holds to its oracles."""

import habana_frameworks
import pytest
from habana_frameworks import card

import gaudi_spec
from gaudi_spec.decoding.settings import Settings
from tests.gaudi.on_card.card_round import steady_rounds
from tests.gaudi.on_card.models import PROMPTS, load
from tests.gaudi.rig import ROOT
from tests.support import drafters
from tests.support.random_drafters import KINDS, drafts_of, random_drafter, same_drafts

SAMPLING = {"do_sample": True, "top_p": 0.9, "seed": 5}


@pytest.fixture
def pair(checkpoint, tmp_path):
    def make(kind):
        if kind not in KINDS:
            return drafters.CASES[kind](tmp_path)[:2]
        folder, model = checkpoint("qwen2")
        return folder, random_drafter(tmp_path, kind, model.config, draft_vocab_size=None if "dflash" in kind else 100)

    return make


def on_host(target, drafter):
    return gaudi_spec.load(target, drafter, device="cpu", runner="torch")


def with_optimum(*kinds):
    return [pytest.param(kind, marks=pytest.mark.gaudi_env) for kind in kinds]


@pytest.mark.parametrize("kind", [*with_optimum("eagle3", "dflash", "pard"), "dflash2", "pard2", "mtp-moe", "gemma4"])
def test_drafts_are_a_cpus_and_stay_on_the_card(pair, kind, no_warm_up):
    names = pair(kind)
    with load(*names) as engine:
        assert "HPU graphs" in engine.assistant.description
        for settings in ({}, SAMPLING)[: 1 + (kind in ("eagle3", "dflash"))]:
            (got, drafts), (expected, theirs) = (
                drafts_of(one, PROMPTS, batch_size=2, **settings) for one in (engine, on_host(*names))
            )
            assert got == expected and same_drafts(drafts, theirs)
        _, spent = steady_rounds(engine, Settings(200, ignore_eos=True, num_assistant_tokens=4, prompt_lookup=False))
        targets = 2 + (7 if "optimum" in engine.target.description else 0)
        for counts in spent:
            assert (counts["uploads"], counts["blocking_uploads"], counts["read_backs"]) == (2, 0, 1)
            assert (counts["operations"], counts["sorted"], counts["graphs"]) == (0, 0, 0)
            assert counts["launches"] <= targets + (2 if kind.startswith(("d", "p")) else 8)


@pytest.mark.parametrize("kind", ["eagle3", "pard"])
def test_a_tree_gives_the_cpus_text_in_fewer_rounds(pair, kind, no_warm_up):
    """The target's tokens are biased towards a few, so that a random drafter's runners-up are accepted."""
    names, job = pair(kind), {"max_new_tokens": 24, "ignore_eos": True, "prompt_lookup": False} | SAMPLING
    job |= {"num_assistant_tokens": 3, "logit_bias": dict.fromkeys((3, 4, 6, 7), 30), "temperature": 3.0}
    with load(*names) as engine:
        tree, chain = (engine.generate(PROMPTS[0], tree_size=size, **job) for size in (31, None))
    assert tree.token_ids == chain.token_ids == on_host(*names).generate(PROMPTS[0], **job).token_ids
    assert tree.rounds < chain.rounds


def test_no_graph_is_made_after_warm_up(pair):
    names = pair("dspark")
    with load(*names) as engine:
        engine.reserve(1, 128)
        assert "no graphs" not in engine.assistant.description
        before = card.counts["graphs"]
        for settings in ({}, SAMPLING, {"repetition_penalty": 1.3}, {"num_assistant_tokens": None}):
            assert (
                drafts_of(engine, PROMPTS[:1], **settings)[0] == drafts_of(on_host(*names), PROMPTS[:1], **settings)[0]
            )
        assert card.counts["graphs"] == before


def test_blocks_serve_the_rejection_rule_a_grammar_and_a_card_that_chooses_wrongly(pair, no_warm_up):
    names = pair("dflash")
    rejection = SAMPLING | {"acceptance": "rejection", "top_p": 1.0}
    with load(*names) as engine:
        for settings in (rejection, {"regex": "[a-f ]{30}", "ignore_eos": False}):
            assert drafts_of(engine, PROMPTS, **settings)[0] == drafts_of(on_host(*names), PROMPTS, **settings)[0]
    with load(*(names := pair("dspark"))) as engine:
        engine.assistant.queue.chooses = False
        assert same_drafts(drafts_of(engine, PROMPTS)[1], drafts_of(on_host(*names), PROMPTS)[1])


def test_many_rows_get_shorter_blocks(pair, no_warm_up):
    names, prompts = pair("dflash"), [[20 + row, 9] for row in range(32)]
    with load(*names) as engine:
        got, drafts = drafts_of(engine, prompts, batch_size=32, max_new_tokens=6)
    assert got == drafts_of(on_host(*names), prompts, batch_size=32, max_new_tokens=6, num_assistant_tokens=0)[0]
    assert max(len(draft) for draft in drafts.values()) == 3


@pytest.mark.parametrize("kind", ["eagle3", "dspark", "pard2"])
def test_the_same_modules_compile(pair, kind, no_warm_up, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    monkeypatch.setattr(habana_frameworks, "lazy", False)
    names = pair(kind)
    monkeypatch.setattr("gaudi_spec.gaudi.runner.HpuRunner.check", lambda _: None)  # tracing it is slow
    with load(*names, torch_compile=True) as engine:
        assert "torch.compile" in engine.assistant.description
        (got, drafts), (expected, theirs) = (drafts_of(one, PROMPTS[1:2]) for one in (engine, on_host(*names)))
        assert got == expected and same_drafts(drafts, theirs)


@pytest.mark.gaudi_env
def test_a_drafter_stays_in_bf16_beside_an_fp8_target(checkpoint, generate, tmp_path, monkeypatch, no_warm_up):
    monkeypatch.chdir(tmp_path)
    target, model = checkpoint("llama")
    monkeypatch.setenv("QUANT_CONFIG", str(ROOT / "quantization_config/maxabs_measure.json"))
    generate("--model", target, "--bf16")
    monkeypatch.setenv("QUANT_CONFIG", str(ROOT / "quantization_config/maxabs_quant.json"))
    with load(target, random_drafter(tmp_path / "drafter", "dflash", model.config), bf16=True) as engine:
        assert (engine.target.precision, engine.assistant.precision) == ("float8", "bfloat16")
        (drafted, drafts), (plain, _) = (drafts_of(engine, PROMPTS[:1], num_assistant_tokens=count) for count in (4, 0))
        assert drafted == plain and max(map(len, drafts.values())) == 4
