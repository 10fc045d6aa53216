"""Reading a Completions request."""

from typing import Any, Final

from unspool.chat.engine_fields import read_answer_format
from unspool.chat.fields import Count, PositiveCount
from unspool.chat.request import CompletionRequest, FieldNames
from unspool.chat.tools import read_response_format
from unspool.errors import RequestError
from unspool.protocols.fields import (
    LEAVE_IT_OUT,
    GenerationFields,
    StreamOptions,
    as_batch,
    read_fields,
    read_sampling_for,
    read_stop,
)
from unspool.signatures import Json


class _Fields(GenerationFields, kw_only=True):
    prompt: Any = None
    n: PositiveCount = 1
    best_of: int | None = None
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count = 16
    logprobs: Count | None = None
    echo: bool = False
    response_format: Any = None
    add_special_tokens: bool = True


FIELDS: Final = frozenset(_Fields.__struct_fields__)
REFUSED: Final = {
    "suffix": LEAVE_IT_OUT,
    "top_logprobs": "Give their number as logprobs.",
    **dict.fromkeys(("thinking_token_budget", "thinking_budget_tokens"), "Use /v1/chat/completions for a budget."),
}
# The fields that bear on how an output is read and written.
_OUTPUT_FIELDS: Final = (
    "model",
    "n",
    "stop",
    "stop_token_ids",
    "stream_options",
    "logprobs",
    "echo",
    "return_token_ids",
)
_NAMES: Final = FieldNames(messages="prompt")


def read_request(body: Json) -> CompletionRequest:
    """Check a whole request."""
    fields = read_fields(body, _Fields)
    if fields.prompt is None:
        raise RequestError("The field prompt is required.", "prompt")
    if fields.best_of not in (None, fields.n):
        raise RequestError("This server does not rank choices, so best_of must equal n.", "best_of")
    if fields.echo and fields.logprobs is not None:
        raise RequestError("The engine does not score prompts, so echo and logprobs cannot go together.", "echo")
    return _request(body, fields, as_batch(fields.prompt, "prompt"), output_only=False)


def read_for_output(body: Json) -> CompletionRequest:
    """Check only what bears on the reply, for a caller who encodes the prompts and samples by itself."""
    fields = read_fields({name: body[name] for name in _OUTPUT_FIELDS if name in body}, _Fields)
    prompts = body.get("prompt")
    return _request(body, fields, prompts if isinstance(prompts, list) else [prompts], output_only=True)


def _request(body: Json, fields: _Fields, prompts: list[object], *, output_only: bool) -> CompletionRequest:
    return CompletionRequest(
        model=fields.model,
        stream=fields.stream,
        include_usage=bool(fields.stream_options.include_usage),
        n=fields.n,
        max_tokens=fields.max_tokens,
        stop=read_stop(fields.stop, "stop"),
        logprobs=fields.logprobs,
        return_token_ids=fields.return_token_ids,
        sampling=read_sampling_for(body, output_only=output_only),
        answer=read_answer_format(body, read_response_format(fields.response_format)),
        names=_NAMES,
        prompts=prompts,
        echo=fields.echo,
        add_special_tokens=fields.add_special_tokens,
    )
