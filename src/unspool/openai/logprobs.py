"""Log probabilities, from what engines give to what OpenAI's clients read."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from unspool.decoding import Vocabulary
from unspool.decoding.ids import as_id
from unspool.errors import InputError

# What OpenAI sends for an impossible token; JSON has no infinity.
_LEAST = -9999.0


class TokenLogprobs(NamedTuple):
    """A sampled token's log probability, and the likeliest tokens as (id, log probability), best first."""

    logprob: float
    top: Sequence[tuple[int, float]] = ()


def as_logprobs(logprobs: Any, count: int) -> list[TokenLogprobs]:
    """One float or `TokenLogprobs` for each of `count` tokens, checked."""
    try:
        items = logprobs.tolist() if hasattr(logprobs, "tolist") else logprobs
        if isinstance(items, TokenLogprobs | float | int):
            items = [items]
        pairs = [item if isinstance(item, tuple) else (item, ()) for item in items]
        checked = [TokenLogprobs(_finite(own), [(as_id(i), _finite(p)) for i, p in top]) for own, top in pairs]
    except (TypeError, ValueError) as error:
        raise InputError(f"logprobs must have a float or a TokenLogprobs for each token: {error}") from None
    if len(checked) != count:
        raise InputError(f"logprobs must have one item for each token, but has {len(checked)} for {count}.")
    return checked


def token_entries(vocabulary: Vocabulary, ids: list[int], logprobs: Any, top: int) -> list[dict[str, Any]]:
    pairs = zip(ids, as_logprobs(logprobs, len(ids)), strict=True)
    return [_with_alternatives(vocabulary, vocabulary.token_bytes(token), item, top) for token, item in pairs]


def text_entries(vocabulary: Vocabulary, text: str, logprobs: Any, top: int) -> list[dict[str, Any]]:
    """Text has no token boundaries, so it is one entry, with the sum of what the engine gave for its tokens."""
    items = as_logprobs(logprobs, len(logprobs) if isinstance(logprobs, list) else 1)
    if not items:
        return []
    total = TokenLogprobs(sum(item.logprob for item in items), items[0].top if len(items) == 1 else ())
    return [_with_alternatives(vocabulary, text.encode(errors="replace"), total, top)]


def _with_alternatives(vocabulary: Vocabulary, data: bytes, item: TokenLogprobs, top: int) -> dict[str, Any]:
    alternatives = [_entry(vocabulary.token_bytes(token), logprob) for token, logprob in item.top[:top]]
    return {**_entry(data, item.logprob), "top_logprobs": alternatives}


def _entry(data: bytes, logprob: float) -> dict[str, Any]:
    return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def _finite(logprob: Any) -> float:
    value = float(logprob)
    return value if math.isfinite(value) else _LEAST
