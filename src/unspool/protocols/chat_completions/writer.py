"""Chat Completions.

Making objects and serialising them is over half of what other servers spend on a token. Here all of a frame but
its text is made once, so a token's frame is three byte strings joined.
"""

import json
from collections.abc import Iterator
from typing import Any, Final, final

from mypy_extensions import i64

from unspool.decoding import Vocabulary
from unspool.decoding.ids import as_ids
from unspool.errors import InputError
from unspool.logprobs import TokenLogprobs
from unspool.model import Model
from unspool.parsing.characters import quote
from unspool.parsing.options import as_count
from unspool.protocols.chat_completions.logprobs import LogprobEntries
from unspool.protocols.chat_completions.reader import RarerTools
from unspool.protocols.choices import Writer, as_model
from unspool.protocols.envelope import Envelope
from unspool.protocols.report import reasoning_tokens, report
from unspool.protocols.request import chat_options, choice_count, field
from unspool.protocols.sse import compact, encode, escaped, in_slices, members
from unspool.signatures import Checked, Json, Prompt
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


@final
class ChatStream(Envelope):
    """The response to one Chat Completions `request`, as server-sent events and as a whole.

    `reasoning_field` is "reasoning_content", "reasoning" or "both": clients differ in which they read. Without
    `keep_logprobs` they are forgotten once sent, and `response()` lacks them.
    """

    def __init__(
        self,
        model: Checked[Model],
        request: Checked[Json],
        prompt: Prompt = (),
        *,
        reasoning_field: Checked[str] = "reasoning_content",
        hold: Checked[int | None] = 512,
        system_fingerprint: Checked[str | None] = None,
        max_choices: Checked[int] = 128,
        keep_logprobs: Checked[bool] = True,
    ) -> None:
        format = as_model(model).format
        if not isinstance(reasoning_field, str) or reasoning_field not in _REASONING_FIELDS:
            raise InputError(f"reasoning_field must be one of {', '.join(_REASONING_FIELDS)}; got {reasoning_field!r}")
        self.prepare(request, "chatcmpl-", "chat.completion.chunk", system_fingerprint)
        top = field(request, "top_logprobs", int, 0)
        top = top if field(request, "logprobs", bool, False) else None
        rarer = rarer_tools(request)
        # Their calls are put in another shape, for which each must be whole.
        options = chat_options(format, rarer.request if rarer else request, prompt, None if rarer else hold)
        self.prompt_tokens = 0 if isinstance(options.prompt, str) else len(options.prompt)
        if self.returns_ids:
            self.extras["prompt_token_ids"] = [] if isinstance(options.prompt, str) else as_ids(options.prompt)
        fields, count = (
            _REASONING_FIELDS[reasoning_field],
            choice_count(request, as_count(max_choices, "max_choices", "choices")),
        )
        super().__init__(
            model,
            [
                (ChatWriter(self, i, fields, model.vocabulary, top, bool(keep_logprobs), rarer), options)
                for i in range(count)
            ],
        )

    def usage(self) -> dict[str, Any]:
        reasoning = sum([reasoning_tokens(choice.generation.message()) for choice in self.choices])
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning}}


@final
class ChatWriter(Writer):
    """`top` is how many alternatives go with each token's logprob, or None for no logprobs."""

    def __init__(
        self,
        envelope: Envelope,
        index: int,
        fields: tuple[str, ...],
        vocabulary: Vocabulary,
        top: int | None,
        keeps_logprobs: bool,
        rarer: RarerTools | None,
    ) -> None:
        super().__init__(top is not None or envelope.returns_ids)
        self._rarer = rarer
        self._call = ("", "")  # with `rarer`, the id and the name of the call that has started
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
            self._switch(_REASONING, f'"{self._reasoning_fields[0]}":"', '"')
        self._add(text)

    def call_start(self, index: int, id: str, name: str) -> None:
        if self._rarer is not None:
            self._call = id, name
            return
        function = f'"function":{{"name":{quote(name)},"arguments":""}}'
        self._write(encode(f'"tool_calls":[{{"index":{index},"id":{quote(id)},"type":"function",{function}}}]'))

    def call_arguments(self, index: int, text: str) -> None:
        if self._rarer is None:
            self._add_arguments(index, self.without_last_brace(text))
        else:
            self._write(compact(self._rarer.delta(index, self._call[0], self._call[1], text))[1:-1])

    def call_end(self, index: int, complete: bool) -> None:
        if self._rarer is None:
            self._add_arguments(index, self.last_brace(complete))

    def start(self) -> bytes:
        foot = self._foot if self._index or not self._extras else b"]" + members(self._extras) + self._foot[1:]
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
        body = message.to_dict() if self._rarer is None else self._rarer.message(message.to_dict())
        if body.pop("reasoning_content", None):
            body.update(dict.fromkeys(self._reasoning_fields, message.reasoning))
        reason = self._spelled(message.finish_reason or "stop")
        choice = {"index": self._index, "message": body, "finish_reason": reason}
        return {**choice, **report(message), **({} if self._ids is None else {"token_ids": list(self._ids)})}

    def frames(self) -> bytes:
        if not self._ready:
            return self._text_frame() if self._text else b""
        self._close_text()
        frames = b"".join(self._ready)
        self._ready.clear()
        return frames

    def _spelled(self, finish_reason: str) -> str:
        return finish_reason if self._rarer is None else self._rarer.finish_reason(finish_reason)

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
            extras["token_ids"], self._ids_sent = self._ids[self._ids_sent :], len(self._ids)
        logprobs = _content(self._logprobs[-self._unsent :]) if self._unsent else b"null"
        if not self._keeps_logprobs:
            self._logprobs.clear()
        self._unsent = 0
        reason = b"null" if finish_reason is None else quote(finish_reason).encode()
        return b"".join([b'},"logprobs":', logprobs, b',"finish_reason":', reason, members(extras), b"}", self._foot])


def rarer_tools(request: Any) -> RarerTools | None:
    """None for nearly every request."""
    tools = request.get("tools")
    is_custom = isinstance(tools, list) and any([isinstance(each, dict) and "custom" in each for each in tools])
    return RarerTools(request) if is_custom or request.get("functions") else None


def _content(entries: list[bytes]) -> bytes:
    return b"".join([b'{"content":[', b",".join(entries), b"]}"])
