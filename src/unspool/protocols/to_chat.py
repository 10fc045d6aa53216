"""A typed request as the body of a Chat Completions request, for those who render and sample by themselves."""

from typing import Any, Final

from unspool.chat.request import AnswerFormat, ChatMessage, ChatRequest, Part, Text, ToolChoice
from unspool.chat.sampling import SamplingFields
from unspool.signatures import Json

# Every protocol has these under one name, so they go on as they were given.
_SAME_NAME: Final = ("model", "stream", "return_token_ids", *SamplingFields.__struct_fields__)


def to_chat(request: ChatRequest, body: Json) -> dict[str, Any]:
    """`body` is what the request was read from. Fields that it leaves to their defaults are left out."""
    variables = dict(request.variables)
    if request.thinking.enabled is not None:
        variables.setdefault("enable_thinking", request.thinking.enabled)
    fields = {
        **{name: body.get(name) for name in _SAME_NAME},
        "messages": [_message(message) for message in request.messages],
        "tools": [tool.definition for tool in request.tools],
        "tool_choice": _tool_choice(request.tool_choice),
        "parallel_tool_calls": request.tool_choice.parallel,
        "max_tokens": request.max_tokens,
        "stop": list(request.stop) or None,
        "response_format": request.answer and _response_format(request.answer),
        "reasoning_effort": request.thinking.effort,
        "thinking_token_budget": request.thinking.budget,
        "chat_template_kwargs": variables or None,
        "continue_final_message": request.continue_final_message or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _message(message: ChatMessage) -> dict[str, Any]:
    written = message.to_dict()
    if not all(isinstance(part, Text) for part in message.content):
        written["content"] = [_part(part) for part in message.content]
    return written


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    kind = f"{part.kind}_url"
    return {"type": kind, kind: {"url": part.url}}


def _tool_choice(choice: ToolChoice) -> object:
    if choice.names is None:
        return choice.mode
    tools = [{"type": "function", "function": {"name": name}} for name in choice.names]
    if choice.mode == "required" and len(tools) == 1 and not choice.parallel:
        return tools[0]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}


def _response_format(answer: AnswerFormat) -> dict[str, Any]:
    if answer.schema is None:
        return {"type": "json_object"}
    members = {"name": answer.name, "description": answer.description, "schema": answer.schema, "strict": answer.strict}
    return {"type": "json_schema", "json_schema": {name: value for name, value in members.items() if value}}
