"""The sampling defaults that a checkpoint states, under the names that a request has for them."""

import math
import reprlib
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

from unspool.errors import UnspoolWarning


class _Parameter(NamedTuple):
    name: str
    config_key: str
    gguf_key: str | None
    kind: type[int] | type[float]
    is_valid: Callable[[float], bool]


# Those that vLLM takes from generation_config.json. Like vLLM, we do not look at "do_sample".
_PARAMETERS = (
    _Parameter("temperature", "temperature", "general.sampling.temp", float, lambda value: value >= 0),
    _Parameter("top_p", "top_p", "general.sampling.top_p", float, lambda value: 0 < value <= 1),
    _Parameter("top_k", "top_k", "general.sampling.top_k", int, lambda value: value >= -1),
    _Parameter("min_p", "min_p", "general.sampling.min_p", float, lambda value: 0 <= value <= 1),
    _Parameter(
        "repetition_penalty", "repetition_penalty", "general.sampling.penalty_repeat", float, lambda value: value > 0
    ),
    _Parameter("presence_penalty", "presence_penalty", None, float, lambda value: -2 <= value <= 2),
    _Parameter("frequency_penalty", "frequency_penalty", None, float, lambda value: -2 <= value <= 2),
    _Parameter("max_tokens", "max_new_tokens", None, int, lambda value: value >= 1),
)


def sampling_from_config(config: Mapping[str, object]) -> dict[str, float]:
    """Read the defaults of a generation_config.json, or of a live model's `generation_config.to_diff_dict()`."""
    return _validated({parameter: config.get(parameter.config_key) for parameter in _PARAMETERS})


def sampling_from_gguf(metadata: Mapping[str, object]) -> dict[str, float]:
    """Read the defaults in a GGUF file's metadata."""
    stated = {parameter: metadata.get(parameter.gguf_key) for parameter in _PARAMETERS if parameter.gguf_key}
    for parameter, value in stated.items():
        if isinstance(value, float):
            stated[parameter] = float(f"{value:.6g}")  # the file's 32 bits make 0.6000000238 of 0.6
    return _validated(stated)


def _validated(stated: Mapping[_Parameter, object]) -> dict[str, float]:
    """Keep the values that an engine can take. Any other is only a warning, since decoding needs none of them."""
    sampling: dict[str, float] = {}
    for parameter, value in stated.items():
        if value is None:
            continue
        number = _as_number(value, parameter.kind)
        if number is not None and parameter.is_valid(number):
            sampling[parameter.name] = number
        else:
            message = f"The model's default for {parameter.name}, {reprlib.repr(value)}, is not valid and is ignored."
            warnings.warn(message, UnspoolWarning, stacklevel=2)
    if sampling.get("top_k") == -1:  # another way to say that there is no limit
        sampling["top_k"] = 0
    return sampling


def _as_number(value: object, kind: type[int] | type[float]) -> float | None:
    """Convert a value to a finite number of that kind, or return None if it is not one."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if abs(value) >= 2**63 or math.isnan(value) or kind(value) != value:
        return None
    return kind(value)
