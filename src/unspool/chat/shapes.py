"""The fields of OpenAI's messages and tools, for msgspec to check. It reads annotations, which compiled code loses."""

from typing import Any

from msgspec import Struct

from unspool.chat.fields import Name
from unspool.chat.request import AnswerFormat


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


class ToolFunction(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Named(Struct):
    name: str


class AllowedTools(Struct):
    tools: list[Any]
    mode: str = "auto"


class JsonSchema(Struct):
    """A schema for the answer, with what OpenAI's protocols put beside it."""

    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    def as_format(self, param: str) -> AnswerFormat:
        return AnswerFormat(self.schema or None, self.name or "", self.description or "", bool(self.strict), param)


class ResponseFormat(Struct):
    type: str
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp and Fireworks take one beside `json_object`
