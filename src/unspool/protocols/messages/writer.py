"""Writing the reply to a Messages request."""

import os
from typing import Any, Final, final

from mypy_extensions import i64

from unspool.model import Model
from unspool.parsing.options import Options
from unspool.protocols.choices import Choices
from unspool.protocols.messages.reader import MessagesRequest
from unspool.protocols.parts import CALL, CONTENT, REASONING, PartWriter, decode_arguments
from unspool.protocols.report import report
from unspool.protocols.sealing import seal
from unspool.protocols.sse import event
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
class MessageChoices(Choices):
    """The one choice of a request."""

    def __init__(self, model: Model, request: MessagesRequest, options: Options) -> None:
        super().__init__(model, [(MessageWriter(request, options.prompt), options)])

    def keep_alive(self) -> bytes:
        return self.opening() + event("ping", {})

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

    def __init__(self, request: MessagesRequest, prompt: Any) -> None:
        super().__init__(prompt, request.return_token_ids, request.omitted_tools)
        self._hides_reasoning: Final = request.hides_reasoning
        self._is_hidden = False  # the open block
        self._head: Final = {
            "id": "msg_" + os.urandom(12).hex(),
            "type": "message",
            "role": "assistant",
            "model": request.model or "",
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
            self._block = {"type": "text", "text": ""}
            delta = {"type": "text_delta", "text": ""}
        else:
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
            delta = {"type": "thinking_delta", "thinking": ""}
        self._is_hidden = self._hides_reasoning and kind == REASONING
        self.ready.append(event("content_block_start", {"index": self._index, "content_block": self._block}))
        self._before = event("content_block_delta", {"index": self._index, "delta": delta}).removesuffix(_DELTA_END)

    def delta(self, data: bytes) -> bytes:
        if self._is_hidden:
            return b""
        return self._before + (data + _DELTA_END)

    def close(self, kind: i64, text: str, complete: bool) -> None:
        if kind == REASONING:
            signed = {"type": "signature_delta", "signature": self._signature(text)}
            self.ready.append(event("content_block_delta", {"index": self._index, "delta": signed}))
        self.ready.append(event("content_block_stop", {"index": self._index}))
        self._index += 1
        if complete:
            self._blocks.append((self._block, text))

    def finish(self, generation: Generation) -> None:
        self.ready.append(event("message_delta", {"delta": _stop(generation), "usage": self._usage(generation.tokens)}))
        self.ready.append(event("message_stop", self._extras(generation)))

    def whole(self, generation: Generation) -> dict[str, Any]:
        content = [self._filled(block, text) for block, text in self._blocks]
        usage = self._usage(generation.tokens)
        return {**self._head, "content": content, **_stop(generation), "usage": usage, **self._extras(generation)}

    def _extras(self, generation: Generation) -> dict[str, Any]:
        return {**report(generation.message(), "stop_sequence"), **self.extras}

    def _filled(self, block: dict[str, Any], text: str) -> dict[str, Any]:
        if block["type"] == "tool_use":
            return {**block, "input": decode_arguments(text)}
        if block["type"] == "text":
            return {**block, "text": text}
        return {**block, "thinking": "" if self._hides_reasoning else text, "signature": self._signature(text)}

    def _signature(self, reasoning: str) -> str:
        """Reasoning that is hidden comes back in the signature."""
        return seal(reasoning) if self._hides_reasoning else _SIGNATURE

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
