"""Writing the reply to a Responses request."""

import os
import time
from typing import Any, Final, final

from mypy_extensions import i64

from unspool.chat.sampling import Sampling
from unspool.model import Model
from unspool.parsing.options import Options
from unspool.protocols.choices import Choices
from unspool.protocols.custom_tools import custom_input
from unspool.protocols.parts import CALL, CONTENT, PartWriter, decode_arguments
from unspool.protocols.report import reasoning_tokens, report
from unspool.protocols.responses.client_tools import CLIENT_TOOLS, action_of
from unspool.protocols.responses.reader import ResponsesRequest
from unspool.protocols.responses.tools import SEARCH, Origin
from unspool.protocols.sealing import seal
from unspool.protocols.sse import escaped, event
from unspool.stream.generation import Generation

# To spell each frame's number would cost a third as much again as the frame.
_FIRST_ENDINGS: Final = [b'","sequence_number":%d}\n\n' % number for number in range(1000)]
_THOUSAND_ENDINGS: Final = [b"%03d}\n\n" % number for number in range(1000)]


@final
class ResponseChoices(Choices):
    """The one choice of a request."""

    def __init__(self, model: Model, request: ResponsesRequest, options: Options) -> None:
        self._writer: Final = ResponseWriter(request, options.prompt)
        super().__init__(model, [(self._writer, options)])

    def keep_alive(self) -> bytes:
        """Codex does not count a comment as a sign of life."""
        return self.opening() + self._writer.state("response.in_progress", {})

    def error(self, status: int, body: dict[str, Any]) -> bytes:
        fault = body["error"]
        code = fault.get("code") or ("server_error" if status >= 500 else "invalid_prompt")
        failure = {"status": "failed", "error": {"code": code, "message": fault["message"]}}
        return self.opening() + self._writer.state("response.failed", failure)

    def mark_not_stored(self, last_frames: bytes) -> bytes:
        self._writer.amend({"store": False})
        # JSON has no raw newline, so a blank line always parts two frames.
        before, gap, _ = last_frames.removesuffix(b"\n\n").rpartition(b"\n\n")
        return before + gap + self._writer.last_event_again(self.choices[0].generation)

    def report_sampling(self, sampling: Sampling) -> None:
        """Have the response give the sampling that was used, where defaults may have filled in the request's."""
        self._writer.amend(
            {
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "presence_penalty": sampling.presence_penalty,
                "frequency_penalty": sampling.frequency_penalty,
            }
        )


@final
class ResponseWriter(PartWriter):
    """An item's id holds its response's, and its place there, so that a store can find it."""

    def __init__(self, request: ResponsesRequest, prompt: Any) -> None:
        super().__init__(prompt, request.return_token_ids, request.omitted_tools)
        self._key: Final = os.urandom(16).hex()
        self._origins: Final = request.origins
        self._seals: Final = request.seals_reasoning
        self._output: Final[list[dict[str, Any]]] = []
        self._response: Final[dict[str, Any]] = {
            "id": "resp_" + self._key,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "model": request.model or "",
            **request.echoed,
        }
        self._count: i64 = 2  # the first two events are written last, if the first feed opens an item
        self._thousand: i64 = 0
        self._thousands = b""
        # The open item, and how an event refers to it. Only a function's call streams: any other has no place yet.
        self._item: dict[str, Any] = {}
        self._origin = Origin("", "")
        self._call: dict[str, Any] = {}
        self._place: dict[str, Any] = {}
        self._before = b""

    def start(self) -> bytes:
        response: Any = {**self._response, "output": []}
        created = event("response.created", {"response": response, "sequence_number": 0})
        return created + event("response.in_progress", {"response": response, "sequence_number": 1})

    def state(self, kind: str, changes: dict[str, Any]) -> bytes:
        return self._event(kind, {"response": {**self._response, **changes}})

    def amend(self, fields: dict[str, Any]) -> None:
        self._response.update(fields)

    def open(self, kind: i64, id: str, name: str) -> None:
        if kind == CALL:
            self._open_call(id, self._origins.get(name) or Origin("function", name))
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
        elif not (complete and self._write_buffered(text)):
            # Any text is a custom tool's valid input. As a function's call it cannot be run, and the model gets told.
            complete = False
            self._open_function()
            self.ready.append(self.delta(escaped(text)))
            self._item["arguments"] = text
        self._item["status"] = "completed" if complete else "incomplete"
        self._send_item("response.output_item.done")
        self._output.append(self._item)

    def finish(self, generation: Generation) -> None:
        self.ready.append(self._last_event(generation))

    def last_event_again(self, generation: Generation) -> bytes:
        """The event that `finish` wrote, with what has been amended since."""
        self._count -= 1
        return self._last_event(generation)

    def whole(self, generation: Generation) -> dict[str, Any]:
        message = generation.message()
        is_cut = message.finish_reason == "length"
        if not is_cut and self._response["completed_at"] is None:
            self._response["completed_at"] = int(time.time())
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
            **self.extras,
        }

    def _last_event(self, generation: Generation) -> bytes:
        response = self.whole(generation)
        return self._event("response." + response["status"], {"response": response})

    def _open_call(self, id: str, origin: Origin) -> None:
        self._origin = origin
        self._call = {"call_id": id, "name": origin.name}
        if origin.namespace:
            self._call["namespace"] = origin.namespace
        if origin.kind == "function":
            self._open_function()
        else:
            self._before = b""

    def _open_function(self) -> None:
        self._add("fc", {"type": "function_call", **self._call, "arguments": ""})
        self._fill_with("response.function_call_arguments.delta", {})

    def _write_buffered(self, arguments: str) -> bool:
        """Write a complete call as an item of its tool's own kind, and say whether its arguments fit that."""
        kind, call_id = self._origin.kind, self._call["call_id"]
        if kind == "custom":
            self._write_custom(custom_input(arguments))
        elif kind == SEARCH:
            search = {"type": "tool_search_call", "call_id": call_id, "execution": "client"}
            self._add("tsc", {**search, "arguments": decode_arguments(arguments)})
        else:
            tool = CLIENT_TOOLS[kind]
            action = action_of(tool, arguments)
            if action is None:
                return False
            self._add(tool.id_prefix, {"type": tool.call_type, "call_id": call_id, tool.key: action})
        return True

    def _write_custom(self, text: str) -> None:
        self._add("ctc", {"type": "custom_tool_call", **self._call, "input": ""})
        self._send("response.custom_tool_call_input.delta", {"delta": text})
        self._send("response.custom_tool_call_input.done", {"input": text})
        self._item["input"] = text

    def _open_text(self, kind: str, members: dict[str, Any]) -> None:
        part = {"type": kind, "text": "", **members}
        self._place["content_index"] = 0
        self._send("response.content_part.added", {"part": part})
        self._item["content"].append(part)
        self._fill_with(f"response.{kind}.delta", {"logprobs": []} if members else {})

    def _close_text(self, kind: i64, text: str) -> None:
        part = self._item["content"][0]
        part["text"] = text
        if kind == CONTENT:
            self._send("response.output_text.done", {"text": text, "logprobs": []})
        else:
            self._send("response.reasoning_text.done", {"text": text})
        self._send("response.content_part.done", {"part": part})
        if kind != CONTENT and self._seals:
            self._item["encrypted_content"] = seal(text)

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
