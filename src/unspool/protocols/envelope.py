"""What Chat Completions and Completions have around their choices."""

import os
import time
from typing import Any

from unspool.errors import InputError
from unspool.parsing.characters import quote
from unspool.protocols.choices import Choices
from unspool.protocols.request import field
from unspool.protocols.sse import compact, encode


class Envelope(Choices):
    """A subclass calls `prepare`, gives its writers the `head` and `foot` of each frame, and counts `prompt_tokens`."""

    def prepare(self, request: Any, prefix: str, kind: str, fingerprint: object) -> None:
        if fingerprint is not None and not isinstance(fingerprint, str):
            raise InputError(f"system_fingerprint must be a string or None, not {fingerprint!r}")
        options = field(request, "stream_options", dict, {})
        self._includes_usage: bool = field(options, "include_usage", bool, False, "stream_options.")
        self._id, self._kind, self._created = prefix + os.urandom(12).hex(), kind, int(time.time())
        self._model: str = field(request, "model", str, "")
        self._fingerprint = fingerprint
        extra = "" if fingerprint is None else f'"system_fingerprint":{quote(fingerprint)},'
        start = f'data: {{"id":"{self._id}","object":"{kind}","created":{self._created},"model":{quote(self._model)},'
        self.head = encode(f'{start}{extra}"choices":[')
        self.foot = b'],"usage":null}\n\n' if self._includes_usage else b"]}\n\n"
        self.prompt_tokens = 0
        self.returns_ids: bool = field(request, "return_token_ids", bool, False)
        self.extras: dict[str, Any] = {}  # for the first frame, and the whole response

    def usage(self) -> dict[str, Any]:
        prompt, generated = self.prompt_tokens, sum([choice.generation.tokens for choice in self.choices])
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
        }
        cached = self.choices[0].writer.cached_tokens
        return usage if cached is None else {**usage, "prompt_tokens_details": {"cached_tokens": cached}}

    def end(self) -> bytes:
        usage = self.head + b'],"usage":' + compact(self.usage()) + b"}\n\n" if self._includes_usage else b""
        return usage + b"data: [DONE]\n\n"

    def error(self, status: int, body: dict[str, Any]) -> bytes:
        return b"data: " + compact(body) + b"\n\n"

    def whole(self, choices: list[Any]) -> Any:
        extra = {} if self._fingerprint is None else {"system_fingerprint": self._fingerprint}
        start = {"id": self._id, "object": self._kind.removesuffix(".chunk"), "created": self._created}
        return {**start, "model": self._model, **extra, "choices": choices, "usage": self.usage(), **self.extras}
