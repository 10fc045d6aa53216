"""Our errors for an engine's. What could tell a client about the network behind this server goes to the log only."""

import logging
import re
from codecs import BOM_UTF8
from collections.abc import Collection

import msgspec

from unspool.chat.sampling import Sampling
from unspool.errors import BackendError, RequestError, UnspoolError

logger = logging.getLogger("unspool.server")

# What reading an answer of an unexpected shape can raise.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

# The engines tell these faults of a request only in words, and llama.cpp gives some of them status 500.
_TOO_LONG = re.compile(
    "maximum (context|model) length|(available|max) context size|too large to process|exceeds the context length"
)
_ONLY_EMBEDS = "does not logits computation"
# A router's errors name its workers so.
_ADDRESS = re.compile(
    r"""
      \b[a-z]{2,8}://[^\s"')]+                          # a URL
    | \b\d{1,3}(\.\d{1,3}){3}\b(:\d+)?                  # IPv4
    | \b[\da-f]{4}(:[\da-f]{1,4}){0,6}::[\da-f:]+       # IPv6, in its short form
    | \[[\da-f:]{2,39}\]:\d+                            # IPv6 with a port
    | \b[a-z][\w.-]{0,252}:\d{2,5}\b                    # a host with a port
    | \b[a-z][\w.-]{0,252}\.(local|internal|svc|lan|corp|com|net|org)\b(?![.\w]\w)   # a host in a common domain
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PROXY_STATUSES = (403, 404, 408, 413, 429, 500, 502, 503, 504)
_SEE_THE_LOG = "The server's log has its answer."
_MOST_LOGGED = 500
# A `min_tokens` of so many is meant never to be reached.
_NO_LIMIT = 2**30


class KeyRefused(BackendError):
    """The engine takes no request without another key. Its answer may quote ours, so that is not even logged."""

    def __init__(self) -> None:
        super().__init__("The engine refuses this server's key, with status 401. Is --engine-api-key right?")


def engine_error(status: object, message: str) -> UnspoolError:
    """Our error for one of the engine's. Only a fault of the request is passed on as the client's."""
    if status in (400, 500) and _TOO_LONG.search(message):
        return RequestError(f"The engine refused the request: {_masked(message)}", code="context_length_exceeded")
    if _ONLY_EMBEDS in message:
        return model_cannot("generate text")
    if status in (400, 413, 422, 501):
        return RequestError(f"The engine refused the request: {_masked(message)}")
    if status in (502, 504) or _ADDRESS.search(message):  # these statuses are a proxy's
        message = _logged(message)
    if status in (429, 503):
        return BackendError(f"The engine is unavailable: {message}", 503)
    if status:
        return BackendError(f"The engine failed with status {status}: {message}")
    return BackendError(f"The engine failed: {message}")


def proxy_error(status: int, page: bytes) -> UnspoolError:
    """Our error for a page that no engine sends. Only its size can be the request's fault."""
    see_the_log = _logged(page[:_MOST_LOGGED].decode(errors="replace"))
    if status == 413:
        return RequestError(f"The request is too large for a proxy in front of the engine. {see_the_log}")
    message = f"A proxy or a web server answered in the engine's place, with status {status}. {see_the_log}"
    return BackendError(message, 503 if status in (429, 503) else 502)


def is_proxys_page(status: int, body: bytes) -> bool:
    """Whether a response is HTML, or has a proxy's status and no engine's error, as from Envoy, Kong or a router."""
    if body.removeprefix(BOM_UTF8).lstrip().startswith(b"<"):
        return True
    if not body or body.startswith(b'{"detail":'):  # the engines' web frameworks answer so
        return False
    return status in _PROXY_STATUSES and _parse_error(body) is None


def error_in(body: bytes) -> tuple[object, str]:
    """The status and the message of an error's body or frame. Anything else, such as a proxy's page, is only logged."""
    if error := _parse_error(body):
        return error
    if not body:  # as from the engines' health checks
        return None, "It gives no reason."
    text = body[:_MOST_LOGGED].decode(errors="replace")
    return None, f"Its answer is not an engine's. Are --engine and --engine-url right? {_logged(text)}"


def _parse_error(body: bytes) -> tuple[object, str] | None:
    try:
        answer = msgspec.json.decode(body)
        error = answer if answer.get("object") == "error" else answer["error"]  # the first is SGLang's
        if isinstance(error, dict):
            return error.get("code"), str(error["message"])
        return None, str(error)
    except UNREADABLE:
        return None


def as_ours(error: Exception) -> UnspoolError:
    """Our error for one that was raised while an engine's answer was read."""
    if isinstance(error, UnspoolError):
        return error
    return BackendError(f"The engine's answer cannot be read. Is --engine right? {_logged(repr(error))}")


def model_cannot(task: str) -> RequestError:
    """The refusal of a request for a task that is not the model's, such as "generate text"."""
    return RequestError(f"The engine's model does not {task}.", "model")


def cannot_honour(engine: str, field: str, reason: str = "it has no such setting") -> RequestError:
    """The refusal of a request's field by one kind of engine."""
    return RequestError(f"{engine} cannot honour {field}: {reason}. Leave it out.", field)


def check_native(engine: str, sampling: Sampling, native_fields: Collection[str] = ()) -> None:
    """Refuse the fields of other engines than this, and a regex beside another constraint."""
    for name in sampling.native:
        if name not in native_fields:
            raise cannot_honour(engine, name)
    if "regex" in sampling.native and sampling.is_constrained:
        raise RequestError("regex cannot go with response_format, a strict tool or a forced call.", "regex")


def check_may_end(engine: str, sampling: Sampling, room: int | None) -> None:
    """Refuse a constraint on an output that may never end, in a context with so much `room`.

    Once the constraint is complete, SGLang's sampler would have no token left to draw.
    """
    limit = sampling.max_tokens or room or _NO_LIMIT
    if sampling.min_tokens >= limit and (sampling.is_constrained or "regex" in sampling.native):
        problem = "ignore_eos, or a min_tokens of the whole limit, beside a grammar, a schema or a forced call"
        raise RequestError(f"{engine} cannot honour {problem}. Leave it out.", "ignore_eos")


def is_outage(error: UnspoolError) -> bool:
    """Whether the engine is down or busy, which says nothing about what it was asked."""
    return isinstance(error, BackendError) and error.status in (503, 504)


def ended_early() -> BackendError:
    return BackendError("The engine's stream ended before the generation did.")


def _masked(message: str) -> str:
    """A message that the client needs in order to mend its request, without the addresses in it."""
    masked = _ADDRESS.sub("[address]", message)
    if masked != message:
        _logged(message)
    return masked


def _logged(text: str) -> str:
    """Log what an engine said, and return what the client is told in its place."""
    if text.endswith(_SEE_THE_LOG):
        return text
    logger.warning("The engine answered %a", text[:_MOST_LOGGED])
    return _SEE_THE_LOG
