"""The messages of a Messages request, whose content is a list of blocks, as our own messages."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Final

from msgspec import Struct

from unspool.chat.fields import Name, objects, one_of, read
from unspool.chat.history import read_arguments
from unspool.chat.request import Call, ChatMessage, Media, Part, Role, Text
from unspool.interrupts import pause
from unspool.protocols.messages.tools import Toolbox
from unspool.protocols.sealing import unseal
from unspool.signatures import Json

_ROLES: Final[tuple[Role, ...]] = ("user", "assistant", "system")
_TOOL_CHANGES: Final = ("tool_addition", "tool_removal")
_HOSTED_CALLS: Final = ("server_tool_use", "mcp_tool_use")


class _Block(Struct):
    type: str


class _Thinking(Struct):
    thinking: str
    signature: str | None = None


class _ToolUse(Struct):
    id: str
    name: Name
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str
    content: Any = None
    is_error: bool | None = None


class _SearchResult(Struct):
    title: str | None = None
    source: str | None = None
    content: Any = None


class _Source(Struct):
    type: str = ""
    media_type: str = ""
    data: str | None = None
    url: str | None = None
    content: Any = None


class _Attachment(Struct):
    source: _Source | None = None
    title: str | None = None
    context: str | None = None


class BlockReader:
    """Reads messages in order. The blocks that change which tools are offered go to the `toolbox`."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox

    def messages(self, message: Json, param: str) -> list[ChatMessage]:
        """What one of the request's messages stands for. A user's results come first, each a message of its own."""
        role = one_of(message.get("role"), _ROLES, f"{param}.role")
        blocks = _blocks(message.get("content"), f"{param}.content")
        if role == "assistant":
            return [self._assistant_turn(blocks)]
        results: list[ChatMessage] = []
        parts: list[Part] = []
        is_empty = True
        for kind, block, path in blocks:
            is_empty = False
            if kind == "tool_result":
                results.append(self._result(read(block, _ToolResult, path), path))
            elif kind in _TOOL_CHANGES:
                self._toolbox.change(block, path)
            else:
                parts += self._block_parts(kind, block, path)
        if parts or (is_empty and role == "user"):
            return [*results, ChatMessage(role, tuple(parts))]
        return results

    def text(self, content: object, param: str) -> str:
        """Content as text alone."""
        return ChatMessage("user", self._parts(content, param)).text

    def _assistant_turn(self, blocks: Iterable[tuple[str, Json, str]]) -> ChatMessage:
        texts: list[str] = []
        reasoning: list[str] = []
        calls: list[Call] = []
        for kind, block, param in blocks:
            if kind == "thinking":
                thinking = read(block, _Thinking, param)
                reasoning.append(thinking.thinking or unseal(thinking.signature))
            elif kind == "tool_use":
                call = read(block, _ToolUse, param)
                arguments = read_arguments(call.input or {}, f"{param}.input")
                calls.append(Call(call.id, call.name, json.dumps(arguments, ensure_ascii=False, default=dict)))
            elif kind in _HOSTED_CALLS:
                name = read(block, _ToolUse, param).name
                texts.append(f"[A call of {name} and its result are left out, since another server made it.]\n")
            elif kind != "redacted_thinking" and not kind.endswith("_tool_result"):
                texts.append(ChatMessage("assistant", self._block_parts(kind, block, param)).text)
        # Citations cut one text into many blocks, so nothing goes between them.
        return ChatMessage("assistant", (Text("".join(texts)),), "".join(reasoning), tuple(calls))

    def _result(self, result: _ToolResult, param: str) -> ChatMessage:
        content = self._parts(result.content, f"{param}.content")
        if result.is_error:
            if content and isinstance(content[0], Text):
                content = (Text(f"Error: {content[0].text}"), *content[1:])
            else:
                content = (Text("Error: "), *content)
        return ChatMessage("tool", content, call_id=result.tool_use_id)

    def _parts(self, content: object, param: str) -> tuple[Part, ...]:
        return tuple([part for block in _blocks(content, param) for part in self._block_parts(*block)])

    def _block_parts(self, kind: str, block: Json, param: str) -> tuple[Part, ...]:
        if kind in ("image", "document"):
            return self._attachment(kind, read(block, _Attachment, param), param)
        return (self._part(kind, block, param),)

    def _part(self, kind: str, block: Json, param: str) -> Part:
        if kind == "text":
            return Text(read(block.get("text"), str, f"{param}.text"))
        if kind == "tool_reference":
            name = read(block.get("tool_name"), str, f"{param}.tool_name")
            self._toolbox.reveal(name)
            return Text(f"This tool can now be called: {name}")
        if kind == "search_result":
            found = read(block, _SearchResult, param)
            return _lines(found.title, found.source, self.text(found.content, f"{param}.content"))
        if kind == "compaction" and isinstance(summary := block.get("content"), str):
            return Text(summary)
        return Text(f"[A block of the type {kind:.64} is left out.]")

    def _attachment(self, kind: str, attachment: _Attachment, param: str) -> tuple[Part, ...]:
        source = attachment.source or _Source()
        if kind == "document" and source.type in ("text", "content"):
            body = (Text(source.data),) if source.data else self._parts(source.content, f"{param}.source.content")
            heading = _lines(attachment.title, attachment.context)
            return (heading, *body) if heading.text or not body else body
        url = source.url
        if source.type == "base64":
            url = f"data:{source.media_type};base64,{source.data or ''}"
        return (Media("image" if kind == "image" else "file", url, param),)


def _blocks(content: object, param: str) -> Iterator[tuple[str, Json, str]]:
    """Each block with its type and the path to it. Content that is text stands for one block."""
    if isinstance(content, str):
        if content:
            yield "text", {"text": content}, param
        return
    for block, path in objects(content, param):
        pause()
        yield read(block, _Block, path).type, block, path


def _lines(*texts: str | None) -> Text:
    return Text("\n".join([text for text in texts if text]))
