"""What we send to a core.

It relies on its frontend to check everything. A request that it cannot decode ends the thread that reads requests, and
one that its workers cannot run ends the core. So nothing is sent that has not been checked here.
"""

import re
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta, msgpack

from unspool.chat.sampling import Sampling
from unspool.decoding.packed import PackedIds
from unspool.engines.errors import check_native
from unspool.engines.remote import Natural
from unspool.engines.vllm_core.grammars import structured_outputs
from unspool.errors import RequestError

Message = tuple[bytes, bytes]

_ADD, _ABORT, _CALL = b"\0", b"\1", b"\3"
# The msgpack extension for an array's bytes.
_RAW_VIEW = 3
# Cache backends make file names of a salt.
_SALT = re.compile(r"[^@/\\\0\ud800-\udfff]{1,128}")
_PRIORITY = re.compile(r"[+-]?[0-9]{1,10}")
_TRACE_HEADERS = ("traceparent", "tracestate")

ASK_FOR_TASKS: Message = _CALL, msgpack.encode([0, 1, "get_supported_tasks", []])

_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class _SamplingParams(msgspec.Struct, gc=False):
    """The ranges are those of vLLM's class of this name, and the sizes those of its workers' buffers."""

    temperature: Annotated[float, Meta(ge=0, le=2)]
    top_p: Annotated[float, Meta(gt=0, le=1)]
    top_k: Natural
    min_p: Annotated[float, Meta(ge=0, le=1)]
    presence_penalty: _Penalty
    frequency_penalty: _Penalty
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e38)]
    logit_bias: Annotated[dict[Natural, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] | None
    seed: int | None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None
    stop_token_ids: Annotated[list[Natural], Meta(max_length=128)]
    max_tokens: Annotated[int, Meta(ge=1)] | None
    min_tokens: Natural
    structured_outputs: dict[str, str] | None = None


class _Request(msgspec.Struct, array_like=True, gc=False):
    request_id: str
    prompt_token_ids: tuple[str, tuple[int], msgpack.Ext]
    mm_features: None = None
    sampling_params: _SamplingParams | None = None
    pooling_params: None = None
    arrival_time: float = 0.0
    lora_request: None = None
    cache_salt: str | None = None
    data_parallel_rank: None = None
    prompt_embeds: None = None
    prompt_is_token_ids: None = None
    client_index: int = 0
    current_wave: int = 0
    priority: int = 0
    trace_headers: dict[str, str] | None = None
    resumable: bool = False
    external_req_id: None = None
    # Our grammars cover the reasoning too. Otherwise a core that has a reasoning parser would hold them back.
    reasoning_ended: bool = True
    reasoning_parser_kwargs: None = None
    abort_immediately: bool = False
    session_id: str | None = None


@dataclass(frozen=True, slots=True)
class RequestWriter:
    """Checks and encodes requests for a model that has so many ids."""

    vocabulary_size: int

    def add(self, name: str, prompt: Sequence[int], sampling: Sampling, context_length: int) -> Message:
        """The message that starts a generation."""
        check_native("vLLM's core", sampling)
        if sampling.cache_salt is not None and not _SALT.fullmatch(sampling.cache_salt):
            raise RequestError("For vLLM, cache_salt can have 128 characters, and no @, slash or NUL.", "cache_salt")
        room = context_length - len(prompt)
        if room < 1:
            message = f"The prompt has {len(prompt)} tokens, which leaves no room in a context of {context_length}."
            raise RequestError(message, "prompt", code="context_length_exceeded")
        ids = "<i4", (len(prompt),), msgpack.Ext(_RAW_VIEW, self._packed(prompt))
        params = self._params(sampling, room)
        try:
            params.structured_outputs = structured_outputs(sampling)
            request = _Request(
                name,
                ids,
                sampling_params=params,
                arrival_time=time.time(),
                cache_salt=sampling.cache_salt,
                priority=_priority(sampling),
                session_id=sampling.session_id or sampling.headers.get("x-session-id"),
                trace_headers={key: sampling.headers[key] for key in _TRACE_HEADERS if key in sampling.headers} or None,
            )
            return _ADD, msgpack.encode(request)
        except (UnicodeEncodeError, TypeError, RecursionError) as error:
            raise RequestError(f"The grammar or schema cannot be sent to the engine: {error}.") from None

    def _packed(self, prompt: Sequence[int]) -> bytes:
        if prompt and isinstance(prompt, PackedIds) and prompt.limit <= self.vocabulary_size:
            return prompt.tobytes()
        try:
            if prompt and max(prompt) < self.vocabulary_size:
                return array("I", prompt).tobytes()
        except (TypeError, OverflowError):
            pass
        raise RequestError(f"A prompt must be one or more token ids from 0 to {self.vocabulary_size - 1}.", "prompt")

    def _params(self, sampling: Sampling, room: int) -> _SamplingParams:
        try:
            params = msgspec.convert(sampling, _SamplingParams, from_attributes=True)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at ")
            name = re.findall(r"\$\.(\w+)", path)[0]
            raise RequestError(f"vLLM cannot take this {name}: {problem}.", name) from None
        for name, ids in ("logit_bias", params.logit_bias), ("stop_token_ids", params.stop_token_ids):
            if ids and max(ids) >= self.vocabulary_size:
                raise RequestError(f"{name} must have token ids from 0 to {self.vocabulary_size - 1}.", name)
        params.logit_bias = params.logit_bias or None
        params.max_tokens = min(params.max_tokens or room, room)
        params.min_tokens = min(params.min_tokens, params.max_tokens)
        params.seed = sampling.unsigned_seed  # it takes -1 for no seed
        return params


def _priority(sampling: Sampling) -> int:
    """As at vLLM's frontends, a gateway's header wins over the client's field."""
    header = sampling.headers.get("x-vllm-priority")
    if header is None:
        return sampling.priority or 0
    if not _PRIORITY.fullmatch(header):
        raise RequestError("The header X-Vllm-Priority must be a whole number.")
    return int(header)


def abort(names: list[str]) -> Message:
    return _ABORT, msgpack.encode(names)
