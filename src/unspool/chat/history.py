"""Reading OpenAI's messages, which Chat Completions and the library both take."""

import json
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, Final, get_args

from msgspec.structs import replace

from unspool.chat import shapes
from unspool.chat.fields import LONGEST_NAME, as_list, as_object, one_of, read, refuse
from unspool.chat.request import Call, ChatMessage, Media, MediaKind, Part, Role, Text
from unspool.message import Message
from unspool.pacing import ITEM, advance
from unspool.signatures import Json

_ROLES: Final[tuple[Role, ...]] = get_args(Role)
# The types of part that are text, each with the key that holds it.
_TEXT_KEYS: Final = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# Mistral and some gateways put an assistant's reasoning among its parts.
_REASONING_PARTS: Final = ("thinking", "reasoning")
_MEDIA_KINDS: Final[tuple[MediaKind, ...]] = ("image", "audio", "video")


def read_messages(messages: object, before: Sequence[ChatMessage] = ()) -> list[ChatMessage]:
    """Check a list of messages. `before` is the history that they follow, whose calls they may answer."""
    if not isinstance(messages, (list, tuple)) or not messages:
        refuse("messages", "it must be a list of at least one message")
    history: list[ChatMessage] = []
    lacks_ids = False
    for given in messages:
        advance(ITEM)
        message = _usual_message(given)
        if message is None:
            message = _message(given, f"messages[{len(history)}]")
            lacks_ids = lacks_ids or message.role in ("assistant", "tool")
        history.append(message)
    return with_call_ids(history, before) if lacks_ids else history


def with_call_ids(messages: Iterable[ChatMessage], before: Sequence[ChatMessage] = ()) -> list[ChatMessage]:
    """Give each call an id, and each result a call: one that names none answers the first that is still open."""
    history: list[ChatMessage] = []
    # Unlike a dict's, its first key is quick to find however many have been taken out.
    unanswered: OrderedDict[str, None] = OrderedDict()
    if before:
        unanswered = OrderedDict.fromkeys(call.id for call in before[-1].calls)
    for place, message in enumerate(messages, len(before)):
        advance(ITEM)
        if message.role == "tool":
            if message.call_id is None:
                message = replace(message, call_id=next(iter(unanswered), f"call_{place}"))
            unanswered.pop(message.call_id or "", None)
        elif message.calls:
            if not all(call.id for call in message.calls):
                calls = [replace(call, id=call.id or f"call_{place}_{n}") for n, call in enumerate(message.calls)]
                message = replace(message, calls=tuple(calls))
            unanswered = OrderedDict.fromkeys(call.id for call in message.calls)
        else:
            unanswered.clear()
        history.append(message)
    return history


def read_content(content: object, param: str) -> tuple[Part, ...]:
    """Check content that is text, or a list of the parts of either of OpenAI's protocols."""
    if content is None:
        return ()
    if isinstance(content, str):
        return (Text(content),)
    if not isinstance(content, (list, tuple)):
        refuse(param, "it must be a string or a list of parts")
    return tuple([_part(part, f"{param}[{index}]") for index, part in enumerate(content)])


def read_arguments(arguments: object, param: str) -> object:
    """Check a call's arguments. Only a library's caller can give a value that JSON cannot hold."""
    if not isinstance(arguments, str):
        try:
            json.dumps(arguments, default=dict)
        except (TypeError, ValueError, RecursionError):
            refuse(param, "it must be a string, or a value that JSON can hold")
    return arguments


def _usual_message(value: object) -> ChatMessage | None:
    """Read a faultless message of text and calls with all its ids, as most are. Any other is left to `_message`."""
    if type(value) is not dict:
        return None
    given: dict[object, Any] = value
    role: Any = None
    content: tuple[Part, ...] = ()
    calls: tuple[Call, ...] | None = ()
    call_id: str | None = None
    reasoning = ""
    for key, item in given.items():
        if item is None:
            continue
        if type(key) is not str:
            return None
        if key == "tool_calls":
            calls = _usual_calls(item)
        elif type(item) is not str:
            return None
        elif key == "role":
            role = item
        elif key == "content":
            content = (Text(item),)
        elif key == "tool_call_id":
            call_id = item
        elif (key == "reasoning_content" or key == "reasoning") and not reasoning:
            reasoning = item
        elif key != "name":
            return None
    if role not in _ROLES or calls is None or (calls and role != "assistant"):
        return None
    if (role == "user" and not content) or (role == "tool" and call_id is None):
        return None
    return ChatMessage(role, content, reasoning, calls, call_id, value)


