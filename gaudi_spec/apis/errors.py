"""Errors, in the format of the API that was called."""

from typing import Any

from gaudi_spec.errors import InputError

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
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def for_gemini(self) -> dict[str, Any]:
        status = "INTERNAL" if self.status >= 500 else "INVALID_ARGUMENT"
        return {"error": {"code": self.status, "message": str(self), "status": status}}


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, code="invalid_value", param=param)
