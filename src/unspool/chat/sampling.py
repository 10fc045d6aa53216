"""How to sample: the fields that a request may set in every protocol, and the value that an engine is given."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, Struct

from unspool.chat.fields import Count, read
from unspool.errors import RequestError

_MOST_IDS = 1024
_MOST_TOKENS = 2**31 - 1

_Probability = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Key = Annotated[str, Meta(min_length=1, max_length=1024)]


class SamplingFields(Struct, frozen=True, kw_only=True):
    """Sampling as a request, or the server's defaults, set it. None leaves a field to the next default."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: _Probability | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=2)] | None = None
    logit_bias: Annotated[dict[str, _Bias], Meta(max_length=_MOST_IDS)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    min_tokens: Count | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=_MOST_IDS)] | None = None
    grammar: Annotated[str, Meta(min_length=1)] | None = None
    ignore_eos: bool | None = None
    cache_salt: _Key | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    session_id: _Key | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How to generate one choice. An engine applies every field, and none of its own defaults.

    Bias and penalties come first, then `temperature`, then the cut-offs.

    - `max_tokens`: None runs to the end of the context.
    - `top_k`: 0 keeps every token.
    - `presence_penalty` and `frequency_penalty` count the output alone; `repetition_penalty` counts the prompt too.
    - `logprobs`: how many alternatives to report with each token's logprob, or None for no logprobs at all.
    - `json_schema`, `grammar` (a client's GBNF) or `constraint` constrains the whole output. The last is a `Grammar`
      of ours in the engine's `dialect`, and is sent only to an engine that has one.
    - `stop_token_ids` end the output, besides the engine's own end tokens. The server ends it there in any case.
    - `min_tokens` are generated before any such token can be.
    - `cache_salt`: the prompt shares a prefix cache only with those that have the same salt.
    - `priority` is the client's, in the engine's own sense. `session_id` names its conversation, for a router.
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
    headers: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)


# What follows is every field that vLLM, SGLang or llama-server adds to the protocols, but for those of `SamplingFields`
# and those that a protocol's reader honours, such as `chat_template_kwargs` and the thinking budgets.

# Other names for our fields.
_ALIASES = {"repeat_penalty": "repetition_penalty", "ebnf": "grammar", "guided_grammar": "grammar"}

# Fields that change nothing in the output, the cache or who can read either.
_HARMLESS = frozenset(
    {"request_id", "rid", "custom_labels", "stream_interval", "sse_ping_interval", "verbose", "timings_per_token"}
    | {"return_progress", "backend_sampling", "id_slot", "n_cache_reuse", "n_keep", "n_discard", "min_keep"}
    # These only tune something that is refused below.
    | {"length_penalty", "truncation_side", "xtc_threshold", "dynatemp_exponent", "mirostat_tau", "mirostat_eta"}
    | {"dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "adaptive_decay"}
)

# Fields that are refused, by what to do instead. One is let through if it is empty, or has its value in `_NEUTRAL`.
_REFUSED_BY_REMEDY = {
    "Use response_format or grammar.": """
        structured_outputs json_schema regex guided_json guided_regex guided_choice structural_tag
        grammar_lazy grammar_triggers
    """,
    "Use max_tokens.": "n_predict",
    "Use n.": "n_cmpl",
    "Use logprobs.": "n_probs post_sampling_probs logprob_token_ids return_tokens_as_token_ids",
    "Use return_token_ids.": "return_tokens return_prompt_token_ids",
    "Use cache_salt.": "extra_key cache_prompt",
    "Start the server with --engine-model.": "lora_path lora",
    "Start the server with --chat-template.": "chat_template",
    "Leave it out.": """
        use_beam_search bad_words allowed_token_ids repetition_detection watermark watermarking custom_params
        custom_logit_processor vllm_xargs stop_regex no_stop_trim include_stop_str_in_output skip_special_tokens
        truncate_prompt_tokens prompt_logprobs prompt_embeds input_ids documents session_params
        kv_transfer_params ec_transfer_params return_hidden_states return_routed_experts
        samplers typical_p top_n_sigma xtc_probability dynatemp_range dry_multiplier mirostat adaptive_target
        n_indent t_max_predict_ms response_fields
    """,
}
_REFUSED = {name: remedy for remedy, names in _REFUSED_BY_REMEDY.items() for name in names.split()}
# The values at which a refused field asks for nothing, where they are not the empty ones.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n_predict": (-1,),
    "n_cmpl": (1,),
    "cache_prompt": (True,),
    "skip_special_tokens": (True,),
    "typical_p": (1,),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "t_max_predict_ms": (-1, 0),
}
_EMPTY: tuple[object, ...] = (False, "", [], {})

