"""What is known of one request, for the operator: it becomes the request's log line, its metrics and its span."""

import json
import logging
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Final, final
from urllib.parse import quote

from unspool.message import Message, Problem
from unspool.server.errors import explain, reason_for
from unspool.server.log import log_request, logger, stack_of
from unspool.server.metrics import Metrics

# The key of a request's `Observation` in its ASGI scope.
OBSERVATION: Final = "unspool.observation"
# nginx's name for a request whose client left. It is never sent, only counted.
CLIENT_LEFT: Final = 499

# Machines ask for these every few seconds. They are not counted, and logged only if they fail.
_PROBES: Final = ("health", "metrics")
_BROKEN_CALLS: Final = ("truncated", "malformed", "unknown_tool", "invalid")
_MOST_LOGGED: Final = 16
_LONGEST_PATH: Final = 200
_is_plain: Final = re.compile(r"[\w.-]*", re.ASCII).fullmatch


def _quoted(text: str, safe: str) -> str:
    """The text with percent escapes, which nearly no path or address needs."""
    if _is_plain(text.replace(safe, "")):
        return text
    return quote(text, safe, errors="replace")


def finish_reason_of(message: Message | None) -> str:
    """How a choice ended. One that was cancelled, or whose engine failed, has no message."""
    if message is None or message.finish_reason is None:
        return "abort"
    return message.finish_reason


