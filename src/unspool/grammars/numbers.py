"""The spellings of the numbers in an interval, digit by digit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from unspool.grammars.nodes import DIGIT, EMPTY, NEVER, Chars, Node, chars, choice, optional, repeat, sequence

# A value, and 1 or -1 if the interval starts just above it or ends just below it. Only an infinite one is a float.
Bound = tuple[Fraction | float, int]

_FINEST = 10**40  # a bound with more digits on one side of the point would nest too deeply
_SMALLEST_FLOAT = Fraction("5e-324")
_LARGEST_EXPONENT = 308
_HEX_DIGITS = "0123456789abcdef"
_NONZERO = chars("", "19")
_UNSIGNED = choice("0", sequence(_NONZERO, repeat(DIGIT)))
ZERO_FRACTION = optional(".", repeat("0", 1))


@dataclass(frozen=True)
class Interval:
    low: Bound = (-math.inf, 0)
    high: Bound = (math.inf, 0)

    def __bool__(self) -> bool:
        return self.low <= self.high

    def __contains__(self, value: int) -> bool:
        return self.low <= (value, 0) <= self.high

    def __and__(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def __neg__(self) -> "Interval":
        return Interval((-self.high[0], -self.high[1]), (-self.low[0], -self.low[1]))

    def __sub__(self, amount: int) -> "Interval":
        return Interval((self.low[0] - amount, self.low[1]), (self.high[0] - amount, self.high[1]))

    def __mul__(self, factor: Fraction | int) -> "Interval":
        low, high = (value if isinstance(value, float) else value * factor for value, _ in (self.low, self.high))
        return Interval((low, self.low[1]), (high, self.high[1]))

    def integers(self) -> tuple[int, int | None]:
        """The first and the last integer in an interval that has a lower end."""
        first = math.ceil(self.low[0])
        if (first, 0) < self.low:
            first += 1
        if self.high[0] == math.inf:
            return first, None
        last = math.floor(self.high[0])
        return first, last - 1 if (last, 0) > self.high else last

    def coarsened(self) -> "Interval":
        """The interval, widened if its bounds have too many digits for a grammar."""
        return Interval(_rounded_down(self.low), (-Interval(_rounded_down((-self).low))).high)


def _rounded_down(low: Bound) -> Bound:
    value = low[0]
    if value < -_FINEST:
        return -math.inf, 0
    rounded = Fraction(math.floor(min(value, _FINEST) * _FINEST), _FINEST)
    return low if rounded == value else (rounded, 0)


def exactly(value: float) -> Fraction:
    """A number of a schema as it was written, which is in decimal."""
    return Fraction(repr(value))


def _half_open(low: Fraction | int, high: Fraction | int) -> Interval:
    return Interval((Fraction(low), 0), (Fraction(high), -1))


_FROM_ZERO = Interval(low=(Fraction(0), 0))
_POSITIVE = Interval(low=(Fraction(0), 1))
_BELOW_ONE = _half_open(0, 1)


@lru_cache(maxsize=1024)
def number(interval: Interval, is_whole: bool) -> Node:
    """The numbers in a coarsened interval, or only its integers."""
    positive = _magnitudes(interval & _FROM_ZERO, is_whole)
    # Floats have a negative zero.
    negative = _magnitudes(-interval & (_POSITIVE if is_whole else _FROM_ZERO), is_whole)
    return choice(positive, sequence("-", negative))


def _magnitudes(interval: Interval, is_whole: bool) -> Node:
    if not interval:
        return NEVER
    if not is_whole:
        if interval == _FROM_ZERO:
            exponent = optional(chars("eE"), optional(chars("+-")), repeat(DIGIT, 1, 3))
            return sequence(_UNSIGNED, optional(".", repeat(DIGIT, 1)), exponent)
        return choice(_decimals(interval), _scientific(interval, is_whole))
    first, last = interval.integers()
    plain = sequence(_integers(first, last), ZERO_FRACTION)
    if first <= 1 and last is None:
        return sequence(plain, optional(chars("eE"), optional("+"), repeat(DIGIT, 1, 2)))
    if last is not None and last < 1000:  # nobody writes these with an exponent
        return plain
    return choice(plain, _scientific(interval, is_whole))


def _scientific(interval: Interval, is_whole: bool) -> Node:
    """The positive numbers with an exponent.

    The usual mantissa is from 1 to 10. Others are admitted where they are in the interval themselves, since there a
    model that means `25e-3` and is refused the `e` would close the value as 25.
    """
    positive = interval & Interval(low=(_SMALLEST_FLOAT, 0))
    if not positive:
        return NEVER
    ways = []
    for decade in (-1, 0, 1, 2):
        mantissas = _half_open(Fraction(10) ** decade, Fraction(10) ** (decade + 1))
        if decade:
            mantissas &= interval
        if mantissas:
            ways.append(_with_exponents(positive, mantissas, decade, is_whole))
    return choice(*ways)


def _with_exponents(interval: Interval, mantissas: Interval, decade: int, is_whole: bool) -> Node:
    """Only the first and the last exponent can take a mantissa out of the interval."""

    def written(allowed: Interval, first: int, last: int) -> Node:
        if not allowed:
            return NEVER
        if is_whole:
            return sequence(_integers(*allowed.integers()), _exponents(max(first, 0), min(last, 99)))
        return sequence(_decimals(allowed), _exponents(first, last))

    first = _decade_of(interval.low[0]) - decade
    last = _decade_of(interval.high[0]) - decade
    edges = [written(mantissas & interval * Fraction(10) ** -edge, edge, edge) for edge in sorted({first, last})]
    return choice(*edges, written(mantissas, first + 1, last - 1))


def _decade_of(value: Fraction | float) -> int:
    """The exponent of a positive number in scientific notation."""
    if isinstance(value, float):
        return _LARGEST_EXPONENT
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess if Fraction(10) ** guess <= value else guess - 1


@lru_cache(maxsize=1024)
def _exponents(first: int, last: int) -> Node:
    upward = sequence(optional("+"), optional("0"), _integers(max(first, 0), last))
    downward = sequence("-", optional("0"), _integers(max(-last, 1), -first))
    return sequence(chars("eE"), choice(upward, downward))


def _decimals(interval: Interval) -> Node:
    """Numbers that are not negative, with or without a fraction."""

    def fraction(rest: Interval) -> Node:
        written = sequence(".", _fraction_digits(rest, least=1))
        return optional(written) if 0 in rest else written

    return _by_whole_part(interval, fraction)


def _fraction_digits(interval: Interval, least: int = 0) -> Node:
    """The digits after the point, for an interval between 0 and 1."""
    if interval == _BELOW_ONE:
        return repeat(DIGIT, least)
    if interval == _BELOW_ONE & _POSITIVE:
        return sequence(repeat("0"), _NONZERO, repeat(DIGIT))
    if interval.high[0] == 0:
        return repeat("0", least)
    digits = _by_whole_part(interval * 10, _fraction_digits)
    return optional(digits) if 0 in interval and not least else digits


def _by_whole_part(interval: Interval, fraction: Callable[[Interval], Node]) -> Node:
    """Each whole part in the interval, and then the fractions that it can have. Only the first and last lack some."""
    first = math.floor(interval.low[0])
    last = None if interval.high[0] == math.inf else math.floor(interval.high[0])
    ways = []
    for edge in sorted({first, last or first}):
        rest = (interval - edge) & _BELOW_ONE
        if rest == _BELOW_ONE:
            continue
        if rest:
            ways.append(sequence(str(edge), fraction(rest)))
        if edge == first:
            first += 1
        if edge == last:
            last = edge - 1
    return choice(*ways, sequence(_integers(first, last), fraction(_BELOW_ONE)))


def _integers(low: int, high: int | None) -> Node:
    """The integers from one that is not negative, without leading zeros."""
    if high is not None and low > high:
        return NEVER
    first = str(low)
    shortest = digits_between(first, "9" * len(first))
    if high is None:
        return choice(shortest, sequence(_NONZERO, repeat(DIGIT, len(first))))
    last = str(high)
    if len(first) == len(last):
        return digits_between(first, last)
    between = sequence(_NONZERO, repeat(DIGIT, len(first), len(last) - 2))
    return choice(shortest, between, digits_between("1".ljust(len(last), "0"), last))


def digits_between(low: str, high: str, base: int = 10) -> Node:
    """The strings of digits between two of one length. Hexadecimal ones are given in lower case, and match both."""
    if not low:
        return EMPTY
    zeros, highest = "0" * (len(low) - 1), _HEX_DIGITS[base - 1] * (len(low) - 1)

    def starting(first: int, last: int, low: str, high: str) -> Node:
        if first > last:
            return NEVER
        return sequence(_digit(first, last), digits_between(low, high, base))

    first, last = int(low[0], base), int(high[0], base)
    if first == last:
        return starting(first, last, low[1:], high[1:])
    inner_first = first if low[1:] == zeros else first + 1
    inner_last = last if high[1:] == highest else last - 1
    return choice(
        starting(first, inner_first - 1, low[1:], highest),
        starting(inner_first, inner_last, zeros, highest),
        starting(inner_last + 1, last, zeros, high[1:]),
    )


@lru_cache(maxsize=256)
def _digit(first: int, last: int) -> Chars:
    digits = _HEX_DIGITS[first : last + 1]
    return chars(digits + digits.upper())
