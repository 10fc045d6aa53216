"""What one rendering may spend. A template is a stranger's program, and Jinja's sandbox bounds no time or size."""

import re
import time
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from unspool.errors import TemplateError

BASE_STEPS = 100_000
BASE_SIZE = 8_000_000
BASE_SECONDS = 5.0
STEPS_A_SECOND = 200_000
MAX_INTEGER_BITS = 4096

_WIDTH = re.compile(r"[%:][^%{}\d]{0,3}(\d*)\.?(\d*)")


class RenderError(TemplateError):
    """The template failed on, or refused, these messages, within its limits. It may well render others."""


class Budget:
    """Steps, processor time and the size of any one value. All grow with the input, so that long prompts fit."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        given = sum(_sizes(variables))
        # Templates look ahead or back from each message, which takes quadratic time.
        self._steps = BASE_STEPS + 8 * (given + len(variables["messages"]) ** 2)
        self._deadline = time.thread_time() + BASE_SECONDS + self._steps / STEPS_A_SECOND
        self._size = BASE_SIZE + 16 * given

    def step(self) -> None:
        self._steps -= 1
        if self._steps < 0 or (self._steps % 64 == 0 and time.thread_time() > self._deadline):
            raise TemplateError("the chat template was stopped because it runs too long; look for a runaway loop in it")

    def allow(self, size: int) -> None:
        if size > self._size:
            raise TemplateError(f"the chat template was stopped because it builds more than {self._size:,} characters")

    def allow_integer(self, bits: int) -> None:
        if bits > MAX_INTEGER_BITS:
            raise TemplateError(f"the chat template was stopped because it builds a number of {bits:,} bits")

    def weigh(self, value: object) -> int:
        """About how long `value` is when written out, which for shared parts is far more than it takes to hold."""
        if isinstance(value, str):
            self.allow(len(value))
            return len(value)
        total = 0
        for count, size in enumerate(_sizes(value)):
            total += size
            self.allow(total)
            if count % 16 == 15:
                self.step()
        return total

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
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
        """Refuse a filter or method whose result would be too large to check afterwards."""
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
            starred = number if "*" in subject or ":{" in subject else 0
            self.allow(sum(widths) + (subject.count("%") + subject.count("{")) * (longest + starred))
        elif name in ("indent", "expandtabs"):
            self.allow((str(subject).count("\n" if name == "indent" else "\t") + 1) * max(number, longest))
        elif name in ("tojson", "translate", "wordwrap"):
            self.allow(self.weigh(subject) * (max(number, longest) // 16))
        elif name == "round":
            self.allow_integer(number)
        else:
            self.allow(number)


GROWING = frozenset(
    {"batch", "center", "expandtabs", "format", "format_map", "indent", "join", "ljust", "replace", "rjust", "round"}
    | {"slice", "to_bytes", "tojson", "translate", "wordwrap", "zfill"}
)


def _is_method_join(subject: object, arguments: tuple[Any, ...]) -> bool:
    return isinstance(subject, str) and len(arguments) == 1 and isinstance(arguments[0], Sized)


def _sizes(value: object) -> Iterator[int]:
    pending = [value]
    while pending:
        part = pending.pop()
        if isinstance(part, Mapping):
            pending += part.keys()
            pending += part.values()
        elif isinstance(part, list | tuple):
            pending += part
        yield 1 + len(part) if isinstance(part, str | bytes) else 1
