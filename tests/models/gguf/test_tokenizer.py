import json
import random

import pytest
from tokenizers import Regex, Tokenizer
from tokenizers.pre_tokenizers import Split

from gaudi_spec.models.checkpoint import load_tokenizer, open_checkpoint
from gaudi_spec.models.gguf.tokenizer import Vocabulary
from gaudi_spec.options import LoadOptions
from tests.support.gguf_files import vocabulary
from tests.support.tiny import SMOL_135M, sentencepiece_tokenizer, tiny_tokenizer

TEXTS = ["a b ab", "  The quick fox's 12345 \n\n\tdogs", "Ünï 日本語 🙂  x", "a<|endoftext|> b", "x  1 2\r\n"]


def described(architecture="llama", **keys):
    own = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Vocabulary(vocabulary() | own | {"general.architecture": architecture})


def with_tokens(*tokens, kind=3, **keys):
    usual = vocabulary()
    types = usual["tokenizer.ggml.token_type"] + [kind] * len(tokens)
    return described(tokens=[*usual["tokenizer.ggml.tokens"], *tokens], token_type=types, **keys)


@pytest.mark.both_envs
@pytest.mark.parametrize("original", [tiny_tokenizer, sentencepiece_tokenizer])
def test_texts_get_the_original_tokens_and_come_back(original):
    original = original()
    tokens = original.convert_ids_to_tokens(list(range(len(original))))
    pieces = {"model": "llama", "merges": [], "scores": [-float(i) for i in range(len(tokens))], "add_bos_token": False}
    own = pieces if "▁" in tokens else {}
    tokenizer = described(
        tokens=tokens, token_type=[3] + [1] * (len(tokens) - 1), unknown_token_id=0, bos_token_id=0, **own
    ).tokenizer()
    for text in TEXTS:
        assert tokenizer.encode(text) == original.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == original.decode(original.encode(text))


@pytest.mark.real_model
def test_smollm_splits_digits_as_its_own_tokenizer_does():
    checkpoint = open_checkpoint(SMOL_135M, LoadOptions())
    original, model = (
        load_tokenizer(checkpoint, LoadOptions()),
        json.loads((checkpoint.path / "tokenizer.json").read_bytes())["model"],
    )
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3 if index in original.added_tokens_decoder else 1 for index in range(len(tokens))]
    tokenizer = described(pre="smollm", tokens=tokens, token_type=types, merges=model["merges"]).tokenizer()
    own = Tokenizer.from_file(str(checkpoint.path / "tokenizer.json"))
    assert [tokenizer.encode(text) for text in TEXTS] == [own.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("name", ["llama-bpe", "dbrx", "smaug-bpe", "lfm2", "tekken", "qwen2", "qwen35", "gpt-4o"])
def test_text_is_split_as_by_transformers_own_table(name):
    table = pytest.importorskip("transformers.integrations.gguf.gguf_tokenizer_mapping").GGUF_PRE_TOKENIZER_SPLITS
    text = "".join(random.Random(0).choices([*"aAbZ '  \n\r\t/.1279日ǅ\u0301é", "'ll", "'S"], k=5000))
    ours, theirs = (
        described(pre=name).tokenizer().backend_tokenizer.pre_tokenizer,
        Split(Regex(table[name]), "isolated"),
    )
    assert [span for _, span in ours.pre_tokenize_str(text)] == [span for _, span in theirs.pre_tokenize_str(text)]


def test_a_text_begins_with_bos_where_the_file_or_its_kind_says_so():
    assert described(bos_token_id=0).tokenizer().encode("") == []
    assert described(bos_token_id=0, add_bos_token=True).tokenizer().encode("") == [0]
    assert described(bos_token_id=0, pre="llama-bpe").tokenizer().encode("") == [0]
    assert described(bos_token_id=0, pre="llama-bpe", add_bos_token=False).tokenizer().encode("") == []


def test_answers_end_at_the_named_tokens_and_the_known_ones_but_not_at_the_end_of_a_harmony_message():
    assert with_tokens("<|im_start|>", "<|im_end|>", "<own>", eot_token_id=322).ends == [0, 322, 321]
    assert with_tokens("<|end|>").ends == [0, 320]
    assert with_tokens("<|end|>", "<|return|>", "<|call|>", eot_token_id=320).ends == [0, 321, 322]


def test_added_tokens_stay_whole_and_only_markers_are_special():
    tokenizer = with_tokens("<think>", "<start_of_turn>", kind=4, architecture="gemma3").tokenizer()
    assert tokenizer.encode("<think><start_of_turn>") == [320, 321]
    assert tokenizer.decode([320, 321, 0], skip_special_tokens=True) == "<think>"
    assert len(with_tokens("[PAD320]", "[PAD321]", kind=5).tokenizer()) == 320
