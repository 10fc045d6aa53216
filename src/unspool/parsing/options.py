"""What a caller says about one generation, checked."""

import operator
from typing import Any, Final, final

from unspool.decoding.ids import as_ids
from unspool.errors import InputError
from unspool.formats.format import Format
from unspool.parsing.demands import NO_DEMANDS, Demands
from unspool.parsing.tools import UNKNOWN_TOOLS, Tools


@final
class Options:
    """How to read one generation. `prompt`, `stop`, `hold`, `seed` and `json_answer` are as `Model.stream` takes them.

    `max_calls` is how many calls the request allows, and `call_index` counts those in its history.
    No stop string counts in the first `min_tokens`.
    """

    def __init__(
        self,
        tools: Tools = UNKNOWN_TOOLS,
        *,
        prompt: Any = (),
        stop: Any = (),
        hold: Any = None,
        seed: Any = None,
        json_answer: Any = False,
        max_calls: int | None = None,
        call_index: int = 0,
        stop_ids: list[int] | None = None,
        min_tokens: int = 0,
        demands: Demands = NO_DEMANDS,
    ) -> None:
        self.tools: Final = tools
        self.prompt: Final[Any] = as_prompt(prompt)
        self.stops: Final = as_stop_strings(stop)
        self.hold: Final = _as_hold(hold)
        self.seed: Final = None if seed is None else str(seed)
        self.json_answer: Final = bool(json_answer)
        self.max_calls: Final = max_calls
        self.call_index: Final = call_index
        self.stop_ids: Final = stop_ids
        self.min_tokens: Final = min_tokens
        self.demands: Final = demands


def as_prompt(prompt: Any) -> Any:
    """Check a prompt: text, or ids that can be sliced. Only its end is read, so it is not gone through."""
    if prompt is None:
        return ()
    if isinstance(prompt, (str, list, tuple)) or getattr(prompt, "ndim", 0) == 1:
        return prompt
    return as_ids(prompt)


def as_format(format: object) -> Format:
    if not isinstance(format, Format):
        raise InputError(f"format must be a Format, such as get_format(calls='hermes'), not {format!r}")
    return format


def as_stop_strings(stop: object) -> list[str]:
    if stop is None:
        return []
    stops: list[Any] = list(stop) if isinstance(stop, (list, tuple, set)) else [stop]
    for text in stops:
        if not isinstance(text, str) or not text:
            raise InputError(f"stop must be a non-empty string or a list of them, but has {text!r}")
    return stops


def as_count(value: Any, name: str, unit: str) -> int:
    """Check that the argument `name` is a whole number from 0 up."""
    if hasattr(value, "__index__") and not isinstance(value, bool):
        count = operator.index(value)
        if count >= 0:
            return count
    raise InputError(f"{name} must be a number of {unit}; got {value!r}")


def _as_hold(hold: object) -> int | None:
    if hold is None:
        return None
    return as_count(hold, "hold", "characters, or None to hold every call")


def as_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a str, not {type(value).__name__}. For token ids, use unspool.load(...).")
    return value


def is_truncated(finish_reason: object) -> bool | None:
    """Whether the length limit ended the output; None if the output itself has to show that."""
    if finish_reason is None:
        return None
    if not isinstance(finish_reason, str) or (finish_reason != "stop" and finish_reason != "length"):
        raise InputError(f"the finish reason must be 'stop' or 'length', or None to infer it, not {finish_reason!r}")
    return finish_reason == "length"


def already_finished() -> InputError:
    return InputError("this stream is finished and takes no more output; open a new one for each generation")


def not_copyable() -> InputError:
    return InputError("a stream cannot be copied or pickled, as it is a running reader; feed a new one the same output")
