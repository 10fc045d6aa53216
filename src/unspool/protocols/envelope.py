"""What Chat Completions and Completions have around their choices."""

import hashlib
import os
import time
from typing import Any

from unspool.chat.request import GenerationRequest
from unspool.model import Model
from unspool.parsing.characters import quote
from unspool.protocols.choices import Choices
from unspool.protocols.sse import compact, encode


class Envelope(Choices):
    """A subclass calls `prepare`, gives its writers the `head` and `foot` of each frame, and counts `prompt_tokens`."""

    def prepare(self, request: GenerationRequest, *, id_prefix: str, kind: str, fingerprint: str | None) -> None:
        self._includes_usage = request.include_usage
        self._id = id_prefix + os.urandom(12).hex()
        self._kind = kind
        self._created = int(time.time())
        self._model = request.model or ""
        self._fingerprint = fingerprint

        head = f'data: {{"id":"{self._id}","object":"{kind}","created":{self._created},"model":{quote(self._model)},'
        if fingerprint is not None:
            head += f'"system_fingerprint":{quote(fingerprint)},'
        self.head = encode(head + '"choices":[')
        self.foot = b'],"usage":null}\n\n' if self._includes_usage else b"]}\n\n"
        self.prompt_tokens = 0
        self.returns_ids = request.return_token_ids
        self.extras: dict[str, Any] = {}  # for the first frame, and the whole response

    def usage(self) -> dict[str, Any]:
        generated = sum([choice.generation.tokens for choice in self.choices])
        prompt_tokens = self.expanded_tokens or self.prompt_tokens
        usage: dict[str, Any] = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
        }
        cached = self.choices[0].writer.cached_tokens
        if cached is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage

    def end(self) -> bytes:
        if self._includes_usage:
            return self.head + b'],"usage":' + compact(self.usage()) + b"}\n\ndata: [DONE]\n\n"
        return b"data: [DONE]\n\n"

    def error(self, status: int, body: dict[str, Any]) -> bytes:
        return b"data: " + compact(body) + b"\n\n"

    def whole(self, choices: list[Any]) -> Any:
        response: dict[str, Any] = {
            "id": self._id,
            "object": self._kind.removesuffix(".chunk"),
            "created": self._created,
            "model": self._model,
        }
        if self._fingerprint is not None:
            response["system_fingerprint"] = self._fingerprint
        return {**response, "choices": choices, "usage": self.usage(), **self.extras}


def fingerprint_of(model: Model) -> str:
    """A `system_fingerprint`: a checksum of the model's vocabulary, chat template and format."""
    templates = sorted(model.vocabulary.checkpoint.chat_templates.items())
    parts = (model.vocabulary.checksum, templates, model.format.to_json())
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
