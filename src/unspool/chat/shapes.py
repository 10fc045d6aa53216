"""The fields of OpenAI's messages, for msgspec to check. It reads annotations, which a compiled module would lose."""

from typing import Any

from msgspec import Struct

from unspool.chat.fields import Name


class Message(Struct):
    role: str
    content: Any = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    tool_call_id: str | None = None


class Function(Struct):
    name: Name
    arguments: Any = None


class FunctionCall(Struct):
    function: Function
    id: str | None = None


class Custom(Struct):
    name: Name
    input: str | None = None


class CustomCall(Struct):
    custom: Custom
    id: str | None = None


class Part(Struct):
    type: str
