"""The tokenizer that a file's metadata describes, and the tokens that end an answer.

transformers' converters split text as GPT-2 does where they do not know better, which gives other tokens and no error.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import generate_merges

from gaudi_spec.models.gguf.config import Unsupported

_SPACE = "▁"
_PADDING = re.compile(r"\[PAD\d+\]")  # what the converter fills the embedding's spare rows with
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)
_ENDS_IF_SPECIAL = ("</s>", "<|eot|>", "<|user|>", "<|observation|>", "<\uff5cend\u2581of\u2581sentence\uff5c>")
# Gemma's markers, which the converter leaves ordinary so that llama.cpp shows them.
_MARKERS = re.compile(r"<(start|end)_of_turn>|<\|[a-z_]+>|<[a-z_]+\|>|<\|\"\|>")


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a piece that is a token is taken without merging
    begins: bool = False  # with the BOS token, unless the file says
    composed: bool = False  # text is normalized to NFC


_SUFFIX, _LEAD, _BLANK = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _SIGNS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+"
_WORD, _CAPITALS = rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_GPT4 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANK}"
_GPT4O = rf"{_WORD}{_SUFFIX}?|{_CAPITALS}{_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_BLANK}"
_TEKKEN = rf"{_WORD}|{_CAPITALS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANK}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANK}"
_QWEN3_5 = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANK}"
_SPLITTINGS = {  # by tokenizer.ggml.pre
    **dict.fromkeys(("gpt-2", "phi-2"), _Splitting((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    "dbrx": _Splitting((_GPT4,)),
    "smaug-bpe": _Splitting((_GPT4,), whole_words=True),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "lfm2"), _Splitting((_GPT4,), whole_words=True, begins=True)),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_TEKKEN,), whole_words=True, begins=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_QWEN2,), composed=True)),
    "qwen35": _Splitting((_QWEN3_5,), composed=True),
    "gpt-4o": _Splitting((_GPT4O,), whole_words=True),
}


class Vocabulary:
    """Checked when it is made. `tokenizer` takes a second or two."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self._gemma = metadata, metadata["general.architecture"].startswith("gemma")
        self._kind, self.tokens = self._get("model"), self._get("tokens") or []
        self._types = self._get("token_type") or [TokenType.NORMAL] * len(self.tokens)
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise Unsupported(f"a tokenizer of the kind {self._kind!r:.40}")
        if self._kind == "gpt2" and self._get("pre") not in _SPLITTINGS:
            raise Unsupported(f"the pre-tokenizer {self._get('pre')!r:.40}, and only {', '.join(_SPLITTINGS)} are read")
        if not self.tokens or len(self._types) != len(self.tokens):
            raise ValueError("its vocabulary is incomplete")
        self.bos, self.pad = self._id("bos"), self._id("padding")
        self.ends = self._ends()

    def tokenizer(self) -> Any:
        texts = self.tokens
        if self._kind != "gpt2":  # the converter spells the spaces of added tokens out
            texts = [_SPACE * len(text) if not text.strip(" ") else text for text in texts]
        size = 1 + max(index for index, text in enumerate(texts) if not _PADDING.fullmatch(text))
        ids = {text: index for index, text in reversed([*enumerate(texts[:size])])}
        backend, begins = self._byte_level(ids) if self._kind == "gpt2" else (self._sentencepiece(ids), True)
        backend.add_tokens([*filter(None, map(self._added, range(size), texts))])
        if self._get("add_bos_token", begins) and self.bos is not None:
            bos = {"id": "bos", "ids": [self.bos], "tokens": [texts[self.bos]]}
            backend.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos $B", [bos])
        named = {"bos": self.bos, "eos": self._id("eos"), "unk": self._id("unknown"), "pad": self.pad}
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=self._chat_template(),
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
            **{f"{role}_token": texts[index] for role, index in named.items() if index is not None and index < size},
        )

    def _byte_level(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        splitting = _SPLITTINGS[self._get("pre")]
        backend = Tokenizer(models.BPE(ids, self._merges(), ignore_merges=splitting.whole_words))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
        if splitting.composed:
            backend.normalizer = normalizers.NFC()
        return backend, splitting.begins

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        """As in llama.cpp, the space that starts a text also follows each special token."""
        if self._get("merges"):
            merges = self._merges()
        else:  # Gemma's added tokens have no useful scores, and its vocabulary is in the order of its merges
            scores = [-index for index in range(len(self.tokens))] if self._gemma else self._get("scores")
            merges = generate_merges(ids, {text: scores[index] for text, index in reversed(ids.items())})
        unknown = "<unk>" if "<unk>" in ids else None
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        marking: list[Any] = [normalizers.Replace(" ", _SPACE)]
        unmarking = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", not self._gemma):
            marking, unmarking = [normalizers.Prepend(_SPACE), *marking], [*unmarking, decoders.Strip(" ", 1, 0)]
        backend.normalizer, backend.decoder = normalizers.Sequence(marking), decoders.Sequence(unmarking)
        return backend

    def _merges(self) -> list[tuple[str, str]]:
        """A merge may itself begin with a space."""
        return [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in self._get("merges") or ()]

    def _added(self, index: int, text: str) -> AddedToken | None:
        """Those that are matched whole."""
        kind, marker = self._types[index], self._gemma and _MARKERS.fullmatch(text)
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or index in self.ends or marker
        if not special and kind != TokenType.USER_DEFINED:
            return None
        phi3 = self._metadata["general.architecture"] == "phi3" and self._kind == "llama"
        strips = phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")  # the blanks that follow
        return AddedToken(text, special=bool(special), normalized=False, rstrip=strips)

    def _ends(self) -> list[int]:
        """A file names one or two. Like llama.cpp, we know the others by their text."""
        known = {text: index for index, text in enumerate(self.tokens) if text in _ENDS}
        for index, text in enumerate(self.tokens) if not self._gemma else ():  # in Gemma, </s> is HTML
            if text in _ENDS_IF_SPECIAL and self._types[index] == TokenType.CONTROL:
                known[text] = index
        listed = [index for index in self._get("eos_token_ids", ()) if 0 <= index < len(self.tokens)]  # by Ollama
        goes_on = known.get("<|end|>") if "<|return|>" in known else None  # gpt-oss, after a message
        ends = dict.fromkeys([*map(self._id, ("eos", "eot", "eom")), *listed, *known.values()])
        return [index for index in ends if index is not None and index != goes_on]

    def _chat_template(self) -> str | dict[str, str] | None:
        prefix = "tokenizer.chat_template"
        named = {key.removeprefix(f"{prefix}."): v for key, v in self._metadata.items() if key.startswith(f"{prefix}.")}
        usual = self._metadata.get(prefix)
        if not all(isinstance(template, str) for template in (usual or "", *named.values())):
            raise ValueError("its chat template is no text")
        return named | {"default": usual} if named and usual else usual

    def _id(self, role: str) -> int | None:
        """Old files of Llama 2's kind leave its ids unsaid. -1, read as unsigned, is for none."""
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if self._kind == "llama" else None
        index = self._get(f"{role}_token_id", usual)
        return index if index is not None and 0 <= index < len(self.tokens) else None

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)
