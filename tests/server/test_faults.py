"""Engines that fail, and clients that leave, lag or ask too much."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from itertools import chain, pairwise, repeat

import openai
import pytest

from tests.support.chat_model import WEATHER, WEATHER_CALL, encode
from tests.support.needs import need
from tests.support.serving import fetch, metric, wait_for

engines = need("tests.support.scripted_engines")
Limits = need("unspool.server").Limits

HELLO = encode("Hello there")


def send_raw(server, head="", **fields):
    """A socket on which a chat request has been sent, or with `head` only its headers."""
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], **fields})
    connection = socket.socket()
    connection.settimeout(20)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    rest = head or f"Content-Length: {len(body)}\r\n\r\n{body}"
    connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\n{rest}".encode())
    return connection


def assert_breaks_off(text, mention=""):
    *earlier, last = [frame for frame in text.split("\n\n") if frame.startswith("data: ")]
    assert mention in json.loads(last.removeprefix("data: "))["error"]["message"]
    choices = [json.loads(frame.removeprefix("data: "))["choices"][0] for frame in earlier]
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == "Hello there"
    assert not any(choice["finish_reason"] for choice in choices)


def test_an_engine_that_is_down(start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with start(url=f"http://127.0.0.1:{closed.getsockname()[1]}") as server:
            replies = [server.post(), server.post(stream=True), server.post("embeddings", input="a")]
            assert [(status, body["error"]["type"]) for status, body in replies] == [(503, "server_error")] * 3
            assert "127.0.0.1" not in str(replies)
            assert fetch(f"{server.url}/health")[0] == 503


@pytest.mark.slow
def test_an_engine_may_take_all_its_timeout_to_accept_a_connection(start):
    """The kernel leaves a connection unanswered while the listener's backlog is full."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as busy,
        socket.create_connection(busy.getsockname()),
        start(url=f"http://127.0.0.1:{busy.getsockname()[1]}", timeout=12) as server,
    ):
        status, body = server.post()
    assert status == 504 and "12 seconds" in body["error"]["message"]


@pytest.mark.parametrize(("theirs", "ours"), [(400, 400), (401, 502), (404, 502), (429, 503), (500, 502), (503, 503)])
def test_an_engines_status(server, theirs, ours):
    server.engine.status = theirs
    status, body = server.post(stream=True)
    assert status == ours and ("--engine-api-key" if theirs == 401 else "scripted refusal") in body["error"]["message"]
    assert fetch(f"{server.url}/health")[0] == 503


@pytest.mark.parametrize("fault", [engines.DROP, engines.END, engines.FAIL, engines.ABORT, engines.GARBAGE])
def test_an_engine_that_dies_in_mid_stream(each_server, fault):
    each_server.engine.script = [*HELLO, fault]
    assert each_server.post()[0] == 502
    begun = threading.Event()
    each_server.engine.script = [*HELLO, begun, fault]
    text = ""
    with pytest.raises(openai.APIError):
        for chunk in each_server.chat(stream=True):
            assert chunk.choices[0].finish_reason is None
            text += chunk.choices[0].delta.content or ""
            if text == "Hello there":
                begun.set()
    assert begun.is_set()


@pytest.mark.parametrize("fault", [engines.HANG, engines.PING])
def test_an_engine_that_stalls(start, fault):
    with start(timeout=0.3) as server:
        server.engine.script = [*HELLO, fault]
        assert_breaks_off(server.post(stream=True)[1], "no progress")
        server.engine.script = [fault]
        assert server.post(stream=True)[0] == 504
        wait_for(lambda: server.engine.active == 0)


def test_one_failing_choice_ends_the_others(server):
    scripts = iter([[*HELLO, engines.HANG], [engines.DROP]])
    server.engine.script = lambda body: next(scripts)
    assert server.post(n=2)[0] == 502
    wait_for(lambda: server.engine.active == 0)


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"stream": True, "n": 3}])
@pytest.mark.parametrize("before", [[], HELLO])
def test_a_client_that_leaves_cancels_the_generation(server, fields, before):
    server.engine.script = [*before, engines.HANG]
    with send_raw(server, **fields):
        wait_for(lambda: server.engine.active == fields.get("n", 1))
    wait_for(lambda: server.engine.active == 0 and metric(server.url, "active_requests") == 0)


def test_a_stop_string_cancels_its_choice_while_another_goes_on(server):
    go_on = threading.Event()
    server.engine.script = lambda body: [*HELLO, engines.HANG] if body["seed"] == 1 else [go_on, HELLO[0]]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.chat, n=2, seed=1, stop=" there")
        wait_for(lambda: len(server.engine.bodies) == 2 and server.engine.sent == 2 and server.engine.active == 1)
        go_on.set()
        assert [choice.message.content for choice in reply.result().choices] == ["Hello", "Hello"]


