"""Giving calls ids that are unique, and that the model's template takes back."""

import os
import re
from typing import Final, final

from unspool.formats.format import ID_HOLE

_ALPHABET: Final = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
_BYTE_TO_CHARACTER: Final = (_ALPHABET * 5)[:256]


@final
class CallIds:
    def __init__(self, form: str, earlier_calls: int) -> None:
        self._form = form
        self._index = earlier_calls
        self._used: dict[str, bool] = {}  # an empty set is three times the size, and most streams make no call

    def next(self, name: str, written: str) -> str:
        """The next call's id. What the model has `written` is kept where it is new and has the right form."""
        if "{index}" in self._form:
            count = written.rpartition(":")[2]
            if re.fullmatch(r"[0-9]{1,9}", count):
                self._index = max(self._index, int(count))
        elif written and written not in self._used and self._fits(written):
            self._used[written] = True
            return written
        made = self._make(name)
        self._used[made] = True
        self._index += 1
        return made

    def _make(self, name: str) -> str:
        made, done = "", 0
        for hole in ID_HOLE.finditer(self._form):
            made += self._form[done : hole.start()]
            done = hole.end()
            if hole[2]:
                # Not the `random` module: forked workers and seeded programs would repeat its ids.
                made += os.urandom(int(hole[2])).translate(_BYTE_TO_CHARACTER).decode()
            else:
                made += name if hole[1] == "name" else str(self._index)
        return made + self._form[done:]

    def _fits(self, written: str) -> bool:
        hole = ID_HOLE.fullmatch(self._form)
        return hole is not None and len(written) == int(hole[2]) and written.isascii() and written.isalnum()
