"""What a core sends to us. Most of it is read by position, and what follows the last field that we need is skipped."""

from array import array
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, msgpack

from unspool.engines.remote import Natural

DEAD = b"ENGINE_CORE_DEAD"

_TYPECODES = {"<i4": "i", "<i8": "q", "<f4": "f", "<f8": "d"}


class Ready(Struct):
    """A core's settings, which it sends once its model is loaded. An old one does not tell its version."""

    max_model_len: Annotated[int, Meta(ge=1)]
    vllm_version: str = "unknown"
    data_parallel_size: int = 1


class Matrix(Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[Natural, Annotated[int, Meta(ge=1, le=1024)]]
    # For a large one, the index of the frame that has it.
    data: msgpack.Ext | int

    def cells(self, frames: list[bytes], width: int) -> "array[Any]":
        """The first `width` of each row."""
        data = self.data
        cells = array(_TYPECODES[self.dtype])
        cells.frombytes(frames[data] if isinstance(data, int) else data.data)
        columns = self.shape[1]
        while columns > width:
            del cells[width::columns]
            columns -= 1
        return cells


class Logprobs(Struct, array_like=True, gc=False):
    """A row for each token: itself, and then as many of the likeliest as any request of its batch has asked for."""

    ids: Matrix
    values: Matrix


class Prefill(Struct, gc=False):
    num_cached_tokens: Natural = 0


class Failure(Struct, gc=False):
    code: str
    message: str
    retryable: bool = False


class Output(Struct, array_like=True, gc=False):
    request_id: str
    new_token_ids: list[Natural]
    new_logprobs: Logprobs | None = None
    new_prompt_logprobs: Any = None
    pooling_output: Any = None
    finish_reason: int | None = None
    stop_reason: Any = None
    events: Any = None
    kv_transfer_params: Any = None
    ec_transfer_params: Any = None
    trace_headers: Any = None
    prefill_stats: Prefill | None = None
    routed_experts: Any = None
    num_nans_in_logits: Any = None
    mm_cache_miss_hashes: Any = None
    new_sampling_mask: Any = None
    spec_decode_metrics: Any = None
    prompt_token_id_logprobs: Any = None
    error: Failure | None = None


class Answer(Struct, array_like=True):
    """To our only call, which asks for the model's tasks. The result comes after its type."""

    call_id: int
    failure_message: str | None = None
    result: tuple[Any, list[str]] | None = None


class Step(Struct, array_like=True, gc=False):
    engine_index: int = 0
    outputs: list[Output] = []
    scheduler_stats: Raw = Raw()
    timestamp: Any = None
    utility_output: Answer | None = None


decode_step = msgpack.Decoder(Step).decode
