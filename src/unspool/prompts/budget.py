"""What one rendering may spend. A template is a stranger's program, and Jinja's sandbox bounds no time or size."""

import re
import sys
from collections.abc import Mapping, Sized
from time import monotonic
from typing import Any, Final, final

from unspool.errors import TemplateError
from unspool.interrupts import TimeSlice, pause
from unspool.prompts.values import measure

BASE_STEPS: Final = 100_000
BASE_SIZE: Final = 8_000_000
BASE_SECONDS = 5.0
STEPS_A_SECOND: Final = 200_000
MAX_INTEGER_BITS: Final = 4096
SMALL_TEXT: Final = 4096  # characters, on which no one operation takes long enough to look at the clock

# A rendering pauses and looks at its time only this often. Most are over before the first time.
_CHECK_SECONDS: Final = 0.001
_WIDTH: Final = re.compile(r"[%:][^%{}\d]{0,3}(\d*)\.?(\d*)")


@final
class Budget:
    """Steps, processor time and the size of any one value. All grow with the input, so that long prompts fit.

    Few renderings come near the base limits, so the input is measured only once one of those is reached.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._unmeasured: Mapping[str, Any] | None = variables
        # Templates look ahead or back from each message, which takes quadratic time.
        messages = len(variables["messages"])
        self._steps = BASE_STEPS + 8 * messages * messages
        self._time = TimeSlice(BASE_SECONDS + self._steps / STEPS_A_SECOND)
        self._next_check = monotonic() + _CHECK_SECONDS
        self._size = BASE_SIZE
        self._stored = 0

    def step(self, count: int = 1) -> None:
        """Charge for some steps, and stop the rendering if it is over a limit or nobody waits for it."""
        self._steps -= count
        if self._steps < 0 or monotonic() >= self._next_check:
            self._check()

    def allow(self, size: int) -> None:
        """Stop the rendering if a value of this size would be too large."""
        while size > self._size:
            if not self._grow():
                reason = f"it builds more than {self._size:,} characters"
                raise TemplateError(f"the chat template was stopped because {reason}")

    def allow_integer(self, bits: int) -> None:
        if bits > MAX_INTEGER_BITS:
            raise TemplateError(f"the chat template was stopped because it builds a number of {bits:,} bits")

    def weigh(self, value: object) -> int:
        """About how long `value` is when written out, which for shared parts is far more than it takes to hold."""
        if isinstance(value, str):
            if len(value) > SMALL_TEXT:
                self.allow(len(value))
                self.step(0)
            return len(value)
        return self.measure(value)[0]

    def measure(self, value: object) -> tuple[int, int, bool]:
        """Weighs the value, and gives all that was found."""
        size, count, _ = measured = measure(value, self._size, 16 * (self._steps + 1))
        if size > self._size or count > 16 * self._steps:
            if self._grow():  # the walk was cut short
                return self.measure(value)
            self.allow(size)
        if count > 15 or size > SMALL_TEXT:
            self.step(count // 16)
        return measured

    def store(self, values: object) -> None:
        """Count what is put into lists and dicts as one sum, since weighing them at each change would be quadratic."""
        self._stored += self.weigh(values)
        self.allow(self._stored)

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        """Refuse a `*`, `**` or `%` whose result would be too large."""
        if operator == "%" and isinstance(left, str):
            self.before_call("format", left, right if isinstance(right, tuple) else (right,))
        elif isinstance(left, int) and isinstance(right, int):
            if operator == "*":
                self.allow_integer(left.bit_length() + right.bit_length())
            elif operator == "**" and abs(left) > 1:
                self.allow_integer(left.bit_length() * min(right, 2**32))
        elif operator == "*":
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(times, int):
                self.allow(self.weigh(repeated) * times)

    def before_call(self, name: str, subject: Any, arguments: tuple[Any, ...]) -> None:
        """Refuse a filter or method that would take too long, or build too much, to be checked afterwards."""
        if name in SLOW:
            self._before_slow(name, subject, arguments)
        if name not in GROWING:
            return
        number = max((abs(argument) for argument in arguments if isinstance(argument, int)), default=0)
        longest = max((self.weigh(argument) for argument in arguments), default=0)
        if name == "replace" and len(arguments) > 1:
            self.allow(str(subject).count(str(arguments[0])) * self.weigh(arguments[1]))
        elif name == "join":
            items, separator = (arguments[0], subject) if _is_method_join(subject, arguments) else (subject, arguments)
            self.allow(len(items) * self.weigh(separator) if isinstance(items, Sized) else 0)
        elif name in ("format", "format_map") and isinstance(subject, str):
            widths = [int(digits[:18]) for pair in _WIDTH.findall(subject) for digits in pair if digits]
            self.step(subject.count("{") // 16)
            # A width may also come from anywhere in the arguments, as a number or as text.
            is_starred = re.search(r"%[^%a-zA-Z]{0,20}\*|\{[^{}]*:[^{}]*\{", subject)
            starred = max(map(int, re.findall(r"\d{1,18}", str(arguments))), default=0) if is_starred else 0
            self.allow(sum(widths) + (subject.count("%") + subject.count("{")) * (longest + starred))
        elif name in ("indent", "expandtabs"):
            self.allow((str(subject).count("\n" if name == "indent" else "\t") + 1) * max(number, longest))
        elif name in ("tojson", "translate", "wordwrap"):
            self.allow(self.weigh(subject) * (max(number, longest) // 16) if max(number, longest) > 15 else 0)
        elif name == "round":
            self.allow_integer(number)
        else:
            self.allow(number)

    def _before_slow(self, name: str, subject: Any, arguments: tuple[Any, ...]) -> None:
        """Nothing interrupts one call, so its worst case is judged first: `passes` over the whole subject."""
        size, passes = self.weigh(subject), self.weigh(arguments)
        if name in ("sort", "groupby"):  # each item's key is looked up along a path
            self.step(len(subject) * passes // 16 if isinstance(subject, Sized) else 0)
            return
        if name in ("encode", "decode"):
            passes = 8 * size if re.search("punycode|idna", str(arguments), re.IGNORECASE) else 1
        elif name == "striptags":
            passes = str(subject).count("<") // 16
        elif name in ("pprint", "title", "urlize", "wordwrap"):  # written in Python, and all but one slow on long words
            self.step(size // 16)
            passes = 0 if name == "title" else 8 * (passes + max(map(len, str(subject).split()), default=0))
        while size * passes > 16 * self._size:
            if not self._grow():
                reason = f"`{name}` would run too long on so much text"
                raise TemplateError(f"the chat template was stopped because {reason}")

    def _check(self) -> None:
        """Stop the rendering if nobody waits for it, or if it is out of steps or time."""
        pause()
        while self._steps < 0 or self._time.is_due():
            if not self._grow():
                reason = "it runs too long; look for a runaway loop in it"
                raise TemplateError(f"the chat template was stopped because {reason}")
        self._next_check = monotonic() + _CHECK_SECONDS

    def _grow(self) -> bool:
        """Add the input's share to each limit. False if that has been done."""
        variables, self._unmeasured = self._unmeasured, None
        if variables is None:
            return False
        given = measure(variables, sys.maxsize, sys.maxsize)[0]
        self._steps += 8 * given
        self._size += 16 * given
        self._time.extend(8 * given / STEPS_A_SECOND)
        return True


GROWING: Final = frozenset(
    {"batch", "center", "expandtabs", "format", "format_map", "indent", "join", "ljust", "replace", "rjust", "round"}
    | {"slice", "to_bytes", "tojson", "translate", "wordwrap", "zfill"}
)
SLOW: Final = frozenset(
    {"decode", "encode", "groupby", "lstrip", "pprint", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "sort"}
    | {"strip", "striptags", "title", "trim", "urlize", "wordwrap"}
)


def _is_method_join(subject: object, arguments: tuple[Any, ...]) -> bool:
    return isinstance(subject, str) and len(arguments) == 1 and isinstance(arguments[0], Sized)
