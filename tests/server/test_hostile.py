"""Work that nobody waits for stops, and what is far past a limit is refused without being gone through."""

import json
import socket
import threading
from urllib.parse import urlsplit

import psutil
import pytest

import unspool
from tests.support.chat_model import encode
from tests.support.serving import metric, wait_for
from unspool.server import Limits


def sent(server, body, line="POST /v1/chat/completions"):
    """A connection on which this request has gone out, and from which nothing is read."""
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    connection.sendall(b"%b HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%b" % (line.encode(), len(data), data))
    return connection


def test_a_template_stops_when_its_client_leaves(start, chat_model):
    cubic = "{% for a in messages %}{% for b in messages %}{% for c in messages[:4] %}{% endfor %}{% endfor %}"
    model = unspool.load(chat_model, unspool.Format(), chat_template=cubic + "{{ a.content }}{% endfor %}")
    with start(model=model) as server:
        server.engine.context = 100_000
        clients = [sent(server, {"messages": [{"role": "user", "content": "a"}] * 8000}) for _ in range(4)]
        wait_for(lambda: sum(each.name.startswith("unspool-prompts") for each in threading.enumerate()) >= 4)
        wait_for(lambda: metric(server.url, "active_requests") == 4)
        for client in clients:
            client.close()
        # Each would keep its thread for minutes, and a body of this size needs one.
        assert server.post(metadata={"padding": "a" * 300_000})[0] == 200


@pytest.mark.parametrize("lends", [True, False])
def test_a_client_that_stops_reading_loses_its_generation(start, lends):
    with start(keep_alive=0.05, lends=lends, limits=Limits(send_seconds=0.2)) as server:
        server.engine.script = [*encode(" a") * 7000, "hang"]
        with sent(server, {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "n": 4}):
            wait_for(lambda: server.engine.bodies)
            wait_for(lambda: metric(server.url, 'requests_total{endpoint="chat",status="499"}') == 1)
            wait_for(lambda: not server.engine.active)


def test_a_client_that_leaves_the_end_of_its_reply_unread_is_dropped(start):
    def server_ends():
        return [each for each in psutil.Process().net_connections() if each.raddr == client.getsockname()]

    with start(limits=Limits(send_seconds=1)) as server:
        # It is sent in one write, of more than the system's buffers hold.
        stored = server.post("responses", input="Hi", metadata={"a": "a" * 8_000_000})[1]
        with sent(server, {}, f"GET /v1/responses/{stored['id']}") as client:
            wait_for(lambda: metric(server.url, 'requests_total{endpoint="stored_response",status="200"}') == 1)
            wait_for(lambda: not server_ends())


def test_a_flood_of_broken_calls_is_counted_and_not_logged(start, caplog):
    with start() as server:
        server.engine.script = encode('<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>' * 40)
        server.chat(tools=[{"type": "function", "function": {"name": "f"}}])
        assert metric(server.url, 'parse_problems_total{kind="unknown_tool"}') == 40
    assert caplog.text.count("a broken call") == 16 and "24 more" in caplog.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": "word " * 1_000_000}]}, "more tokens in messages"),
        ({"messages": [{"role": "user", "content": ""}] * 9000}, "9000 items in messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [1] * 200_000}]}, "tool_calls[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": [1] * 800_000}]}, "262144 JSON values"),
        ({"unknown": ["\\", '"'] * 200_000}, "262144 JSON values"),
        ({"messages": [{"role": "user", "content": ",\n" * 2_700_000}]}, "more tokens in messages"),
        ({"metadata": [10**400] * 1000}, "at most 309 digits"),
        ({"logit_bias": dict.fromkeys(map(str, range(100_000)), "x")}, "length <= 1024"),
    ],
)
def test_what_is_far_too_much_is_refused_at_its_start(server, fields, cause):
    status, body = server.post(**fields)
    assert status == 400 and cause in body["error"]["message"]


def test_what_only_looks_like_json_values_is_not_counted(server):
    assert server.post(metadata={"note": '\\", [{"a": 1}' * 200_000, "digits": "7" * 400})[0] == 200


def test_token_ids_count_for_less_than_other_values(server):
    status, body = server.post("embeddings", input=[[7] * 4000] * 100)
    assert status == 200 and body["usage"]["prompt_tokens"] == 400_000
    assert [item["index"] for item in body["data"]] == list(range(100))


def test_a_conversation_cannot_grow_past_the_limit_on_values_in_the_store(server):
    item = {"role": "user", "content": "Hi", "unknown": [0] * 150_000}
    first = server.post("responses", input=[item])[1]
    status, body = server.post("responses", input=[item], previous_response_id=first["id"])
    assert status == 400 and "JSON values" in body["error"]["message"]


def test_tokens_are_counted_past_the_context_but_not_without_end(server):
    def count(digits):
        return server.post("messages/count_tokens", messages=[{"role": "user", "content": "7" * digits}])

    assert count(100_001)[1]["input_tokens"] - count(1)[1]["input_tokens"] == 100_000
    status, body = count(3_000_000)
    assert status == 400 and "under 2097152 tokens" in body["error"]["message"]


def test_a_long_reply_arrives_whole(server):
    server.engine.script = encode(" a" * 300)
    reply = server.chat(n=30, logprobs=True, top_logprobs=2)
    assert [len(choice.logprobs.content) for choice in reply.choices] == [len(server.engine.script)] * 30
    assert len(reply.model_dump_json()) > 2**20
    columns = server.post("completions", prompt="Hi", logprobs=2, max_tokens=400)[1]["choices"][0]["logprobs"]
    assert [len(column) for column in columns.values()] == [len(server.engine.script)] * 4
