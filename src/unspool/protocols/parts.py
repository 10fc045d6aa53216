"""The writer of protocols in which a reply is a row of parts, each opened, filled and closed before the next."""

import json
import math
from typing import Any, Final

from mypy_extensions import i64

from unspool.logprobs import TokenLogprobs
from unspool.protocols.choices import Writer
from unspool.protocols.report import prompt_ids, prompt_length
from unspool.protocols.sse import escaped

NO_PART: Final = 0
CONTENT: Final = 1
REASONING: Final = 2
CALL: Final = 3

_MOST_DIGITS: Final = 4000  # Python converts no longer integer


class PartWriter(Writer):
    """A subclass gives `open`, `delta`, `close` and `finish`, and adds their frames to `ready`."""

    def __init__(self, prompt: Any, returns_ids: bool, omitted_tools: tuple[str, ...]) -> None:
        super().__init__(returns_ids)
        self.ready: Final[list[bytes]] = []
        self.prompt_tokens = prompt_length(prompt)
        # Fields that the protocol lacks, for the whole reply and the last frame. The ids have vLLM's names.
        self.extras: Final[dict[str, Any]] = {}
        if returns_ids:
            self.extras.update(prompt_token_ids=prompt_ids(prompt), token_ids=[])
        if omitted_tools:
            self.extras["omitted_tools"] = list(omitted_tools)
        self._kind: i64 = NO_PART
        self._pieces: Final[list[str]] = []
        self._sent: i64 = 0

    def count_prompt(self, tokens: int) -> None:
        self.prompt_tokens = tokens

    def open(self, kind: i64, id: str, name: str) -> None:
        """A part begins. A call has an `id` and a `name`."""

    def delta(self, data: bytes) -> bytes:
        """The frame for the next text of the part, which is escaped."""
        return b""

    def close(self, kind: i64, text: str, complete: bool) -> None:
        """The part is over. A call that is not `complete` has broken off."""

    def content(self, text: str) -> None:
        if self._kind != CONTENT:
            self._begin(CONTENT, "", "")
        self._pieces.append(text)

    def reasoning(self, text: str) -> None:
        if self._kind != REASONING:
            self._begin(REASONING, "", "")
        self._pieces.append(text)

    def text_end(self) -> None:
        if self._kind != CALL:
            self._end(True)

    def call_start(self, index: int, id: str, name: str) -> None:
        self._begin(CALL, id, name)

    def call_arguments(self, index: int, text: str) -> None:
        if piece := self.without_last_brace(text):
            self._pieces.append(piece)

    def call_end(self, index: int, complete: bool) -> None:
        if rest := self.last_brace(complete):
            self._pieces.append(rest)
        self._end(complete)

    def tokens(self, ids: list[int], text: str | None, logprobs: list[TokenLogprobs]) -> None:
        self.extras["token_ids"] += ids

    def frames(self) -> bytes:
        if not self.ready:
            return self._unsent()
        self.ready.append(self._unsent())
        frames = b"".join(self.ready)
        self.ready.clear()
        return frames

    def _begin(self, kind: i64, id: str, name: str) -> None:
        self._end(True)
        self._kind = kind
        self.open(kind, id, name)

    def _end(self, complete: bool) -> None:
        if self._kind != NO_PART:
            self.ready.append(self._unsent())
            self.close(self._kind, "".join(self._pieces), complete)
            self._pieces.clear()
            self._kind, self._sent = NO_PART, 0

    def _unsent(self) -> bytes:
        """The text of one feed is one frame."""
        sent: i64 = self._sent
        count: i64 = len(self._pieces)
        if count == sent:
            return b""
        self._sent = count
        return self.delta(escaped(self._pieces[sent] if count == sent + 1 else "".join(self._pieces[sent:])))


def decode_arguments(text: str) -> dict[str, Any]:
    """A complete call's arguments as a value. A number that Python cannot hold stays the text that it was."""
    arguments: dict[str, Any] = json.loads(text, parse_int=_integer, parse_float=_number)
    return arguments


def _integer(digits: str) -> object:
    return int(digits) if len(digits) < _MOST_DIGITS else digits


def _number(digits: str) -> object:
    return float(digits) if math.isfinite(float(digits)) else digits
