"""The fields that the engines add to the protocols. `vllm_sglang/test_judge.py` compares us with the engines."""

import pytest

from tests.support.chat_model import END_ID, encode

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "chat/completions": {"messages": HI},
    "completions": {"prompt": "Hi"},
    "responses": {"input": "Hi"},
    "messages": {"messages": HI, "max_tokens": 9},
}
SCHEMA = {"enum": ["yes"]}

# Each field of llama-server's completion and chat routes that OpenAI's lack, with a value that is not its default.
LLAMA_SERVER = {
    **dict.fromkeys(("top_k", "min_keep", "repeat_last_n", "mirostat", "dry_allowed_length", "dry_penalty_last_n"), 2),
    **dict.fromkeys(("n_indent", "n_keep", "n_discard", "n_cache_reuse", "t_max_predict_ms", "id_slot"), 2),
    **dict.fromkeys(("n_predict", "n_cmpl", "n_probs", "reasoning_budget_tokens", "chat_format"), 2),
    **dict.fromkeys(("min_p", "typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold", "repeat_penalty"), 0.5),
    **dict.fromkeys(("dynatemp_range", "dynatemp_exponent", "mirostat_tau", "mirostat_eta", "dry_multiplier"), 0.5),
    **dict.fromkeys(("dry_base", "adaptive_target", "adaptive_decay"), 0.5),
    **dict.fromkeys(("ignore_eos", "return_tokens", "post_sampling_probs", "grammar_lazy", "reasoning_control"), True),
    **dict.fromkeys(("cache_prompt", "parse_tool_calls"), False),
    **dict.fromkeys(("samplers", "dry_sequence_breakers", "response_fields", "preserved_tokens"), ("top_k",)),
    **dict.fromkeys(("grammar_triggers", "reasoning_budget_end_tags"), ("a",)),
    **dict.fromkeys(("reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_message"), "a"),
    **dict.fromkeys(("reasoning_format", "generation_prompt", "chat_parser"), "none"),
    "grammar": 'root ::= "a"',
    "json_schema": SCHEMA,
    "logit_bias": [[5, False]],
    "lora": [{"id": 0, "scale": 1}],
}


def test_each_field_of_llama_servers_reaches_it_or_is_refused_by_name(shared):
    server = shared("LlamaCpp")
    server.say('"yes"')
    samplers_on = {"dry_multiplier": 1, "xtc_probability": 1, "dynatemp_range": 1, "mirostat": 1, "adaptive_target": 1}
    server.post(**samplers_on)
    plain = server.engine.bodies.pop()
    for name, value in LLAMA_SERVER.items():
        status, reply = server.post(**samplers_on | {name: value})
        if status == 200:
            assert server.engine.bodies.pop() != plain, name
        else:
            assert (status, reply["error"]["param"]) == (400, name)


def test_llama_servers_own_samplers_run_only_if_they_are_set(shared):
    server = shared("LlamaCpp")
    server.post(typical_p=1, dry_multiplier=0.8, xtc_probability=0)
    assert server.engine.bodies[0]["samplers"] == ["penalties", "dry", "temperature", "min_p", "top_k", "top_p"]


@pytest.mark.parametrize("version", [-1, 3])
def test_a_mirostat_that_would_abort_llama_server_is_refused(shared, version):
    status, reply = shared("LlamaCpp").post(mirostat=version)
    assert (status, reply["error"]["param"]) == (400, "mirostat")


def test_zero_tunes_a_sampler_that_is_on(shared):
    server = shared("LlamaCpp")
    fields = {"dry_multiplier": 0.8, "dry_penalty_last_n": 0, "xtc_probability": 0.5, "xtc_threshold": 0}
    server.post(**fields)
    assert server.engine.bodies[0].items() >= fields.items()


@pytest.mark.parametrize(("kind", "name"), [("Vllm", "repetition_penalty"), ("LlamaCpp", "repeat_penalty")])
def test_a_repetition_penalty_may_be_as_large_or_small_as_the_engine_takes(shared, kind, name):
    server = shared(kind)
    for penalty in (2.5, 0.001):
        server.post(repetition_penalty=penalty)
    assert [body[name] for body in server.engine.bodies] == [2.5, 0.001]


