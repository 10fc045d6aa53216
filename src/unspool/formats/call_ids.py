"""Giving calls ids that are unique, and that the model's template takes back."""

import hashlib
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Final, final

ID_HOLE: Final = re.compile(r"\{(name|index|random:([1-9][0-9]?))\}")
_ALPHABET: Final = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
_BYTE_TO_CHARACTER: Final = (_ALPHABET * 5)[:256]
_parts: Final = lru_cache(maxsize=256)(ID_HOLE.split)


@final
class CallIds:
    """Makes the ids of one output's calls, in the `form` of `Format.call_id`, counting from `index`."""

    def __init__(self, form: str, index: int, seed: str | None) -> None:
        self._seed = seed
        self._form = form
        self._index = index
        self._used: dict[str, bool] = {}  # an empty set is three times the size, and most streams make no call

    def next(self, name: str, written: str) -> str:
        """Return the next call's id. What the model has `written` is kept where it is new and has the right form."""
        if "{index}" in self._form:
            self._index = max(self._index, _index_in(written))
        elif written and written not in self._used and self._fits(written):
            self._used[written] = True
            return written
        made = self._make(name)
        self._used[made] = True
        self._index += 1
        return made

    def _make(self, name: str) -> str:
        """Fill the form's holes."""
        parts: list[Any] = _parts(self._form)
        made: str = parts[0]
        for index in range(1, len(parts), 3):
            hole, count, text = parts[index], parts[index + 1], parts[index + 2]
            if count:
                made += self._random(int(count), index).translate(_BYTE_TO_CHARACTER).decode() + text
            elif hole == "name":
                made += name + text
            else:
                made += str(self._index) + text
        return made

    def _random(self, count: int, hole: int) -> bytes:
        # Not the `random` module: forked workers and seeded programs would repeat its ids.
        if self._seed is None:
            return os.urandom(count)
        return hashlib.shake_128(f"{self._index} {hole} {self._seed}".encode(errors="replace")).digest(count)

    def _fits(self, written: str) -> bool:
        """Whether an id could have come from the form. Only a form that is nothing but `{random:N}` is known to."""
        hole = ID_HOLE.fullmatch(self._form)
        return hole is not None and len(written) == int(hole[2]) and written.isascii() and written.isalnum()


def next_index(ids: list[str]) -> int:
    """The index for a call that follows those with these ids, which need not count from 0."""
    return max([len(ids), *[_index_in(each) + 1 for each in ids]])


def index_after(form: str, ids: Iterable[str]) -> int:
    """The index for a call that follows a history's, if ids of this form are counted across the conversation."""
    return next_index(list(ids)) if "{index}" in form else 0


def _index_in(id: str) -> int:
    """Read the count at the end of an id such as `functions.f:3`; -1 if it has none."""
    count = id.rpartition(":")[2].strip()
    if count.isascii() and count.isdigit() and len(count) < 10:
        return int(count)
    return -1
