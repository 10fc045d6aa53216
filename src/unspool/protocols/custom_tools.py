"""A custom tool takes free text. A model knows only functions, so it is shown one of a single string."""

from typing import Final

from unspool.chat.request import Tool
from unspool.chat.tools import function_tool
from unspool.protocols.fields import paragraphs
from unspool.protocols.parts import decode_arguments

_PARAMETERS: Final = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The whole input, as plain text."}},
    "required": ["input"],
}


def custom_tool(name: str, description: str | None, grammar: str | None) -> Tool:
    """The function that stands for a custom tool. The model is shown the `grammar`, which is not enforced."""
    if grammar:
        description = paragraphs(description, f"The input must match this grammar:\n{grammar}")
    return function_tool(name, description or None, _PARAMETERS)


def custom_input(arguments: str) -> str:
    """The free text in a call of that function. A model may give the one argument another name."""
    given = decode_arguments(arguments)
    values = list(given.values())
    if "input" in given:
        values = [given["input"]]
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return arguments
