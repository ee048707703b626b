import json
import os
import random

import pytest
import torch
import transformers

import gaudi_spec
from gaudi_spec.errors import GaudiSpecError, UnsupportedError
from gaudi_spec.models.checkpoint import fetch_weights, open_checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Window
from tests.support.slots import check_against
from tests.support.tiny import DISTILGPT2, GPT2, SMOL_135M, greedy_reference, tiny_checkpoint, tiny_model

pytestmark = pytest.mark.openvino_env
PROMPTS = ["The quick brown fox", "A cheap drafter guesses several tokens and the target model checks them", "a"]
PAGED, STATEFUL = "paged cache", "a cache for each row"


@pytest.fixture(params=[PAGED, STATEFUL])
def kind(request, monkeypatch):
    """Each way of keeping the cache. The second is what a model gets when OpenVINO cannot page it."""

    if request.param == STATEFUL:
        monkeypatch.delattr("openvino._offline_transformations.paged_attention_transformation")
    return request.param


def assert_drafts_were_accepted_and_rejected(statistics):
    assert 0 < statistics.accepted < statistics.drafted
    assert statistics.tokens_per_round > 1.2


def test_uneven_rows_with_rejected_drafts_give_transformers_logits(exported_target, kind):
    runner = gaudi_spec.load(exported_target, threads=1).target
    assert runner.description == f"f32, CPU, 1 thread, {kind}"
    check_against(tiny_model(), runner, random.Random(0))
    check_against(tiny_model(), runner, random.Random(1), lengths=(256, 33))  # in a second cache, to the context's end


def test_rejection_past_the_edge_of_a_sliding_window(exported_sliding, kind):
    runner = gaudi_spec.load(exported_sliding, threads=1).target
    assert kind in runner.description
    check_against(tiny_model("mistral", sliding_window=11), runner, random.Random(0))


def test_batch_with_both_models_on_openvino_gives_transformers_tokens(exported_target, exported_assistant, kind):
    engine = gaudi_spec.load(exported_target, exported_assistant, threads=1)
    assert (engine.target.name, engine.assistant.name) == ("openvino", "openvino")
    assert engine.assistant.description == f"int8, CPU, 1 thread, {kind}"
    answers = engine.generate(PROMPTS, batch_size=2, max_new_tokens=40, ignore_eos=True, num_assistant_tokens=4)
    for answer in answers:
        assert answer.token_ids == greedy_reference(tiny_model(), answer.request.prompt_ids, 40)
    assert_drafts_were_accepted_and_rejected(engine.statistics)


def test_an_assistant_that_is_not_exported_takes_the_native_runner(exported_target, tiny_assistant):
    engine = gaudi_spec.load(exported_target, tiny_assistant, runner="openvino", threads=1)
    assert (engine.target.name, engine.assistant.name) == ("openvino", "native")
    settings = {"max_new_tokens": 40, "ignore_eos": True, "do_sample": True, "seed": 3}
    assisted = engine.generate(PROMPTS[0], num_assistant_tokens=4, **settings)
    assert_drafts_were_accepted_and_rejected(engine.statistics)
    assert assisted.token_ids == engine.generate(PROMPTS[0], num_assistant_tokens=0, **settings).token_ids


def test_rejected_drafts_leave_no_trace_in_a_quantized_model(exported_assistant):
    runner = gaudi_spec.load(exported_assistant, threads=1).target

    def last_logits(rejected):
        runner.reserve(1, 64)
        runner.step([Window(0, 0, [5, 6, 7, *rejected], 0)])
        return runner.step([Window(0, 3, [8], 1)])

    assert last_logits([9] * 12).equal(last_logits(list(range(100, 112))))


def test_logits_are_the_callers_to_keep(exported_target, kind):
    runner = gaudi_spec.load(exported_target, threads=1).target
    logits = runner.step([Window(0, 0, [5, 6], 2)])
    copy = logits.clone()
    assert not runner.step([Window(0, 0, [7, 8], 2)]).equal(copy)
    assert logits.equal(copy)


def test_a_cache_that_is_not_rolled_back_is_refused(exported_target, monkeypatch):
    def refuse(model):
        raise UnsupportedError("no paged form")

    monkeypatch.setattr("gaudi_spec.runners.openvino.paged._rewrite", refuse)
    monkeypatch.setattr(
        "gaudi_spec.runners.openvino.stateful.StatefulRunner._roll_back", lambda self, request, length: None
    )
    with pytest.raises(GaudiSpecError, match=r"OpenVINO cannot run .* on the CPU"):
        gaudi_spec.load(exported_target, threads=1)


def test_gemma2_keeps_its_cap_on_attention_scores(export, tmp_path, monkeypatch):
    from optimum.exporters.openvino.model_configs import Gemma2OpenVINOConfig

    monkeypatch.setattr(Gemma2OpenVINOConfig, "MAX_TRANSFORMERS_VERSION", None)
    config = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1, "attn_implementation": "eager"}
    runner = gaudi_spec.load(export(tiny_checkpoint(tmp_path, "gemma2", **config)), threads=1).target
    check_against(tiny_model("gemma2", **config), runner, random.Random(0))


def test_an_export_that_dropped_the_cap_is_refused(spare_export):
    config = json.loads((spare_export / "config.json").read_text())
    (spare_export / "config.json").write_text(json.dumps(config | {"attn_logit_softcapping": 50.0}))
    with pytest.raises(GaudiSpecError, match="cap on attention scores"):
        gaudi_spec.load(spare_export, threads=1)


def test_longrope_stops_where_its_factors_would_change(spare_export):
    config = json.loads((spare_export / "config.json").read_text())
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 4.0}
    config.pop("rope_parameters", None)
    config["rope_scaling"] = {"rope_type": "longrope", "original_max_position_embeddings": 64, **factors}
    (spare_export / "config.json").write_text(json.dumps(config))
    assert gaudi_spec.load(spare_export, threads=1).prompts.max_context == 64


@pytest.mark.real_model
@pytest.mark.skipif(
    not os.environ.get("GAUDI_SPEC_REAL_EXPORTS"), reason="set GAUDI_SPEC_REAL_EXPORTS=1: takes minutes"
)
@pytest.mark.parametrize(("target", "assistant"), [(GPT2, DISTILGPT2), (SMOL_135M, None)])
def test_real_models_give_transformers_tokens_at_f32(target, assistant, export):
    def exported(name):
        return export(fetch_weights(open_checkpoint(name, LoadOptions()), LoadOptions()).path)

    drafter = exported(assistant) if assistant else target
    engine = gaudi_spec.load(exported(target), drafter, threads=1, assistant_quantize=None if assistant else "int4")
    assert PAGED in engine.target.description
    prompt = "Alan Turing theorized that computers would one day become"
    answer = engine.generate(prompt, max_new_tokens=48, ignore_eos=True, num_assistant_tokens=5)
    assert_drafts_were_accepted_and_rejected(engine.statistics)
    # One pass shows that every token is the first choice after those before it.
    ids, model = answer.request.prompt_ids, transformers.AutoModelForCausalLM.from_pretrained(target).float()
    logits = model(torch.tensor([[*ids, *answer.token_ids[:-1]]])).logits[0, len(ids) - 1 :]
    assert logits.argmax(-1).tolist() == answer.token_ids
