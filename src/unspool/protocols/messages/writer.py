"""The events and the whole form of a message."""

import os
from typing import Any, Final, final

from mypy_extensions import i64

from unspool.model import Model
from unspool.protocols.choices import Choices, as_model
from unspool.protocols.messages import reader
from unspool.protocols.parts import CALL, CONTENT, REASONING, PartWriter, decode_arguments
from unspool.protocols.report import report
from unspool.protocols.request import chat_options, field
from unspool.protocols.sse import event
from unspool.signatures import Checked, Json, Prompt
from unspool.stream.generation import Generation

_STOP_REASONS: Final = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES: Final = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Nothing checks it, but some clients do not send thinking back without one.
_SIGNATURE: Final = "unsigned"
_DELTA_END: Final = b'"}}\n\n'


@final
class MessageStream(Choices):
    """The reply to one Messages `request`, as server-sent events and as a whole."""

    def __init__(
        self, model: Checked[Model], request: Checked[Json], prompt: Prompt = (), *, hold: Checked[int | None] = 512
    ) -> None:
        format, chat = as_model(model).format, reader.settings(request)
        if "{index}" in format.call_id:
            chat["messages"] = [{"tool_calls": [{"id": id} for id in reader.call_ids(request)]}]
        options = chat_options(format, chat, prompt, hold)
        returns_ids = field(request, "return_token_ids", bool, False)
        super().__init__(
            model, [(MessageWriter(field(request, "model", str, ""), options.prompt, returns_ids), options)]
        )

    @staticmethod
    def to_chat(request: Checked[Json]) -> dict[str, Any]:
        """The same request for Chat Completions, whose `messages` and `tools` make the prompt."""
        return reader.to_chat(request)

    def keep_alive(self) -> bytes:
        return self.opening() + event("ping", {}) if self.left else super().keep_alive()

    def error(self, status: int, body: dict[str, Any]) -> bytes:
        return event("error", error_body(status, body))


def error_body(status: int, body: dict[str, Any]) -> dict[str, Any]:
    """Anthropic's shape for an error that is in OpenAI's."""
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    error = {"type": kind, "message": body["error"]["message"]}
    if body["error"].get("param") == "thread":  # on this code, Anthropic's clients go on without a thread
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}


@final
class MessageWriter(PartWriter):
    """A call that broke off is closed in the stream, as clients need, and is left out of the whole message."""

    def __init__(self, model: str, prompt: Any, returns_ids: bool) -> None:
        super().__init__(prompt, returns_ids)
        self._head: Final = {
            "id": "msg_" + os.urandom(12).hex(),
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._blocks: Final[list[tuple[dict[str, Any], str]]] = []  # each as it was opened, and its text
        self._block: dict[str, Any] = {}
        self._index = 0
        self._before = b""

    def start(self) -> bytes:
        rest: Any = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0)}
        return event("message_start", {"message": {**self._head, **rest}})

    def open(self, kind: i64, id: str, name: str) -> None:
        if kind == CALL:
            self._block = {"type": "tool_use", "id": id, "name": name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": ""}
        elif kind == CONTENT:
            self._block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": ""}
        else:
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
            delta = {"type": "thinking_delta", "thinking": ""}
        self.ready.append(event("content_block_start", {"index": self._index, "content_block": self._block}))
        self._before = event("content_block_delta", {"index": self._index, "delta": delta}).removesuffix(_DELTA_END)

    def delta(self, data: bytes) -> bytes:
        return self._before + (data + _DELTA_END)

    def close(self, kind: i64, text: str, complete: bool) -> None:
        if kind == REASONING:
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            self.ready.append(event("content_block_delta", {"index": self._index, "delta": signed}))
        self.ready.append(event("content_block_stop", {"index": self._index}))
        self._index += 1
        if complete:
            self._blocks.append((self._block, text))

    def finish(self, generation: Generation) -> None:
        self.ready.append(event("message_delta", {"delta": _stop(generation), "usage": self._usage(generation.tokens)}))
        self.ready.append(event("message_stop", self._extras(generation)))

    def whole(self, generation: Generation) -> dict[str, Any]:
        content, usage = [_filled(block, text) for block, text in self._blocks], self._usage(generation.tokens)
        return {**self._head, "content": content, **_stop(generation), "usage": usage, **self._extras(generation)}

    def _extras(self, generation: Generation) -> dict[str, Any]:
        return {**report(generation.message(), "stop_sequence"), **self.ids}

    def _usage(self, output_tokens: int) -> dict[str, int]:
        cached = min(self.cached_tokens or 0, self.prompt_tokens)
        return {
            "input_tokens": self.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }


def _stop(generation: Generation) -> dict[str, Any]:
    matched, reason = generation.message().stop_string, generation.wire_finish_reason()
    is_matched = matched is not None and reason == "stop"
    return {"stop_reason": "stop_sequence" if is_matched else _STOP_REASONS[reason], "stop_sequence": matched}


def _filled(block: dict[str, Any], text: str) -> dict[str, Any]:
    if block["type"] == "tool_use":
        return {**block, "input": decode_arguments(text)}
    return {**block, "text": text} if block["type"] == "text" else {**block, "thinking": text, "signature": _SIGNATURE}
