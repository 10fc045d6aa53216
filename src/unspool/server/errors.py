"""From an exception to the HTTP status and the body that a client gets."""

import logging
from typing import Any

from unspool.errors import BackendError, RequestError
from unspool.prompts.renderer import PromptTooLong
from unspool.protocols.messages.writer import error_body as anthropic_error

logger = logging.getLogger("unspool.server")


class HttpError(RequestError):
    """A request's fault that has a status or a code of its own."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message, param)
        self.status = status
        self.code = code


def error_body(message: str, status: int, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def for_route(path: str, status: int, body: dict[str, Any]) -> dict[str, Any]:
    """The error in the shape that this route's clients read."""
    return anthropic_error(status, body) if "/v1/messages/" in f"{path}/" else body


def explain(error: BaseException) -> tuple[int, dict[str, Any]]:
    if isinstance(error, HttpError):
        return error.status, error_body(str(error), error.status, error.param, error.code)
    if isinstance(error, RequestError):
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else error.code
        return 400, error_body(str(error), 400, error.param, code)
    if isinstance(error, BackendError):
        logger.warning("%s", error)
        return error.status, error_body(str(error), error.status)
    logger.error("A request failed unexpectedly.", exc_info=error)
    return 500, error_body("The server failed. Its log has the cause.", 500)
