"""What a steady round asks of the card, in HPU graphs and with torch.compile."""

import random

import habana_frameworks
import pytest
import torch
from habana_frameworks import card, meter
from habana_frameworks.clock import clock

import gaudi_spec
from gaudi_spec.card import graphs
from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.gaudi.classes import adapt_transformers
from gaudi_spec.runners.base import Path, Window
from tests.gaudi import pricing
from tests.gaudi.on_card.models import PROMPTS, load, save_family, skip_warm_up
from tests.support.tiny import greedy_reference

ROUNDS = 4
DECODING = {"greedy": {}, "top-p": {"do_sample": True, "top_p": 0.9, "seed": 5}}


@pytest.mark.parametrize("drafts", [0, 3])
def test_mixed_rows_that_come_and_go_and_outgrow_a_span_give_the_cpus_text(checkpoint, no_warm_up, tmp_path, drafts):
    """It comes first, since `models` leaves the stand-in in eager mode until the module ends."""
    folder, assistant = (
        save_family(tmp_path / str(noise), "llama", noise, max_position_embeddings=600)[0] for noise in (0, 0.03)
    )
    common = {"max_new_tokens": 20, "ignore_eos": True, "seed": 2}
    cases = [
        (245, {}),
        (70, {"do_sample": True, "top_p": 0.8, "max_new_tokens": 7}),
        (250, {"do_sample": True, "top_k": 9, "presence_penalty": 1.0}),
        (20, {"regex": "(ab|c[0-9]){3,}"}),
        (130, {"logprobs": 2, "prompt_logprobs": True}),
    ]

    def decode(engine, **shape):
        requests = [
            engine.prompts.request(list(range(at + 1, at + length)), Settings(**common | changes, **shape))
            for at, (length, changes) in enumerate(cases)
        ]
        done = {token.request: token.completion for token in engine.run(requests, batch_size=3)}
        return [done[request].token_ids for request in requests]

    expected = decode(gaudi_spec.load(folder, device="cpu", runner="torch"))
    assert decode(load(folder, assistant), num_assistant_tokens=drafts, tree_size=9 if drafts else None) == expected


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_top_p_that_leaves_more_than_the_best_tokens_costs_one_more_read_back(checkpoint, no_warm_up, drafts):
    folder = checkpoint("llama", vocab_size=4 * graphs.BEST, num_hidden_layers=1)[0]
    settings = Settings(24, do_sample=True, temperature=20, top_p=0.9, seed=0, ignore_eos=True, prompt_lookup=False)
    engine = load(folder, folder)
    before = card.counts["read_backs"]
    answer = engine.generate(PROMPTS[0], settings, num_assistant_tokens=drafts)
    timed = 4 if drafts else 0  # the assistant's first rounds
    assert card.counts["read_backs"] - before == 1 + answer.rounds + timed + 1
    on_host = gaudi_spec.load(folder, device="cpu", runner="torch")
    assert answer.token_ids == on_host.generate(PROMPTS[0], settings).token_ids


@pytest.fixture(scope="module", params=[pytest.param("graphs", marks=pytest.mark.both_envs), "compiled"])
def models(request, checkpoint, tmp_path_factory):
    """An engine on the card, the same target on a CPU, and transformers' own. Tracing is slow, so layers are few."""
    compiled = request.param == "compiled"
    (folder, reference), (assistant, _) = (
        save_family(tmp_path_factory.mktemp("round"), "qwen2", noise, num_hidden_layers=1 if compiled else 3)
        for noise in (0, 0.03)
    )
    with pytest.MonkeyPatch.context() as patch:
        skip_warm_up(patch)
        patch.setenv("PT_HPU_LAZY_MODE", str(int(not compiled)))
        patch.setattr(habana_frameworks, "lazy", not compiled)
        engine = load(folder, assistant, torch_compile=compiled)
        assert "no graphs" not in engine.target.description + engine.assistant.description
        yield engine, gaudi_spec.load(folder, device="cpu", runner="torch"), reference


def steady_rounds(engine, settings):
    """The answers so far, and the counts of each round. The first rounds capture graphs, and time the assistant."""
    engine = gaudi_spec.Engine(engine.target, engine.prompts, engine.assistant)
    with engine.session(2, 256) as loop:
        for prompt in PROMPTS[:2]:
            loop.submit(engine.prompts.request(prompt, settings))
        tokens, spent = [token for _ in range(6) for token in loop.advance()], []
        for _ in range(ROUNDS):
            before = card.counts.copy()
            tokens += loop.advance()
            spent.append(card.counts - before)
    answers = {token.request.prompt_ids: token.completion.token_ids for token in tokens}
    return [answers[tuple(prompt)] for prompt in PROMPTS[:2]], spent


