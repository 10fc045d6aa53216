"""Numbers within bounds, digit by digit. Their length is limited too, so that a model cannot go on for ever."""

import math
from fractions import Fraction
from functools import lru_cache

from unspool.grammars.nodes import DIGIT, EMPTY, NEVER, Node, chars, choice, optional, repeat, sequence

PLACES = 20  # on each side of the point
LARGEST = 10**PLACES - 1
_ONE = 10**PLACES
_EXPONENT = optional(chars("eE"), optional(chars("+-")), repeat(DIGIT, 1, 2))


def inward(bound: float, exclusive: bool, direction: int) -> Fraction:
    """The last value that a bound allows. `direction` is 1 for a minimum and -1 for a maximum."""
    bound = max(min(bound, 10 * LARGEST), -10 * LARGEST)
    # A decimal that is only just inside an exclusive bound would be read as the bound itself.
    return Fraction(str(math.nextafter(bound, direction * math.inf) if exclusive else bound))


@lru_cache(maxsize=256)
def number(low: Fraction | None, high: Fraction | None, whole: bool) -> Node:
    """From `low` to `high`. An exponent is allowed only where it cannot take a number out of bounds."""
    unit = 1 if whole else _ONE
    least = math.ceil(max(-LARGEST if low is None else low, -LARGEST) * unit)
    most = math.floor(min(LARGEST if high is None else high, LARGEST) * unit)
    magnitudes = _integers if whole else _decimals
    signed = choice(magnitudes(max(least, 0), most), sequence("-", magnitudes(max(-most, 1), -least)))
    return signed if whole or low or high else sequence(signed, _EXPONENT)


def _integers(low: int, high: int) -> Node:
    if low > high:
        return NEVER
    first, last = str(low), str(high)
    if len(first) == len(last):
        return _digits(first, last)
    lengths = sequence(chars("", "19"), repeat(DIGIT, len(first), len(last) - 2))
    return choice(_digits(first, "9" * len(first)), lengths, _digits("1".ljust(len(last), "0"), last))


def _decimals(low: int, high: int) -> Node:
    """The bounds count in the last place."""
    if low > high:
        return NEVER
    (first, above), (last, below) = divmod(low, _ONE), divmod(high, _ONE)
    if first == last:
        return sequence(str(first), _fraction(above, below))
    return choice(
        sequence(str(first), _fraction(above, _ONE - 1)),
        sequence(_integers(first + 1, last - 1), _fraction(0, _ONE - 1)),
        sequence(str(last), _fraction(0, below)),
    )


def _fraction(low: int, high: int) -> Node:
    fraction = sequence(".", _digits(str(low).zfill(PLACES), str(high).zfill(PLACES), may_stop=True))
    return fraction if low else optional(fraction)


def _digits(low: str, high: str, may_stop: bool = False) -> Node:
    """The strings between two of one length. With `may_stop`, zeros at the end can be left out, but for the first."""
    size = len(low)
    zeros, nines = "0" * (size - 1), "9" * (size - 1)
    if not low.strip("0") and high in ("0" * size, "9" * size):
        return repeat(chars("", "0" + high[0]), 1 if may_stop else size, size)

    def starting(first: int, last: int, low: str, high: str) -> Node:
        if first > last:
            return NEVER
        rest = _digits(low, high, may_stop) if low else EMPTY
        return sequence(chars("", f"{first}{last}"), optional(rest) if may_stop and low == zeros else rest)

    first, last = int(low[0]), int(high[0])
    if first == last:
        return starting(first, last, low[1:], high[1:])
    inner_first, inner_last = first + (low[1:] != zeros), last - (high[1:] != nines)
    return choice(
        starting(first, inner_first - 1, low[1:], nines),
        starting(inner_first, inner_last, zeros, nines),
        starting(inner_last + 1, last, zeros, high[1:]),
    )
