"""From an exception to the HTTP status and the body that a client gets."""

import logging
from typing import Any

from unspool.errors import RequestError
from unspool.openai import BackendError
from unspool.openai.errors import error_body

logger = logging.getLogger("unspool.server")


class Refusal(RequestError):
    """A request's fault that has a status or a code of its own."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message, param)
        self.status = status
        self.code = code


def explain(error: BaseException) -> tuple[int, dict[str, Any]]:
    if isinstance(error, Refusal):
        return error.status, error_body(str(error), error.status, error.param, error.code)
    if isinstance(error, RequestError):
        return 400, error_body(str(error), 400, error.param)
    if isinstance(error, BackendError):
        logger.warning("%s", error)
        return error.status, error_body(str(error), error.status)
    logger.error("A request failed unexpectedly.", exc_info=error)
    return 500, error_body("The server failed. Its log has the cause.", 500)
