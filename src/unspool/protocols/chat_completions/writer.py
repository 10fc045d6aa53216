"""Writing the reply to a Chat Completions request.

Making objects and serialising them is over half of what other servers spend on a token. Here all of a frame but
its text is made once, so a token's frame is three byte strings joined.
"""

import json
from collections.abc import Iterator
from typing import Any, Final, final

from mypy_extensions import i64

from unspool.decoding.vocabulary import Vocabulary
from unspool.errors import InputError
from unspool.logprobs import TokenLogprobs
from unspool.model import Model
from unspool.parsing.characters import quote
from unspool.parsing.options import Options
from unspool.protocols.chat_completions.logprobs import LogprobEntries
from unspool.protocols.chat_completions.reader import ChatCompletionRequest
from unspool.protocols.choices import Writer
from unspool.protocols.envelope import Envelope
from unspool.protocols.report import prompt_ids, prompt_length, reasoning_tokens, report
from unspool.protocols.sse import compact, encode, escaped, in_slices, members
from unspool.stream.generation import Generation

_CONTENT: Final = 0
_REASONING: Final = 1
_ARGUMENTS: Final = 2

_PLAIN_ENDING: Final = b'},"logprobs":null,"finish_reason":null}'
_REASONING_FIELDS: Final[dict[str, tuple[str, ...]]] = {
    "reasoning_content": ("reasoning_content",),
    "reasoning": ("reasoning",),
    "both": ("reasoning_content", "reasoning"),
}


def reasoning_fields(name: object) -> tuple[str, ...]:
    """Check a `reasoning_field`, and give the fields that it stands for. Clients differ in which they read."""
    if not isinstance(name, str) or name not in _REASONING_FIELDS:
        raise InputError(f"reasoning_field must be one of {', '.join(_REASONING_FIELDS)}; got {name!r}")
    return _REASONING_FIELDS[name]


@final
class ChatChoices(Envelope):
    """The choices of one request. Reasoning goes in the `fields`. Without `keep_logprobs`, those are gone once sent."""

    def __init__(
        self,
        model: Model,
        request: ChatCompletionRequest,
        options: Options,
        *,
        fields: tuple[str, ...],
        fingerprint: str | None,
        keep_logprobs: bool,
    ) -> None:
        self.prepare(request, id_prefix="chatcmpl-", kind="chat.completion.chunk", fingerprint=fingerprint)
        self.prompt_tokens = prompt_length(options.prompt)
        if self.returns_ids:
            self.extras["prompt_token_ids"] = prompt_ids(options.prompt)
        if request.hides_reasoning:
            fields = ()
        choices: list[tuple[Writer, Options]] = []
        for index in range(request.n):
            choices.append((ChatWriter(self, index, request, model.vocabulary, fields, keep_logprobs), options))
        super().__init__(model, choices)

    def usage(self) -> dict[str, Any]:
        reasoning = sum([reasoning_tokens(choice.generation.message()) for choice in self.choices])
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning}}


