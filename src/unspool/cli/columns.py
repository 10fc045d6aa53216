"""Where a record keeps each thing, under the names that engines and trainers give to them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final

from msgspec import Struct

from unspool.cli.records import Fields, NotARecord
from unspool.errors import InputError

# The keys for each role, best first: ids say more than text. A dot leads into an object.
_KEYS: Final = {
    "output": (
        *("token_ids", "output_ids", "completion_ids", "response_ids", "tokens", "text"),
        *("responses", "completion", "response", "output_response", "content", "output"),
    ),
    "outputs": ("outputs", "choices", "turns"),
    "prompt": ("prompt_token_ids", "prompt_ids", "prompts", "prompt", "input_prompt", "input"),
    "tools": ("tools",),
    "finish_reason": ("finish_reason", "stop_type", "meta_info.finish_reason", "status", "stop_reasons", "stop_reason"),
    "mask": ("response_mask", "tool_mask", "env_mask", "loss_mask", "loss_masks"),
    "output_length": ("response_length", "response_lengths"),
}
# Names so common that they count only beside one of their writer's other keys.
_PARTNER_KEYS: Final = {
    "tokens": ("content", "response_length", "response_lengths"),
    "turns": ("sequences",),
    "prompts": ("responses",),
    "input": ("output",),
    "status": ("response_length",),
    "stop_reasons": ("response_ids",),
    "stop_reason": ("output_response",),
    "response_length": ("tokens",),
    "response_lengths": ("tokens",),
}


class Cell(Struct, frozen=True):
    """A value, and the key under which it was found."""

    key: str
    value: Any


ABSENT: Final = Cell("", None)
Cells = dict[str, Cell]


class Columns:
    """`chosen` are like `output=generation`, and replace the usual keys of their roles."""

    def __init__(self, chosen: Sequence[str]) -> None:
        pairs = []
        for column in chosen:
            role, _, name = column.partition("=")
            if role not in _KEYS or not name:
                raise InputError(f"--column takes ROLE=NAME, where ROLE is one of {', '.join(_KEYS)}; got {column!r}.")
            pairs.append((role, name))
        self._chosen = tuple(pairs)
        self.required = [name for _, name in pairs]

    def keys_to_decode(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        """Those of a record's keys whose values are looked at. Tools stay JSON text, by which they are remembered."""
        return _keys_to_decode(self._chosen, keys)

    def cells(self, fields: Fields) -> Cells:
        """For each role, the best key that has a value. An empty list will do if nothing else does."""
        cells: Cells = {}
        for role, key, first, rest in _places(self._chosen, tuple(fields)):
            value = fields[first]
            for step in rest:
                value = value.get(step) if isinstance(value, dict) else None
            is_missing = value is None or (type(value) is float and math.isnan(value))  # pandas has NaN for it
            if not is_missing and (role not in cells or cells[role].value == []):
                cells[role] = Cell(key, value)
        return cells

    def check(self, fields: Fields, cells: Cells) -> None:
        """Refuse a record that lacks an output, or a key that was chosen."""
        for name in self.required:
            if name not in fields and name.partition(".")[0] not in fields:
                raise NotARecord(f"the record has no {name}, only {', '.join(fields)[:200]}")
        if "output" not in cells:
            hint = f". Name the right one of {', '.join(fields)[:200]} with --column output=NAME."
            raise NotARecord("the record has neither token_ids nor text", hint)


# A file's records nearly always have the same keys, so what follows from those is remembered.


@lru_cache(maxsize=64)
def _places(chosen: tuple[tuple[str, str], ...], keys: tuple[str, ...]) -> list[tuple[str, str, str, list[str]]]:
    """Each role and key at which a record with these keys may have a value, and the first and further steps to it."""
    # The two plainest names for an output leave no doubt, so nothing else in such a record is a writer's own name.
    partners = set() if "text" in keys or "token_ids" in keys else set(keys)
    names_by_role = {
        role: [name for name in names if name not in _PARTNER_KEYS or partners.intersection(_PARTNER_KEYS[name])]
        for role, names in _KEYS.items()
    }
    names_by_role |= {role: [name] for role, name in chosen}
    places = []
    for role, names in names_by_role.items():
        for name in names:
            first, *rest = [name] if name in keys else name.split(".")
            if first in keys:
                places.append((role, name, first, rest))
    return places


@lru_cache(maxsize=64)
def _keys_to_decode(chosen: tuple[tuple[str, str], ...], keys: tuple[str, ...]) -> tuple[str, ...]:
    places = _places(chosen, keys)
    if any(role == "outputs" for role, *_ in places):
        return keys  # beside those of an output, any of them may have a role
    return tuple({first for role, _, first, rest in places if role != "tools" or rest})
