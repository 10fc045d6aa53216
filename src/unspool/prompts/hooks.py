"""What the caller of a rendering may set. It stands apart from the sandbox because Jinja is slow to import."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

# Applied to what a template decodes with `from_json`, where escapes may have become the spelling of a token.
json_guard: ContextVar[Callable[[Any], Any]] = ContextVar("json_guard", default=lambda value: value)
# Another thread puts something in this list to stop the rendering. To look at a list costs least.
abandoned: ContextVar[Sequence[object]] = ContextVar("abandoned", default=())
