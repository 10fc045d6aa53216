"""The log's form, and what keeps users' text out of it."""

import asyncio
import logging
import os
import re
import time
import traceback
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger("unspool.server")

# A client's id goes into headers and log lines as it is, so it may have nothing that means something there.
_REQUEST_ID = re.compile(rb"[\w.:/+=@|~;,{}-]{1,200}")
# A colon, or a quote that is not the apostrophe in "the model's".
_END_OF_OWN_WORDS = re.compile(r"""(?!(?<=\w)'s )['"`]|: """)
_LONGEST_REASON = 300


@dataclass(slots=True)
class RequestMark:
    """Marks the tasks that work for a request. One that it has started may live on, and then no longer does."""

    id: str
    is_open: bool = True


CURRENT_REQUEST: ContextVar[RequestMark | None] = ContextVar("unspool.request", default=None)


def _name_the_request(record: logging.LogRecord) -> bool:
    """Put the request's id before a line that is written on its behalf."""
    mark = CURRENT_REQUEST.get()
    if mark and mark.is_open and not _is_in_callback() and not str(record.msg).startswith("request="):
        record.msg = f"request={mark.id} {record.msg}"
    return True


def _is_in_callback() -> bool:
    """A connection's callbacks have the context of the request that opened it, whichever they work for now."""
    try:
        return asyncio.current_task() is None
    except RuntimeError:  # on another thread
        return False


logger.addFilter(_name_the_request)


def new_request_id() -> str:
    return "req_" + os.urandom(12).hex()


def request_id(given: bytes | None) -> str:
    """The client's `X-Request-Id` if it is a plain one, and otherwise a new id."""
    if given and _REQUEST_ID.fullmatch(given):
        return given.decode()
    return new_request_id()


def redacted(message: str) -> str:
    """An error's message in our own words only, on one line.

    What a message takes from a request, a template or an engine stands in quotes or after a colon, so it is cut there.
    """
    own, *rest = _END_OF_OWN_WORDS.split(message[:_LONGEST_REASON], maxsplit=1)
    return " ".join(own.split()) + (" ..." if rest else "")


def stack_of(error: BaseException) -> str:
    """The tracebacks of an error and its causes, without their messages, which may quote a request."""
    parts: list[str] = []
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        parts.append("".join(traceback.format_tb(cause.__traceback__)) + type(cause).__qualname__)
        cause = cause.__cause__ or cause.__context__
    return "Traceback (most recent call last):\n" + "\nwhich led to:\n".join(reversed(parts))


class LineFormatter(logging.Formatter):
    """Writes the time in UTC, the level and the message."""

    def __init__(self) -> None:
        super().__init__()
        self._second = 0
        self._second_text = ""

    def formatMessage(self, record: logging.LogRecord) -> str:
        if int(record.created) != self._second:
            self._second = int(record.created)
            self._second_text = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(self._second))
        return f"{self._second_text}.{int(record.msecs):03d}Z {record.levelname} {record.message}"


def log_config(level: str) -> dict[str, Any]:
    """The log of `unspool serve`, for `logging.config.dictConfig`. It all goes to standard error."""
    own = {"handlers": ["stderr"], "level": level.upper(), "propagate": False}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"line": {"()": LineFormatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
        "loggers": {"unspool": own, "uvicorn": own, "asyncio": {**own, "level": "ERROR"}},
    }
