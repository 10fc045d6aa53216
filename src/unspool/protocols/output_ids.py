"""A choice's output so far, kept so that an engine can be asked to go on from it."""

from array import array
from collections.abc import Callable
from typing import Final, final


@final
class OutputIds:
    """The ids are packed. Text that an engine gave in place of some is kept with its place among them."""

    def __init__(self) -> None:
        self._ids: Final = array("q")
        self._texts: Final[dict[int, str]] = {}
        self.inserted: Final[list[tuple[int, int]]] = []  # the ranges of ids that were not sampled

    def add(self, ids: list[int]) -> None:
        self._ids.fromlist(ids)

    def mark_inserted(self, count: int) -> None:
        """The last so many ids were not sampled."""
        if count:
            self.inserted.append((len(self._ids) - count, len(self._ids)))

    def add_text(self, text: str) -> None:
        place = len(self._ids)
        self._texts[place] = self._texts.get(place, "") + text

    def only_text(self) -> str | None:
        """The output, if the engine gave it as text and never as ids."""
        return None if self._ids else self._texts.get(0)

    def to_list(self, encode: Callable[[str], list[int]]) -> list[int]:
        """All the ids. `encode` gives those for a text."""
        ids: list[int] = []
        start = 0
        for place, text in self._texts.items():
            ids += self._ids[start:place]
            ids += encode(text)
            start = place
        ids += self._ids[start:]
        return ids
