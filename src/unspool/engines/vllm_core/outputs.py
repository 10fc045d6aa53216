"""What a core sends to us. Most of it is read by position, and what follows the last field that we need is skipped."""

from array import array
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from msgspec import Meta, Raw, Struct, defstruct, msgpack, structs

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

    def cells(self, frames: list[bytes], rows: range, width: int) -> "array[Any]":
        """The first `width` cells of each of these rows."""
        data = memoryview(frames[self.data] if isinstance(self.data, int) else self.data.data)
        cells = array(_TYPECODES[self.dtype])
        height, columns = self.shape
        row_bytes = columns * cells.itemsize
        if len(data) != height * row_bytes:
            raise ValueError("the matrix is not of its shape")
        cells.frombytes(data[rows.start * row_bytes : rows.stop * row_bytes])
        while columns > width:
            del cells[width::columns]
            columns -= 1
        return cells


class Logprobs(Struct, array_like=True, gc=False):
    """A row for each token: itself, and then as many of the likeliest as any request of its batch has asked for.

    If the rows are a whole step's, `starts` has the first of each output.
    """

    ids: Matrix
    values: Matrix
    ranks: Raw = Raw()
    starts: list[Natural] | None = None

    def rows_of(self, position: int) -> range:
        """The rows of the step's output at this position."""
        height = self.ids.shape[0]
        if self.starts is None:
            return range(height)
        start, stop = [*self.starts[position : position + 2], height, height][:2]
        return range(start, stop)


class Prefill(Struct, gc=False):
    num_cached_tokens: Natural = 0


class Failure(Struct, gc=False):
    code: str
    message: str
    retryable: bool = False


class Output(Struct, array_like=True, gc=False):
    """What one generation got in a step, as vLLM 0.36 sends it."""

    request_id: str
    new_token_ids: list[Natural]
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

    new_logprobs: ClassVar[Logprobs | None] = None  # they are the step's


def _with_own_logprobs() -> type[Struct]:
    """The same for vLLM 0.35, whose outputs have their logprobs as the third field."""
    request_id, new_token_ids, *rest = structs.fields(Output)
    fields: list[Any] = [(each.name, each.type) for each in (request_id, new_token_ids)]
    fields += [("new_logprobs", Logprobs | None, None), *((each.name, each.type, None) for each in rest)]
    return defstruct("Output", fields, array_like=True, gc=False)


class Answer(Struct, array_like=True):
    """To our only call, which asks for the model's tasks. The result comes after its type."""

    call_id: int
    failure_message: str | None = None
    result: tuple[Any, list[str]] | None = None


OutputT = TypeVar("OutputT")


class Step(Struct, Generic[OutputT], array_like=True, gc=False):
    engine_index: int = 0
    outputs: list[OutputT] = []
    scheduler_stats: Raw = Raw()
    timestamp: Any = None
    utility_output: Answer | None = None
    finished_requests: Raw = Raw()
    wave_complete: Any = None
    start_wave: Any = None
    weight_version: str | None = None
    packed_logprobs: Logprobs | None = None


# The releases that we accept. The messages have no version of their own, and one in another form leaves a core deaf.
DECODERS: dict[str, msgpack.Decoder[Step[Output]]] = {
    "0.35.0": msgpack.Decoder(Step[_with_own_logprobs()]),  # type: ignore[misc]
    "0.36.0": msgpack.Decoder(Step[Output]),
}
