"""The start-up check passes rounding, catches faults, and falls back one path at a time."""

import gc
import weakref

import pytest
import torch
import transformers
from habana_frameworks import card, meter
from habana_frameworks.graph import Graph
from habana_frameworks.torch import hpu

import gaudi_spec
from gaudi_spec.card import graphs, tree_graphs
from gaudi_spec.decoding import noise
from gaudi_spec.decoding.settings import Settings
from gaudi_spec.errors import GaudiSpecError
from gaudi_spec.gaudi import optimized_step
from gaudi_spec.gaudi.backend import GaudiBackend
from gaudi_spec.gaudi.classes import adapt_transformers
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.cache import Cursor
from gaudi_spec.runners.torch.pages import Pages
from gaudi_spec.runners.torch.shapes import CardShapes
from gaudi_spec.runners.torch.taped_step import TapedStep
from tests.gaudi.on_card.models import PROMPTS, load
from tests.support.tiny import greedy_reference

pytestmark = pytest.mark.gaudi_env


def decodes_rightly(engine, reference):
    answer = engine.generate(PROMPTS[0], max_new_tokens=8, ignore_eos=True, prompt_lookup=True)
    return answer.token_ids == greedy_reference(reference, PROMPTS[0], 8)


@pytest.fixture
def one_slot_late(monkeypatch):
    move = Cursor.move
    monkeypatch.setattr(
        Cursor, "move", lambda self, rows, slots, *rest: move(self, rows, (slots + 1) % self.slot_count, *rest)
    )


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_healthy_bf16_passes(checkpoint, name, caplog):
    runner = load(checkpoint(name)[0], bf16=True, attn_softmax_bf16=True).target
    assert "FAILED" not in caplog.text
    assert (runner.precision, runner.verdict.leak) == ("bfloat16", 0)


def test_a_slot_off_by_one_fails_every_path_in_bf16_and_stock_decodes(checkpoint, one_slot_late, caplog):
    engine = load(checkpoint("llama")[0], checkpoint("llama")[0], bf16=True, runner="auto")
    assert caplog.text.count("SELF-CHECK FAILED") == 3
    assert engine.runner_name == "stock"
    assert len(engine.generate(PROMPTS[0], max_new_tokens=4, ignore_eos=True).token_ids) == 4


