"""What the operator sees of a request: its id, its line in the log, its metrics and its span."""

import asyncio
import copy
import json
import logging
import select
import shlex
import sys
from types import SimpleNamespace

import anthropic
import pytest

from tests.support.chat_model import WEATHER, WEATHER_CALL, encode
from tests.support.needs import need
from tests.support.serving import exchange, fetch, free_port, metric, serving, wait_for

HI = {"messages": [{"role": "user", "content": "Hi"}]}
SECRET = "periwinkle"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "unspool")
    return caplog


def chat(server, id=None, **fields):
    return exchange(f"{server.url}/v1/chat/completions", HI | fields, {"X-Request-Id": id} if id else {})


def with_cached_tokens(text, count):
    """A script that ends as vLLM does, with the usage."""
    usage = {"prompt_tokens_details": {"cached_tokens": count}}
    last = {"choices": [{"token_ids": [], "finish_reason": "stop"}], "usage": usage}
    first, *rest = encode(text)
    return [first, 0.1, *rest, json.dumps(last).encode(), "end"]


def line_of(log, id):
    """The fields of a request's line."""
    [line] = wait_for(lambda: [line for line in log.messages if line.startswith(f"request={id} method=")])
    return dict(field.split("=", 1) for field in shlex.split(line))


def test_every_reply_has_an_id(server):
    assert chat(server, "trace-4711", stream=True).headers["x-request-id"] == "trace-4711"
    replies = [chat(server), chat(server, n=0), *(exchange(server.url + path) for path in ("/health", "/nowhere"))]
    replies += [chat(server, odd) for odd in ("two words", 'a"b', "%s", "é", "x" * 201)]
    ids = {reply.headers["x-request-id"] for reply in replies}
    assert len(ids) == len(replies) and all(id.startswith("req_") for id in ids)


def test_the_sdks_show_the_id(server):
    assert server.chat()._request_id.startswith("req_")
    with anthropic.Anthropic(base_url=server.url, api_key="-") as client:
        assert client.messages.create(model="tiny", max_tokens=9, **HI)._request_id.startswith("req_")
        [card] = client.models.list()
        assert (card.display_name, card.max_input_tokens) == ("tiny", 8192)


def test_a_request_has_one_line_with_its_counts(server, log):
    server.engine.script = with_cached_tokens(WEATHER_CALL, 7)
    usage = json.loads(chat(server, "counted", tools=[WEATHER], n=2).text)["usage"]
    line = line_of(log, "counted")
    assert float(line.pop("seconds")) >= float(line.pop("first_token_seconds")) > 0
    assert line == {
        "request": "counted",
        "method": "POST",
        "path": "/v1/chat/completions",
        "status": "200",
        "client": "127.0.0.1",
        "prompt_tokens": str(usage["prompt_tokens"]),
        "cached_tokens": "7",
        "output_tokens": str(usage["completion_tokens"]),
        "finish": "tool_calls",
        "calls": "2",
    }


def test_a_failure_has_its_reason(server, log):
    chat(server, "long", messages=[{"role": "user", "content": "word " * 9000}])
    line = line_of(log, "long")
    assert (line["status"], line["code"], line["param"]) == ("400", "context_length_exceeded", "messages")
    assert line["reason"].startswith("This model's maximum context length is 8192 tokens")

    server.engine.script = [*encode("Hello there"), 0.05, "fail"]
    assert chat(server, "broke", stream=True).status == 200
    line = line_of(log, "broke")
    assert (line["status"], line["finish"], line["output_tokens"]) == ("502", "abort", "2")


def test_each_line_about_a_request_has_its_id(start, log):
    with start(url=f"http://127.0.0.1:{free_port()}") as server:
        log.clear()
        chat(server, "lost", novelty=1)
        line_of(log, "lost")
        assert len(log.messages) >= 3 and all(line.startswith("request=lost ") for line in log.messages)


def test_a_broken_call_is_logged_under_its_own_request_on_a_kept_connection(server, log):
    chat(server, "earlier")
    server.say('<tool_call>\n{"name": "weather", "arguments": {"city": ')
    chat(server, "broken", tools=[WEATHER])
    assert "request=broken The model wrote a broken call: malformed, at character 0 of choice 0." in log.messages
    assert line_of(log, "broken")["problems"] == "malformed:1"


