"""The request bodies, checked field by field. Responses and Messages are checked as a `ChatRequest`.

Null means the default. Clients send fields that no server knows, so those are ignored and logged. A known field that
would change the output, and cannot be honoured, is refused.
"""

from collections.abc import Collection
from itertools import islice
from typing import Annotated, Any, Literal, Self

import regex
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from unspool.errors import RequestError
from unspool.server.errors import logger
from unspool.server.limits import Limits

_SMALL_BYTES = 2**18
_MOST_IDS = 1024
_MOST_UNKNOWN_FIELDS = 256
# This many token ids cost about what one value of another kind does.
_IDS_PER_VALUE = 6
# Unlike `re`, this module lets other threads run while it searches.
_STRING = regex.compile(rb'"[^"]*+"?')
# Reading and writing an integer take time by the square of its length. No float has more digits than this.
_MOST_DIGITS = 309
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
# These do not bear on the output, or are only hints.
_IGNORED = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
# OpenAI's, Anthropic's and vLLM's fields that are not honoured, each with what to do instead.
_REFUSED = {
    "conversation": "Use previous_response_id.",
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_grammar"), "Use response_format or grammar."),
    **dict.fromkeys(
        {"audio", "web_search_options", "suffix", "background", "prompt", "moderation", "container", "mcp_servers"}
        | {"guided_regex", "guided_choice", "ignore_eos", "use_beam_search", "bad_words", "allowed_token_ids"}
        | {"prompt_logprobs", "truncate_prompt_tokens", "include_stop_str_in_output", "echo", "documents"}
        | {"chat_template", "logprobs", "top_logprobs"},
        "Leave it out.",
    ),
}


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_batch(value: object) -> object:
    """A text or a list of ids is a batch of one."""
    return [value] if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int) else value


def _few(biases: object) -> object:
    """pydantic would check every entry before it counts them."""
    if isinstance(biases, dict) and len(biases) > _MOST_IDS:
        raise ValueError(f"it can have at most {_MOST_IDS} entries")
    return biases


Batch = Annotated[list[Any], BeforeValidator(_as_batch), Field(min_length=1)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _JsonSchema(_Part):
    definition: dict[str, Any] | None = Field(None, alias="schema")


class _ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs the field json_schema")
        return self


class BodyReader:
    """Remembers the unknown fields that it has logged, up to a bound."""

    def __init__(self, limits: Limits) -> None:
        self._most_values = max(limits.body_bytes // 32, _SMALL_BYTES)
        self._logged: set[str] = set()

    def check_values(self, body: bytes, takes_ids: bool = False) -> None:
        """No stream moves while JSON is read, and how long that takes goes by its values and keys, not its bytes."""

        def fits(text: bytes) -> bool:
            commas = text.count(b",") // (_IDS_PER_VALUE if takes_ids else 1)
            return commas + sum(map(text.count, b"[{:")) <= most

        def has_long_number(text: bytes) -> bool:
            return b"0" * (_MOST_DIGITS + 1) in text.translate(_DIGITS_AS_ZEROS)

        most = self._most_values
        if len(body) > _SMALL_BYTES and (not fits(body) or has_long_number(body)):
            unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
            outside, strings = _STRING.subn(b"", unescaped, most + 1, concurrent=True)
            if strings > most or not fits(outside):
                raise RequestError(f"The request is over this server's limit of {most} JSON values and keys.")
            if has_long_number(outside):
                raise RequestError(f"In a body of over 256 KiB, a number can have at most {_MOST_DIGITS} digits.")

    def read(self, body: bytes, known: Collection[str], takes_ids: bool) -> dict[str, Any]:
        """The known fields that are not null."""
        self.check_values(body, takes_ids)
        try:
            # It stops at 200 levels of nesting, which all later code can follow.
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(fields, dict):
            raise RequestError("The body must be a JSON object.")
        for name, remedy in _REFUSED.items():
            if name not in known and fields.get(name):
                raise RequestError(f"This server does not support {name}. {remedy}", name)
        for name in islice(fields, _MOST_UNKNOWN_FIELDS):
            if name not in known and name not in _IGNORED and name not in _REFUSED:
                self._log(name[:64])
        return {name: fields[name] for name in known if fields.get(name) is not None}

    def _log(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < _MOST_UNKNOWN_FIELDS:
            self._logged.add(name)
            logger.warning("The unknown field %a is ignored, now and in later requests.", name)


class Request(BaseModel):
    model_config = ConfigDict(strict=True)

    model: str | None = None

    @classmethod
    def check(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _first_fault(error) from None


class GenerationRequest(Request):
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: dict[str, Any] | None = None
    stop: Annotated[list[str], Field(fail_fast=True), BeforeValidator(_as_list)] = Field(default_factory=list)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=2)
    logit_bias: Annotated[dict[str, Bias], BeforeValidator(_few)] = Field(default_factory=dict)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    stop_token_ids: list[int] = Field(default_factory=list, max_length=_MOST_IDS, fail_fast=True)
    return_token_ids: bool = False
    response_format: _ResponseFormat | None = None
    grammar: str | None = Field(None, min_length=1)

    @property
    def json_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_schema" and wanted.json_schema and wanted.json_schema.definition:
            return wanted.json_schema.definition
        return {"type": "object"}


class ChatRequest(GenerationRequest):
    # The renderer checks the messages and tools, as it does for the library.
    messages: Any
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Any = None
    tool_choice: Any = "auto"
    functions: Any = None
    function_call: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    modalities: list[Literal["text"]] = Field(default_factory=list, fail_fast=True)


class CompletionRequest(GenerationRequest):
    prompt: Batch
    max_tokens: int = Field(16, ge=0, lt=2**31)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None


class EmbeddingRequest(Request):
    input: Batch
    encoding_format: str = "float"
    dimensions: int | None = None


def _first_fault(error: ValidationError) -> RequestError:
    fault = error.errors(include_input=False, include_url=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])[1:200]
    if fault["type"] == "missing":
        return RequestError(f"The field {param} is required.", param)
    reason = (
        "input should be an object" if fault["type"] == "model_type" else fault["msg"].removeprefix("Value error, ")
    )
    return RequestError(f"Invalid {param}: {reason[0].lower()}{reason[1:]}.", param)
