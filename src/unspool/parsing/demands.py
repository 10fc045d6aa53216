"""Rule 28: what a request demands of an output, and whether the output has met it."""

import json
from typing import Final, final

from unspool.parsing.tools import Tools
from unspool.parsing.validation import Allowance, Unchecked, violation


@final
class Fault:
    """What is wrong with a call or an answer. It `is_breach` if the client demanded otherwise."""

    def __init__(self, detail: str, is_breach: bool) -> None:
        self.detail: Final = detail
        self.is_breach: Final = is_breach


@final
class Demands:
    """What a request demands besides its strict tools. With `enforced`, a call in breach is never completed."""

    def __init__(
        self,
        *,
        call: bool = False,
        json_answer: bool = False,
        schema: object = None,
        strict: bool = False,
        enforced: bool = False,
    ) -> None:
        self.call: Final = call
        self.json_answer: Final = json_answer
        self.schema: Final = schema
        self.strict: Final = strict
        self.enforced: Final = enforced

    def answer_fault(self, answer: str, allowance: Allowance) -> Fault | None:
        """Check the content of a turn that has ended normally with no call."""
        if self.call:
            return Fault("the request demands a tool call, but the model made none", is_breach=True)
        if not self.json_answer:
            return None
        try:
            value = _decode_leniently(answer)
        except (ValueError, RecursionError):
            return Fault("the request demands JSON, but the answer is not valid JSON", is_breach=True)
        if self.schema is None:
            if isinstance(value, dict):
                return None
            return Fault("the answer is not a JSON object", is_breach=True)
        try:
            broken = violation(self.schema, answer, allowance, formats=self.strict)
        except Unchecked as reason:
            return Fault(f"the answer cannot be checked: {reason}", is_breach=False)
        if broken:
            return Fault(f"the answer breaks {broken}", is_breach=self.strict)
        return None


NO_DEMANDS: Final = Demands()


def call_fault(tools: Tools, name: str, arguments: str, allowance: Allowance) -> Fault | None:
    """Check a complete call's arguments."""
    is_strict = name in tools.strict
    if arguments.count(":") > 1:
        try:
            _decode_without_repeats(arguments)
        except KeyError as repeated:
            return Fault(f"a key is repeated: {repeated}", is_strict)
    if tools.can_run and name in tools.can_run and not tools.can_run[name](arguments):
        return Fault("the arguments are no action of this built-in tool", is_breach=False)
    if not is_strict and not (tools.validates and tools.offers(name)):
        return None
    try:
        broken = violation(tools.parameters[name], arguments, allowance if is_strict else None, formats=is_strict)
    except Unchecked as reason:
        return Fault(f"the arguments cannot be checked: {reason}", is_breach=False)
    if broken:
        return Fault(f"the arguments break {broken}", is_breach=is_strict)
    return None


def _refuse_repeats(members: list[tuple[str, object]]) -> None:
    """Raise `KeyError` at the first key that an object has twice."""
    seen: set[str] = set()
    for key, _ in members:
        if key in seen:
            raise KeyError(key)
        seen.add(key)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


# Both leave numbers as text, since Python refuses a very long one.
_decode_without_repeats: Final = json.JSONDecoder(
    object_pairs_hook=_refuse_repeats, parse_int=str, parse_float=str
).raw_decode
_decode_leniently: Final = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse_constant).decode