def _usual_calls(value: object) -> tuple[Call, ...] | None:
    if type(value) is not list:
        return None
    calls: list[Call] = []
    for item in value:
        advance(ITEM)
        if type(item) is not dict:
            return None
        given: dict[str, object] = item
        id, function = given.get("id"), given.get("function")
        if type(id) is not str or not id or type(function) is not dict or given.get("type") == "custom":
            return None
        name, arguments = function.get("name"), function.get("arguments")
        if type(name) is not str or not 0 < len(name) <= LONGEST_NAME or type(arguments) is not str:
            return None
        calls.append(Call(id, name, arguments, given))
    return tuple(calls)


def _message(value: object, param: str) -> ChatMessage:
    """Check one message. `param` is its path, for errors."""
    given = value.to_dict() if isinstance(value, Message) else as_object(value, param)
    fields = read(given, shapes.Message, param)
    role = one_of("tool" if fields.role == "function" else fields.role, _ROLES, f"{param}.role")
    if role == "user" and fields.content is None:
        refuse(param, "a user message needs content")

    content = read_content(fields.content, f"{param}.content")
    reasoning = fields.reasoning_content or fields.reasoning or ""
    if role == "assistant" and isinstance(fields.content, (list, tuple)):
        content, thoughts = _without_reasoning(content, fields.content)
        reasoning = reasoning or thoughts
    if fields.refusal:
        content = (*(part for part in content if part != Text("")), Text(fields.refusal))

    calls = _calls(fields, param)
    if calls and role != "assistant":
        refuse(f"{param}.tool_calls", "only an assistant makes calls")
    return ChatMessage(role, content, reasoning, calls, fields.tool_call_id, given)


def _calls(message: shapes.Message, param: str) -> tuple[Call, ...]:
    """A message's calls, in today's form or the older `function_call`."""
    # An array, as pandas makes of a list, has no truth value.
    if message.tool_calls is not None and (hasattr(message.tool_calls, "ndim") or message.tool_calls):
        calls = as_list(message.tool_calls, f"{param}.tool_calls")
        return tuple([_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)])
    if message.function_call:
        param += ".function_call"
        function = read(as_object(message.function_call, param), shapes.Function, param)
        return (Call("", function.name, read_arguments(function.arguments, f"{param}.arguments")),)
    return ()


def _call(value: object, param: str) -> Call:
    advance(ITEM)
    given = as_object(value, param)
    if given.get("type") == "custom":
        custom = read(given, shapes.CustomCall, param)
        return Call(custom.id or "", custom.custom.name, {"input": custom.custom.input})
    if type(given.get("function")) is not dict:
        given = {**given, "function": as_object(given.get("function"), f"{param}.function")}
    call = read(given, shapes.FunctionCall, param)
    arguments = read_arguments(call.function.arguments, f"{param}.function.arguments")
    return Call(call.id or "", call.function.name, arguments, given)


def _part(value: object, param: str) -> Part:
    """Check one part of content. A type that is not known counts as a file."""
    advance(ITEM)
    part = as_object(value, param)
    kind = read(part, shapes.Part, param).type
    if key := _TEXT_KEYS.get(kind):
        return Text(read(part.get(key), str, f"{param}.{key}"))
    if kind in _REASONING_PARTS:
        key = kind if kind in part else "text"
        thoughts = read_content(part.get(key), f"{param}.{key}")
        return Text("".join([each.text for each in thoughts if isinstance(each, Text)]))
    media_kind: MediaKind = next((each for each in _MEDIA_KINDS if each in kind), "file")
    return Media(media_kind, _url_of(part), param)


def _url_of(part: Json) -> str | None:
    """An image part's URL. Chat Completions has the URL in an object, and Responses has it bare."""
    url = part.get("image_url")
    if isinstance(url, dict):
        url = url.get("url")
    return url if isinstance(url, str) else None


def _without_reasoning(content: tuple[Part, ...], given: Sequence[object]) -> tuple[tuple[Part, ...], str]:
    """Split an assistant's parts into its content and its reasoning."""
    kept: list[Part] = []
    thoughts: list[str] = []
    for part, source in zip(content, given, strict=True):
        if isinstance(part, Text) and as_object(source)["type"] in _REASONING_PARTS:
            thoughts.append(part.text)
        else:
            kept.append(part)
    return tuple(kept), "".join(thoughts)
