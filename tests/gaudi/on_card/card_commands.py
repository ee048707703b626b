"""From arguments to results.json."""

import pytest
from habana_frameworks import card

from tests.gaudi.on_card.models import PROMPTS, load
from tests.support.tiny import greedy_reference, tiny_tokenizer

pytestmark = pytest.mark.gaudi_env
TEXTS = ["The quick brown fox jumps over", "A cheap drafter"]


def expected(reference, count=12):
    return [greedy_reference(reference, tiny_tokenizer().encode(text), count) for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", "--use_hpu_graphs --use_kv_cache"),
        ("llama", "--use_hpu_graphs --limit_hpu_graphs --reuse_cache --trim_logits --use_flash_attention"),
        ("llama", "--use_hpu_graphs --reuse_cache --bucket_size 16 --bucket_internal --sdp_on_bf16"),
        ("llama", "--bucket_size 16 --reduce_recompile"),
        ("gpt2", "--use_hpu_graphs"),
    ],
)
def test_with_nothing_to_draft_optimum_habanas_generate_decodes(checkpoint, generate, name, flags):
    folder, reference = checkpoint(name)
    results = generate("--model_name_or_path", folder, "--prompt", *TEXTS, "--batch_size", 2, *flags.split())
    assert (results["runner"], results["token_ids"]) == ("stock", expected(reference))


def test_on_stock_one_rows_end_does_not_blank_the_others(checkpoint):
    folder, reference = checkpoint("llama")
    texts = [greedy_reference(reference, ids, 10) for ids in PROMPTS[:2]]
    end = next(token for token in texts[0][2:] if token not in texts[1])
    answers = load(folder, runner="stock").generate(PROMPTS[:2], batch_size=2, max_new_tokens=10, eos_token_ids=end)
    assert [answer.token_ids for answer in answers] == [texts[0][: texts[0].index(end) + 1], texts[1]]


def test_what_stock_would_get_wrong_goes_to_the_torch_runner(checkpoint, generate):
    assert generate("--model_name_or_path", checkpoint("llama")[0], "--repetition_penalty", 1.3)["runner"] == "torch"


def test_stock_samples_by_seed_and_searches_beams(checkpoint, generate, monkeypatch):
    common = ["--model_name_or_path", checkpoint("llama")[0], "--prompt", TEXTS[0], "--use_hpu_graphs"]
    samples = [generate(*common, "--do_sample", "--top_p", 0.9, "--seed", seed)["token_ids"] for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    # optimum-habana's beam search adds a host tensor to one on the card, and relies on lazy mode to move it.
    monkeypatch.setattr(card, "MAY_MIX", card.MAY_MIX | {"add"})
    beams = generate(*common, "--num_beams", 3, "--num_return_sequences", 2)["token_ids"]
    assert [len(beam) for beam in beams] == [12, 12]
    assert beams[0] != beams[1]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_compare_races_optimum_habana_on_the_same_weights(checkpoint, generate, name):
    folder, reference = checkpoint(name)
    pair = ["--model_name_or_path", folder, "--assistant_model", checkpoint(name, 0.05)[0]]
    results = generate(*pair, "--prompt", *TEXTS, "--use_hpu_graphs", "--compare", "--num_assistant_tokens", 3)
    assert results["token_ids"] == results["comparison"]["plain_token_ids"] == expected(reference)