def test_ignore_eos_on_llamacpp_bans_our_end_tokens_too(shared):
    server = shared("LlamaCpp")
    server.post(ignore_eos=True, max_tokens=5)
    assert server.engine.bodies[0]["ignore_eos"] and [END_ID, False] in server.engine.bodies[0]["logit_bias"]


def test_ignore_eos_leaves_the_clients_stop_ids_to_end_the_output(server):
    server.say("One. Two")
    _, reply = server.post(ignore_eos=True, stop_token_ids=encode("."))
    assert reply["choices"][0]["message"]["content"] == "One"
    assert server.engine.bodies[0]["stop_token_ids"] == [END_ID]  # those that it bans


@pytest.mark.parametrize("limit", [None, 5, 10**6])
@pytest.mark.parametrize("constraint", [{"regex": "a"}, {"json_schema": SCHEMA}])
def test_sglang_is_not_left_without_a_token_to_draw(shared, limit, constraint):
    status, reply = shared("Sglang").post(ignore_eos=True, max_tokens=limit, **constraint)
    assert (status, reply["error"]["param"]) == (400, "ignore_eos")


@pytest.mark.parametrize("route", ROUTES)
def test_every_protocol_takes_them(server, route):
    server.say('"yes"')
    fields = {"cache_salt": "mine", "priority": -2, "repeat_penalty": 1.5, "bad_words": ["no"], "json_schema": SCHEMA}
    assert server.post(route, **ROUTES[route], **fields)[0] == 200
    (body,) = server.engine.bodies
    assert body.items() >= {"cache_salt": "mine", "priority": -2, "repetition_penalty": 1.5}.items()
    assert body["bad_words"] == ["no"] and "yes" in str(body["structured_outputs"])
    status, reply = server.post(route, **ROUTES[route], lora_path="sql")
    assert status == 400 and "--engine-model" in reply["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"ebnf": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"structured_outputs": {"regex": "a+", "disable_any_whitespace": False}}, {"regex": "a+"}),
        ({"guided_choice": ["é", '"\\\n']}, {"grammar": r'root ::= "é" | "\"\\\x0a"'}),
        ({"json_schema": '{"enum": ["yes"]}'}, {"json": SCHEMA}),
        ({"structured_outputs": {"json": SCHEMA}}, {"json": SCHEMA}),
    ],
)
def test_each_way_to_constrain(server, fields, expected):
    server.say('"yes"')
    assert server.post("completions", prompt="Hi", **fields)[0] == 200
    assert server.engine.bodies[0]["structured_outputs"] == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"repetition_penalty": 1.1, "repeat_penalty": 1.2}, "repeat_penalty"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"ebnf": 5}, "ebnf"),
        ({"grammar": 'root ::= "a"', "regex": "a"}, "regex"),
        ({"json_schema": SCHEMA, "response_format": {"type": "json_object"}}, "json_schema"),
        ({"json_schema": "{"}, "json_schema"),
        ({"structured_outputs": "a"}, "structured_outputs"),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
        ({"bad_words": "a"}, "bad_words"),
        ({"nvext": {"cache_salt": "mine"}}, "nvext"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
    ],
)
def test_an_error_names_the_clients_own_field(server, fields, param):
    status, reply = server.post(**fields)
    assert (status, reply["error"]["param"], server.engine.bodies) == (400, param, [])


def test_the_defaults_that_clients_send_ask_for_nothing(each_server):
    defaults = {"n_predict": -1, "typical_p": 1.0, "mirostat": 0, "cache_prompt": True, "bad_words": [], "regex": ""}
    defaults |= {"skip_special_tokens": True, "use_beam_search": False, "length_penalty": 1, "lora_path": None}
    defaults |= {"seed": -1, "mirostat_tau": 5, "dry_multiplier": 0, "dry_base": 1.75, "xtc_threshold": 0.1}
    assert [each_server.post(**fields)[0] for fields in ({}, defaults)] == [200, 200]
    assert each_server.engine.bodies[0] == each_server.engine.bodies[1]
