"""`--tool-call-parser unspool` inside the real vLLM server, over a script in place of the model."""

import json

import anthropic
import openai
import pytest

from tests.engines.vllm_sglang.plugged import HI, SCHEMA, Client, Reply, call, ids, install, ordinary_ids

FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser", "unspool", "--reasoning-parser", "unspool"]
ROUTES = [f"{protocol}{mode}" for protocol in ("chat", "responses", "messages") for mode in ("", "-stream")]
OPENAI_ROUTES, CHAT_ROUTES = ROUTES[:4], ROUTES[:2]
OSLO = ("weather", {"city": "Oslo", "days": 3})
LONG = "Llanfair " * 100
OPENS_REASONING = {"chat_template_kwargs": {"opens_reasoning": True}}

every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def client(launcher, site):
    with launcher.start("vllm", *FLAGS, "--chat-template", site / "template.jinja", site=site) as engine:
        yield Client(engine)


@every_route
def test_reasoning_content_and_calls(client, route):
    reply = client.ask(route, f"<think>\nHm.\n</think>\n\nLet me see.\n{call()}\n{call('東京 🙂', 12)}")
    assert reply == Reply("Hm.", "Let me see.", [OSLO, ("weather", {"city": "東京 🙂", "days": 12})], "calls")


@every_route
def test_a_marker_in_ordinary_tokens_is_text(client, route):
    text = "Write <think> or <tool_call> there."
    assert client.ask(route, ordinary_ids(text)) == Reply(content=text)


@every_route
def test_the_prompt_may_open_the_reasoning(client, route):
    assert client.ask(route, "Hm.\n</think>\n\nYes.", tools=(), **OPENS_REASONING) == Reply("Hm.", "Yes.")


@every_route
def test_a_long_call_arrives(client, route):
    assert client.ask(route, call(LONG + "x")).calls == [("weather", {"city": LONG + "x", "days": 3})]


def test_a_long_call_streams(client):
    client.engine.stage.set(ids(call(LONG * 2)), pause=0.002)
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    chunks = client.openai.chat.completions.create(model="base", messages=HI, tools=tools, stream=True)
    first, *others = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or []]
    assert (first.function.name, first.type, first.id[:5]) == ("weather", "function", "call_")
    assert others and {(each.id, each.function.name) for each in others} == {(None, None)}


@every_route
@pytest.mark.parametrize("city", ["Oslo", LONG], ids=["short", "long"])
@pytest.mark.parametrize("cause", ["limit", "stop string", "end token"])
def test_a_call_that_broke_off_is_not_one_to_run(client, route, city, cause):
    start = f"<tool_call>\n<function=weather>\n<parameter=city>\n{city}"
    if cause == "limit":
        reply = client.ask(route, call(city), limit=len(ids(start)))
    elif cause == "stop string":
        reply = client.ask(route, call(f"{city} END"), **{"stop_sequences" if "messages" in route else "stop": ["END"]})
    else:
        reply = client.ask(route, f"{start}\n</parameter>\n<parameter=da")
    assert reply.end != "calls"
    if city != LONG or route not in ("chat-stream", "messages-stream"):
        assert not reply.calls


@every_route
@pytest.mark.parametrize("force", ["any", "forecast"])
def test_a_call_is_forced_after_reasoning(client, route, force):
    script = f"<think>\nHm.\n</think>\n\nNo.{call(name='forecast')}"
    reply = client.ask(route, script, tools=("weather", "forecast"), force=force)
    assert reply == Reply("Hm.", "", [("forecast", OSLO[1])], "calls")


@every_route
def test_a_strict_call_keeps_to_its_schema(client, route):
    reply = client.ask(route, f"Hm.\n</think>\n\nWell.\n{call(days='about 3')}", strict=True, **OPENS_REASONING)
    assert (reply.reasoning, reply.content) == ("Hm.", "Well.")
    assert reply.calls == [OSLO]


