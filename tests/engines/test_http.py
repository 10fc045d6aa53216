"""The ways to reach an engine over HTTP: TLS, a login, a path, and servers that frame their replies differently."""

import asyncio
import shutil
import subprocess
from contextlib import aclosing, closing, suppress

import pytest

from tests.support.chat_model import encode
from tests.support.needs import lacking, need
from tests.support.serving import serving
from unspool import InputError, UnspoolError
from unspool.openai import BackendError

engines = need("tests.support.scripted_engines")
adapters = need("unspool.engines")

CARDS = b'{"data": [{"id": "m", "max_model_len": 77}]}'
SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(CARDS), CARDS)


def against(reply, ask, closes=False, url="http://{}"):
    """What `ask` gives of an engine that answers everything so, and the heads of each connection's requests."""
    connections = []

    async def answer(reader, writer):
        connections.append(heads := [])
        try:
            while not (closes and heads):
                heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
                writer.write(reply)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async def run():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            address = url.format(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
            async with aclosing(adapters.open_engine("vllm", address)) as engine:
                return await ask(engine)

    return asyncio.run(run()), connections


async def context_length(engine):
    return (await engine.info()).context_length


@pytest.mark.parametrize(
    "reply",
    [
        SIZED,
        b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED,
        b"HTTP/1.0 200 OK\r\n\r\n" + CARDS,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(CARDS), CARDS),
    ],
    ids=["sized", "continued", "until-closed", "chunked"],
)
def test_each_framing_of_a_reply(reply):
    assert against(reply, context_length, closes=True)[0] == 77


@pytest.mark.parametrize(
    ("reply", "cause"), [(b"SSH-2.0\r\n", "not answer in HTTP"), (b"", "broke"), (SIZED[:-3], "read")]
)
def test_a_reply_that_is_not_whole_http(reply, cause):
    with pytest.raises(BackendError, match=cause):
        against(reply, context_length, closes=True)


def test_a_connection_is_used_again_with_the_urls_path_and_login():
    _, (heads,) = against(SIZED, lambda engine: engine.check_health(), url="http://me:p%40ss@{}/team/v1/")
    assert [head.split()[1] for head in heads] == ["/team/health", "/team/v1/models"]
    assert "Authorization: Basic bWU6cEBzcw==" in heads[0] and "me:" not in heads[0]


@pytest.mark.slow
def test_a_connection_is_closed_two_seconds_after_its_last_use():
    async def ask(engine):
        for seconds in (1.2, 1.2, 2.3, 0):
            await engine.check_health()
            await asyncio.sleep(seconds)

    _, connections = against(SIZED, ask)
    assert [sum("GET /health" in head for head in heads) for heads in connections] == [3, 1]


def test_the_urls_query_goes_with_each_request():
    _, (heads,) = against(SIZED, lambda engine: engine.check_health(), url="http://{}/v1?tenant=a%20b")
    assert [head.split()[1] for head in heads] == ["/health?tenant=a%20b", "/v1/models?tenant=a%20b"]


def test_a_redirect_is_named():
    reply = b"HTTP/1.1 308 Moved\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n"
    with pytest.raises(BackendError, match="redirects"):
        against(reply, context_length)


@pytest.mark.parametrize("status", [400, 403, 404, 429, 500, 502, 503, 504])
def test_a_proxys_page_goes_to_the_log_only(status, caplog):
    page = b"<html>No upstream at gpu-7.internal</html>"
    with pytest.raises(UnspoolError) as caught:
        against(reply_with(status, page), lambda engine: engine.check_health())
    assert "gpu-7" not in str(caught.value)
    assert "gpu-7" in caplog.text or status == 404


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (502, "gpu-7 is down"),
        (500, "Cannot reach http://gpu-7/"),
        (503, "gpu-7:30000 is busy"),
        (500, "10.0.0.7 gpu-7"),
        (500, "fd00::7 gpu-7"),
        (500, "[::1]:8000 gpu-7"),
        (503, "lookup gpu-7.prod.svc.cluster.local: no such host"),
    ],
)
def test_a_routers_error_does_not_name_its_workers(status, message, caplog):
    with pytest.raises(BackendError) as caught:
        against(reply_with(status, b'{"error": {"message": "%b"}}' % message.encode()), context_length)
    assert "gpu-7" not in str(caught.value) and "gpu-7" in caplog.text


@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize("worker", ["http://gpu-7/generate", "gpu-7.internal:8000", "10.0.0.7:8000"])
def test_a_refusal_keeps_its_cause_and_loses_the_workers_address(status, worker, caplog):
    body = b'{"error": "At %b the maximum context length is 9, at 1:25"}' % worker.encode()
    with pytest.raises(BackendError, match=r"At \[address\] the maximum context length is 9, at 1:25$"):
        against(reply_with(status, body), context_length)
    assert worker in caplog.text


def test_a_refusal_of_our_own_question_is_not_the_clients_fault():
    with pytest.raises(BackendError, match="--engine-url"):
        against(reply_with(400, b"Client sent an HTTP request to an HTTPS server."), context_length)


def reply_with(status, body):
    return b"HTTP/1.1 %d Sorry\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


def requests_to(replies):
    """How many requests a health check sends, and its error. Each gets the next reply, and a short one a hang-up."""
    left = list(replies)

    async def answer(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError):
            reply = SIZED
            while reply == SIZED:
                await reader.readuntil(b"\r\n\r\n")
                writer.write(reply := left.pop(0))

    async def run():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with aclosing(adapters.open_engine("vllm", url)) as engine:
                try:
                    return await engine.check_health()
                except BackendError as error:
                    return error.status

    status = asyncio.run(run())
    return len(replies) - len(left), status


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([SIZED, b"", SIZED], (3, None)),
        ([SIZED, b"", b"", SIZED], (3, 502)),
        ([SIZED, SIZED[:10], SIZED], (2, 502)),
        ([b"", SIZED], (1, 502)),
    ],
    ids=["kept", "only-once", "not-once-answered", "not-on-a-new-one"],
)
def test_a_request_is_sent_again_if_its_kept_connection_was_closed(replies, expected):
    assert requests_to(replies) == expected


def test_a_key_cannot_add_a_header():
    with pytest.raises(InputError, match="line break"):
        adapters.open_engine("vllm", "http://127.0.0.1:1", api_key="a\r\nX-Admin: 1")


def test_tls_and_only_to_a_trusted_certificate(start, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    program = shutil.which("openssl") or lacking("openssl is not installed")
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=engine -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program, *options.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    engine = engines.Vllm()
    engine.script = encode("Hello there")
    with serving(engine.app, ssl_keyfile=key, ssl_certfile=certificate) as url:
        with start(url=url.replace("http", "https")) as server:
            assert server.post()[0] == 503
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with start(url=url.replace("http", "https")) as server:
            assert server.chat().choices[0].message.content == "Hello there"
