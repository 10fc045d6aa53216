"""Byte-pair encoding with no list of merges, as in SentencePiece and tiktoken.

Two neighbours merge if they spell a token, the lowest rank first and then the leftmost. `tokenizers` ranks pairs, not
tokens, so it breaks ties another way, as in a run of spaces.
"""

from collections.abc import Callable, Iterable, Mapping
from heapq import heappop, heappush
from typing import AnyStr


def merged(word: AnyStr, ranks: Mapping[AnyStr, float]) -> list[AnyStr]:
    """The word's pieces. One that is not in `ranks` is a single character."""
    size: int = len(word)
    # For the piece that starts at each offset: its end, or 0 once it is merged away; and where the one before starts.
    ends, before = [*range(1, size + 1), 0], list(range(-1, size))
    queue: list[tuple[float, int, int]] = []

    def offer(start: int) -> None:
        if start >= 0 and (end := ends[ends[start]]) and (rank := ranks.get(word[start:end])) is not None:
            heappush(queue, (rank, start, end))

    for start in range(size):
        offer(start)
    while queue:
        _, start, end = heappop(queue)
        middle = ends[start]
        if middle and ends[middle] == end:
            ends[start], ends[middle], before[end] = end, 0, start
            offer(before[start])
            offer(start)
    return [word[start:end] for start, end in enumerate(ends) if end]


def by_word(words: Iterable[str], encode: Callable[[str], list[int]]) -> list[int]:
    """The ids of all the words. One that comes again is not encoded again."""
    known: dict[str, list[int]] = {}
    ids = []
    for word in words:
        if word not in known:
            known[word] = encode(word)
        ids += known[word]
    return ids