@every_route
def test_a_json_answer_may_follow_reasoning(client, route):
    wanted = {"name": "trip", "schema": SCHEMA, "strict": True}
    fields = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": wanted}},
        "responses": {"text": {"format": {"type": "json_schema", **wanted}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    }[route.removesuffix("-stream")]
    reply = client.ask(route, '<think>\nHm.\n</think>\n\nSure {"city": "Oslo", "days": 3}', tools=(), **fields)
    assert (reply.reasoning, json.loads(reply.content)) == ("Hm.", OSLO[1])


@pytest.mark.parametrize("route", OPENAI_ROUTES)
def test_a_breach_that_no_grammar_can_prevent_is_an_error(client, route):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    wanted = {"name": "set", "schema": {"type": "object", "properties": {"all": schema}}, "strict": True}
    fields = {"text": {"format": {"type": "json_schema", **wanted}}}
    if route in CHAT_ROUTES:
        fields = {"response_format": {"type": "json_schema", "json_schema": wanted}}
    # vLLM has no event for a failure in a streamed response, and drops the connection.
    with pytest.raises(openai.APIError, match="Connection" if route == "responses-stream" else "uniqueItems"):
        client.ask(route, '{"all": [1, 1]}', tools=(), **fields)


def test_a_clients_own_grammar_waits_for_open_reasoning_and_for_no_other(client):
    choice = {"structured_outputs": {"choice": ["Yes", "No"]}}
    assert client.ask("chat", "Hm.\n</think>Well.No", tools=(), **choice, **OPENS_REASONING) == Reply("Hm.", "No")
    assert client.ask("chat", ids("Well.") + ids("No"), tools=(), **choice) == Reply(content="No")


@pytest.mark.parametrize("route", OPENAI_ROUTES)
def test_a_stop_string_is_never_sent(client, route):
    assert client.ask(route, "<think>\none THE ENDING two", stop=["THE END"]) == Reply(reasoning="one ")
    assert client.ask(route, "THE one THE ENDING two", stop=["THE END"]) == Reply(content="THE one ")
    assert client.ask(route, call() + call(), stop=["</tool_call>"]) == Reply(calls=[OSLO], end="calls")


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_vllms_own_fields_hold(client, route):
    assert client.ask(route, "<think>\nHm.\n</think>\n\nYes.", include_reasoning=False) == Reply(content="Yes.")
    assert client.ask(route, "a END b", stop="END", include_stop_str_in_output=True).content == "a END"
    assert client.ask(route, "END b c d END e", stop="END", min_tokens=3).content == "END b c d "
    assert client.ask(route, "a b c", stop_token_ids=ids(" b")).content == "a"
    assert client.ask(route, "a<|end_of_text|> b", ignore_eos=True, limit=4) == Reply(content="a b", end="cut")
    assert client.ask(route, call() + "\n" + call("Rome"), parallel_tool_calls=False).calls == [OSLO]
    assert client.ask(route, call(), tool_choice="none").calls == []


def test_reasoning_tokens_are_counted_alike_in_every_reply(client):
    client.engine.stage.set(ids("<think>") + ids("One two three") + ids("</think>Yes."))
    create = client.openai.chat.completions.create
    options = {"include_usage": True, "continuous_usage_stats": True}
    *_, last = create(model="base", messages=HI, stream=True, stream_options=options)
    assert last.usage.completion_tokens_details.reasoning_tokens == 3
    assert create(model="base", messages=HI, n=2).usage.completion_tokens_details.reasoning_tokens == 6
    assert client.openai.responses.create(model="base", input="Hi").usage.output_tokens_details.reasoning_tokens == 3


def test_a_thinking_budget_is_taken(client):
    # Workers apply it, and there are none here. vLLM refuses it unless its reasoning parser names the markers.
    assert client.ask("chat", "Yes.", thinking_token_budget=5) == Reply(content="Yes.")


def test_tools_in_a_namespace_and_custom_tools(client):
    function = {"type": "function", "name": "weather", "parameters": SCHEMA}
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [function]}]
    tools.append({"type": "custom", "name": "patch"})

    def answer(script, choice):
        client.engine.stage.set(ids(script))
        return client.openai.responses.create(model="base", input="Hi", tools=tools, tool_choice=choice).output

    (item,) = answer(call(name="sky__weather"), "auto")
    assert (item.namespace, item.name, json.loads(item.arguments)) == ("sky", *OSLO)
    patch = "<tool_call>\n<function=patch>\n<parameter=input>\n+ 1\n</parameter>\n</function>\n</tool_call>"
    (item,) = answer("No." + patch, {"type": "custom", "name": "patch"})
    assert (item.type, item.input) == ("custom_tool_call", "+ 1")
    (item,) = answer("No." + patch, {"type": "allowed_tools", "mode": "required", "tools": [tools[1]]})
    assert item.input == "+ 1"


def test_what_we_refuse_is_a_400(client):
    with pytest.raises(openai.BadRequestError, match="forces a call"):
        client.ask("chat", "", force="any", structured_outputs={"regex": "a+"})
    deep = {"type": "object"}
    for _ in range(70):
        deep = {"type": "object", "properties": {"a": deep}}
    with pytest.raises(anthropic.BadRequestError, match="nesting"):
        tools = [{"name": "deep", "input_schema": deep, "strict": True}]
        client.anthropic.messages.create(model="base", messages=HI, max_tokens=5, tools=tools)


def test_the_older_release_with_llguidance_its_own_reasoning_parser_and_the_models_own_template(launcher, site):
    flags = [*FLAGS[:-1], "qwen3", "--structured-outputs-config.backend", "guidance"]
    with launcher.start("vllm", *flags, site=site, release="0.35.0") as engine:
        script = 'No.<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}\n</tool_call>'
        for route in ROUTES:
            assert Client(engine).ask(route, script, force="any") == Reply(calls=[OSLO], end="calls"), route


MOVED = "from vllm.parser.abstract_parser import Parser; Parser.parse_delta = lambda self, step: None"


def test_moved_hooks_stop_a_server_that_asks_for_us(launcher, tmp_path):
    message = r"cannot plug into vLLM 0.\d+.*new parameter, step. It is tested with vLLM 0.35"
    with pytest.raises(AssertionError, match=message), launcher.start("vllm", *FLAGS, site=install(tmp_path, MOVED)):
        pass


def test_a_server_that_does_not_ask_for_us_is_left_alone(launcher, tmp_path):
    site = install(tmp_path, f"{MOVED}; import sys; sys.modules['unspool.model'] = None")
    with launcher.start("vllm", *FLAGS[:2], "hermes", site=site) as engine:
        script = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}\n</tool_call>'
        assert Client(engine).ask("chat-stream", script).calls == [OSLO]
