"""From the keywords of strings and of numbers to their shapes."""

import json
import math
from fractions import Fraction
from functools import lru_cache

from unspool.grammars.document import SUPPORTED, Document, Parts
from unspool.grammars.nodes import ANY, ANY_TEXT, NEVER, Node, choice, repeat, sequence
from unspool.grammars.numbers import ZERO_FRACTION, Interval, exactly, number
from unspool.grammars.regexes import format_regex
from unspool.grammars.shapes import ANY_INTEGER, ANY_NUMBER, NUMBER, Number, String, type_of
from unspool.parsing.schema import INTEGER, STRING

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_MOST_MULTIPLES = 128


def string_shape(document: Document, parts: Parts) -> String:
    """The strings that the parts allow. A grammar follows only one of several patterns and formats."""
    least, most = document.counts(parts, "minLength", "maxLength")
    regexes = [(part, "pattern", document.regex(part["pattern"])) for part in parts if "pattern" in part]
    regexes += [(part, "format", format_regex(str(part["format"]))) for part in parts if "format" in part]
    followed = None
    for part, keyword, found in regexes:
        if found is None or followed is not None or not found.is_exact:
            document.report([part], keyword)
        followed = followed or found

    if followed is None:
        text = _any_text(least, most)
    elif (text := followed.within(least, most)) is NEVER:
        document.report(parts, "minLength", "maxLength")
        text = followed.node
    return String(text, tuple(document.having(parts, *sorted(SUPPORTED[STRING]))))


@lru_cache(maxsize=1024)
def _any_text(least: int, most: int | None) -> Node:
    """The same node for the same lengths, so that such strings share one rule."""
    return ANY_TEXT if (least, most) == (0, None) else repeat(ANY, least, most)


def number_shape(document: Document, parts: Parts, is_whole: bool) -> Number:
    """The numbers that the parts allow."""
    exact = _interval(parts)
    interval = exact.coarsened()
    if interval.low != exact.low:
        document.report(parts, *_BOUNDS[:2])
    if interval.high != exact.high:
        document.report(parts, *_BOUNDS[2:])

    factors = [part["multipleOf"] for part in parts if "multipleOf" in part]
    if not all(type_of(each) == INTEGER and each > 0 for each in factors):
        document.report(parts, "multipleOf")
    elif factors:
        is_whole = True
        step = math.lcm(*map(int, factors))
        if step > 1:
            multiples = _multiples(interval, step)
            if multiples and document.work.for_multiples.take(len(multiples)):
                return Number(_one_of(multiples), is_whole)
            document.report(parts, "multipleOf")

    has_room = interval == Interval() or document.work.for_numbers.take_once((interval, is_whole), 1)
    digits = number(interval, is_whole) if has_room else NEVER
    if digits is NEVER:
        document.report(parts, *_BOUNDS)
    if digits is NEVER or interval == Interval():
        return ANY_INTEGER if is_whole else ANY_NUMBER
    return Number(digits, is_whole)


def constant_numbers(document: Document, values: list[float]) -> list[Number]:
    """The shapes of the numbers in an `enum`. Short of room, a float has only the spelling that Python gives it."""
    integers = [int(value) for value in values if type_of(value) == INTEGER]
    shapes = [Number(_one_of(integers), is_whole=True)] if integers else []
    for value in values:
        if isinstance(value, float):
            point = Interval((exactly(value), 0), (exactly(value), 0))
            digits = sequence(json.dumps(value))
            if document.work.for_numbers.take_once((point, False), 1) and point.coarsened() == point:
                digits = number(point, is_whole=False)
            shapes.append(Number(digits, value.is_integer()))
    return shapes


def _interval(parts: Parts) -> Interval:
    interval = Interval()
    for part in parts:
        for keyword in _BOUNDS:
            if not type_of(part.get(keyword)) & NUMBER:
                continue
            is_lower = keyword in _BOUNDS[:2]
            exclusive = "exclusiveMinimum" if is_lower else "exclusiveMaximum"
            # In draft 4 the exclusive keyword is a flag for the other.
            offset = int(keyword == exclusive or part.get(exclusive) is True)
            value = exactly(part[keyword])
            interval &= Interval(low=(value, offset)) if is_lower else Interval(high=(value, -offset))
    return interval


def _multiples(interval: Interval, step: int) -> list[int]:
    """The multiples of a step in the interval, or none if there are too many."""
    if interval.low[0] == -math.inf:
        return []
    first, last = (interval * Fraction(1, step)).integers()
    if last is None or last - first >= _MOST_MULTIPLES:
        return []
    return [each * step for each in range(first, last + 1)]


def _one_of(integers: list[int]) -> Node:
    return sequence(choice(*map(str, dict.fromkeys(integers))), ZERO_FRACTION)
