"""A backend's failure, and errors as OpenAI's clients expect them."""

from typing import Any

from unspool.errors import UnspoolError


class BackendError(UnspoolError):
    """The backend failed, or its output ended too soon. `status` is the HTTP status that fits."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


def error_body(message: str, status: int, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
