"""A Messages request, in the shape of Chat Completions."""

import json
from collections.abc import Iterator
from typing import Any

from unspool.errors import RequestError
from unspool.protocols.fields import SHARED, call, chat_request, function_tool, named, objects, schema, text, text_of
from unspool.protocols.request import field
from unspool.signatures import Json

KNOWN = SHARED | (
    {"messages", "system", "tools", "tool_choice", "max_tokens", "stop_sequences", "thinking", "output_config"}
    | {"output_format", "context_management", "cache_control", "thread", "compaction"}
)
# For errors: what this protocol calls a field of Chat Completions.
PARAMS = {"stop": "stop_sequences", "response_format": "output_config.format"}

# To ignore one of these would lose the conversation, or give an answer where a summary is due.
_REFUSED = {"thread": "Send the whole conversation.", "compaction": "Ask for a summary in a message."}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_TOOL_CHANGES = ("tool_addition", "tool_removal")
# Claude Code starts with this line, which can differ each time and would then spoil the engine's cache.
_BILLING = "x-anthropic-billing-header:"


def settings(request: Json) -> dict[str, Any]:
    """All but the messages."""
    choice, config = field(request, "tool_choice", dict, {}), field(request, "output_config", dict, {})
    for name, remedy in _REFUSED.items():
        if request.get(name):
            raise RequestError(f"{name} is not supported. {remedy}", name)
    kind = text(choice, "type", "tool_choice", "auto")
    if kind != "tool" and kind not in _CHOICES:
        raise RequestError("tool_choice.type must be auto, any, tool or none.", "tool_choice.type")
    forced = text(choice, "name", "tool_choice") if kind == "tool" else ""
    format = field(config, "format", dict, None, "output_config.") or field(request, "output_format", dict, None)
    variables = field(request, "chat_template_kwargs", dict, {})
    if thinking := field(request, "thinking", dict, None):
        variables = {"enable_thinking": thinking.get("type") != "disabled", **variables}
    return chat_request(
        request,
        tools=_tools(request, forced),
        tool_choice=named(forced) if kind == "tool" else _CHOICES[kind],
        parallel_tool_calls=not choice.get("disable_parallel_tool_use"),
        max_tokens=request.get("max_tokens"),
        stop=request.get("stop_sequences") or request.get("stop"),
        reasoning_effort=_effort(request, config),
        response_format=format and {"type": "json_schema", "json_schema": {"schema": format.get("schema")}},
        chat_template_kwargs=variables or None,
    )


def to_chat(request: Json) -> dict[str, Any]:
    field(request, "model", str, "")  # also refuses a request that is no dict
    given = [(each, list(_messages(each, param))) for each, param in objects(request.get("messages"), "messages")]
    if not given:
        raise RequestError("messages must have at least one message.", "messages")
    system = _text(_blocks(request, "system", ""), "system")
    system = system.partition("\n")[2] if system.startswith(_BILLING) else system
    messages = [{"role": "system", "content": system}] if system else []
    last_ask = max((index for index, (message, _) in enumerate(given) if message["role"] == "user"), default=0)
    for index, (message, read) in enumerate(given):
        if index >= last_ask or message.get("clear_at") != "next_user_message":
            messages += read
    is_prefill = given[-1][0]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return {**settings(request), "messages": messages, **({"continue_final_message": True} if is_prefill else {})}


def call_ids(request: Json) -> list[str]:
    return [str(block.get("id")) for block, _ in _all_blocks(request) if block.get("type") == "tool_use"]


def _effort(request: Json, config: Json) -> str | None:
    """A system message can change it."""
    effort: str | None = field(config, "effort", str, None, "output_config.")
    for message, param in objects(request.get("messages"), "messages"):
        if own := field(message, "output_config", dict, None, f"{param}."):
            effort = field(own, "effort", str, effort, f"{param}.output_config.")
    return effort


