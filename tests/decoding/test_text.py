import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaudi_spec.decoding.text import TextStream
from tests.support.tiny import sentencepiece_tokenizer, tiny_tokenizer

TOKENIZERS = {"bytes": tiny_tokenizer(), "sentencepiece": sentencepiece_tokenizer()}


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(text=st.text("ab \n.é中文🙂👍🏽", max_size=25), special_at=st.integers(0, 30))
def test_streamed_pieces_are_whole_characters_and_add_up_to_the_text(kind, text, special_at):
    tokenizer = TOKENIZERS[kind]
    prompt = tokenizer.encode("b中")
    new = tokenizer.encode("b中" + text)[len(prompt) :]
    new.insert(special_at, tokenizer.eos_token_id)
    stream = TextStream(tokenizer, prompt, ())
    assert "".join(map(stream.push, new)) == text


def test_text_that_only_began_like_a_stop_string_is_released():
    tokenizer = TOKENIZERS["sentencepiece"]
    stream = TextStream(tokenizer, tokenizer.encode("b"), ("b b.",))
    pieces = [stream.push(token) for token in tokenizer.convert_tokens_to_ids(["b", "▁", "b", "▁", "a", "b"])]
    assert (pieces, stream.flush(), stream.stopped) == (["", "", "", "b ", "b a", ""], "b", False)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_final_replacement_character_is_kept_and_a_cut_one_is_not(kind):
    tokenizer = TOKENIZERS[kind]
    prompt = tokenizer.encode("b")
    for new, expected in ((tokenizer.encode("ba\ufffd"), "a\ufffd"), (tokenizer.encode("ba\ufffd中")[:-1], "a\ufffd")):
        stream = TextStream(tokenizer, prompt, ())
        assert "".join(map(stream.push, new[len(prompt) :])) + stream.flush() == expected
