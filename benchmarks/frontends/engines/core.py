"""vLLM's engine core, for vllm-rs and `--engine vllm-core` alike. Each step is one ZeroMQ message for all streams."""

import time
from array import array
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import zmq
import zmq.asyncio
from msgspec import Raw, Struct, msgpack

from frontends.engines.batch import CONTEXT, NAME, Batch, Output, alternatives

_ADD, _ABORT, _CALL = b"\0", b"\1", b"\3"
_REASONS = {"stop": 0, "length": 1}
_ANSWERS = {"get_supported_tasks": ["generate"], "check_health_generate": "ok"}
_READY = {
    "vllm_version": version("vllm"),
    "instance_id": NAME,
    "dtype": "bfloat16",
    "max_model_len": CONTEXT,
    "max_num_batched_tokens": CONTEXT,
    "max_num_seqs": 16_384,
    "num_gpu_blocks": 2**24,
    "block_size": 16,
    "world_size": 1,
    "data_parallel_size": 1,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "data_parallel_rank": 0,
    "dp_stats_address": None,
    "supports_lora": False,
    "max_loras": 0,
}


class _Sampling(Struct):
    seed: int | None = None
    max_tokens: int = 16
    logprobs: int | None = None


class _Request(Struct, array_like=True):
    id: str
    prompt: Raw
    features: Raw
    sampling: _Sampling


class _Stream(NamedTuple):
    id: str
    logprobs: int | None


async def serve(batch: Batch, port: int, model: str) -> None:
    streams: dict[str, _Stream] = {}

    def send(items: list[Any], answer: Any = None, finished: list[str] | None = None) -> None:
        outputs.send(msgpack.encode([0, items, None, time.monotonic(), answer, finished]))

    def deliver(step: list[Output]) -> None:
        items = [
            [stream.id, ids, _logprobs(tuple(ids), stream.logprobs), None, None, _REASONS[reason]]
            if reason
            else [stream.id, ids, _logprobs(tuple(ids), stream.logprobs)]
            for stream, ids, reason in step
        ]
        send(items, finished=[streams.pop(stream.id).id for stream, _, reason in step if reason] or None)

    print("Ready", flush=True)
    inputs, outputs = await _shake_hands(port)
    batch.deliver = deliver
    while True:
        kind, body, *_ = await inputs.recv_multipart(copy=False)
        if kind.bytes == _ADD:
            request = msgpack.decode(body, type=_Request)
            streams[request.id] = stream = _Stream(request.id, request.sampling.logprobs)
            batch.add(stream, request.sampling.seed, request.sampling.max_tokens)
        elif kind.bytes == _ABORT:
            for id in msgpack.decode(body):
                batch.abort(streams.pop(id, None))
        elif kind.bytes == _CALL:
            _, number, method, _ = msgpack.decode(body)
            send([], [number, None, [None, _ANSWERS.get(method)]])
        batch.step_if_due()


async def _shake_hands(port: int) -> tuple[zmq.asyncio.Socket, zmq.Socket]:
    context = zmq.asyncio.Context.instance()
    handshake, inputs = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
    handshake.identity = inputs.identity = b"\0\0"
    handshake.connect(f"tcp://127.0.0.1:{port}")
    await handshake.send(msgpack.encode({"status": "HELLO", "local": False, "headless": True}))
    addresses = msgpack.decode(await handshake.recv())["addresses"]
    outputs = zmq.Context.instance().socket(zmq.PUSH)
    outputs.hwm = 0
    outputs.connect(addresses["outputs"][0])
    inputs.connect(addresses["inputs"][0])
    await inputs.send(msgpack.encode(_READY))
    await handshake.send(msgpack.encode({"status": "READY", "local": False, "headless": True}))
    return inputs, outputs


@cache
def _logprobs(ids: tuple[int, ...], top: int | None) -> Raw | None:
    """Arrays of ids, log probabilities and ranks. A row has the chosen token, and then the top."""
    if top is None:
        return None
    rows = [list(alternatives(token, top).items()) for token in ids]
    tokens, values = zip(*(pair for row in rows for pair in row[:1] + row[:top]), strict=True)
    shape = [len(ids), top + 1]
    arrays = [("<i4", shape, array("i", tokens)), ("<f4", shape, array("f", values))]
    arrays.append(("<i8", shape[:1], array("q", [1] * len(ids))))
    return Raw(msgpack.encode([*((kind, size, msgpack.Ext(3, data.tobytes())) for kind, size, data in arrays), None]))
