"""Log probabilities, as engines give them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, SupportsFloat, TypeAlias

from unspool.decoding.ids import as_id
from unspool.errors import InputError
from unspool.signatures import Checked

# What OpenAI sends for an impossible token; JSON has no infinity.
_LEAST = -9999.0


class TokenLogprobs(NamedTuple):
    """A sampled token's log probability, and the likeliest tokens as (id, log probability), best first."""

    logprob: float
    top: Sequence[tuple[int, float]] = ()


Logprobs: TypeAlias = Checked[SupportsFloat | TokenLogprobs | Iterable[SupportsFloat | TokenLogprobs] | None]


def as_logprobs(logprobs: Any, count: int) -> list[TokenLogprobs]:
    """Check one float or `TokenLogprobs` for each of `count` tokens, and return them as `TokenLogprobs`."""
    try:
        items = logprobs
        if type(items) is not list and hasattr(items, "tolist"):
            items = items.tolist()
        if type(items) is not list and isinstance(items, (TokenLogprobs, float, int)):
            items = [items]
        checked = [_checked(item) for item in items]
    except (TypeError, ValueError) as error:
        raise InputError(f"logprobs must have a float or a TokenLogprobs for each token: {error}") from None
    if len(checked) != count:
        raise InputError(f"logprobs must have one item for each token, but has {len(checked)} for {count}.")
    return checked


def _checked(item: Any) -> TokenLogprobs:
    if type(item) is TokenLogprobs and _is_clean(item):
        return item
    own, top = item if isinstance(item, tuple) else (item, ())
    return TokenLogprobs(_finite(own), [(as_id(token), _finite(logprob)) for token, logprob in top])


def _is_clean(item: tuple[Any, ...]) -> bool:
    """Whether an item needs no conversion, as nearly all do.

    The annotations spare the compiled code an iterator for each pair.
    """
    if type(item[1]) is not list or not _is_finite(item[0]):
        return False
    top: list[Any] = item[1]
    for each in top:
        if type(each) is not tuple:
            return False
        pair: tuple[Any, ...] = each
        if len(pair) != 2 or type(pair[0]) is not int or int(pair[0]) < 0 or not _is_finite(pair[1]):
            return False
    return True


def _is_finite(value: Any) -> bool:
    return type(value) is float and -math.inf < value < math.inf


def for_text(logprobs: Any) -> list[TokenLogprobs]:
    """Sum what the engine gave for a text's tokens into one item, since text has no token boundaries."""
    items = as_logprobs(logprobs, len(logprobs) if isinstance(logprobs, list) else 1)
    if len(items) < 2:
        return items
    return [TokenLogprobs(sum(item.logprob for item in items), [])]


def spell(token: bytes) -> str:
    """Write a token as text or, if it holds part of a character, in OpenAI's notation: `bytes:\\xf0\\x9f`."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _finite(logprob: Any) -> float:
    value = float(logprob)
    return value if math.isfinite(value) else _LEAST
