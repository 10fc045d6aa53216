"""The items of a Responses request's `input`, as messages."""

import json
from collections.abc import Sequence
from typing import Any, Final

from msgspec import Struct, field

from unspool.chat.fields import Name, objects, one_of, read, refuse
from unspool.chat.history import read_arguments, read_content, with_call_ids
from unspool.chat.request import Call, ChatMessage, Part, Role, Text
from unspool.errors import RequestError
from unspool.interrupts import pause
from unspool.protocols.responses.client_tools import CLIENT_CALLS, CLIENT_TOOLS, arguments_of
from unspool.protocols.responses.tools import SEARCH, Toolbox, flat_name
from unspool.protocols.sealing import unseal
from unspool.signatures import Json

_ROLES: Final[tuple[Role, ...]] = ("user", "assistant", "system", "developer")
_CALLS: Final = frozenset({"function_call", "custom_tool_call", "tool_search_call", *CLIENT_CALLS})
_RESULTS: Final = frozenset(f"{kind}_output" for kind in ("function_call", "custom_tool_call", *CLIENT_CALLS))


class _Typed(Struct):
    type: str | None = None


class _Call(Struct):
    name: Name | None = None
    call_id: str | None = None
    id: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None


class _Result(Struct):
    call_id: str | None = None
    id: str | None = None
    status: str | None = None
    output: Any = None


class _Outcome(Struct):
    type: str = "exit"
    exit_code: int | None = None


class _ShellOutput(Struct):
    stdout: str | None = None
    stderr: str | None = None
    outcome: _Outcome = field(default_factory=_Outcome)


class _McpCall(Struct):
    name: Name
    id: str = ""
    server_label: str = ""
    arguments: str | None = None
    output: str | None = None
    error: Any = None


class _ReasoningText(Struct):
    text: str | None = None


class _Reasoning(Struct):
    content: list[_ReasoningText] | None = None
    summary: list[_ReasoningText] | None = None
    encrypted_content: str | None = None


class _AgentMessage(Struct):
    author: str | None = None
    recipient: str | None = None


def input_list(body: Json) -> Sequence[Any]:
    """A request's items, unchecked. An `input` of text is one message of the user's."""
    given = body.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list | tuple | None):
        refuse("input", "it must be a string or a list")
    return given or ()


def is_reference(item: Json) -> bool:
    """Whether an item stands for a stored one."""
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


class History:
    """Reads items in order. Those that bring tools go to the `toolbox`, and `updates` are those that change settings.

    The reasoning, text and calls that stand in a row are one assistant's message. More reasoning or text straight
    after text starts another, unless that would part calls from their results.
    """

    def __init__(self, toolbox: Toolbox, *, skips_references: bool) -> None:
        self.updates: list[tuple[Json, str]] = []
        self._toolbox = toolbox
        self._skips_references = skips_references
        self._messages: list[ChatMessage] = []
        # The assistant's message that is taking shape.
        self._reasoning: list[str] = []
        self._texts: list[str] = []
        self._calls: list[Call] = []
        self._has_spoken = False  # it has text of its own, and not only notes

    def add_message(self, role: Role, content: tuple[Part, ...], call_id: str | None = None) -> None:
        self._end_turn()
        self._messages.append(ChatMessage(role, content, call_id=call_id))

    def add_items(self, items: object, param: str) -> None:
        for item, path in objects(items, param):
            pause()
            self._add(item, path)

    def messages(self) -> list[ChatMessage]:
        self._end_turn()
        return with_call_ids(self._messages)

    def _add(self, item: Json, param: str) -> None:
        kind = read(item, _Typed, param).type or "message"
        if is_reference(item):
            if not self._skips_references:
                raise RequestError(f"{param} refers to a stored item. Put the item itself in its place.", param)
        elif kind == "message":
            self._add_spoken(item, param)
        elif kind == "reasoning":
            self._end_turn_after_text()
            self._reasoning.append(_reasoning(read(item, _Reasoning, param)))
        elif kind in _CALLS:
            self._calls.append(_call(kind, item, param))
        elif kind in _RESULTS:
            result = read(item, _Result, param)
            # A local shell's result has its call's id as its own.
            call_id = result.call_id or (result.id if kind == "local_shell_call_output" else None)
            self.add_message("tool", _output(kind, result, f"{param}.output"), call_id)
        else:
            self._add_other(kind, item, param)

    def _add_other(self, kind: str, item: Json, param: str) -> None:
        if kind == "additional_tools":
            self._toolbox.add_from_item(item.get("tools"), f"{param}.tools")
        elif kind == "tool_search_output":
            found = self._toolbox.add_from_item(item.get("tools"), f"{param}.tools")
            self._toolbox.reveal(found)
            text = "These tools can now be called: " + (", ".join(found) or "none")
            self.add_message("tool", (Text(text),), read(item, _Result, param).call_id or None)
        elif kind == "configuration_update":
            self.updates.append((item, param))
            if item.get("tools") is not None:
                self._toolbox.update(item["tools"], f"{param}.tools")
        elif kind == "mcp_call":
            self._add_mcp_call(read(item, _McpCall, param))
        elif kind == "agent_message":
            self.add_message("user", (Text(_agent_message(item, param)),))
        elif kind == "current_time_reminder":
            time = read(item.get("current_time"), str, f"{param}.current_time")
            self.add_message("system", (Text(f"The current time is {time}."),))
        elif kind == "compaction_trigger":
            refuse(param, "this server does not compact, so ask for a summary in a message")
        else:
            self._add_unknown(kind, item, param)

    def _add_spoken(self, item: Json, param: str) -> None:
        role = one_of(item.get("role"), _ROLES, f"{param}.role")
        content = read_content(item.get("content"), f"{param}.content")
        if role == "assistant":
            self._end_turn_after_text()
            self._texts.append(ChatMessage(role, content).text)
            self._has_spoken = True
        else:
            self.add_message(role, content)

    def _add_mcp_call(self, call: _McpCall) -> None:
        """Another server has made this call, and the item has its result too."""
        self._calls.append(Call(call.id, flat_name(call.name, call.server_label), call.arguments))
        output = f"Error: {call.error}" if call.error else call.output or ""
        self.add_message("tool", (Text(output),), call.id or None)

    def _add_unknown(self, kind: str, item: Json, param: str) -> None:
        """Rule 26: the client will send this item again and again, so it becomes text."""
        if kind.endswith("_call"):
            self._texts.append(f"[A {kind:.64} is left out, since another server made it.]\n")
            return
        try:
            text = ChatMessage("user", read_content(item.get("content"), f"{param}.content")).text
        except RequestError:
            text = ""
        if text:
            self.add_message("user", (Text(text),))
        else:
            self.add_message("system", (Text(f"[An item of the type {kind:.64} is left out.]"),))

    def _end_turn_after_text(self) -> None:
        if self._has_spoken and not self._calls:
            self._end_turn()

    def _end_turn(self) -> None:
        if self._reasoning or self._texts or self._calls:
            content = (Text("".join(self._texts)),)
            self._messages.append(ChatMessage("assistant", content, "".join(self._reasoning), tuple(self._calls)))
            self._reasoning, self._texts, self._calls = [], [], []
            self._has_spoken = False


