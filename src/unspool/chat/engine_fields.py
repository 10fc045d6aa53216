"""The request fields that the engines' frontends add to the protocols. Each is honoured or refused (rule 24).

A field is in one of these places:

    SamplingFields    every engine is given it in the same form
    _ALIASES          another name for one of those
    _CONSTRAINTS      a grammar, a schema, a regex or a list of choices
    _NATIVE           it goes as it is to an engine that has it, and any other engine refuses it
    _HARMLESS         it changes nothing in the output, the cache or who can read either
    _REFUSED          no engine is given it

Those that bear on the prompt or the reply, such as `chat_template_kwargs` and the budgets, are the protocols' readers'.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Struct

from unspool.chat.fields import as_object, read, refuse
from unspool.chat.request import AnswerFormat
from unspool.chat.sampling import OwnConstraint, SamplingFields
from unspool.errors import RequestError

_Object = dict[str, Any]

_SHARED: Final = frozenset(SamplingFields.__struct_fields__) - {"routing_key", "native", "own_constraint"}
_ALIASES: Final = {"repeat_penalty": "repetition_penalty"}
# The first of these that a request has tells a router which requests belong together.
_ROUTING_KEYS: Final = ("session_id", "prompt_cache_key", "user")

# Each field's kind. They are also the keys of vLLM's `structured_outputs`.
_CONSTRAINTS: Final = {
    **dict.fromkeys(("grammar", "ebnf", "guided_grammar"), "grammar"),
    **dict.fromkeys(("json_schema", "guided_json"), "json"),
    **dict.fromkeys(("regex", "guided_regex"), "regex"),
    "guided_choice": "choice",
}

# Each field's type. An engine lists those that it has as its `native_fields`.
_NATIVE: Final[dict[str, Any]] = {
    # vLLM
    "allowed_token_ids": list[int],
    "bad_words": list[str],
    "repetition_detection": _Object,
    "watermarking": bool,
    "vllm_xargs": _Object,
    # SGLang
    "extra_key": str,
    "watermark": _Object,
    "custom_params": _Object,
    # llama.cpp
    "cache_prompt": bool,
    "mirostat": Annotated[int, Meta(ge=0, le=2)],  # any other version aborts the server
    "samplers": list[str] | str,
    "dry_sequence_breakers": list[str],
    **dict.fromkeys(("repeat_last_n", "dry_allowed_length", "dry_penalty_last_n", "min_keep"), int),
    **dict.fromkeys(("n_indent", "t_max_predict_ms", "n_keep", "n_discard", "n_cache_reuse", "id_slot"), int),
    **dict.fromkeys(("typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold", "dry_multiplier"), float),
    **dict.fromkeys(("dry_base", "dynatemp_range", "dynatemp_exponent", "mirostat_tau", "mirostat_eta"), float),
    **dict.fromkeys(("adaptive_target", "adaptive_decay"), float),
}

# These tune one of llama.cpp's samplers, which the other field turns on. While it is on, even 0 is a setting.
_SWITCH_OF: Final = {
    **dict.fromkeys(("dry_base", "dry_allowed_length", "dry_penalty_last_n"), "dry_multiplier"),
    **dict.fromkeys(("mirostat_tau", "mirostat_eta"), "mirostat"),
    "dry_sequence_breakers": "dry_multiplier",
    "xtc_threshold": "xtc_probability",
    "dynatemp_exponent": "dynatemp_range",
    "adaptive_decay": "adaptive_target",
}

_HARMLESS: Final = frozenset(
    {"request_id", "rid", "custom_labels", "stream_interval", "sse_ping_interval", "backend_sampling", "verbose"}
    | {"timings_per_token", "return_progress", "return_cached_tokens_details", "return_spec_tokens_details"}
    # These only tune something that is refused.
    | {"length_penalty", "truncation_side", "routed_experts_prompt_start", "routed_experts_start_len", "mm_payload"}
    | {"sampling_logprobs_mode", "return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64"}
    | {"spaces_between_special_tokens"}
)

_REFUSED_BY_REMEDY: Final = {
    "Use response_format, tools or grammar.": "structural_tag grammar_lazy grammar_triggers preserved_tokens",
    "Give what it holds as fields of the request, such as cache_salt or thinking_token_budget.": "nvext",
    "Use max_tokens.": "n_predict",
    "Use n.": "n_cmpl use_beam_search",
    "Use stop.": "stop_regex no_stop_trim include_stop_str_in_output",
    "Use logprobs.": """
        n_probs post_sampling_probs logprob_token_ids return_tokens_as_token_ids return_flat_raw_output_top_logprobs
    """,
    "Use return_token_ids.": """
        return_tokens return_prompt_token_ids return_input_ids_in_sglext return_output_ids_in_sglext
        return_prompt_text return_token_offsets skip_special_tokens
    """,
    "Use /v1/completions for a prompt of your own.": "input_ids prompt_embeds previous_input_messages",
    "Use chat_template_kwargs.": "documents task",
    "Use thinking_budget_tokens.": """
        reasoning_budget_tokens reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags
        reasoning_budget_message reasoning_control
    """,
    "Start the server with --engine-model.": "lora_path lora",
    "Start the server with --chat-template.": "chat_template generation_prompt",
    "The server parses the output by the model's format.": """
        separate_reasoning stream_reasoning reasoning_format chat_format chat_parser parse_tool_calls
    """,
    "Put the router between this server and the engine.": """
        kv_transfer_params ec_transfer_params bootstrap_host bootstrap_port bootstrap_room routed_dp_rank
        disagg_prefill_dp_rank data_parallel_rank
    """,
    "Leave it out.": """
        truncate_prompt_tokens prompt_logprobs custom_logit_processor session_params response_fields
        enable_response_messages return_meta_info return_hidden_states return_routed_experts return_weight_versions
        return_sampling_mask return_flat_raw_sampling_mask return_mm_kwargs media_io_kwargs mm_processor_kwargs
        images_config video_config max_dynamic_patch min_dynamic_patch use_audio_in_video doc_split_options
        guided_whitespace_pattern guided_decoding_backend
    """,
}
_REFUSED: Final = {name: remedy for remedy, names in _REFUSED_BY_REMEDY.items() for name in names.split()}

# Clients send their defaults. At an empty value, or at these in its place, a field asks for nothing.
_EMPTY: Final[tuple[object, ...]] = (False, "", [], {})
_NEUTRAL: Final[dict[str, tuple[object, ...]]] = {
    **dict.fromkeys(("skip_special_tokens", "separate_reasoning", "stream_reasoning", "parse_tool_calls"), (True,)),
    **dict.fromkeys(("n_predict", "reasoning_budget_tokens"), (-1,)),
    **dict.fromkeys(("prompt_logprobs", "routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank"), ()),
    "n_cmpl": (1,),
    "reasoning_format": ("auto", "deepseek"),
    "cache_prompt": (True,),
    "watermarking": (),
    "repeat_last_n": (),
    "typical_p": (1,),
    "top_n_sigma": (-1, 0),
    "t_max_predict_ms": (-1, 0),
    **dict.fromkeys(("id_slot", "adaptive_target"), (-1,)),
}

_GBNF_ESCAPES: Final = {ord('"'): '\\"', ord("\\"): "\\\\", **{code: f"\\x{code:02x}" for code in range(32)}}

# Every field that this module answers for.
ENGINE_FIELDS: Final = frozenset(
    {*_SHARED, *_ALIASES, *_CONSTRAINTS, "structured_outputs", *_NATIVE, *_HARMLESS, *_REFUSED}
)


class _Constraint(Struct, frozen=True):
    """What the whole answer must be. `param` is the client's field."""

    kind: str
    value: object
    param: str


