"""How to sample: the fields that a request may set in every protocol, and the value that an engine is given."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from unspool.chat.fields import Count
from unspool.chat.image_files import Image
from unspool.errors import RequestError

_MOST_IDS = 1024
_MOST_TOKENS = 2**31 - 1
_ROUTING_HEADERS = frozenset(
    {b"traceparent", b"tracestate", b"x-request-id", b"x-correlation-id", b"x-trace-id"}
    | {b"x-session-id", b"x-user-id", b"x-tenant-id", b"x-smg-routing-key", b"x-vllm-priority"}
)
# Claude Code's and opencode's names for x-session-id. Codex sends `prompt_cache_key`.
_AGENT_SESSION_HEADERS = frozenset({b"x-claude-code-session-id", b"x-session-affinity"})

_Probability = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Key = Annotated[str, Meta(min_length=1, max_length=1024)]


class OwnConstraint(Struct, frozen=True):
    """The client's field that holds a grammar, a regex or choices. The last two describe only the answer."""

    param: str
    is_answer: bool


class SamplingFields(Struct, frozen=True, kw_only=True):
    """Sampling as a request, or the server's defaults, set it. None leaves a field to the next default.

    `engine_fields.read_sampling` reads it from a request.
    """

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: _Probability | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    logit_bias: Annotated[dict[str, _Bias], Meta(max_length=_MOST_IDS)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    min_tokens: Count | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=_MOST_IDS)] | None = None
    grammar: Annotated[str, Meta(min_length=1)] | None = None
    ignore_eos: bool | None = None
    cache_salt: _Key | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    session_id: _Key | None = None
    routing_key: str | None = None
    native: dict[str, Any] | None = None
    own_constraint: OwnConstraint | None = None


_NONE_SET = SamplingFields()


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How to generate one choice. An engine applies every field or refuses it, and uses none of its own defaults.

    Bias and penalties come first, then `temperature`, then the cut-offs.

    - `max_tokens`: None runs to the end of the context.
    - `top_k`: 0 keeps every token.
    - `presence_penalty` and `frequency_penalty` count the output alone; `repetition_penalty` counts the prompt too.
    - `logprobs`: how many alternatives to report with each token's logprob, or None for no logprobs at all.
    - `json_schema`, `grammar` (a client's GBNF) or `constraint` constrains the whole output. The last is a `Grammar`
      of ours in the engine's `dialect`, and is sent only to an engine that has one.
    - `stop_token_ids` end the output, besides the engine's own end tokens. The server ends it there in any case.
    - `min_tokens` are generated before any such token can be, unless a constraint admits nothing else.
    - `cache_salt`: the prompt shares a prefix cache only with those that have the same salt.
    - `priority` and `session_id` are the client's, in the engine's own sense.
    - `routing_key` is the same for the requests that a router should keep on one worker.
    - `native` has the fields that only some engines have, such as `bad_words`, as the client gave them.
    - `images` go with the prompt, in its order. They are sent only to an engine that can see.
    - `headers` are those of the client's request that routers and tracers read.
    """

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    constraint: str | None = None
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    cache_salt: str | None = None
    priority: int | None = None
    session_id: str | None = None
    routing_key: str | None = None
    native: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_constrained(self) -> bool:
        """Whether it has a `json_schema`, a `grammar` or a `constraint`."""
        return self.constraint is not None or self.json_schema is not None or self.grammar is not None

    @property
    def unsigned_seed(self) -> int | None:
        """The seed, for an engine that takes none below 0."""
        return None if self.seed is None else self.seed % 2**63


def routing_headers(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Choose, from an ASGI scope's headers, those that an engine's routers and tracers read."""
    chosen = {}
    for name, value in headers:
        if name in _ROUTING_HEADERS:
            chosen[name.decode()] = value.decode("latin-1")
        elif name in _AGENT_SESSION_HEADERS:
            chosen.setdefault("x-session-id", value.decode("latin-1"))
    return chosen


def resolve_sampling(
    asked: SamplingFields,
    defaults: SamplingFields,
    *,
    vocabulary_size: int,
    stop_ids: list[int],
    max_tokens: int | None,
    logprobs: int | None,
) -> Sampling:
    """The sampling for a request: its own fields, then the defaults, then values that change nothing.

    `stop_ids` are the model's own. This checks what depends on the model or on another field.
    """
    given: dict[str, Any] = _fields_set(defaults) | _fields_set(asked)
    given.pop("own_constraint", None)

    if "logit_bias" in given:
        given["logit_bias"] = _biases(given["logit_bias"], vocabulary_size)
    more_stop_ids: list[int] = given.pop("stop_token_ids", [])
    if more_stop_ids and not 0 <= min(more_stop_ids) <= max(more_stop_ids) < vocabulary_size:
        raise RequestError(f"stop_token_ids must be from 0 to {vocabulary_size - 1}.", "stop_token_ids")
    if max_tokens is not None and given.get("min_tokens", 0) > max_tokens:
        raise RequestError(f"min_tokens cannot be more than the limit of {max_tokens} tokens.", "min_tokens")
    # llama.cpp hands such a text to llguidance, and a build without that library aborts.
    if given.get("grammar", "").lstrip().startswith("%llguidance"):
        param = asked.own_constraint.param if asked.own_constraint else "grammar"
        raise RequestError(f"{param} must be GBNF, so it cannot start with %llguidance.", param)

    if given.pop("ignore_eos", False):
        given["min_tokens"] = _MOST_TOKENS if max_tokens is None else max_tokens
        more_stop_ids = []  # the engine would ban them too. They are still to end the output, which the server sees to.
    if given.get("top_p") == 0:  # it keeps only the likeliest token, and not every engine takes it
        given |= {"temperature": 0.0, "top_p": 1.0}
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if given.get("seed") == -1:  # llama.cpp's and vLLM's way to ask for a random one, which their clients send unasked
        del given["seed"]
    stop_token_ids = tuple(dict.fromkeys([*stop_ids, *more_stop_ids]))
    return Sampling(max_tokens=max_tokens, logprobs=logprobs, stop_token_ids=stop_token_ids, **given)


def _fields_set(fields: SamplingFields) -> dict[str, Any]:
    if fields == _NONE_SET:
        return {}
    return {name: value for name, value in structs.asdict(fields).items() if value is not None}


def _biases(given: dict[str, float], vocabulary_size: int) -> dict[int, float]:
    if not all(key.isdecimal() and len(key) < 10 and int(key) < vocabulary_size for key in given):
        raise RequestError(f"The keys of logit_bias must be token ids from 0 to {vocabulary_size - 1}.", "logit_bias")
    return {int(key): bias for key, bias in given.items()}
