"""HTTP as clients really speak it, on a bare socket."""

import asyncio
import gzip
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest

from tests.support.chat_model import encode
from tests.support.needs import lacking
from tests.support.serving import metric, wait_for
from unspool.server.connection import DirectWriteProtocol

HI = {"messages": [{"role": "user", "content": "Hi"}]}
HELLO, THERE = encode("Hello there")
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


def post(headers="", version="1.1", body=None, **fields):
    body = body or json.dumps(HI | fields).encode()
    head = f"POST /v1/chat/completions HTTP/{version}\r\nHost: x\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 20) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield client


def answer(server, *pieces):
    """All that the server sends until it closes."""
    with connected(server) as client:
        for piece in pieces:
            client.sendall(piece)
            time.sleep(0.002)
        return client.makefile("rb").read().decode()


def last(**fields):
    return post("Connection: close\r\n", **fields)


@pytest.mark.parametrize("upgrade", [H2C, "Connection: upgrade\r\nUpgrade: websocket\r\n"])
@pytest.mark.parametrize("cut", [1, 60, -len(json.dumps(HI)), -5])
def test_an_upgrade_is_declined_and_the_request_is_served(server, upgrade, cut):
    server.say("Hello")
    request = post(upgrade)
    reply = answer(server, request[:cut], request[cut:] + request + last())
    assert reply.count("HTTP/1.1 200 OK") == reply.count('"content":"Hello"') == 3


def test_an_upgrade_may_have_a_chunked_body(server):
    body = json.dumps(HI).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\n{H2C}Transfer-Encoding: chunked\r\n\r\n".encode()
    assert answer(server, head, b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), last()).count("200 OK") == 2


@pytest.mark.parametrize("flag", ["--http2", "--http1.0"])
def test_curl_gets_its_stream(server, flag):
    server.say("Hello")
    command = [shutil.which("curl") or lacking("curl is not on PATH"), "-sS", "--noproxy", "*", flag]
    command += [f"{server.url}/v1/chat/completions", "-d", json.dumps(HI | {"stream": True})]
    stream = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert stream.startswith("data: {") and '"Hello"' in stream and stream.endswith("data: [DONE]\n\n")


def test_http_1_0_gets_no_chunks(server):
    server.say("Hello there")
    head, _, stream = answer(server, post(version="1.0", stream=True)).partition("\r\n\r\n")
    assert "chunked" not in head and all(frame.startswith("data: ") for frame in stream.split("\n\n")[:-1])
    assert stream.endswith("data: [DONE]\n\n")
    whole = answer(server, post(version="1.0")).partition("\r\n\r\n")[2]
    assert json.loads(whole)["choices"][0]["message"]["content"] == "Hello there"


@pytest.mark.parametrize(("together", "size"), [(1, 1), (2, 1), (40, 1), (1, 2**20)])
def test_a_client_that_leaves_cancels_all_of_its_pipelined_requests(server, together, size):
    server.engine.script = [HELLO, "hang"]
    with connected(server) as client:
        client.sendall(post() * together)
        wait_for(lambda: metric(server.url, "active_requests") == 1)
        client.sendall(post(user="a" * size))
    wait_for(lambda: metric(server.url, "active_requests") == 0)


def test_pipelined_requests_past_what_is_read_ahead_are_all_answered(server):
    server.engine.script = [0.05, HELLO]
    assert answer(server, post(user="a" * 2**20) * 4 + last()).count("200 OK") == 5


def test_a_bad_request_does_not_break_into_the_stream_before_it(server):
    go_on = threading.Event()
    server.engine.script = [HELLO, go_on, THERE]
    with connected(server) as client:
        client.sendall(post(stream=True))
        reply = client.makefile("rb")
        assert b"200" in reply.readline()
        client.sendall(b"nonsense\r\n\r\n")
        time.sleep(0.05)
        go_on.set()
        assert reply.read().endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        (post(f"X-Long: {'a' * 2**23}\r\n"), 431, "131072 bytes"),
        (post(f"X-Long: {'a' * 2**17}\r\n"), 431, "131072 bytes"),
        (post("X: y\r\n" * 2**15), 431, "131072 bytes"),
        (b"GET /" + b"a" * 2**20, 431, "131072 bytes"),
        (b"POST /v1/responses HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: " + b"a" * 2**20, 431, "131072"),
        (b"POST /v1/responses HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nxyz\r\n", 400, "chunk size"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "not HTTP/2"),
        (b"\x16\x03\x01\x02\x00\x01", 400, "without TLS"),
        (b"CONNECT example.com:443 HTTP/1.1\r\n\r\n", 400, "not a proxy"),
        (post("Connection: close\r\nContent-Encoding: gzip\r\n", body=gzip.compress(b"{}")), 415, "uncompressed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_its_cause(server, request_, status, cause):
    head, _, body = answer(server, request_).partition("\r\n\r\n")
    assert head.startswith(f"HTTP/1.1 {status} ") and "x-request-id: req_" in head
    assert cause in json.loads(body)["error"]["message"]


def test_the_limit_is_for_each_head_and_not_for_bodies(server):
    large = post(f"Cookie: {'a' * 100_000}\r\n", user="b" * 300_000)
    assert answer(server, large * 3 + last()).count("200 OK") == 4


def test_a_head_has_a_deadline_which_a_trickle_does_not_move(server, monkeypatch):
    monkeypatch.setattr(DirectWriteProtocol, "head_seconds", 0.1)
    with connected(server) as client:
        reply = client.makefile("rb")
        time.sleep(0.15)  # a connection that has sent nothing is only idle
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert b"200" in reply.readline()
        time.sleep(0.15)
        client.sendall(b"GET /health HTTP/1.1\r\n")
        for _ in range(10):
            client.sendall(b"X: y\r\n")
            time.sleep(0.04)
        client.sendall(b"\r\n")
        assert "408 Request Timeout" in reply.read().decode()


def test_the_body_of_a_refused_request_cannot_hold_the_connection(server, monkeypatch):
    monkeypatch.setattr(DirectWriteProtocol, "head_seconds", 0.05)
    with connected(server) as client:
        client.sendall(b"POST /nowhere HTTP/1.1\r\nContent-Length: 100\r\n\r\n")
        reply = client.makefile("rb")
        assert b"404" in reply.readline()
        client.sendall(b"a")
        assert b"HTTP/1.1" not in reply.read()


@pytest.mark.parametrize("ending", ["", "Connection: close\r\n"])
def test_a_streams_head_is_what_any_asgi_server_writes(start, ending):
    def head(lends):
        with start(lends=lends) as server, connected(server) as client:
            server.engine.script = [HELLO, "hang"]
            client.sendall(post(f"{ending}X-Request-Id: a\r\nOrigin: http://localhost\r\n", stream=True))
            lines = iter(client.makefile("rb").readline, b"\r\n")
            return sorted(line.lower() for line in lines if not line.startswith(b"date"))

    assert head(lends=True) == head(lends=False)


@pytest.mark.parametrize(
    ("version", "lends", "n"), [("1.1", True, 1), ("1.1", True, 2), ("1.0", True, 1), ("1.1", False, 1)]
)
def test_a_stream_is_kept_alive_while_the_engine_does_not_take_the_request(start, monkeypatch, version, lends, n):
    async def never(*arguments):
        await asyncio.Future()

    monkeypatch.setattr("unspool.engines.vllm.VllmEngine.start", never)
    with start(keep_alive=0.02, lends=lends) as server, connected(server) as client:
        client.sendall(post(version=version, stream=True, n=n))
        assert b": keep-alive\n" in client.makefile("rb")