@pytest.mark.parametrize(("n", "lends"), [(1, True), (2, True), (2, False)])
def test_a_slow_client_holds_the_engine_back(start, chat_model, n, lends):
    """The script is endless, so the engine can only come to rest by back-pressure."""
    longest = max(range(len(chat_model.vocabulary)), key=lambda i: len(chat_model.vocabulary.token_bytes(i).strip()))
    with start(lends=lends) as server:
        server.engine.context = 10**9
        server.engine.script = repeat(longest)
        token = server.engine.token
        # Large frames fill the sockets' buffers sooner.
        server.engine.token = lambda body, ids: [{**frame, "padding": " " * 2000} for frame in token(body, ids)]

        def at_rest():
            before = server.engine.sent
            time.sleep(0.4)
            return before == server.engine.sent and before

        try:
            with send_raw(server, stream=True, n=n, logprobs=True, top_logprobs=2) as connection:
                sent = wait_for(at_rest)
                assert server.engine.active == n
                while server.engine.sent == sent:
                    assert connection.recv(2**20)
        finally:
            del server.engine.token
        wait_for(lambda: server.engine.active == 0)


@pytest.mark.parametrize("lends", [True, False])
def test_a_client_that_lags_gets_every_frame_in_order(start, lends):
    text = "".join(f"{number} " for number in range(400))
    with start(lends=lends) as server:
        server.engine.script = encode(text)
        with send_raw(server, stream=True, n=2) as connection, HTTPResponse(connection) as response:
            response.begin()
            time.sleep(0.2)
            frames = response.read().decode().split("\n\n")
    assert frames[-2:] == ["data: [DONE]", ""]
    choices = [json.loads(frame.removeprefix("data: "))["choices"][0] for frame in frames[:-2]]
    for index in (0, 1):
        assert "".join(each["delta"].get("content", "") for each in choices if each["index"] == index) == text


@pytest.mark.parametrize("held", [0, 12])
def test_a_long_hold_gets_keep_alive_comments(start, held):
    """Both while the engine has yet to begin, and while a call is held back."""
    ids, go_on = encode(WEATHER_CALL), threading.Event()
    with start(keep_alive=0.02) as server:
        server.engine.script = [*ids[:held], go_on, *ids[held:]]
        with server.client.chat.completions.with_streaming_response.create(
            model="tiny", messages=[{"role": "user", "content": "Hi"}], tools=[WEATHER], stream=True
        ) as response:
            lines = []
            for line in response.iter_lines():
                lines.append(line)
                if lines.count(": keep-alive") == 3:
                    go_on.set()
    assert "Oslo" in "".join(lines) and lines[-2] == "data: [DONE]"


def test_a_failure_after_a_keep_alive_is_a_frame(start):
    with start(keep_alive=0.02, timeout=0.3) as server:
        server.engine.script = [engines.HANG]
        with pytest.raises(openai.APIError, match="no progress"):
            list(server.chat(stream=True))


def test_a_huge_prompt_and_bad_requests_do_not_stall_a_stream(start):
    """Were the prompt encoded on the event loop, the stream would have one gap about as long as that takes."""
    with start() as server, ThreadPoolExecutor() as pool:
        server.engine.context = 100_000
        ticks = (step for _ in repeat(None) for step in (HELLO[0], 0.01))
        server.engine.script = chain(HELLO, ticks)
        with server.chat(stream=True) as stream:
            next(stream)
            times = [time.monotonic()]
            huge = pool.submit(server.post, messages=[{"role": "user", "content": "word upon word " * 60_000}])
            bad = pool.submit(server.post, messages=[7] * 40_000)
            while not (huge.done() and bad.done()):
                next(stream)
                times.append(time.monotonic())
    assert huge.result()[1]["error"]["code"] == "context_length_exceeded"
    assert bad.result()[1]["error"]["param"] == "messages[0]"
    assert max(later - earlier for earlier, later in pairwise(times)) < (times[-1] - times[0]) / 2


def test_too_many_requests_are_refused_until_there_is_room(start):
    with start(limits=Limits(concurrent_requests=2)) as server:
        server.engine.script = [engines.HANG]
        with send_raw(server), send_raw(server):
            wait_for(lambda: server.engine.active == 2)
            with pytest.raises(openai.RateLimitError):
                server.chat()
            assert fetch(f"{server.url}/health")[0] == 200
        wait_for(lambda: metric(server.url, "active_requests") == 0)
        server.engine.script = HELLO
        assert server.post()[0] == 200


@pytest.mark.parametrize(
    ("head", "status"),
    [
        ("Content-Length: 2001\r\n\r\n", b"413"),
        (f"Transfer-Encoding: chunked\r\n\r\n3e9\r\n{' ' * 1001}\r\n", b"413"),
        ("Content-Length: 10\r\n\r\n{", b"408"),
    ],
    ids=["declared", "chunked", "slow"],
)
def test_a_body_is_refused_without_waiting_for_its_end(start, head, status):
    limits = Limits(body_bytes=1000, images_bytes=1000, body_seconds=0.2)
    with start(limits=limits) as server, send_raw(server, head) as connection:
        assert connection.recv(100).split()[1] == status


def test_a_limit_may_be_written_as_a_float(start):
    with start(limits=Limits(body_bytes=1e3, images_bytes=1e3, concurrent_requests=float("inf"))) as server:
        assert server.post()[0] == 200
        status, body = server.post(messages=[{"role": "user", "content": "a" * 1000}])
        assert status == 413 and "limit of 1000 bytes" in body["error"]["message"]