@final
class ChatWriter(Writer):
    """Writes one choice as chunks, and as a whole."""

    def __init__(
        self,
        envelope: Envelope,
        index: int,
        request: ChatCompletionRequest,
        vocabulary: Vocabulary,
        fields: tuple[str, ...],
        keeps_logprobs: bool,
    ) -> None:
        top = request.logprobs
        super().__init__(top is not None or envelope.returns_ids)
        self._adapter = request.adapter
        self._call = ("", "")  # with an adapter, the id and the name of the call that has started
        self._extras = envelope.extras
        self._ids: Final[list[int] | None] = [] if envelope.returns_ids else None
        self._ids_sent = 0
        self._head = envelope.head
        self._foot = envelope.foot
        self._index = index
        self._reasoning_fields = fields
        self._entries = None if top is None else LogprobEntries(vocabulary, top)
        self._keeps_logprobs = keeps_logprobs
        self._logprobs: Final[list[bytes]] = []
        self._unsent = 0  # of those, the last that no frame has reported yet
        self._ready: Final[list[bytes]] = []
        # The text of the frame being filled, and what goes around it. Text of one kind in one feed is one frame.
        self._kind: i64 = -1
        self._text = ""
        self._more: Final[list[str]] = []
        self._before = b""
        self._after = b""
        self._delta_end = b""

    def content(self, text: str) -> None:
        if self._kind != _CONTENT:
            self._switch(_CONTENT, '"content":"', '"')
        self._add(text)

    def reasoning(self, text: str) -> None:
        if self._kind != _REASONING:
            if not self._reasoning_fields:
                return
            self._switch(_REASONING, f'"{self._reasoning_fields[0]}":"', '"')
        self._add(text)

    def call_start(self, index: int, id: str, name: str) -> None:
        if self._adapter is not None:
            self._call = id, name
            return
        function = f'"function":{{"name":{quote(name)},"arguments":""}}'
        self._write(encode(f'"tool_calls":[{{"index":{index},"id":{quote(id)},"type":"function",{function}}}]'))

    def call_arguments(self, index: int, text: str) -> None:
        if self._adapter is None:
            self._add_arguments(index, self.without_last_brace(text))
        else:
            self._write(compact(self._adapter.delta(index, self._call[0], self._call[1], text))[1:-1])

    def call_end(self, index: int, complete: bool) -> None:
        if self._adapter is None:
            self._add_arguments(index, self.last_brace(complete))

    def start(self) -> bytes:
        foot = self._foot
        if self._extras and self._index == 0:
            foot = b"]" + members(self._extras) + foot[1:]
        return self._beginning() + b'"role":"assistant","content":""' + _PLAIN_ENDING + foot

    def tokens(self, ids: list[int], text: str | None, logprobs: list[TokenLogprobs]) -> None:
        if self._ids is not None:
            self._ids.extend(ids)
        if self._entries is None:
            return
        items: list[Any] = logprobs
        for index, item in enumerate(items):
            self._logprobs.append(self._entries.entry(ids[index] if text is None else text, item[0], item[1]))
        self._unsent += len(logprobs)

    def finish(self, generation: Generation) -> None:
        self._close_text()
        reason = self._spelled(generation.wire_finish_reason())
        self._ready.append(self._beginning() + self._ending(reason, report(generation.message())))

    def whole(self, generation: Generation) -> dict[str, Any]:
        logprobs = None if self._entries is None else json.loads(_content(self._logprobs))
        return {**self._without_logprobs(generation), "logprobs": logprobs}

    def whole_json(self, generation: Generation) -> Iterator[bytes]:
        head = compact(self._without_logprobs(generation))[:-1]
        if self._entries is None:
            yield head + b',"logprobs":null}'
        else:
            yield head + b',"logprobs":{"content":'
            yield from in_slices(self._logprobs, b",".join)
            yield b"}}"

    def _without_logprobs(self, generation: Generation) -> dict[str, Any]:
        message = generation.message()
        body = message.to_dict()
        if self._adapter is not None:
            self._adapter.adapt_message(body)
        if body.pop("reasoning_content", None):
            body.update(dict.fromkeys(self._reasoning_fields, message.reasoning))
        reason = self._spelled(message.finish_reason or "stop")
        choice: dict[str, Any] = {"index": self._index, "message": body, "finish_reason": reason, **report(message)}
        if self._ids is not None:
            choice["token_ids"] = list(self._ids)
        return choice

    def frames(self) -> bytes:
        if not self._ready:
            return self._text_frame() if self._text else b""
        self._close_text()
        frames = b"".join(self._ready)
        self._ready.clear()
        return frames

    def _spelled(self, finish_reason: str) -> str:
        if self._adapter is None:
            return finish_reason
        return self._adapter.finish_reason(finish_reason)

    def _write(self, delta: bytes) -> None:
        """Adds a frame whose delta has these members."""
        self._close_text()
        self._ready.append(self._beginning() + delta + self._ending(None, {}))
        self._kind = -1

    def _add(self, text: str) -> None:
        if self._text:
            self._more.append(text)
        else:
            self._text = text

    def _add_arguments(self, index: int, text: str) -> None:
        if self._kind != _ARGUMENTS:
            self._switch(_ARGUMENTS, f'"tool_calls":[{{"index":{index},"function":{{"arguments":"', '"}}]')
        self._add(text)

    def _switch(self, kind: i64, before: str, after: str) -> None:
        self._close_text()
        self._kind = kind
        self._before = self._beginning() + before.encode()
        self._delta_end = after.encode()
        self._after = self._delta_end + _PLAIN_ENDING + self._foot

    def _close_text(self) -> None:
        if self._text:
            self._ready.append(self._text_frame())

    def _text_frame(self) -> bytes:
        text, self._text = self._text, ""
        if self._more:
            text += "".join(self._more)
            self._more.clear()
        data = escaped(text)
        if self._kind == _REASONING and len(self._reasoning_fields) > 1:
            data += f'","{self._reasoning_fields[1]}":"'.encode() + data
        if self.wants_tokens:
            return b"".join([self._before, data, self._delta_end, self._ending(None, {})])
        return self._before + (data + self._after)

    def _beginning(self) -> bytes:
        return self._head + f'{{"index":{self._index},"delta":{{'.encode()

    def _ending(self, finish_reason: str | None, extras: dict[str, Any]) -> bytes:
        if self._ids is not None:
            extras["token_ids"] = self._ids[self._ids_sent :]
            self._ids_sent = len(self._ids)
        logprobs = _content(self._logprobs[-self._unsent :]) if self._unsent else b"null"
        if not self._keeps_logprobs:
            self._logprobs.clear()
        self._unsent = 0
        reason = b"null" if finish_reason is None else quote(finish_reason).encode()
        return b"".join([b'},"logprobs":', logprobs, b',"finish_reason":', reason, members(extras), b"}", self._foot])


def _content(entries: list[bytes]) -> bytes:
    return b"".join([b'{"content":[', b",".join(entries), b"]}"])