def read_sampling(body: Mapping[str, object]) -> SamplingFields:
    """Read the sampling from a whole request in any protocol, and refuse the engines' fields that we cannot honour."""
    shared: dict[str, object] = {}
    native: dict[str, object] = {}
    for name, value in body.items():
        if value is None or name not in ENGINE_FIELDS or name in _CONSTRAINTS:
            continue
        if name in _SHARED:
            shared[name] = value
        elif name in _ALIASES:
            shared[_ALIASES[name]] = _read_alias(body, name)
        elif _asks_for_nothing(body, name):
            continue
        elif name in _NATIVE:
            native[name] = read(value, _NATIVE[name], name)
        elif name in _REFUSED:
            raise RequestError(f"This server does not support {name}. {_REFUSED[name]}", name)

    match _find_constraint(body):
        case _Constraint("grammar", value, param):
            shared["grammar"] = read(value, str, param)
            shared["own_constraint"] = OwnConstraint(param, is_answer=False)
        case _Constraint("choice", value, param):
            shared["grammar"] = _grammar_of_choices(read(value, list[str], param))
            shared["own_constraint"] = OwnConstraint(param, is_answer=True)
        case _Constraint("regex", value, param):
            native["regex"] = read(value, str, param)
            shared["own_constraint"] = OwnConstraint(param, is_answer=True)
    if isinstance(biases := shared.get("logit_bias"), list):
        shared["logit_bias"] = _biases_from_pairs(biases)
    keys = (body.get(name) for name in _ROUTING_KEYS)
    routing_key = next((key for key in keys if key and isinstance(key, str)), None)
    return read({**shared, "routing_key": routing_key, "native": native or None}, SamplingFields)


