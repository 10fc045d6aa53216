"""From a request's fields to what an engine is asked for."""

from unspool.engines import Sampling
from unspool.errors import RequestError
from unspool.model import Model
from unspool.server.limits import Limits
from unspool.server.requests import GenerationRequest

_PASSED_ON = ("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed", "grammar", "min_tokens")


def sampling_of(
    request: GenerationRequest, model: Model, limits: Limits, prompts: int, max_tokens: int | None, logprobs: int | None
) -> Sampling:
    size = len(model.vocabulary)
    if prompts * request.n > limits.choices:
        message = f"This server makes at most {limits.choices} choices a request, counting n for each prompt."
        raise RequestError(message, "n" if request.n > 1 else "prompt")
    if len(request.stop) > limits.stop_strings or any(len(stop) > limits.stop_length for stop in request.stop):
        message = f"stop can have at most {limits.stop_strings} strings of {limits.stop_length} characters."
        raise RequestError(message, "stop")
    if request.grammar is not None and request.json_schema is not None:
        raise RequestError("Give either grammar or response_format, not both.", "grammar")
    if not all(key.isdecimal() and len(key) < 10 and int(key) < size for key in request.logit_bias):
        raise RequestError(f"The keys of logit_bias must be token ids from 0 to {size - 1}.", "logit_bias")
    if not all(0 <= token < size for token in request.stop_token_ids):
        raise RequestError(f"stop_token_ids must be from 0 to {size - 1}.", "stop_token_ids")
    if max_tokens is not None and request.min_tokens > max_tokens:
        raise RequestError(f"min_tokens cannot be more than the limit of {max_tokens} tokens.", "min_tokens")
    return Sampling(
        max_tokens=max_tokens,
        # A top_p of 0 keeps only the likeliest token, and not every engine takes it.
        temperature=request.temperature if request.top_p else 0.0,
        top_p=request.top_p or 1.0,
        top_k=max(request.top_k, 0),
        logit_bias={int(key): bias for key, bias in request.logit_bias.items()},
        logprobs=logprobs,
        stop_token_ids=tuple(dict.fromkeys([*model.stop_ids, *request.stop_token_ids])),
        json_schema=request.json_schema,
        **{name: getattr(request, name) for name in _PASSED_ON},
    )