@pytest.mark.parametrize("decoding", DECODING)
@pytest.mark.parametrize(("drafts", "tree_size"), [(0, None), (15, None), (3, 15)])
def test_a_round_has_one_read_back_and_two_launches_for_each_level(models, decoding, drafts, tree_size):
    engine, on_host, reference = models
    shape = {"num_assistant_tokens": drafts, "tree_size": tree_size, "prompt_lookup": False}
    settings = Settings(200, ignore_eos=True, **shape, **DECODING[decoding])
    answers, spent = steady_rounds(engine, settings)
    # The target's step and its choice. optimum-habana's qwen marks the start, and each layer twice.
    targets = 2 + (7 if "optimum" in engine.target.description else 0)
    outside = 110 if "compile" in engine.target.description else 0  # the target's masks, embedding and output
    for counts in spent:
        assert 1 + bool(drafts) <= counts["uploads"] <= 1 + bool(drafts) + bool(tree_size)  # a path may have to move
        assert (counts["blocking_uploads"], counts["read_backs"], counts["sorted"], counts["graphs"]) == (0, 1, 0, 0)
        assert counts["operations"] <= outside
        assert 2 + 2 * drafts <= counts["launches"] <= targets + outside + 2 * drafts + 3 * bool(tree_size)
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        assert answer == on_host.generate(prompt, settings, max_new_tokens=len(answer)).token_ids
        assert not settings.greedy or answer == greedy_reference(reference, prompt, len(answer))


@pytest.mark.parametrize("decoding", DECODING)
def test_a_tree_of_one_row_with_lookups_nodes_gives_the_cpus_text(models, decoding):
    engine, on_host, _ = models
    settings = Settings(24, ignore_eos=True, num_assistant_tokens=3, **DECODING[decoding])
    tree, chain = (
        one.generate(PROMPTS[0] * 2, settings, tree_size=size) for one, size in ((engine, 31), (on_host, None))
    )
    assert tree.token_ids == chain.token_ids and tree.rounds < 16


def test_the_widest_tree_and_a_path_through_it_give_transformers_logits(models):
    runner, reference, draw = models[0].target, models[2], random.Random(0)
    models[0].reserve(2, 256)
    text, tokens = PROMPTS[0], draw.choices(range(1, 200), k=63)
    parents = [draw.randrange(-1, at // 3) for at in range(63)]
    runner.step([Window(1, 0, text[:-1], 0)])
    logits = runner.step([Window(1, len(text) - 1, text[-1:] + tokens, 64, parents=parents, drafts=63)])
    path = Draft(list(range(63)), parents=parents).path(62)
    runner.keep([Path(1, len(text), path)])
    after = runner.step([Window(1, len(text) + len(path), [5], 1)])
    runner.last_user = None
    expected = reference(torch.tensor([[*text, *(tokens[at] for at in path), 5]]), use_cache=False).logits[0, -2:]
    torch.testing.assert_close(torch.cat([logits[-1:], after]), expected.detach(), atol=2e-4, rtol=2e-4)


def test_in_plain_rounds_the_card_has_the_next_step_while_the_host_commits(models, monkeypatch):
    engine = models[0]
    monkeypatch.setattr(meter, "launch", lambda recipe: clock.queue(1))
    tokens = engine.stream(PROMPTS[0], max_new_tokens=8, ignore_eos=True, num_assistant_tokens=0)
    assert [clock.card_free > clock.now() for _ in tokens] == [False, *[True] * 6, False]


def test_the_planner_is_told_of_every_graph_that_is_made_in_an_answer(models):
    engine = models[0]
    with engine.session(2, 256) as loop:
        loop.submit(
            engine.prompts.request(PROMPTS[0], Settings(4, ignore_eos=True, num_assistant_tokens=0, logprobs=1))
        )
        steps = []
        while loop.busy:
            graphs, known = card.counts["graphs"], engine.target.compilations
            loop.advance()
            steps.append((card.counts["graphs"] > graphs, engine.target.compilations > known))
    assert set(steps) == {(True, True), (False, False)}


@pytest.mark.gaudi_env
def test_the_simulated_clock_gives_optimum_habana_its_published_speed(tmp_path, monkeypatch):
    monkeypatch.delattr(clock, "thread_time")  # the host's time counts here
    adapt_transformers()
    with pricing.Pricing().applied():
        assert pricing.upstream_speed(tmp_path, "Mistral-7B", 1, 7, 100) == pytest.approx(135, rel=0.05)
