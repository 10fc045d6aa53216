"""The log's form, and what keeps users' text out of it."""

import logging
import os
import re
import time
import traceback
from typing import Any

# A client's id goes into headers and log lines as it is, so it may have nothing that means something there.
_REQUEST_ID = re.compile(rb"[\w.:/+=@|~;,{}-]{1,200}")
_QUOTE = re.compile(r"""(?<![A-Za-z])['"`]|: """)
_CLOSED_QUOTE = re.compile(r"""(?<![A-Za-z])(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")""")
_LONGEST_REASON = 300


def new_request_id() -> str:
    return "req_" + os.urandom(12).hex()


def request_id(given: bytes | None) -> str:
    """The client's `X-Request-Id` if it is a plain one, and otherwise a new id."""
    if given and _REQUEST_ID.fullmatch(given):
        return given.decode()
    return new_request_id()


def redacted(message: str) -> str:
    """An error's message in our own words only, on one line.

    What a message takes from a request, a template or an engine stands in quotes or after a colon, and is left out.
    """
    own = _CLOSED_QUOTE.sub("...", message[: 16 * _LONGEST_REASON])
    if rest := _QUOTE.search(own):
        own = own[: rest.start()] + (": ..." if rest[0] == ": " else "...")
    return " ".join(own.split())[:_LONGEST_REASON]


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
