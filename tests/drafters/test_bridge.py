import pytest

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.drafters.bridge import choose_bridge, same_vocabulary
from tests.support.tiny import CORPUS, sentencepiece_tokenizer, tiny_tokenizer

TEXT = "The quick ab fox 🙂👍🏽 jumps\n    over 你好，世界。这是一个没有空格的很长的句子 the lazy dog. " * 2  # noqa: RUF001
TOKENIZERS = {"bytes": tiny_tokenizer(), "other": tiny_tokenizer(CORPUS[::-1]), "pieces": sentencepiece_tokenizer()}
pairs = pytest.mark.parametrize(("first", "second"), [("bytes", "other"), ("bytes", "pieces"), ("pieces", "bytes")])


def test_vocabularies_are_compared_by_content_not_size():
    extended = tiny_tokenizer()
    extended.add_tokens(["<reserved>"])
    assert len(TOKENIZERS["bytes"]) == len(TOKENIZERS["other"])
    assert not same_vocabulary(TOKENIZERS["bytes"], TOKENIZERS["other"])
    assert same_vocabulary(TOKENIZERS["bytes"], extended)


@pairs
def test_the_assistant_sees_the_targets_text_as_it_grows(first, second):
    target, assistant, ids = TOKENIZERS[first], TOKENIZERS[second], []
    bridge = choose_bridge(target, assistant, len(target), len(assistant))(ids)
    for token in target.encode(TEXT):
        settled = bridge.ids[: bridge.settled]
        ids.append(token)
        text = target.decode(ids)
        assert bridge.update() == (bool(text) and not text.endswith("\ufffd"))
        assert bridge.ids[: len(settled)] == settled
        if bridge.update():
            assert assistant.decode(bridge.ids) == text
    assert len(bridge.ids) - bridge.settled < len(bridge.ids) / 4


@pairs
@pytest.mark.parametrize("continuation", [" ab fox", "ab", " 你好", "🙂 a"])
def test_drafts_come_back_as_the_same_text_without_a_broken_end(first, second, continuation):
    target, assistant = TOKENIZERS[first], TOKENIZERS[second]
    ids = target.encode("A dog.")
    bridge = choose_bridge(target, assistant, len(target), len(assistant))(ids)
    assert bridge.update()
    guesses = assistant.encode(f"A dog.{continuation} 中")[len(bridge.ids) : -1]
    draft = bridge.to_target(Draft(guesses, [0.5] * len(guesses)))
    assert target.decode(ids + draft.tokens) == f"A dog.{continuation} "
    assert len(draft.confidences) == len(draft.tokens)
