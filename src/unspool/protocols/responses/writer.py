"""The events and the whole form of a response."""

import os
import time
from copy import copy
from typing import Any, Final, final

from mypy_extensions import i64

from unspool.model import Model
from unspool.protocols.choices import Choices, as_model
from unspool.protocols.custom_tools import custom_input
from unspool.protocols.parts import CALL, CONTENT, PartWriter, decode_arguments
from unspool.protocols.report import reasoning_tokens, report
from unspool.protocols.request import chat_options, field
from unspool.protocols.responses import reader
from unspool.protocols.responses.tools import SEARCH, Tool, Toolbox
from unspool.protocols.sse import escaped, event
from unspool.signatures import Checked, Json, Prompt
from unspool.stream.generation import Generation

# A response repeats these fields of its request, or else has these defaults.
_ECHOED: Final[dict[str, Any]] = {
    "model": "",
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": 1.0,
    "text": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}
# To spell each frame's number would cost a third as much again as the frame.
_FIRST_ENDINGS: Final = [b'","sequence_number":%d}\n\n' % number for number in range(1000)]
_THOUSAND_ENDINGS: Final = [b"%03d}\n\n" % number for number in range(1000)]


@final
class ResponseStream(Choices):
    """The reply to one Responses `request`, as server-sent events and as a whole."""

    def __init__(
        self, model: Checked[Model], request: Checked[Json], prompt: Prompt = (), *, hold: Checked[int | None] = 512
    ) -> None:
        format, returns_ids = as_model(model).format, field(request, "return_token_ids", bool, False)
        toolbox = Toolbox(request)
        chat = reader.settings(request, toolbox)
        if "{index}" in format.call_id:
            chat["messages"] = [{"tool_calls": [{"id": id} for id in reader.call_ids(request)]}]
        options = chat_options(format, chat, prompt, hold)
        self._writer: Final = ResponseWriter(request, toolbox.by_name, options.prompt, returns_ids)
        super().__init__(model, [(self._writer, options)])

    @staticmethod
    def to_chat(request: Checked[Json]) -> dict[str, Any]:
        """The same request for Chat Completions, whose `messages` and `tools` make the prompt."""
        return reader.to_chat(request)

    def keep_alive(self) -> bytes:
        """Codex does not count a comment as a sign of life."""
        return self.opening() + self._writer.state("response.in_progress", {}) if self.left else super().keep_alive()

    def error(self, status: int, body: dict[str, Any]) -> bytes:
        fault = body["error"]
        code = fault.get("code") or ("server_error" if status >= 500 else "invalid_prompt")
        failure = {"status": "failed", "error": {"code": code, "message": fault["message"]}}
        return self.opening() + self._writer.state("response.failed", failure)


