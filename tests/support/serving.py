"""Servers on loopback for tests: an ASGI app in a thread, or a program in a process."""

import json
import socket
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from email.message import Message
from typing import NamedTuple

from tests.support.needs import need


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=60):
    """The condition's first true value. A long wait asks less often, to leave the CPU to what it waits for."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "waited in vain"
        time.sleep(min(0.01 + waited / 20, 0.25))
    return result


@contextmanager
def serving(app, **options):
    """The app's URL. The options are uvicorn's."""
    uvicorn = need("uvicorn")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, **options))
    listener = socket.create_server(("127.0.0.1", 0))
    # Left to itself, the kernel would hide megabytes of a slow reader's backlog.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**15)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    wait_for(lambda: server.started)
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def running(command, port, health="/health", **options):
    """The process, once its route `health` on `port` answers 200."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log, **options)

        def is_up():
            if process.poll() is not None:
                log.seek(0)
                raise AssertionError(f"{command[0]} ended early:\n{log.read()}")
            try:
                return fetch(f"http://127.0.0.1:{port}{health}")[0] == 200
            except OSError:
                return False

        try:
            wait_for(is_up, 120)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


class Reply(NamedTuple):
    status: int
    text: str
    headers: Message


def exchange(url, body=None, headers=None, method=None):
    """The reply to a request. A body that is not bytes is sent as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, data, headers or {}, method=method), timeout=60) as response:
            return Reply(response.status, response.read().decode(), response.headers)
    except urllib.error.HTTPError as error:
        with error:
            return Reply(error.code, error.read().decode(), error.headers)


def fetch(url, body=None, headers=None):
    """The status and the text of the reply."""
    return exchange(url, body, headers)[:2]


def metric(url, name):
    """The value of one line of `/metrics`, such as `requests_total{status="200"}`."""
    values = dict(line.rsplit(" ", 1) for line in fetch(f"{url}/metrics")[1].splitlines() if line[0] != "#")
    return float(values.get(f"unspool_{name}", 0))
