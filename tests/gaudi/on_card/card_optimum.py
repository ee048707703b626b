"""Where optimum-habana decodes, where it must not, and how it is set up as a rival."""

import itertools

import pytest

from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.loading import stock
from gaudi_spec.options import LoadOptions
from tests.gaudi.on_card.models import PROMPTS, load, save_family
from tests.support.tiny import greedy_reference

pytestmark = pytest.mark.gaudi_env


def test_sampling_without_drafts_gives_the_text_that_drafts_give(checkpoint, generate, caplog):
    sampled = ["--model_name_or_path", checkpoint("llama")[0], "--do_sample", "--seed", 3]
    plain, drafted = generate(*sampled), generate(*sampled, "--prompt_lookup")
    assert (plain["runner"], plain["token_ids"]) == ("torch", drafted["token_ids"])
    load(checkpoint("llama")[0], runner="stock").generate(PROMPTS[1], do_sample=True, max_new_tokens=2)
    assert "torch.multinomial" in caplog.text


@pytest.mark.parametrize(
    ("name", "flags", "keeps_cache"),
    [("llama", {}, True), ("qwen3", {}, True), ("llama", {"limit_hpu_graphs": True}, False), ("gpt2", {}, False)],
)
def test_a_baseline_gets_the_flags_of_the_published_speeds(checkpoint, name, flags, keeps_cache):
    folder, reference = checkpoint(name)
    engine = load(folder, use_hpu_graphs=False)
    gaudi = GaudiOptions(use_hpu_graphs=True, **flags)
    rival = stock.from_model(engine.target.model, LoadOptions(gaudi=gaudi), engine.prompts)
    assert (rival.generate_kwargs["reuse_cache"], rival.generate_kwargs["trim_logits"]) == (keeps_cache, name != "gpt2")
    for prompt in (PROMPTS[1], PROMPTS[0] * 2, PROMPTS[2]):  # the first shape comes back after another
        answer = rival.generate(prompt, max_new_tokens=3, ignore_eos=True)
        assert answer.token_ids == greedy_reference(reference, prompt, 3)
    in_bf16 = stock.from_model(engine.target.model, LoadOptions(bf16=True), engine.prompts)
    assert in_bf16.generate_kwargs["attn_softmax_bf16"] == (name != "gpt2")


def test_ctrl_c_in_optimum_habanas_generate_keeps_tokens_that_were_still_on_the_card(checkpoint):
    folder, reference = checkpoint("llama")
    engine, steps, kept = load(folder, runner="stock", use_hpu_graphs=False), itertools.count(), []

    def interrupt(*_):
        if next(steps) == 3:
            raise KeyboardInterrupt

    engine.model.lm_head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        for token in engine.stream(PROMPTS[0], max_new_tokens=9, ignore_eos=True):
            kept.append(token.id)
    assert kept == greedy_reference(reference, PROMPTS[0], 3)


def test_a_llama_whose_heads_do_not_fill_its_hidden_size_loads(checkpoint, tmp_path):
    folder, reference = save_family(tmp_path, "llama-3", 0, head_dim=8)
    engine = load(folder, use_hpu_graphs=False)
    assert engine.target.model.model.layers[0].self_attn.q_proj.out_features == 4 * 8
    assert "optimum-habana's class" in engine.target.description
    answer = engine.generate(PROMPTS[1], max_new_tokens=4, ignore_eos=True)
    assert answer.token_ids == greedy_reference(reference, PROMPTS[1], 4)
