"""The shape in which one template wants its messages, and how to put an OpenAI history in it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from mypy_extensions import mypyc_attr

from unspool.errors import RequestError
from unspool.interrupts import pause
from unspool.prompts.notations import Verbatim, from_json, to_json
from unspool.prompts.source import Template
from unspool.signatures import Json

ToolsPlace = Literal["tools", "bare tools", "functions", "system message"]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
REASONING_PLACES = (*REASONING_FIELDS, "thinking part", "think part", "thoughts block")
SHORT_ID_LENGTH = 9
_BROKEN = "invalid_json"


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
        self, template: Template, messages: Sequence[Json], tools: Sequence[Json] | None, prompt: bool, variables: Json
    ) -> str:
        """Render a history in OpenAI's shape. With `prompt`, it ends where the assistant writes."""
        names: dict[str, str] = {}
        history = [self._message(message, names) for message in messages]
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

    def _message(self, given: Json, names: dict[str, str]) -> dict[str, Any]:
        """The message in this template's shape.

        `names` gathers the tool of each call, since a result names only the call.
        """
        pause()
        dropped = ("reasoning_content", "reasoning", "tool_calls")
        message = {key: value for key, value in given.items() if value is not None and key not in dropped}
        message["content"] = self._content(given.get("content"))
        if message.get("role") == "developer":
            message["role"] = self.developer_role
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [self._call(call, names) for call in calls]
            if not message["content"]:
                message["content"] = self.content_beside_calls
        if isinstance(answered := message.get("tool_call_id"), str):
            if answered in names:
                message.setdefault("name", names[answered])
            message["tool_call_id"] = self._id(answered)
            if self.results == "verbatim" and isinstance(message["content"], str):
                message["content"] = Verbatim(message["content"])
        if self.reasoning and (reasoning := reasoning_of(given)):
            self._place_reasoning(message, reasoning)
        return message

    def _content(self, content: Any) -> Any:
        if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
            content = "\n".join(str(part["text"]) for part in content)
        if self.content == "parts" and isinstance(content, str) and content:
            return [{"type": "text", "text": content}]
        return content or ""

    def _call(self, call: Any, names: dict[str, str]) -> dict[str, Any]:
        function = call.get("function") if isinstance(call, (dict, Mapping)) else None
        if not isinstance(function, (dict, Mapping)) or not isinstance(function.get("name"), str):
            raise RequestError("each of a message's `tool_calls` needs a `function` with a `name`", "messages")
        adapted = {"type": "function", **call, "function": {**function, "arguments": self._arguments(function)}}
        if isinstance(call.get("id"), str):
            names[call["id"]] = function["name"]
            adapted["id"] = self._id(call["id"])
        return adapted

    def _arguments(self, function: Json) -> Any:
        given, arguments = function.get("arguments"), decoded(function.get("arguments"))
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
    if not arguments:
        return {}
    if isinstance(arguments, Decoded):
        return arguments.value
    try:
        parsed = from_json(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, (dict, Mapping)) else {_BROKEN: arguments}


def reasoning_of(message: Json) -> str:
    """A message's reasoning, under either of its usual names."""
    return message.get("reasoning_content") or message.get("reasoning") or ""
