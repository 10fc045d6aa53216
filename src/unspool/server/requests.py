"""The three request bodies, checked field by field.

Null means the default. An unknown field is refused, since it may be a sampling parameter that nobody would apply.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import from_json

from unspool.errors import RequestError


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_batch(value: object) -> object:
    """A text or a list of ids is a batch of one."""
    return [value] if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int) else value


def _as_text(content: object) -> object:
    """Text parts are joined, a line apart."""
    if not isinstance(content, list):
        return content
    texts = []
    for position, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal"):
            raise ValueError(f"this server takes only text, but part {position} has the type {kind!r}")
        if not isinstance(part.get(kind), str):
            raise ValueError(f"part {position} needs a string under {kind!r}")
        texts.append(part[kind])
    return "\n".join(texts)


Batch = Annotated[list[Any], BeforeValidator(_as_batch), Field(min_length=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _Function(_Part):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(_Part):
    type: Literal["function"]
    function: _Function


_TOOLS: TypeAdapter[list[_Tool]] = TypeAdapter(Annotated[list[_Tool], Field(fail_fast=True)])


def _checked_tools(tools: object) -> object:
    """They stay as they came: templates print them as JSON, so the order of their keys is part of the prompt."""
    _TOOLS.validate_python(tools)
    return tools


class _CalledFunction(_Part):
    name: Name
    arguments: Any = None


class _ToolCall(_Part):
    id: str | None = None
    function: _CalledFunction


class _Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_as_text)] = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class _JsonSchema(_Part):
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs the field json_schema")
        return self


class Request(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    # These say nothing about the output.
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )

    model: str | None = None

    @classmethod
    def read(cls, body: bytes) -> tuple[Self, dict[str, Any]]:
        """The checked request, and its fields as they came."""
        try:
            # It stops at 200 levels of nesting, which all later code can follow.
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(fields, dict):
            raise RequestError("The body must be a JSON object.")
        fields = {name: value for name, value in fields.items() if value is not None and name not in cls.ignored}
        try:
            return cls.model_validate(fields), fields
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
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict, max_length=1024)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    min_tokens: int = Field(0, ge=0, lt=2**31)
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
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Annotated[list[Any], BeforeValidator(_checked_tools)] = Field(default_factory=list)
    tool_choice: Any = "auto"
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
    suffix: Literal[""] = ""


class EmbeddingRequest(Request):
    input: Batch
    encoding_format: str = "float"
    dimensions: int | None = None


def _first_fault(error: ValidationError) -> RequestError:
    fault = error.errors(include_input=False, include_url=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])[1:200]
    if fault["type"] == "extra_forbidden" or param == "suffix":
        return RequestError(f"This server does not support {param}. Leave it out.", param)
    if fault["type"] == "missing":
        return RequestError(f"The field {param} is required.", param)
    reason = (
        "input should be an object" if fault["type"] == "model_type" else fault["msg"].removeprefix("Value error, ")
    )
    return RequestError(f"Invalid {param}: {reason[0].lower()}{reason[1:]}.", param)
