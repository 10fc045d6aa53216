"""The assistant turns that are put through a template: some to derive a format, and others to prove it.

Their words are ones that no template writes by itself, so that each can be found again in a rendering.
"""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

QUESTION, FOLLOW_UP = "Qzquestion", "Qzfollowup"
REASONING, CONTENT = "Qzreasoning", "Qzcontent"
NAMES, KEYS, VALUES = ("qzfirst", "qzsecond"), ("qzkeya", "qzkeyb"), ("Qzvaluea", "Qzvalueb")
IDS = ("Qzid7xw3a", "Qzid7xw3b", "Qzid7xw3c")
NUMBER = 73519
NAMED_ID = "functions.{name}:{index}"

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


class Call(NamedTuple):
    """A call in a probe, with its arguments as a value."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """An assistant's turn in a probe."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[Call, ...] = ()

    def message(self, named_ids: bool = False) -> dict[str, Any]:
        """The turn as an OpenAI client would send it back."""
        calls = [
            {
                "id": NAMED_ID.format(name=name, index=index) if named_ids else IDS[index],
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for index, (name, arguments) in enumerate(self.calls)
        ]
        return {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning, "tool_calls": calls}

    def tools(self) -> list[dict[str, Any]]:
        """Definitions that fit the turn's calls."""
        return [
            {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _schema(arguments)}}
            for name, arguments in dict(self.calls or (CALL,)).items()
        ]


def _schema(value: Any) -> dict[str, Any]:
    """A schema that the value matches."""
    schema: dict[str, Any]
    if isinstance(value, dict):
        properties = {key: {**_schema(item), "description": "A value."} for key, item in value.items()}
        schema = {"type": "object", "properties": properties, "required": list(value)}
    elif isinstance(value, list):
        schema = {"type": "array", "items": _schema(value[0])}
    else:
        schema = {"type": _TYPES.get(type(value), "null")}
    return schema


def calling(name: str, /, **arguments: Any) -> Turn:
    """A turn with one call."""
    return Turn(calls=(Call(name, arguments),))


CALL = Call(NAMES[0], dict(zip(KEYS, VALUES, strict=True)))
SECOND_CALL = Call(NAMES[1], CALL.arguments)

_THOUGHT = "The ferry may be late.\nI had better check."
_ANSWER = "The ferry leaves at 9.\n\nShall I book a cabin?"
_BOOK = Call("book_ferry", {"harbour": "Port Ellen", "saloon": "aft"})
_CODE = '    if a < b && c != \'d\':\n\t\tprint("<i>&amp;</i> C:\\new", {"k": [1]})\n\n'

# None of these is used to derive a format.
PROOFS = {
    "content": Turn(content=_ANSWER),
    "reasoning": Turn(_THOUGHT, _ANSWER),
    "call": Turn(calls=(_BOOK,)),
    "no arguments": calling("list_ferries"),
    "parallel calls": Turn(calls=(_BOOK, Call("find-tide", {"coast": "west"}))),
    "content and call": Turn(content=_ANSWER, calls=(_BOOK,)),
    "reasoning and call": Turn(_THOUGHT, calls=(_BOOK,)),
    "numbers and booleans": calling("set_fare", adults=12, price=-3.5, cabin=True, pets=False, postcode="40210"),
    "null": calling("set_note", remark=None, author="purser"),
    "lists and objects": calling("plan_trip", stops=["Oban", "Isle of Mull"], party={"ages": [7, 41], "car": True}),
    "indented code": calling("run_code", program=_CODE),
    "non-ASCII": calling("send_card", greeting="Grüße, 渡し船 ⛴️"),
}
