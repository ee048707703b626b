"""Errors, in the format of the API that was called."""

from typing import Any

from gaudi_spec.errors import InputError

CONTEXT_FULL = "context_length_exceeded"
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_LONGEST = 500  # a message may quote what the client sent


class ApiError(InputError):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message[:_LONGEST])
        self.status, self.code, self.param = status, code, param and param[:_LONGEST]

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self._as_anthropic_says()}}

    def _as_anthropic_says(self) -> str:
        return str(self)

    def for_gemini(self) -> dict[str, Any]:
        status = "INTERNAL" if self.status >= 500 else "INVALID_ARGUMENT"
        return {"error": {"code": self.status, "message": str(self), "status": status}}


class ContextError(ApiError):
    """A prompt that fills the context. Agents compact their conversation when they see their provider's own words."""

    def __init__(self, tokens: int, context: int, param: str | None) -> None:
        self._advice = "Shorten it, or raise --max_context if the model can read more."
        message = (
            f"This model's maximum context length is {context} tokens. However, the prompt has {tokens} tokens, "
            f"so with an answer it exceeds the context window. {self._advice}"
        )
        super().__init__(400, message, code=CONTEXT_FULL, param=param)
        self.tokens, self._most = tokens, min(context, tokens - 1)  # the answer needs a token too

    def _as_anthropic_says(self) -> str:
        return f"prompt is too long: {self.tokens} tokens > {self._most} maximum. {self._advice}"


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, code="invalid_value", param=param)
