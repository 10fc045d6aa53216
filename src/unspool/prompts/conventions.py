"""The shape in which one template wants its messages, and how to put an OpenAI history in it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final, Literal

from mypy_extensions import mypyc_attr

from unspool.chat.request import READ_KEYS, Call, ChatMessage
from unspool.errors import RequestError
from unspool.pacing import ITEM, advance
from unspool.prompts.notations import Verbatim, from_json, to_json
from unspool.prompts.source import Template
from unspool.signatures import Json

ToolsPlace = Literal["tools", "bare tools", "functions", "system message"]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
REASONING_PLACES = (*REASONING_FIELDS, "thinking part", "think part", "thoughts block")
SHORT_ID_LENGTH = 9
_BROKEN: Final = "invalid_json"
# Keys of a message whose values each template wants in a place of its own.
_MOVED_KEYS: Final = frozenset({"reasoning_content", "reasoning", "tool_calls"})


@mypyc_attr(native_class=False)
class Decoded(str):
    """A call's arguments as text, with what `decoded` made of them, so that they are decoded only once."""

    value: Json


@dataclass(frozen=True)
class Conventions:
    """How one template wants its input. `discovery` finds the values.

    `no_tools` is what it takes for a request without any. `reasoning` is one of `REASONING_PLACES`, or "" if it renders
    none. `ids` are "short" if it takes only nine characters, and "named" if it shows an id in place of a tool's name.
    """

    tools: ToolsPlace = "tools"
    no_tools: tuple[()] | None = None
    arguments: Literal["object", "text"] = "object"
    reasoning: str = ""
    content: Literal["text", "parts"] = "text"
    content_beside_calls: Literal[""] | None = ""
    ids: Literal["any", "short", "named"] = "any"
    developer_role: str = "developer"
    results: Literal["text", "verbatim"] = "text"

    def render(
        self,
        template: Template,
        messages: Sequence[ChatMessage | Json],
        tools: Sequence[Json] | None,
        prompt: bool,
        variables: Json,
    ) -> str:
        """Render a history, typed or in OpenAI's shape. With `prompt`, it ends where the assistant writes."""
        names: dict[str, str] = {}
        history = [self._message(message, names) for message in messages]
        if self.tools == "tools":
            return template.render_json(history, tools or self.no_tools, prompt, variables)
        functions = [tool.get("function", tool) for tool in tools or ()]
        if self.tools == "functions":
            listed = to_json(functions, indent=4) if tools else ""
            # With the time of day, no two requests would share a prefix.
            variables = {"functions": listed, "datetime": datetime.now().strftime("%b %d %Y"), **variables}
        elif self.tools == "bare tools" and tools:
            tools = functions
        elif self.tools == "system message" and tools:
            if not history or history[0].get("role") not in ("system", "developer"):
                history.insert(0, self._message({"role": "system", "content": ""}, names))
            history[0] |= {"role": "system", "tools": to_json(functions)}
        return template.render_json(history, tools or self.no_tools, prompt, variables)

    def _message(self, given: ChatMessage | Json, names: dict[str, str]) -> dict[str, Any]:
        """The message in this template's shape.

        `names` gathers the tool of each call, since a result names only the call.
        """
        advance(ITEM)
        if isinstance(given, ChatMessage):
            message = _without(given.given, READ_KEYS)
            message["role"] = given.role
            message["content"] = self._content(given.text)
            if given.call_id is not None:
                message["tool_call_id"] = given.call_id
            calls = [self._typed_call(call, names) for call in given.calls]
            reasoning = given.reasoning
        else:
            message = _without(given, _MOVED_KEYS)
            message["content"] = self._content(given.get("content"))
            calls = [self._given_call(call, names) for call in given.get("tool_calls") or ()]
            reasoning = reasoning_of(given) if self.reasoning else ""

        if message.get("role") == "developer":
            message["role"] = self.developer_role
        if calls:
            message["tool_calls"] = calls
            if not message["content"]:
                message["content"] = self.content_beside_calls
        if isinstance(answered := message.get("tool_call_id"), str):
            if answered in names:
                message.setdefault("name", names[answered])
            message["tool_call_id"] = self._id(answered)
            if self.results == "verbatim" and isinstance(message["content"], str):
                message["content"] = Verbatim(message["content"])
        if self.reasoning and reasoning:
            self._place_reasoning(message, reasoning)
        return message

    def _content(self, content: Any) -> Any:
        if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
            content = "\n".join(str(part["text"]) for part in content)
        if self.content == "parts" and isinstance(content, str) and content:
            return [{"type": "text", "text": content}]
        return content or ""

    def _typed_call(self, call: Call, names: dict[str, str]) -> dict[str, Any]:
        adapted: dict[str, Any] = {"type": "function", **call.given}
        function: dict[str, Any] = {**(adapted.get("function") or {})}
        function["name"] = names[call.id] = call.name
        function["arguments"] = self._arguments(call.arguments)
        adapted["id"] = self._id(call.id)
        adapted["function"] = function
        return adapted

    def _given_call(self, call: Any, names: dict[str, str]) -> dict[str, Any]:
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RequestError("each of a message's `tool_calls` needs a `function` with a `name`", "messages")
        arguments = self._arguments(function.get("arguments"))
        adapted = {"type": "function", **call, "function": {**function, "arguments": arguments}}
        if isinstance(call.get("id"), str):
            names[call["id"]] = function["name"]
            adapted["id"] = self._id(call["id"])
        return adapted

    def _arguments(self, given: object) -> Any:
        arguments = decoded(given)
        if self.arguments == "object":
            return arguments
        is_whole = given and isinstance(given, str) and _BROKEN not in arguments
        return str(given) if is_whole else to_json(arguments)

    def _id(self, id: str) -> str:
        """The id as the template takes it.

        A history that began with another model has ids that this template would refuse.
        """
        if self.ids != "short" or (len(id) == SHORT_ID_LENGTH and id.isalnum()):
            return id
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:SHORT_ID_LENGTH]

    def _place_reasoning(self, message: dict[str, Any], reasoning: str) -> None:
        """Put the reasoning where the template looks for it."""
        content = message["content"]
        if self.reasoning in REASONING_FIELDS:
            message[self.reasoning] = reasoning
        elif self.reasoning == "thoughts block":
            answer = [{"type": "response", "text": content}] if content else []
            message["content"] = {"blocks": [{"type": "thoughts", "text": reasoning}, *answer]}
        else:
            kind = self.reasoning.removesuffix(" part")
            if content and isinstance(content, str):
                content = [{"type": "text", "text": content}]
            message["content"] = [{"type": kind, kind: reasoning}, *(content or ())]


def decoded(arguments: object) -> Json:
    """A call's arguments. Rule 22: text that is no JSON object, as when a call broke off, is shown as what it is."""
    if type(arguments) is dict:
        return arguments
    if not arguments:
        return {}
    if isinstance(arguments, Decoded):
        return arguments.value
    try:
        parsed = from_json(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return parsed if type(parsed) is dict or isinstance(parsed, Mapping) else {_BROKEN: arguments}


def _without(given: Json, keys: frozenset[str]) -> dict[str, Any]:
    """A copy without these keys, and without any whose value is null."""
    members: dict[Any, Any] = given if type(given) is dict else dict(given)
    return {key: value for key, value in members.items() if value is not None and key not in keys}


def reasoning_of(message: Json) -> str:
    """A message's reasoning, under either of its usual names."""
    return message.get("reasoning_content") or message.get("reasoning") or ""
