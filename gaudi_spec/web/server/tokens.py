"""/tokenize and /detokenize, as vLLM's and llama.cpp's clients call them."""

from __future__ import annotations

from typing import Annotated, ClassVar

from pydantic import Field

from gaudi_spec.apis.chat import ChatPrompt, Message
from gaudi_spec.apis.errors import invalid
from gaudi_spec.apis.query import encoding
from gaudi_spec.apis.schema import Body, Items, Json
from gaudi_spec.engine.prompts import PromptEncoder


class TokenizeBody(Body, ChatPrompt):
    unsupported: ClassVar = {"with_pieces": (False,), "parse_special": (True,), "chat_template": ()}

    messages: Items[Message] = []
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    # llama.cpp's
    content: str | None = None
    add_special: bool = False

    def answer(self, encoder: PromptEncoder) -> Json:
        ids = self._ids(encoder)
        pieces = encoder.tokenizer.convert_ids_to_tokens(ids) if self.return_token_strs else None
        return {"tokens": ids, "count": len(ids), "max_model_len": encoder.max_context, "token_strs": pieces}

    def _ids(self, encoder: PromptEncoder) -> list[int]:
        if [self.prompt, self.content, self.messages or None].count(None) != 2:
            raise invalid("prompt", "Give one of prompt, content and messages.")
        if self.messages:
            chat = self.options()
            with encoding(encoder, "messages", chat):
                return encoder.encode(self.chat_messages(), chat=chat)
        text, special = (
            (self.content, self.add_special) if self.prompt is None else (self.prompt, self.add_special_tokens)
        )
        if text and special:  # as /v1/completions would read it
            with encoding(encoder, "prompt", None):
                return encoder.encode(text)
        return encoder.tokenizer.encode(text, add_special_tokens=special, verbose=False)


class DetokenizeBody(Body):
    tokens: Items[Annotated[int, Field(ge=0)]]

    def answer(self, encoder: PromptEncoder) -> Json:
        highest = max(self.tokens, default=0)
        if highest >= max(len(encoder.tokenizer), encoder.vocab_size or 0):
            raise invalid("tokens", f"Token id {highest} is outside the model's vocabulary.")
        text = encoder.tokenizer.decode(self.tokens, clean_up_tokenization_spaces=False)
        return {"prompt": text, "content": text}