@final
class Observation:
    """None of it is users' text.

    `status` is how the request ended, which for a stream that broke off is not the status that it began with.
    `endpoint` names the route's handler, and stays "none" for a request that is refused before it has one.
    `reply_headers` go into its response, whoever writes that.
    """

    def __init__(self, id: str, scope: Mapping[str, Any], metrics: Metrics) -> None:
        self.id = id
        self.arrived = time.monotonic()
        self.endpoint = "none"
        self.status = CLIENT_LEFT
        self.reply_headers = [(b"x-request-id", id.encode())]
        self._scope = scope
        self._metrics = metrics
        self._error: dict[str, Any] = {}
        self._reason: str | None = None
        self._prompt_tokens: int | None = None
        self._cached_tokens: int | None = None
        self._output_tokens = 0
        self._first_token_seconds: float | None = None
        self._finish_reasons: list[str] = []
        self._calls = 0
        self._problems: Counter[str] | None = None

    @property
    def is_probe(self) -> bool:
        return self.endpoint in _PROBES

    def count_prompt(self, tokens: int) -> None:
        self._prompt_tokens = (self._prompt_tokens or 0) + tokens
        self._metrics.prompt_tokens.inc(tokens)

    def count_cached(self, tokens: int) -> None:
        self._cached_tokens = (self._cached_tokens or 0) + tokens
        self._metrics.cached_tokens.inc(tokens)

    def first_token(self) -> float:
        """Note that a choice has its first token, and return the time."""
        now = time.monotonic()
        self._metrics.first_token.observe(now - self.arrived)
        if self._first_token_seconds is None:
            self._first_token_seconds = now - self.arrived
        return now

    def end_choice(self, index: int, message: Message | None, tokens: int, first_token_at: float | None) -> None:
        """Count a choice that is over."""
        metrics = self._metrics
        self._output_tokens += tokens
        metrics.completion_tokens.inc(tokens)
        reason = finish_reason_of(message)
        self._finish_reasons.append(reason)
        metrics.choices(reason).inc()
        if message is None:
            return
        if tokens > 1 and first_token_at is not None:
            metrics.between_tokens.observe((time.monotonic() - first_token_at) / (tokens - 1))
        if message.tool_calls:
            self._calls += len(message.tool_calls)
            metrics.tool_calls.inc(len(message.tool_calls))
        if message.problems:
            self._count_problems(index, message.problems)

    def not_stored(self, error: Exception) -> None:
        self._metrics.not_stored.inc()
        logger.warning("request=%s The response was not stored. %s", self.id, reason_for(error))

    def fail(self, error: BaseException) -> tuple[int, dict[str, Any]]:
        """Note why the request failed, and return its status and its body in OpenAI's shape."""
        self.status, body = explain(error)
        self._error = body["error"]
        self._reason = reason_for(error)
        if self.status == 500:
            logger.error("request=%s It failed unexpectedly.\n%s", self.id, stack_of(error))
        return self.status, body

    def end(self) -> None:
        """Count the request, and write its line."""
        seconds = time.monotonic() - self.arrived
        if self.is_probe:
            level = logging.DEBUG
        else:
            level = logging.INFO
            self._metrics.requests(self.endpoint, self.status).inc()
            self._metrics.duration(self.endpoint).observe(seconds)
        if self.status >= 500:
            level = logging.WARNING
        if logger.isEnabledFor(level):
            log_request(level, self._line(seconds))

    def span_name(self) -> str:
        return f"{self._scope['method']} {self.endpoint}"

    def span_attributes(self) -> dict[str, Any]:
        """By OpenTelemetry's conventions for HTTP servers and generative AI, where they have a name."""
        attributes: dict[str, Any] = {
            "http.request.method": self._scope["method"],
            "http.response.status_code": self.status,
            "url.path": self._path(),
            "url.scheme": self._scope.get("scheme"),
            "unspool.request_id": self.id,
            "unspool.endpoint": self.endpoint,
            "unspool.reason": self._reason,
            "gen_ai.usage.input_tokens": self._prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": self._cached_tokens,
        }
        if self.status >= 500:
            attributes["error.type"] = str(self.status)
        if self._finish_reasons:
            attributes["gen_ai.usage.output_tokens"] = self._output_tokens
            attributes["gen_ai.response.finish_reasons"] = self._finish_reasons
            attributes["unspool.time_to_first_token"] = self._first_token_seconds
            attributes["unspool.tool_calls"] = self._calls
            attributes["unspool.problems"] = list(self._problems or ())
        return {name: value for name, value in attributes.items() if value is not None}

    def _count_problems(self, index: int, problems: Sequence[Problem]) -> None:
        counts: Counter[str] = Counter(problem.kind for problem in problems)
        self._problems = counts + (self._problems or Counter())
        for kind, count in counts.items():
            self._metrics.problems(kind).inc(count)
        broken = [problem for problem in problems if problem.kind in _BROKEN_CALLS]
        # A problem's text and detail may hold what a user wrote.
        for problem in broken[:_MOST_LOGGED]:
            line = "request=%s The model wrote a broken call: %s, at character %d of choice %d."
            logger.warning(line, self.id, problem.kind, problem.offset, index)
        if len(broken) > _MOST_LOGGED:
            logger.warning("request=%s It wrote %d more in that choice.", self.id, len(broken) - _MOST_LOGGED)

    def _line(self, seconds: float) -> str:
        """In logfmt. A field that has nothing to say is left out."""
        scope = self._scope
        line = f"request={self.id} method={scope['method']} path={self._path()}"
        line += f" status={self.status} seconds={seconds:.3f}"
        if client := scope.get("client"):
            line += f" client={_quoted(client[0], ':')}"  # a proxy's X-Forwarded-For may be anything
        if self._prompt_tokens is not None:
            line += f" prompt_tokens={self._prompt_tokens}"
        if self._cached_tokens is not None:
            line += f" cached_tokens={self._cached_tokens}"
        if self._finish_reasons:
            line += f" output_tokens={self._output_tokens} finish={','.join(dict.fromkeys(self._finish_reasons))}"
        if self._first_token_seconds is not None:
            line += f" first_token_seconds={self._first_token_seconds:.3f}"
        if self._calls:
            line += f" calls={self._calls}"
        if self._problems:
            line += " problems=" + ",".join(f"{kind}:{count}" for kind, count in self._problems.items())
        if self._error.get("code"):
            line += f" code={self._error['code']}"
        if self._error.get("param"):
            line += f" param={_quoted(self._error['param'][:_LONGEST_PATH], '[]')}"
        if self._reason is not None:
            line += f" reason={json.dumps(self._reason)}"
        return line

    def _path(self) -> str:
        return _quoted(self._scope["path"][:_LONGEST_PATH], "/")