def test_a_fault_in_optimum_habanas_class_moves_to_transformers(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(optimized_step, "_write_at_slots", lambda past, states, *_: past.buffer.write(states.flip(2)))
    folder, reference = checkpoint("llama-3")
    engine = load(folder)
    assert "SELF-CHECK FAILED" in caplog.text
    assert engine.target.description == "float32, HPU graphs, transformers' class"
    assert decodes_rightly(engine, reference)


@pytest.mark.parametrize("broken", [False, True])
def test_pages_are_checked_in_warm_up_and_given_up_if_they_are_wrong(checkpoint, monkeypatch, caplog, broken):
    shapes, gather = CardShapes.to_warm_up, Pages.gather
    monkeypatch.setattr(CardShapes, "to_warm_up", lambda self: [one for one in shapes(self) if one.paged][:1])
    if broken:
        monkeypatch.setattr(Pages, "gather", lambda pages, stored: gather(pages, stored.roll(1, 0)))
    engine = load(checkpoint("llama", max_position_embeddings=512)[0])
    engine.reserve(2, 512)
    assert caplog.text.count("SELF-CHECK FAILED") == caplog.text.count("target's paged attention") == broken
    assert engine.target.plan([Window(0, 300, [5], 1), Window(1, 0, [5], 1)])[0].shape.paged != broken


def test_graphs_that_replay_stale_inputs_are_given_up(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(Graph, "replay", lambda graph, inputs: graph.outputs)
    folder, reference = checkpoint("llama")
    engine = load(folder)
    assert caplog.text.count("SELF-CHECK FAILED") == 2
    assert engine.target.description == "float32, no graphs, transformers' class"
    assert decodes_rightly(engine, reference)


@pytest.mark.parametrize("fault", ["stale", "not a number", "error"])
def test_a_graph_that_goes_wrong_only_in_warm_up_is_given_up(checkpoint, monkeypatch, caplog, fault):
    replay = Graph.replay

    def faulty(graph, inputs):
        if len(graph.inputs) < 3 or len(graph.inputs[2]) != 16:  # a step that the self-check does not take
            return replay(graph, inputs)
        if fault == "error":
            raise card.DeviceError("The planted fault.")
        if fault == "not a number":
            engine.target.module.cache.layer(0)[1].lines.fill_(torch.nan)
            return replay(graph, inputs)
        return graph.outputs

    monkeypatch.setattr(Graph, "replay", faulty)
    folder, reference = checkpoint("llama")
    engine = load(folder)
    assert "HPU graphs" in engine.target.description
    assert decodes_rightly(engine, reference)
    assert caplog.text.count("SELF-CHECK FAILED for the target's HPU graphs") == 1
    assert engine.target.description == "float32, no graphs, optimum-habana's class"


def fail_in_capture(monkeypatch, width):
    forward = TapedStep.forward

    def faulty(step, shape, *tensors):
        if meter.capturing and shape.width == width:
            raise card.DeviceError("The planted fault.")
        return forward(step, shape, *tensors)

    monkeypatch.setattr(TapedStep, "forward", faulty)


@pytest.mark.parametrize("width", [64, 128], ids=["at start-up", "in warm-up"])
def test_after_a_capture_that_raised_the_card_computes_again(checkpoint, monkeypatch, width):
    fail_in_capture(monkeypatch, width)
    folder, reference = checkpoint("llama")
    engine = load(folder)
    assert decodes_rightly(engine, reference)
    assert "no graphs" in engine.target.description
    assert 0 < engine.target.verdict.error < 1e-3  # a check that computes nothing finds no difference at all


@pytest.mark.parametrize("fault", ["stays in its dry run", "is wrong without graphs"])
def test_a_card_that_does_not_recover_from_a_capture_is_refused(checkpoint, monkeypatch, request, fault):
    engine = load(checkpoint("llama")[0])
    fail_in_capture(monkeypatch, 1)
    if fault == "stays in its dry run":
        monkeypatch.setattr(meter.state, "dry_run", False)  # so that it is restored
        monkeypatch.setattr(hpu.HPUGraph, "capture_end", hpu.HPUGraph.reset)
        monkeypatch.setattr(hpu.HPUGraph, "capture_begin", lambda *_: setattr(meter.state, "dry_run", True))
    else:
        request.getfixturevalue("one_slot_late")
    with pytest.raises(GaudiSpecError, match="Start again without --use_hpu_graphs"):
        engine.reserve(1, 64)


def test_the_graphs_of_a_check_that_raised_are_gone_before_the_next_capture(checkpoint, monkeypatch):
    failed, alive_at_capture, capture, replay = [], [], Graph.__init__, Graph.replay

    def fail_once(graph, inputs):
        if failed:
            return replay(graph, inputs)
        failed.append(weakref.ref(graph))
        raise card.DeviceError("The planted fault.")

    def watch(graph, *arguments):
        alive_at_capture.extend(one() is not None for one in failed)
        capture(graph, *arguments)

    monkeypatch.setattr(Graph, "replay", fail_once)
    monkeypatch.setattr(Graph, "__init__", watch)
    gc.disable()
    try:
        assert load(checkpoint("llama")[0]).target.description == "float32, HPU graphs, transformers' class"
    finally:
        gc.enable()
    assert set(alive_at_capture) == {False}


def test_integers_that_do_not_wrap_move_only_sampled_rounds_to_the_host(checkpoint, monkeypatch, caplog):
    mix = noise._mix
    monkeypatch.setattr(noise, "_mix", lambda word: mix(word.clamp(min=0) if torch.is_tensor(word) else word))
    engine = load(checkpoint("llama")[0], checkpoint("llama", 0.05)[0])
    settings = {"max_new_tokens": 6, "do_sample": True, "seed": 1, "num_assistant_tokens": 2}
    on_host = gaudi_spec.load(checkpoint("llama")[0], device="cpu", runner="torch")
    assert engine.generate(PROMPTS[0], **settings).token_ids == on_host.generate(PROMPTS[0], **settings).token_ids
    assert "SELF-CHECK FAILED for sampling on the device" in caplog.text
    assert (engine.target.queue.chooses, engine.target.queue.samples) == (True, False)


@pytest.mark.parametrize(("fault", "sound"), [("choose", (False, True)), ("open_beam", (True, False))])
def test_a_card_that_loses_the_rejection_rules_distributions_leaves_that_to_the_host(
    checkpoint, monkeypatch, caplog, fault, sound
):
    module = graphs if fault == "choose" else tree_graphs
    healthy = getattr(module, fault)

    def with_another_table(scores, tape, mode, table, *more):
        return healthy(scores, tape, mode, table if table is None else table * 0, *more)

    monkeypatch.setattr(module, fault, with_another_table)
    engine = load(checkpoint("llama")[0], checkpoint("llama", 0.05)[0])
    settings = Settings(12, do_sample=True, seed=1, acceptance="rejection", num_assistant_tokens=2, prompt_lookup=False)
    on_host = gaudi_spec.load(checkpoint("llama")[0], checkpoint("llama", 0.05)[0], device="cpu", runner="torch")
    assert engine.generate(PROMPTS[0], settings).token_ids == on_host.generate(PROMPTS[0], settings).token_ids
    assert "under the rejection rule" in caplog.text
    assert (engine.target.queue.samples, engine.assistant.queue.samples) == sound


def test_a_wrong_sampler_sends_logits_to_the_host(checkpoint, monkeypatch):
    monkeypatch.setattr(graphs, "penalize", lambda logits, *_: logits + 0)
    folder, reference = checkpoint("llama")
    engine = load(folder, folder)
    answer = engine.generate(PROMPTS[0], max_new_tokens=24, ignore_eos=True, num_assistant_tokens=2)
    assert (answer.token_ids, answer.accepted) == (greedy_reference(reference, PROMPTS[0], 24), answer.drafted)
    assert (engine.target.queue.chooses, engine.assistant.queue.chooses) == (False, True)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_users_graphed_model_is_shared_and_still_generates_as_before(checkpoint, name):
    from habana_frameworks.torch.hpu import wrap_in_hpu_graph

    adapt_transformers()
    folder, reference = checkpoint(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model = wrap_in_hpu_graph(model.to("hpu"))
    runner = GaudiBackend().from_model(model, LoadOptions(gaudi=GaudiOptions(use_hpu_graphs=True)), "none")
    assert "HPU graphs" in runner.description
    assert {weight.data_ptr() for weight in runner.model.parameters()} == {w.data_ptr() for w in model.parameters()}
    keywords = {"max_new_tokens": 6, "lazy_mode": True, "hpu_graphs": True, "ignore_eos": True, "pad_token_id": 0}
    ids = model.generate(torch.tensor(PROMPTS[:1]).to("hpu"), **keywords)
    assert ids[0, -6:].tolist() == greedy_reference(reference, PROMPTS[0], 6)