@final
class ResponseWriter(PartWriter):
    """An item's id holds its response's, and its place there, so that a store can find it."""

    def __init__(self, request: Any, tools: dict[str, Tool], prompt: Any, returns_ids: bool) -> None:
        super().__init__(prompt, returns_ids)
        self._key: Final = os.urandom(16).hex()
        self._tools: Final = tools
        self._seals: Final = "reasoning.encrypted_content" in reader.included(request) or request.get("store") is False
        self._output: Final[list[dict[str, Any]]] = []
        self._response: Final[dict[str, Any]] = {
            "id": "resp_" + self._key,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
        }
        for name, default in _ECHOED.items():
            value = request.get(name)
            self._response[name] = copy(default) if value is None else value
        self._count: i64 = 2  # the first two events are written last, if the first feed opens an item
        self._thousand: i64 = 0
        self._thousands = b""
        # The open item, and how an event refers to it. A call whose input is no JSON text is held, and has no place.
        self._item: dict[str, Any] = {}
        self._call: dict[str, Any] = {}
        self._place: dict[str, Any] = {}
        self._before = b""

    def start(self) -> bytes:
        response: Any = {**self._response, "output": []}
        created = event("response.created", {"response": response, "sequence_number": 0})
        return created + event("response.in_progress", {"response": response, "sequence_number": 1})

    def state(self, kind: str, changes: dict[str, Any]) -> bytes:
        return self._event(kind, {"response": {**self._response, **changes}})

    def open(self, kind: i64, id: str, name: str) -> None:
        if kind == CALL:
            self._open_call(id, self._tools.get(name) or Tool("function", name))
        elif kind == CONTENT:
            self._add("msg", {"type": "message", "role": "assistant", "content": []})
            self._open_text("output_text", {"annotations": [], "logprobs": []})
        else:
            self._add("rs", {"type": "reasoning", "summary": [], "content": []})
            self._open_text("reasoning_text", {})

    def delta(self, data: bytes) -> bytes:
        if not self._before:
            return b""
        number: i64 = self._count
        self._count = number + 1
        low: i64 = number % 1000
        if number < 1000:
            return self._before + (data + _FIRST_ENDINGS[low])
        if number // 1000 != self._thousand:
            self._thousand = number // 1000
            self._thousands = b'","sequence_number":%d' % (number // 1000)
        return self._before + (data + (self._thousands + _THOUSAND_ENDINGS[low]))

    def close(self, kind: i64, text: str, complete: bool) -> None:
        if kind != CALL:
            self._close_text(kind, text)
        elif self._before:
            self._item["arguments"] = text
            if complete:
                self._send("response.function_call_arguments.done", {"name": self._item["name"], "arguments": text})
        elif complete:
            self._write_held(text)
        else:
            # Any text is a custom tool's valid input. As broken JSON it cannot be run, and the model gets told.
            self._open_function()
            self.ready.append(self.delta(escaped(text)))
            self._item["arguments"] = text
        self._item["status"] = "completed" if complete else "incomplete"
        self._send_item("response.output_item.done")
        self._output.append(self._item)

    def finish(self, generation: Generation) -> None:
        response = self.whole(generation)
        self.ready.append(self._event("response." + response["status"], {"response": response}))

    def whole(self, generation: Generation) -> dict[str, Any]:
        message = generation.message()
        is_cut = message.finish_reason == "length"
        return {
            **self._response,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens or 0, "cache_write_tokens": 0},
                "output_tokens": generation.tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens(message)},
                "total_tokens": self.prompt_tokens + generation.tokens,
            },
            **report(message),
            **self.ids,
        }

    def _open_call(self, id: str, tool: Tool) -> None:
        self._call = {"call_id": id, "name": tool.name, **({"namespace": tool.namespace} if tool.namespace else {})}
        if tool.kind == "function":
            self._open_function()
        else:
            search = {"type": "tool_search_call", "call_id": id, "execution": "client"}
            self._item = search if tool.kind == SEARCH else {"type": "custom_tool_call", **self._call}
            self._before = b""

    def _open_function(self) -> None:
        self._add("fc", {"type": "function_call", **self._call, "arguments": ""})
        self._fill_with("response.function_call_arguments.delta", {})

    def _write_held(self, text: str) -> None:
        if self._item["type"] == "tool_search_call":
            self._add("tsc", {**self._item, "arguments": decode_arguments(text)})
            return
        given = custom_input(text)
        self._add("ctc", {**self._item, "input": ""})
        self._send("response.custom_tool_call_input.delta", {"delta": given})
        self._send("response.custom_tool_call_input.done", {"input": given})
        self._item["input"] = given

    def _open_text(self, kind: str, members: dict[str, Any]) -> None:
        part = {"type": kind, "text": "", **members}
        self._place["content_index"] = 0
        self._send("response.content_part.added", {"part": part})
        self._item["content"].append(part)
        self._fill_with(f"response.{kind}.delta", {"logprobs": []} if members else {})

    def _close_text(self, kind: i64, text: str) -> None:
        part = self._item["content"][0]
        part["text"] = text
        self._send(
            f"response.{part['type']}.done", {"text": text, "logprobs": []} if kind == CONTENT else {"text": text}
        )
        self._send("response.content_part.done", {"part": part})
        if kind != CONTENT and self._seals:
            self._item["encrypted_content"] = reader.seal(text)

    def _add(self, prefix: str, item: dict[str, Any]) -> None:
        index = len(self._output)
        self._item = {"id": f"{prefix}_{self._key}_{index}", **item, "status": "in_progress"}
        self._place = {"item_id": self._item["id"], "output_index": index}
        self._send_item("response.output_item.added")

    def _fill_with(self, kind: str, members: dict[str, Any]) -> None:
        self._before = event(kind, {**self._place, **members, "delta": ""}).removesuffix(b'"}\n\n')

    def _send_item(self, kind: str) -> None:
        self.ready.append(self._event(kind, {"output_index": len(self._output), "item": self._item}))

    def _send(self, kind: str, members: dict[str, Any]) -> None:
        self.ready.append(self._event(kind, {**self._place, **members}))

    def _event(self, kind: str, members: dict[str, Any]) -> bytes:
        members["sequence_number"] = self._count
        self._count += 1
        return event(kind, members)
