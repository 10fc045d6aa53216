"""Our errors for an engine's, and the log that gets what a client must not see."""

import logging
import re

from unspool.errors import BackendError, RequestError, UnspoolError

logger = logging.getLogger("unspool.server")

# The engines tell these faults of a request only in words, and llama.cpp gives some of them status 500.
_TOO_LONG = re.compile("maximum (context|model) length|(available|max) context size|too large to process")
_ONLY_EMBEDS = "does not logits computation"


def engine_error(status: object, message: str) -> UnspoolError:
    """Our error for one of the engine's. Only a fault of the request is passed on as the client's."""
    if status in (400, 500) and _TOO_LONG.search(message):
        return RequestError(f"The engine refused the request: {message}", code="context_length_exceeded")
    if _ONLY_EMBEDS in message:
        return model_cannot("generate text")
    if status in (400, 413, 422, 501):
        return RequestError(f"The engine refused the request: {message}")
    if status in (429, 503):
        return BackendError(f"The engine is unavailable: {message}", 503)
    if status:
        return BackendError(f"The engine failed with status {status}: {message}")
    return BackendError(f"The engine failed: {message}")


def model_cannot(task: str) -> RequestError:
    """The refusal of a request for a task that is not the model's, such as "generate text"."""
    return RequestError(f"The engine's model does not {task}.", "model")


def ended_early() -> BackendError:
    return BackendError("The engine's stream ended before the generation did.")
