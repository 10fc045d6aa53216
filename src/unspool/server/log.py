"""The log's form, and what keeps users' text out of it."""

import asyncio
import logging
import os
import re
import select
import sys
import time
import traceback
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TextIO

from unspool.outbox import current_outbox

logger = logging.getLogger("unspool.server")
_package_logger = logging.getLogger("unspool")

# A client's id goes into headers and log lines as it is, so it may have nothing that means something there.
_REQUEST_ID = re.compile(rb"[\w.:/+=@|~;,{}-]{1,200}")
# A colon, or a quote that is not the apostrophe in "the model's".
_END_OF_OWN_WORDS = re.compile(r"""(?!(?<=\w)'s )['"`]|: """)
_LONGEST_REASON = 300
# A longer write to a pipe may be mixed with another worker's. A request's line is all ASCII.
_ATOMIC_BYTES = getattr(select, "PIPE_BUF", 512)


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


class LineHandler(logging.StreamHandler[TextIO]):
    """Writes the time in UTC, the level and the message to standard error."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._second = 0, ""
        self._waiting = ""

    def format(self, record: logging.LogRecord) -> str:
        return self._line(record.created, record.levelname, super().format(record))

    def write_soon(self, level: int, message: str) -> None:
        """Write a line along with the others of the event loop's turn, and make no record of it."""
        line = self._line(time.time(), logging.getLevelName(level), message + "\n")
        if len(self._waiting) + len(line) > _ATOMIC_BYTES:
            self._write_waiting()
        is_due = bool(self._waiting)
        self._waiting += line
        if not is_due:
            current_outbox().add(self._write_waiting)

    def _write_waiting(self) -> None:
        lines, self._waiting = self._waiting, ""
        with suppress(OSError, ValueError):  # as in `logging`, a log that fails costs no request
            self.stream.write(lines)
            self.stream.flush()

    def _line(self, now: float, level: str, message: str) -> str:
        second, text = self._second
        if int(now) != second:
            text = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now))
            self._second = int(now), text
        return f"{text}.{int(now % 1 * 1000):03d}Z {level} {message}"


def log_request(level: int, line: str) -> None:
    """Log a request's own line. Where the log is `log_config`'s, it goes straight to the handler."""
    handlers = _package_logger.handlers
    if len(handlers) == 1 and isinstance(handlers[0], LineHandler):
        handlers[0].write_soon(level, line)
    else:
        logger.log(level, line)


def log_config(level: str) -> dict[str, Any]:
    """The log of `unspool serve`, for `logging.config.dictConfig`. It all goes to standard error."""
    own = {"handlers": ["stderr"], "level": level.upper(), "propagate": False}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {"stderr": {"()": LineHandler}},
        "loggers": {"unspool": own, "uvicorn": own, "asyncio": {**own, "level": "ERROR"}},
    }
