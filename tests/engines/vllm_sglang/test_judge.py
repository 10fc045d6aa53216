"""The same requests go to an engine's own frontend and to unspool in front of it, and the worker tells what it got.

The fields are those that the frontend publishes. Each must be refused by name, or change at the worker just what it
changes through the frontend. So a field that a new release adds fails here until it is given a place.
"""

import json

import pytest

from tests.engines.harness.servers import in_front_of
from tests.engines.vllm_sglang.test_vllm_and_sglang import encode
from tests.support.serving import fetch

pytestmark = pytest.mark.slow

CHECKPOINT = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.25}
# SGLang does not read these from a checkpoint. vLLM does, but not from one marked `_from_model_config`, as this is.
PENALTIES = {"presence_penalty": 0.25, "frequency_penalty": 0.125}
HI = [{"role": "user", "content": "Hi"}]
# For each route, the frontends' type for its requests, and a plain one.
ROUTES = {
    "chat/completions": ("ChatCompletionRequest", {"messages": HI, "max_tokens": 9}),
    "completions": ("CompletionRequest", {"prompt": "Hi there", "max_tokens": 9}),
    "responses": ("ResponsesRequest", {"input": "Hi", "max_output_tokens": 9}),
    "messages": ("AnthropicMessagesRequest", {"messages": HI, "max_tokens": 9}),
}

# A value for each field whose type does not suggest one. Any other gets 2, 0.5, "a" or the opposite of its default.
SAMPLES = {
    "logit_bias": {"5": 1},
    "stop_token_ids": [7],
    "allowed_token_ids": [64, 100257],
    "bad_words": ["no"],
    "repetition_detection": {"max_pattern_size": 4, "min_count": 3},
    "structured_outputs": {"regex": "a+"},
    "regex": "a+",
    "ebnf": 'root ::= "a"',
    "json_schema": '{"type":"integer"}',
    "max_completion_tokens": 5,
    "watermark": {"enabled": False},
}
BY_TYPE = {"integer": 2, "number": 0.5, "string": "a", "array": [2], "object": {"a": 1}}


def names(text):
    return set(text.split())


# These belong to the protocols, whose own tests cover them. They shape the prompt, the parse or the reply.
PROTOCOLS_OWN = names(
    """
    model messages prompt input instructions system tools tool_choice parallel_tool_calls max_tool_calls
    response_format text output_config stream stream_options stop stop_sequences n best_of echo include truncation
    reasoning reasoning_effort thinking thinking_token_budget include_reasoning chat_template_kwargs
    add_generation_prompt continue_final_message store previous_response_id return_token_ids
    """
)
# These bear on neither the output, the cache nor privacy, or only tune a field that is refused.
NO_BEARING = names(
    """
    user metadata service_tier safety_identifier prompt_cache_key prompt_cache_options prompt_cache_retention betas
    request_id rid custom_labels stream_interval return_cached_tokens_details return_spec_tokens_details
    length_penalty truncation_side routed_experts_prompt_start routed_experts_start_len mm_payload top_logprobs
    sampling_logprobs_mode return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64
    spaces_between_special_tokens
    """
)
# With this model and these flags, they change nothing through the frontend either.
IDLE_HERE = {"watermarking", "add_special_tokens"}
# The differences that we mean, as docs/engines.md lists them: what we change at the worker in the frontend's place.
MEANT = {"ignore_eos": {"min_tokens", "min_new_tokens"}}
# What a worker is told that only concerns the frontend's own decoding of text, or the ends of turns, which we add to.
NOT_COMPARED = names(
    """
    id output_kind skip_clone detokenize skip_special_tokens _detokenize_logprobs _eos_token_id _all_stop_token_ids
    _stop_token_ids_set
    """
)


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def server(launcher, request):
    with launcher.start(request.param, sampling=CHECKPOINT | PENALTIES) as engine, in_front_of(engine) as server:
        yield server


def published_fields(server, type_name):
    schemas = json.loads(fetch(f"{server.engine.url}/openapi.json")[1])["components"]["schemas"]
    (schema,) = [each for each in schemas.values() if each.get("title") == type_name]
    return schema["properties"]


def sample_of(name, schema):
    if name in SAMPLES:
        return SAMPLES[name]
    kind = schema.get("anyOf", [schema])[0].get("type", "object")
    if kind == "boolean":
        return not schema.get("default", name == "skip_special_tokens")
    return BY_TYPE[kind]


def at_the_worker(server, side, route, **fields):
    """What the worker got, or else the reply's error."""
    url, model = (server.url, "m") if side == "ours" else (server.engine.url, "base")
    server.engine.stage.set(encode("7"))
    body = {"model": model, **ROUTES[route][1], **fields}
    status, text = fetch(f"{url}/v1/{route}", body, {"Content-Type": "application/json"})
    if status != 200:
        return text
    (request,) = [each for each in server.engine.stage.requests if len(each["prompt"]) > 1]
    request["stop_token_ids"] = sorted(set(request["stop_token_ids"]) - set(encode("<|end_of_text|>")))
    return {name: None if value == {} else value for name, value in request.items() if name not in NOT_COMPARED}


def changes(before, after):
    return {name: value for name, value in after.items() if value != before[name]}


@pytest.mark.parametrize("route", ROUTES)
def test_a_plain_request_gets_the_checkpoints_sampling(server, route):
    ours, theirs = (at_the_worker(server, side, route) for side in ("ours", "theirs"))
    assert ours.items() >= (CHECKPOINT | PENALTIES).items()
    theirs |= PENALTIES
    if (server.engine.name, route) == ("sglang", "completions"):  # this route of SGLang's alone leaves them out
        theirs |= CHECKPOINT
    assert changes(theirs, ours) == {}


@pytest.mark.parametrize("route", ROUTES)
def test_each_field_is_honoured_or_refused(server, route):
    plain = {side: at_the_worker(server, side, route) for side in ("ours", "theirs")}
    fields = published_fields(server, ROUTES[route][0])
    assert "temperature" in fields
    faults = {}
    for name in fields.keys() - PROTOCOLS_OWN - NO_BEARING:
        value = {name: sample_of(name, fields[name])}
        ours = at_the_worker(server, "ours", route, **value)
        if isinstance(ours, str):
            if not (name in ours and "invalid_request_error" in ours):
                faults[name] = ours
            continue
        ours = changes(plain["ours"], ours)
        theirs = at_the_worker(server, "theirs", route, **value)
        theirs = theirs if isinstance(theirs, str) else changes(plain["theirs"], theirs)
        if (server.engine.name, route, name) == ("sglang", "responses", "priority"):  # it drops its own field
            theirs = value
        if name in MEANT:
            if not ours or not ours.keys() <= MEANT[name]:
                faults[name] = ours
        elif ours != theirs or not (ours or name in IDLE_HERE):
            faults[name] = {"ours": ours, "theirs": theirs}
    assert faults == {}, json.dumps(faults, indent=1)
