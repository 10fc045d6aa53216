"""From where each field stood in the text to which tokens made it."""

from typing import Final

from mypy_extensions import i64

from unspool.message import Span
from unspool.parsing.fields import Segment

_NO_FIELD: Final = Segment("marker", 0, 0)


def find_spans(pieces: list[str], not_tokens: set[int], segments: list[Segment]) -> list[Span]:
    """`pieces` are the texts of the tokens, except at the indices `not_tokens`; `segments` are in order.

    A token with no text of its own, such as the first byte of a character, goes with the character that follows.
    """
    spans: list[Span] = []
    current = _NO_FIELD
    first: i64 = 0
    count: i64 = 0
    offset: i64 = 0
    ahead: i64 = 0
    for index in range(len(pieces)):
        length: i64 = len(pieces[index])
        while ahead < len(segments) and segments[ahead].end <= offset:
            ahead += 1
        overlaps = ahead < len(segments) and segments[ahead].start < offset + max(length, 1)
        offset += length
        if not_tokens and index in not_tokens:
            continue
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