def _call(kind: str, item: Json, param: str) -> Call:
    call = read(item, _Call, param)
    call_id = call.call_id or ""
    if name := CLIENT_CALLS.get(kind):
        key = CLIENT_TOOLS[name].key
        action = read(item.get(key), dict[str, Any], f"{param}.{key}")
        return Call(call_id or call.id or "", name, _json(arguments_of(action), f"{param}.{key}"))
    if kind == "tool_search_call":
        return Call(call_id, SEARCH, read_arguments(call.arguments, f"{param}.arguments"))
    if call.name is None:
        raise RequestError(f"The field {param}.name is required.", f"{param}.name")
    name = flat_name(call.name, call.namespace or "")
    if kind == "custom_tool_call":
        return Call(call_id, name, _json({"input": call.input or ""}, f"{param}.input"))
    return Call(call_id, name, read_arguments(call.arguments, f"{param}.arguments"))


def _json(arguments: Json, param: str) -> str:
    return json.dumps(read_arguments(arguments, param), ensure_ascii=False, default=dict)


def _output(kind: str, result: _Result, param: str) -> tuple[Part, ...]:
    if kind == "shell_call_output" and not isinstance(result.output, str | None):
        return tuple(Text(_shell_output(each)) for each in read(result.output, list[_ShellOutput], param))
    content = read_content(result.output, param)
    if kind != "apply_patch_call_output":
        return content
    if result.status == "failed":
        return (Text("Error: the patch was not applied."), *content)
    return content or (Text("The patch was applied."),)


def _shell_output(output: _ShellOutput) -> str:
    lines = [output.stdout]
    if output.stderr:
        lines.append(f"stderr: {output.stderr}")
    if output.outcome.type == "timeout":
        lines.append("[Timed out.]")
    elif output.outcome.exit_code is not None:
        lines.append(f"[Exit code {output.outcome.exit_code}.]")
    return "\n".join([line for line in lines if line])


def _reasoning(item: _Reasoning) -> str:
    return _lines(item.content) or unseal(item.encrypted_content) or _lines(item.summary)


def _lines(parts: list[_ReasoningText] | None) -> str:
    return "\n".join([part.text or "" for part in parts or ()])


def _agent_message(item: Json, param: str) -> str:
    """What one of Codex's agents tells another."""
    message = read(item, _AgentMessage, param)
    text = ChatMessage("user", read_content(item.get("content"), f"{param}.content")).text
    return f"[From the agent {message.author or 'unknown'} to {message.recipient or 'you'}]\n{text}"
