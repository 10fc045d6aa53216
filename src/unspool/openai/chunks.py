"""Writing a choice's `chat.completion.chunk` frames.

Making objects and serialising them is over half of what other servers spend on a token. Here all of a frame but
its text is made once, so a token's frame is three byte strings joined.
"""

import json
from typing import Any, Final, final

from mypy_extensions import i64

from unspool.parsing.characters import escape, quote
from unspool.parsing.sink import Sink

_CONTENT: Final = 0
_REASONING: Final = 1
_ARGUMENTS: Final = 2

_PLAIN_ENDING: Final = b'},"logprobs":null,"finish_reason":null}'
DONE: Final = b"data: [DONE]\n\n"

# Most frames carry one token, and a few thousand tokens make up nearly all text. All streams share this.
_token_texts: Final[dict[str, bytes]] = {}
_LONGEST_TOKEN: Final = 16
_MOST_TOKENS: Final = 1 << 16


def encode(text: str) -> bytes:
    """JSON text as UTF-8. Half a surrogate pair, which only text input can hold, becomes its JSON escape."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace")


def _escaped(text: str) -> bytes:
    data = encode(escape(text))
    if len(text) <= _LONGEST_TOKEN:
        if len(_token_texts) >= _MOST_TOKENS:
            _token_texts.clear()
        _token_texts[text] = data
    return data


def compact(value: Any) -> bytes:
    return encode(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


@final
class ChunkWriter(Sink):
    """`head` and `foot` are what stands before and after the choice in each of the stream's frames."""

    def __init__(self, head: bytes, foot: bytes, index: int, reasoning_fields: tuple[str, ...]) -> None:
        self.logprobs: list[dict[str, Any]] = []  # of tokens that no frame has reported yet
        self._head = head
        self._index = index
        self._foot = foot
        self._reasoning_fields = reasoning_fields
        self._frames: Final[list[bytes]] = []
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
        function = f'"function":{{"name":{quote(name)},"arguments":""}}'
        self.write(f'"tool_calls":[{{"index":{index},"id":{quote(id)},"type":"function",{function}}}]')
        self._kind = -1

    def call_arguments(self, index: int, text: str) -> None:
        if self._kind != _ARGUMENTS:
            self._switch(_ARGUMENTS, f'"tool_calls":[{{"index":{index},"function":{{"arguments":"', '"}}]')
        self._add(text)

    def role(self) -> bytes:
        """The choice's first frame."""
        return self._beginning() + b'"role":"assistant","content":""' + _PLAIN_ENDING + self._foot

    def write(self, delta: str, finish_reason: str | None = None) -> None:
        """Add a frame whose delta has these members."""
        self._close_text()
        self._frames.append(self._beginning() + encode(delta) + self._ending(finish_reason))

    def drain(self) -> bytes:
        """The frames that are ready."""
        if not self._frames:
            return self._text_frame() if self._text else b""
        self._close_text()
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames

    def _add(self, text: str) -> None:
        if self._text:
            self._more.append(text)
        else:
            self._text = text

    def _switch(self, kind: i64, before: str, after: str) -> None:
        self._close_text()
        self._kind = kind
        self._before = self._beginning() + before.encode()
        self._delta_end = after.encode()
        self._after = self._delta_end + _PLAIN_ENDING + self._foot

    def _close_text(self) -> None:
        if self._text:
            self._frames.append(self._text_frame())

    def _text_frame(self) -> bytes:
        text, self._text = self._text, ""
        if self._more:
            text += "".join(self._more)
            self._more.clear()
        data = _token_texts.get(text) or _escaped(text)
        if self._kind == _REASONING and len(self._reasoning_fields) > 1:
            data += f'","{self._reasoning_fields[1]}":"'.encode() + data
        after = self._delta_end + self._ending(None) if self.logprobs else self._after
        return self._before + (data + after)

    def _beginning(self) -> bytes:
        return self._head + f'{{"index":{self._index},"delta":{{'.encode()

    def _ending(self, finish_reason: str | None) -> bytes:
        logprobs = compact({"content": self.logprobs}) if self.logprobs else b"null"
        self.logprobs.clear()
        reason = b"null" if finish_reason is None else quote(finish_reason).encode()
        return b'},"logprobs":' + logprobs + b',"finish_reason":' + reason + b"}" + self._foot