def _tools(request: Json, forced: str) -> list[dict[str, Any]]:
    """Those in force at the end of the conversation. Anthropic's own, which have no schema, are not shown."""
    given = list(objects(request.get("tools"), "tools"))
    found, removed = {forced}, set[str]()
    for block, param in _all_blocks(request):
        if block.get("type") == "tool_result" and isinstance(parts := block.get("content"), list):
            found.update(str(part.get("tool_name")) for part in parts if isinstance(part, dict))
        elif block.get("type") in _TOOL_CHANGES:
            change = field(block, "tool", dict, {}, f"{param}.")
            if definition := field(change, "definition", dict, None, f"{param}.tool."):
                given.append((definition, f"{param}.tool.definition"))
            found.add(name := text(definition or change, "name", f"{param}.tool"))
            (removed.add if block["type"] == "tool_removal" else removed.discard)(name)
    # A deferred tool waits until a search finds it, unless the search is one that Anthropic's servers would run.
    shows_all = any(str(tool.get("type")).startswith("tool_search_tool") for tool, _ in given)
    tools = {text(tool, "name", at): (tool, at) for tool, at in given if tool.get("type") in (None, "custom")}
    return [
        function_tool(name, tool.get("description"), schema(tool, "input_schema", at), tool.get("strict"))
        for name, (tool, at) in tools.items()
        if name not in removed and (shows_all or name in found or not tool.get("defer_loading"))
    ]


def _messages(message: Json, param: str) -> Iterator[dict[str, Any]]:
    role, blocks = message.get("role"), _blocks(message, "content", f"{param}.")
    if role == "assistant":
        yield _turn(blocks)
    elif role in ("user", "system"):
        yield from (_result(block, path) for block, path in blocks if block.get("type") == "tool_result")
        said = [pair for pair in blocks if pair[0].get("type") not in ("tool_result", *_TOOL_CHANGES)]
        if said or (role == "user" and not blocks):
            yield {"role": role, "content": _text(said, f"{param}.content")}
    else:
        raise RequestError(f"{param}.role must be user, assistant or system.", f"{param}.role")


def _turn(blocks: list[tuple[Json, str]]) -> dict[str, Any]:
    content, reasoning, calls = [], [], []
    for block, param in blocks:
        if (kind := text(block, "type", param)) == "thinking":
            reasoning.append(text(block, "thinking", param))
        elif kind == "tool_use":
            arguments = json.dumps(block.get("input") or {}, ensure_ascii=False)
            calls.append(call(text(block, "id", param), text(block, "name", param), arguments))
        elif kind not in ("redacted_thinking", "server_tool_use") and not kind.endswith("_tool_result"):
            content.append(text_of([block], param))
    turn = {"role": "assistant", "content": "".join(content), "reasoning_content": "".join(reasoning)}
    return {**turn, "tool_calls": calls} if calls else turn


def _result(block: Json, param: str) -> dict[str, Any]:
    output = _text(_blocks(block, "content", f"{param}."), f"{param}.content", in_result=True)
    content = f"Error: {output}" if block.get("is_error") else output
    return {"role": "tool", "tool_call_id": text(block, "tool_use_id", param), "content": content}


def _text(blocks: list[tuple[Json, str]], param: str, in_result: bool = False) -> str:
    return text_of([_as_text(block, path) for block, path in blocks], param, in_result)


def _as_text(block: Json, param: str) -> Json:
    """The blocks that hold only text, as text blocks."""
    kind, source = block.get("type"), block.get("source")
    if kind == "tool_reference":
        lines = [f"This tool can now be called: {text(block, 'tool_name', param)}"]
    elif kind == "search_result":
        lines = [
            text(block, "title", param, ""),
            text(block, "source", param, ""),
            text_of(block.get("content"), param),
        ]
    elif kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        body = text_of(source.get("data") or source.get("content"), f"{param}.source")
        lines = [text(block, "title", param, ""), text(block, "context", param, ""), body]
    else:
        return block
    return {"type": "text", "text": "\n".join(filter(None, lines))}


def _blocks(holder: Json, name: str, parent: str) -> list[tuple[Json, str]]:
    value = holder.get(name)
    if isinstance(value, str):
        value = [{"type": "text", "text": value}] if value else []
    return list(objects(value, parent + name))


def _all_blocks(request: Json) -> Iterator[tuple[Json, str]]:
    for message, param in objects(request.get("messages"), "messages"):
        if not isinstance(message.get("content"), str):
            yield from _blocks(message, "content", f"{param}.")