def with_a_secret_in_each_place(value):
    """Copies of a body, each with one value replaced."""
    yield from (SECRET, f'it\'s "{SECRET}"', [SECRET], {SECRET: SECRET})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for changed in with_a_secret_in_each_place(value[key]):
                whole = copy.copy(value)
                whole[key] = changed
                yield whole


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "pattern": "a+"}}, "required": ["city"]}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    "chat/completions": {
        "model": "tiny",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "Ok"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "strict": True, "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "logit_bias": {"1": 1},
        "stop": ["x"],
    },
    "responses": {
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}],
        "text": {"format": {"type": "json_schema", "name": "f", "strict": True, "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "previous_response_id": None,
    },
    "messages": {
        "max_tokens": 9,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "tools": [{"type": "custom", "name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "disabled"},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("route", BODIES)
def test_no_text_of_a_request_or_an_output_reaches_the_log(server, log, route):
    server.say(f'{SECRET} <tool_call>{{"name": "{SECRET}", "arguments": {{"{SECRET}": ')
    replies = [fetch(f"{server.url}/v1/{route}", body) for body in with_a_secret_in_each_place(BODIES[route])]
    assert sum(status == 400 and SECRET in text for status, text in replies) > 5
    assert [line for line in log.messages if SECRET in line and "unknown field" not in line] == []


def test_nor_does_an_engines_error_or_a_crash_bring_any(server, log, monkeypatch):
    server.engine.script = [json.dumps({"error": {"message": f"Cannot parse {SECRET}", "code": 500}}).encode()]
    assert SECRET in chat(server).text

    def crash(*arguments):
        raise KeyError(SECRET)

    monkeypatch.setattr("unspool.plan.choose_steering", crash)
    assert chat(server, "crash").status == 500 and line_of(log, "crash")["reason"] == "KeyError"
    fetch(f"{server.url}/v1/a%0Ab?key={SECRET}")
    wait_for(lambda: "path=/v1/a%0Ab " in log.text)
    assert "in crash" in log.text and SECRET not in log.text


def test_the_metrics_that_operators_alert_on(start):
    with start() as server:
        server.engine.script = with_cached_tokens(WEATHER_CALL, 7)
        server.chat(tools=[WEATHER])
        hello, there = encode("Hello there")
        server.engine.script = [hello, 0.1, there, hello]
        server.chat(max_tokens=2)
        fetch(f"{server.url}/nowhere")
        expected = {
            'request_duration_seconds_count{endpoint="chat"}': 2,
            "time_between_tokens_seconds_count": 2,
            "cached_tokens_total": 7,
            'choices_total{finish_reason="tool_calls"}': 1,
            'choices_total{finish_reason="length"}': 1,
            "tool_calls_total": 1,
            'requests_total{endpoint="none",status="404"}': 1,
            "engine_up": 1,
        }
        assert {name: metric(server.url, name) for name in expected} == expected
        assert 'unspool_info{model="tiny"' in fetch(f"{server.url}/metrics")[1]
        server.engine.status = 503
        assert metric(server.url, "engine_up") == 0


@pytest.fixture
def collector(monkeypatch):
    """The spans that reach a stand-in for an OTLP collector, at which the environment points."""
    service = need("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    spans = []

    async def traces(request):
        for resource in service.ExportTraceServiceRequest.FromString(await request.body()).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return Response()

    with serving(Starlette(routes=[Route("/v1/traces", traces, methods=["POST"])])) as url:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield spans


def test_a_request_is_a_span_between_the_clients_and_the_engines(start, collector):
    trace, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    with start() as server:
        server.say(SECRET)
        headers = {"traceparent": f"00-{trace}-{parent}-01", "X-Request-Id": "traced"}
        fetch(f"{server.url}/v1/chat/completions", {"messages": [{"role": "user", "content": SECRET}]}, headers)
        engines_parent = server.engine.headers["traceparent"]
        server.engine.status = 503
        chat(server)
        fetch(f"{server.url}/health")
    served, failed = collector
    attributes = {each.key: each.value for each in served.attributes}
    assert (served.trace_id.hex(), served.parent_span_id.hex()) == (trace, parent)
    assert engines_parent == f"00-{trace}-{served.span_id.hex()}-01"
    assert served.name == "POST chat" and attributes["unspool.request_id"].string_value == "traced"
    assert attributes["gen_ai.usage.output_tokens"].int_value == len(encode(SECRET))
    assert SECRET not in str(served) and (served.status.code, failed.status.code) == (0, 2)


@pytest.mark.parametrize(("name", "value"), [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")])
def test_the_usual_variables_turn_tracing_off(start, collector, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with start() as server:
        chat(server)
    assert collector == []


def test_without_the_extra_the_server_says_so_and_serves(start, monkeypatch, log):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with start() as server:
        assert chat(server).status == 200 and "the extra `otel`" in log.text


def test_lines_that_are_written_together_fit_one_atomic_write_to_a_pipe():
    """Workers share the pipe, and longer writes would be mixed."""
    handler, writes = need("unspool.server.log").LineHandler(), []
    handler.setStream(SimpleNamespace(write=writes.append, flush=lambda: None))

    async def log():
        for number in range(300):
            handler.write_soon(logging.INFO, f"request={number}")
        await asyncio.sleep(0)

    asyncio.run(log())
    assert [line.split()[-1] for line in "".join(writes).splitlines()] == [f"request={n}" for n in range(300)]
    assert all(len(each) <= select.PIPE_BUF and each.endswith("\n") for each in filter(None, writes))