_ROUTING_HEADERS = frozenset(
    {b"traceparent", b"tracestate", b"x-request-id", b"x-correlation-id", b"x-trace-id"}
    | {b"x-session-id", b"x-user-id", b"x-tenant-id", b"x-smg-routing-key"}
)

# Every field that `read_sampling` answers for. A reader need not report these as unknown.
SAMPLING_FIELDS = frozenset({*SamplingFields.__struct_fields__, *_ALIASES, *_HARMLESS, *_REFUSED})


def read_sampling(body: Mapping[str, object]) -> SamplingFields:
    """Read the sampling from a whole request in any protocol, and refuse the engines' fields that we cannot honour."""
    given: dict[str, object] = {}
    for name, value in body.items():
        if value is None or name not in SAMPLING_FIELDS or name in _HARMLESS:
            continue
        if name in _REFUSED:
            if value not in _NEUTRAL.get(name, _EMPTY):
                raise RequestError(f"This server does not support {name}. {_REFUSED[name]}", name)
        elif name in _ALIASES:
            ours = _ALIASES[name]
            if body.get(ours) not in (None, value) or given.get(ours, value) != value:
                raise RequestError(f"{name} is another name for {ours}. Give only one of them.", name)
            given[ours] = read(value, SamplingFields.__annotations__[ours], name)
        else:
            given[name] = value
    return read(given, SamplingFields)


def routing_headers(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Choose, from an ASGI scope's headers, those that an engine's routers and tracers read."""
    return {name.decode(): value.decode("latin-1") for name, value in headers if name in _ROUTING_HEADERS}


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
    given: dict[str, Any] = {}
    for source in (defaults, asked):
        given |= {name: value for name in source.__struct_fields__ if (value := getattr(source, name)) is not None}

    biases: dict[str, float] = given.pop("logit_bias", {})
    if not all(key.isdecimal() and len(key) < 10 and int(key) < vocabulary_size for key in biases):
        raise RequestError(f"The keys of logit_bias must be token ids from 0 to {vocabulary_size - 1}.", "logit_bias")
    more_stop_ids: list[int] = given.pop("stop_token_ids", [])
    if not all(0 <= token < vocabulary_size for token in more_stop_ids):
        raise RequestError(f"stop_token_ids must be from 0 to {vocabulary_size - 1}.", "stop_token_ids")
    if max_tokens is not None and given.get("min_tokens", 0) > max_tokens:
        raise RequestError(f"min_tokens cannot be more than the limit of {max_tokens} tokens.", "min_tokens")
    # llama.cpp hands such a text to llguidance, and a build without that library aborts.
    if given.get("grammar", "").lstrip().startswith("%llguidance"):
        raise RequestError("grammar must be GBNF, so it cannot start with %llguidance.", "grammar")

    if given.pop("ignore_eos", False):
        given["min_tokens"] = _MOST_TOKENS if max_tokens is None else max_tokens
    if given.get("top_p") == 0:  # it keeps only the likeliest token, and not every engine takes it
        given |= {"temperature": 0.0, "top_p": 1.0}
    if given.get("top_k") == -1:
        given["top_k"] = 0
    return Sampling(
        max_tokens=max_tokens,
        logprobs=logprobs,
        logit_bias={int(key): bias for key, bias in biases.items()},
        stop_token_ids=tuple(dict.fromkeys([*stop_ids, *more_stop_ids])),
        **given,
    )