def read_answer_format(body: Mapping[str, object], own: AnswerFormat | None) -> AnswerFormat | None:
    """The demand for JSON: `own`, which is in the protocol's field, or else a schema in one of the engines' fields."""
    constraint = _find_constraint(body)
    if constraint is None or constraint.kind not in ("json", "json_object"):
        return own
    if own is not None:
        raise RequestError(f"Give either {constraint.param} or {own.param}, not both.", constraint.param)
    if constraint.kind == "json_object":
        return AnswerFormat(param=constraint.param)
    schema = constraint.value
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema)
        except (ValueError, RecursionError):
            refuse(constraint.param, "it must be a JSON schema")
    return AnswerFormat(as_object(schema, constraint.param) or None, param=constraint.param)


def _asks_for_nothing(body: Mapping[str, object], name: str) -> bool:
    if switch := _SWITCH_OF.get(name):
        return _asks_for_nothing(body, switch) and _asks_for_nothing(body, "samplers")
    value = body.get(name)
    return value is None or value in _NEUTRAL.get(name, _EMPTY)


def _read_alias(body: Mapping[str, object], alias: str) -> object:
    name = _ALIASES[alias]
    if body.get(name) not in (None, body[alias]):
        raise RequestError(f"{alias} is another name for {name}. Give only one of them.", alias)
    return read(body[alias], SamplingFields.__annotations__[name], alias)


def _find_constraint(body: Mapping[str, object]) -> _Constraint | None:
    if body.keys().isdisjoint(_CONSTRAINTS) and "structured_outputs" not in body:
        return None
    found = [_Constraint(kind, body.get(name), name) for name, kind in _CONSTRAINTS.items()]
    for kind, value in as_object(body.get("structured_outputs") or {}, "structured_outputs").items():
        param = f"structured_outputs.{kind:.64}"
        if value and kind not in ("grammar", "json", "json_object", "regex", "choice"):
            raise RequestError(f"This server does not support {param}. Leave it out.", param)
        found.append(_Constraint(kind, value, param))
    # An empty schema is a constraint: any JSON.
    found = [each for each in found if each.value not in (None, False, "", [])]
    if len(found) > 1:
        raise RequestError(f"Give either {found[0].param} or {found[1].param}, not both.", found[1].param)
    return found[0] if found else None


def _grammar_of_choices(choices: list[str]) -> str:
    """GBNF that admits exactly these texts."""
    return "root ::= " + " | ".join(f'"{choice.translate(_GBNF_ESCAPES)}"' for choice in choices)


def _biases_from_pairs(pairs: list[object]) -> dict[str, float]:
    """Read llama.cpp's form of `logit_bias`, in which false bans a token."""
    checked = read(pairs, list[tuple[int, float | bool]], "logit_bias")
    return {str(token): -100.0 if bias is False else bias for token, bias in checked}
