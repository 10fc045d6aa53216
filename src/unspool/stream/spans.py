"""From where something stood in the text to which tokens made it.

`lengths` has the length of each token's text, in order. A negative one is that much text that stands for no token.
A token with no text of its own, such as the first byte of a character, goes with the character that follows.
"""

from bisect import bisect_left, bisect_right
from typing import Final

from mypy_extensions import i64

from unspool.message import Span
from unspool.parsing.text import Segment

_NO_FIELD: Final = Segment("marker", 0, 0)


def find_spans(lengths: list[int], segments: list[Segment]) -> list[Span]:
    """Group the tokens into spans, by the segment of the output that each one's text overlaps."""
    spans: list[Span] = []
    current = _NO_FIELD
    first: i64 = 0  # the current span's first token
    count: i64 = 0  # of tokens so far
    offset: i64 = 0
    ahead: i64 = 0  # the first segment that does not end before `offset`
    for each in lengths:
        length: i64 = each
        if length < 0:
            offset -= length
            continue
        while ahead < len(segments) and segments[ahead].end <= offset:
            ahead += 1
        overlaps = ahead < len(segments) and segments[ahead].start < offset + max(length, 1)
        offset += length
        segment = segments[ahead] if overlaps else _NO_FIELD
        if segment is not current and (segment.field != current.field or segment.index != current.index):
            if count > first:
                spans.append(Span(current.field, first, count, current.index))
            first = count
        current = segment
        count += 1
    if count > first:
        spans.append(Span(current.field, first, count, current.index))
    return spans


def token_offsets(lengths: list[int]) -> list[int]:
    """List the tokens' offsets: token i made the characters from `offsets[i]` to `offsets[i + 1]`."""
    offsets = [0]
    for length in lengths:
        if length < 0:
            offsets[-1] -= length
        else:
            offsets.append(offsets[-1] + length)
    return offsets


def tokens_at(offsets: list[int], start: int, end: int) -> range:
    """Find the tokens that made these characters. The range is never empty, if there are any tokens."""
    count = len(offsets) - 1
    # Tokens with no text at `start` are taken along, and so is one that straddles it.
    first = min(bisect_left(offsets, start), bisect_right(offsets, start) - 1)
    first = max(min(first, count - 1), 0)
    stop = max(bisect_left(offsets, end), first + 1)
    return range(first, min(stop, count))


def lengths_of_text(length: int, tokens: int) -> list[int]:
    """Make the `lengths` for text that stands for a number of tokens. The last of them gets all of it."""
    if tokens:
        return [0] * (tokens - 1) + [length]
    if length:
        return [-length]
    return []
