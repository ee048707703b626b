"""Errors as HTTP responses, and those that only a server has."""

from starlette.responses import JSONResponse

from gaudi_spec.apis.errors import ApiError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(error: ApiError, path: str) -> JSONResponse:
    body = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    return JSONResponse(body, error.status, _HEADERS.get(error.status))


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")


def client_left() -> ApiError:
    """Nobody reads this, but its status, which is nginx's, is counted."""
    return ApiError(499, "The client has closed the connection.")
