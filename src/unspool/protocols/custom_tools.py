"""A custom tool takes free text. A model knows only functions, so it is shown one of a single string."""

from typing import Any

from unspool.protocols.fields import function_tool
from unspool.protocols.parts import decode_arguments

_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The whole input, as plain text."}},
    "required": ["input"],
}


def custom_function(name: str, description: str, syntax: object) -> dict[str, Any]:
    """`syntax` may have the `definition` of a grammar, which the model is told and is not held to."""
    grammar = syntax.get("definition") if isinstance(syntax, dict) else None
    rules = f"The input must match this grammar:\n{grammar}" if grammar else ""
    return function_tool(name, "\n\n".join(filter(None, (description, rules))) or None, _PARAMETERS, None)


def custom_input(arguments: str) -> str:
    """A model may give the one argument another name."""
    given = decode_arguments(arguments)
    values = [given["input"]] if "input" in given else list(given.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
