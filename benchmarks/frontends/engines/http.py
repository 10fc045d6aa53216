"""vLLM's HTTP server, as far as `--engine vllm` uses it. Each step is a write of its own to each stream."""

import asyncio
import random
from functools import cache

import httptools
from msgspec import Raw, Struct, json, structs

from frontends.engines.batch import CONTEXT, NAME, Batch, Output, alternatives

_HEAD = {"id": "cmpl-" + "0" * 16, "object": "text_completion", "created": 1_700_000_000, "model": NAME}
_VECTOR = Raw(json.encode([random.Random(index).gauss(0, 1 / 32) for index in range(1024)]))
_IMAGE_TOKENS = 256


class _Request(Struct):
    prompt: Raw = Raw()
    input: list[Raw] = []
    seed: int | None = None
    max_tokens: int | None = None
    logprobs: int | None = None
    # A prompt with images has these in place of the others.
    token_ids: Raw = Raw()
    content_parts: list[Raw] = []
    sampling_params: "_Request | None" = None


class _Connection(asyncio.Protocol):
    def __init__(self, batch: Batch) -> None:
        self._batch, self._parser = batch, httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._write = transport.write

    def connection_lost(self, error: Exception | None) -> None:
        self._batch.abort(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)
        self._batch.step_if_due()

    def on_url(self, url: bytes) -> None:
        self._body = []

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        request, self._body = json.decode(b"".join(self._body) or b"{}", type=_Request), []
        if images := len(request.content_parts):
            request = structs.replace(request.sampling_params, prompt=request.token_ids)
        if request.prompt:
            self._prompt_tokens = bytes(request.prompt).count(b",") + 1 + images * _IMAGE_TOKENS
            self._logprobs = request.logprobs
            self._write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
            self._batch.add(self, request.seed, request.max_tokens)
            return
        vectors = [{"index": index, "embedding": _VECTOR} for index in range(len(request.input))]
        body = json.encode({"data": vectors or [{"id": NAME, "max_model_len": CONTEXT}]})
        self._write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body))
        self._write(body)

    def send(self, ids: list[int], reason: str | None) -> None:
        self._write(_frame(tuple(ids), reason, self._logprobs))
        if reason:
            self._write(_chunk({**_HEAD, "choices": [], "usage": {"prompt_tokens": self._prompt_tokens}}))
            self._write(_chunk(Raw(b"[DONE]")) + b"0\r\n\r\n")


async def serve(batch: Batch, port: int, model: str) -> None:
    def deliver(outputs: list[Output]) -> None:
        for connection, ids, reason in outputs:
            connection.send(ids, reason)

    batch.deliver = deliver
    await asyncio.get_running_loop().create_server(lambda: _Connection(batch), "127.0.0.1", port, backlog=4096)
    print("Ready", flush=True)


@cache
def _frame(ids: tuple[int, ...], reason: str | None, top: int | None) -> bytes:
    logprobs = None
    if top is not None:
        tops = [{f"token_id:{each}": value for each, value in alternatives(token, top).items()} for token in ids]
        logprobs = {
            "text_offset": [0] * len(ids),
            "token_logprobs": [max(each.values()) for each in tops],
            "tokens": [f"token_id:{token}" for token in ids],
            "top_logprobs": tops,
        }
    choice = {"index": 0, "text": " word" * len(ids), "logprobs": logprobs, "finish_reason": reason}
    choice |= {"stop_reason": None, "prompt_token_ids": None, "token_ids": ids}
    return _chunk({**_HEAD, "choices": [choice], "usage": None})


def _chunk(frame: object) -> bytes:
    data = b"data: %b\n\n" % json.encode(frame)
    return b"%x\r\n%b\r\n" % (len(data), data)
