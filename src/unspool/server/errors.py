"""From an exception to what a client gets, a status and a body, and to what the log may say of it."""

from typing import Any

from unspool.errors import BackendError, RequestError
from unspool.prompts.renderer import PromptTooLong
from unspool.protocols.messages.writer import error_body as anthropic_error
from unspool.server.log import redacted

_UNEXPECTED = "The server failed. Its log has the cause."


class HttpError(RequestError):
    """A request's fault whose status is not 400."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message, param, code=code)
        self.status = status


def error_body(message: str, status: int, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    """An error in OpenAI's shape."""
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def for_route(path: str, status: int, body: dict[str, Any]) -> dict[str, Any]:
    """The error in the shape that this route's clients read."""
    if "/v1/messages/" in f"{path}/":
        return anthropic_error(status, body)
    return body


def explain(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The status and the body for an error. A client learns nothing of one that we did not expect."""
    if isinstance(error, RequestError):
        status = error.status if isinstance(error, HttpError) else 400
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else error.code
        return status, error_body(str(error), status, error.param, code)
    if isinstance(error, BackendError):
        return int(error.status), error_body(str(error), error.status)
    return 500, error_body(_UNEXPECTED, 500)


def reason_for(error: BaseException) -> str:
    """The error in words that are safe to log."""
    if isinstance(error, RequestError | BackendError):
        return redacted(str(error))
    return type(error).__qualname__
