"""`unspool serve` as a process: its flags, its workers, SIGTERM, and replicas behind nginx."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from typer.main import get_command

from tests.support.chat_model import WEATHER, WEATHER_CALL, encode
from tests.support.needs import lacking, need
from tests.support.serving import fetch, free_port, metric, running, wait_for
from unspool.cli.app import app

need("unspool.server")

SERVE = [sys.executable, "-m", "unspool", "serve"]
HI = {"messages": [{"role": "user", "content": "Hi"}]}
HELLO, THERE = encode("Hello there")


@pytest.fixture
def engine(scripted):
    return scripted()[0]


@pytest.fixture
def serve(scripted, chat_folder):
    url = scripted()[1]

    @contextmanager
    def serve(*flags, **options):
        port = free_port()
        command = [*SERVE, chat_folder, "--engine", "vllm", "--engine-url", url, "--port", port, *flags]
        with running([*command, "--served-model-name", "tiny"], port, **options) as process:
            process.url = f"http://127.0.0.1:{port}"
            yield process

    return serve


def stream_from(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
    return iter(client.chat.completions.create(model="tiny", stream=True, **HI))


def is_listening(url):
    try:
        return fetch(f"{url}/health")
    except OSError:
        return False


@pytest.mark.slow
def test_sigterm_drains_and_then_cuts_with_an_error(serve, engine):
    go_on = threading.Event()
    with serve("--drain-timeout", 2) as process:
        assert {address.laddr.ip for address in need("psutil").Process(process.pid).net_connections()} == {"127.0.0.1"}
        engine.script = [HELLO, go_on, THERE]
        short = stream_from(process.url)
        engine.script = [HELLO, "hang"]
        endless = stream_from(process.url)
        process.terminate()
        wait_for(lambda: not is_listening(process.url))
        go_on.set()
        choices = [chunk.choices[0] for chunk in short]
        assert "".join(choice.delta.content or "" for choice in choices) == "Hello there"
        assert choices[-1].finish_reason == "stop"
        with pytest.raises(openai.APIError, match="shut down"):
            list(endless)
        assert process.wait(10) == 0


@pytest.mark.slow
def test_workers_share_the_settings_the_store_the_record_and_the_metrics(serve, engine, tmp_path):
    engine.script = encode(f"<think>Ask.</think>{WEATHER_CALL}")
    flags = ["--workers", 2, "--tool-call-parser", "hermes", "--reasoning-parser", "think", "--record", tmp_path / "r"]
    with serve(*flags, "--reasoning-field", "reasoning", env={**os.environ, "UNSPOOL_API_KEY": "sesame"}) as process:
        url = f"{process.url}/v1/chat/completions"
        assert fetch(url, HI)[0] == 401
        with ThreadPoolExecutor(8) as pool:
            key = {"Authorization": "Bearer sesame"}
            replies = list(pool.map(lambda _: fetch(url, {**HI, "tools": [WEATHER]}, key)[1], range(40)))
        assert all('"reasoning":"Ask."' in reply and '"name":"weather"' in reply for reply in replies)
        wait_for(lambda: metric(process.url, 'requests_total{endpoint="chat",status="200"}') == 40)
        assert len({json.loads(line)["request_id"] for line in (tmp_path / "r").read_text().splitlines()}) == 40

        def respond(previous=None):
            status, text = fetch(f"{process.url}/v1/responses", {"input": "Hi", "previous_response_id": previous}, key)
            assert status == 200
            return json.loads(text)["id"]

        # The worker that has a stream is killed, so what it stored can be found only through another.
        engine.script = [HELLO]
        with ThreadPoolExecutor(8) as pool:
            stored = list(pool.map(lambda _: respond(respond()), range(16)))
        engine.script = [HELLO, "hang"]
        with socket.create_connection(("127.0.0.1", int(process.url.rpartition(":")[2]))) as client:
            body = json.dumps(HI)
            head = f"POST /v1/chat/completions HTTP/1.1\r\nx-api-key: sesame\r\ncontent-length: {len(body)}"
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_for(lambda: metric(process.url, "active_requests") == 1)
            for worker in need("psutil").Process(process.pid).children():
                if any(each.raddr == client.getsockname() for each in worker.net_connections()):
                    worker.kill()
            wait_for(lambda: metric(process.url, "active_requests") == 0)
        engine.script = [HELLO]
        assert all(map(respond, stored))


@pytest.mark.slow
def test_the_environment_gives_every_flag_and_the_log_has_times(scripted, chat_folder, tmp_path):
    engine, engine_url = scripted()
    port, log = free_port(), tmp_path / "log"
    variables = {
        "MODEL": str(chat_folder),
        "PORT": "tcp://10.0.0.1:8000",  # as Kubernetes sets it
        "ENGINE": "vllm",
        "ENGINE_URL": engine_url,
        "SERVED_MODEL_NAME": "tiny other",
        "ALLOW_ORIGIN": "https://a.example,https://b.example",
        "SAMPLING": '{"temperature": 0.25}',
        "CHAT_TEMPLATE_KWARGS": '{"always_think": true}',
        "THINKING_BUDGET": "1",
        "REASONING_PARSER": "think",
        "LOG_LEVEL": "WARNING",
    }
    environment = os.environ | {f"UNSPOOL_{name}": value for name, value in variables.items()}
    with running(["sh", "-c", 'exec "$@" 2>"$0"', log, *SERVE, "--port", port], port, env=environment):
        url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Origin": "https://b.example"}
        engine.script = [HELLO, THERE]
        message = json.loads(fetch(url, HI | {"model": "other"}, headers)[1])["choices"][0]["message"]
        assert message["reasoning_content"].strip() == "Hello" and engine.bodies[0]["temperature"] == 0.25
        engine.status = 503
        fetch(url, HI, {"X-Request-Id": "down"})
    assert re.fullmatch(r"20[-\d]+T[:.\d]+Z WARNING request=down .* status=503 .*\n", log.read_text())


def test_every_flag_has_a_variable_and_is_in_the_manual(monkeypatch):
    monkeypatch.setenv("UNSPOOL_PORT", "8000")
    manual = (Path(__file__).parents[2] / "docs" / "server.md").read_text("utf-8")
    for parameter in get_command(app).commands["serve"].params:
        flag = parameter.opts[0]
        assert parameter.envvar == "UNSPOOL_" + flag.removeprefix("--").replace("-", "_").upper()
        assert re.search(f"`{flag}[` ]", manual, re.IGNORECASE)


@pytest.mark.slow
def test_the_documented_nginx_carries_on_when_a_replica_stops(serve, engine, tmp_path):
    if not shutil.which("nginx"):
        lacking("nginx is not on PATH")
    manual = (Path(__file__).parents[2] / "docs" / "server.md").read_text("utf-8")
    config = re.search(r"```nginx\n(.*?)```", manual, re.DOTALL)[1]
    port, go_on = free_port(), threading.Event()
    url = f"http://127.0.0.1:{port}"
    with serve() as first, serve() as second:
        for documented, actual in [(8001, first.url), (8002, second.url), (8000, url)]:
            config = config.replace(f"127.0.0.1:{documented};", f"{actual.removeprefix('http://')};")
            config = config.replace(f"127.0.0.1:{documented} ", f"{actual.removeprefix('http://')} ")
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        # As root, it would switch to a group that not every system has.
        main = "daemon off; master_process off; pid nginx.pid;" + ("user root;" if os.getuid() == 0 else "")
        (tmp_path / "nginx.conf").write_text(f"{main} events {{}} http {{ access_log off; {folders}\n{config}}}")
        with running(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"], port):
            engine.script = [HELLO, go_on, THERE]
            streams = [stream_from(url), stream_from(url)]
            assert [metric(replica.url, "active_requests") for replica in (first, second)] == [1, 1]
            first.terminate()
            wait_for(lambda: not is_listening(first.url))
            go_on.set()
            for stream in [*streams, *(stream_from(url) for _ in range(6))]:
                assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Hello there"
            assert first.wait(10) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        (["--engine", "vllm"], "--engine-url"),
        (["--engine-url", "http://127.0.0.1:1"], "--engine"),
        (["--engine", "sglang", "--engine-url", "localhost:1"], "http://"),
        (["--sampling", "{temperature: 1}"], "--sampling takes a JSON object"),
        (["--engine", "vllm", "--engine-url", "http://127.0.0.1:1", "--store-url", "redis://127.0.0.1:1"], "store-url"),
    ],
)
def test_a_wrong_flag_is_one_clear_error(chat_folder, flags, mention):
    result = subprocess.run([*SERVE, chat_folder, *flags], capture_output=True, text=True, timeout=60)
    assert result.returncode != 0 and mention in result.stderr and "Traceback" not in result.stderr
