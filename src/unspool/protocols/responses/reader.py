"""A Responses request, in the shape of Chat Completions."""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from unspool.errors import RequestError
from unspool.protocols.fields import SHARED, call, chat_request, objects, text, text_of
from unspool.protocols.request import field
from unspool.protocols.responses.tools import SEARCH, Toolbox, flat_name
from unspool.signatures import Json

KNOWN = SHARED | (
    {"input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "reasoning", "text"}
    | {"include", "store", "previous_response_id", "truncation", "max_tool_calls", "stream_options", "client_metadata"}
    | {"metadata", "context_management"}
)
# For errors: what this protocol calls a field of Chat Completions.
PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
PARAMS |= {"response_format.type": "text.format.type", "response_format.json_schema.schema": "text.format.schema"}

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_WITHOUT_TEXT = ("additional_tools", "web_search_call")
_SEAL = "unspool.1."


def settings(request: Json, toolbox: Toolbox) -> dict[str, Any]:
    """All but the messages."""
    format = field(field(request, "text", dict, {}), "format", dict, None, "text.")
    if format and format.get("type") == "json_schema":
        format = {"type": "json_schema", "json_schema": {key: format[key] for key in format if key != "type"}}
    return chat_request(
        request,
        max_tokens=request.get("max_output_tokens"),
        parallel_tool_calls=request.get("parallel_tool_calls"),
        reasoning_effort=field(field(request, "reasoning", dict, {}), "effort", str, None, "reasoning."),
        response_format=format,
        **toolbox.fields(),
    )


def to_chat(request: Json) -> dict[str, Any]:
    instructions = field(request, "instructions", str, "")
    if "message.output_text.logprobs" in included(request):
        raise RequestError("Responses have no logprobs here. Use /v1/chat/completions for them.", "include")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    messages += _messages(input_items(request))
    return {**settings(request, Toolbox(request)), "messages": messages}


def input_list(request: Json) -> Sequence[Any]:
    given = request.get("input")
    if not isinstance(given, str | list | tuple | None):
        raise RequestError("input must be a string or a list.", "input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given or ()


def input_items(request: Json) -> Iterator[tuple[Json, str]]:
    return objects(input_list(request), "input")


def included(request: Json) -> list[Any]:
    if not isinstance(names := request.get("include") or [], list | tuple):
        raise RequestError("include must be a list.", "include")
    return list(names)


def is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def call_ids(request: Json) -> list[str]:
    return [str(item.get("call_id")) for item, _ in input_items(request) if item.get("type") in _CALLS]


def seal(reasoning: str) -> str:
    """`encrypted_content`, without which some clients do not send reasoning back. It is encoded, and no secret."""
    return _SEAL + base64.b64encode(reasoning.encode(errors="replace")).decode()


def _messages(items: Iterable[tuple[Json, str]]) -> list[dict[str, Any]]:
    """The reasoning, text and calls that stand in a row are one assistant's message.

    More reasoning or text straight after text starts another, unless that would part calls from their results.
    """
    messages: list[dict[str, Any]] = []
    turn: dict[str, list[Any]] = {}
    previous = ""

    def end_turn() -> None:
        if turn:
            texts = {name: "".join(turn.pop(name, ())) for name in ("content", "reasoning_content")}
            messages.append({"role": "assistant", **texts, "tool_calls": turn.pop("tool_calls", None)})

    for item, param in items:
        kind = "item_reference" if is_reference(item) else text(item, "type", param, "message")
        is_said = kind == "message" and item.get("role") == "assistant"
        if (is_said or kind == "reasoning") and previous == "message" and "tool_calls" not in turn:
            end_turn()
        if kind == "reasoning":
            turn.setdefault("reasoning_content", []).append(_reasoning(item, param))
        elif kind in _CALLS:
            turn.setdefault("tool_calls", []).append(_call(kind, item, param))
        elif is_said:
            turn.setdefault("content", []).append(text_of(item.get("content"), f"{param}.content"))
        elif kind not in _WITHOUT_TEXT:
            end_turn()
            messages.append(_message(kind, item, param))
        previous = kind
    end_turn()
    return messages


def _message(kind: str, item: Json, param: str) -> dict[str, Any]:
    if kind in _RESULTS:
        if kind == "tool_search_output":
            output = "These tools can now be called: " + (", ".join(Toolbox(item).by_name) or "none")
        else:
            output = text_of(item.get("output"), f"{param}.output", in_result=True)
        return {"role": "tool", "tool_call_id": text(item, "call_id", param, "") or None, "content": output}
    if kind == "item_reference":
        raise RequestError(f"{param} refers to a stored item. Put the item itself in its place.", param)
    if kind != "message":
        raise RequestError(f"{param}.type is {kind!r:.80}, which is not supported. Leave it out.", f"{param}.type")
    if item.get("role") not in ("user", "system", "developer"):
        raise RequestError(f"{param}.role must be user, assistant, system or developer.", f"{param}.role")
    return {"role": item["role"], "content": text_of(item.get("content"), f"{param}.content")}


def _call(kind: str, item: Json, param: str) -> dict[str, Any]:
    name = SEARCH if kind == "tool_search_call" else text(item, "name", param)
    arguments = item.get("arguments")
    if kind == "custom_tool_call":
        arguments = json.dumps({"input": text(item, "input", param, "")}, ensure_ascii=False)
    return call(text(item, "call_id", param, ""), flat_name(name, text(item, "namespace", param, "")), arguments)


def _reasoning(item: Json, param: str) -> str:
    def joined(name: str) -> str:
        return "\n".join(text(part, "text", path, "") for part, path in objects(item.get(name), f"{param}.{name}"))

    sealed, opened = text(item, "encrypted_content", param, ""), ""
    if sealed.startswith(_SEAL):  # another server's cannot be read
        with suppress(ValueError):
            opened = base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return joined("content") or opened or joined("summary")
