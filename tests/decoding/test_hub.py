"""Hub loads, with the real client against a scripted hub on loopback. Its settings are read at import, so each
load runs in a process of its own."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.vocabularies import tokenizer_json

COMMIT, OLD_COMMIT = "a" * 40, "b" * 40
MODEL = {
    "tokenizer.json": json.dumps(tokenizer_json(["a"], None)).encode(),
    "tokenizer.model": b"never read",
    "chat_template.jinja": b"A",
    "additional_chat_templates/tool_use.jinja": b"B",
    "model.safetensors": b"weights",
}
REPOS = {
    "org/model": MODEL,
    "org/model@old": {"tokenizer.json": MODEL["tokenizer.json"], "chat_template.jinja": b"old"},
    "org/configured": MODEL | {"tokenizer_config.json": b"{}"},
    "org/gated": MODEL,
    "org/ranks": {"tiktoken.model": b"Yg== 0\n"},
    "org/gguf": {"m.gguf": b""},
}
PROGRAM = """
import sys, warnings
from unspool import load_vocabulary
from unspool.errors import LoadError
warnings.showwarning = lambda message, *_: print(message)
for name in sys.argv[1:]:
    try:
        vocabulary = load_vocabulary(*name.split("@"))
        print(vocabulary.decode([0]), dict(vocabulary.checkpoint.chat_templates))
    except LoadError as error:
        print(" ".join(str(error).split()))
"""
LOADED = "a {'default': 'A', 'tool_use': 'B'}"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.paths.append(path)
        parts = path.removeprefix("/api/models").strip("/").split("/", 4)
        repo = "/".join(parts[:2])
        if repo not in REPOS:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        revision = parts[3] if len(parts) > 3 else "main"
        if revision not in ("main", COMMIT, "old", OLD_COMMIT):
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        commit, held = (COMMIT, REPOS[repo]) if revision in ("main", COMMIT) else (OLD_COMMIT, REPOS[f"{repo}@old"])
        if "resolve" not in parts:
            files = [{"type": "file", "path": name, "size": len(data), "oid": sha(data)} for name, data in held.items()]
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in held]}
            return self.answer(200, json.dumps(files if "tree" in parts else info).encode(), {})
        if repo == "org/gated":
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if (data := held.get(parts[4].replace("%2F", "/"))) is None:
            return self.answer(404, b"{}", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        self.answer(200, data, {"X-Repo-Commit": commit, "ETag": f'"{sha(data)}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def sha(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(home, port, *names, **settings):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
    environment |= {"HF_HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", PROGRAM, *names]
    done = subprocess.run(command, env=environment | settings, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_only_small_files_are_fetched_and_then_the_cache_serves_offline(tmp_path, hub):
    assert load(tmp_path, hub.server_port, "org/model", "org/ranks") == [LOADED, "b {}"]
    assert not [path for path in hub.paths if path.endswith(("safetensors", "tokenizer.model"))]
    hub.paths.clear()
    model, ranks, other = load(tmp_path, hub.server_port, "org/model", "org/ranks", "org/other", HF_HUB_OFFLINE="1")
    assert (model, ranks, hub.paths) == (LOADED, "b {}", [])
    assert "offline mode is on" in other


def test_a_revision_is_pinned_online_and_offline(tmp_path, hub):
    names = ("org/model@old", "org/model", f"org/model@{OLD_COMMIT}", "org/model@unknown")
    for offline, refusal in (("0", "has no revision 'unknown'"), ("1", "at revision 'unknown' is neither")):
        *loaded, unknown = load(tmp_path, hub.server_port, *names, HF_HUB_OFFLINE=offline)
        assert loaded == ["a {'default': 'old'}", LOADED, "a {'default': 'old'}"]
        assert refusal in unknown


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("kept", [["tokenizer.json"], ["tokenizer.json", "tokenizer_config.json"]], ids="+".join)
def test_a_cache_with_only_the_tokenizer_is_a_warning_offline(tmp_path, hub, has_listing, kept):
    assert load(tmp_path, hub.server_port, "org/configured") == [LOADED]
    for path in list(tmp_path.glob("hub/*/snapshots/*/**/*.*")):
        if path.name not in kept:
            path.unlink()
    if not has_listing:
        for folder in tmp_path.glob("hub/*/trees"):
            shutil.rmtree(folder)
    warning, loaded = load(tmp_path, hub.server_port, "org/configured", HF_HUB_OFFLINE="1")
    assert "end tokens or chat template may be missing" in warning and loaded == "a {}"


def test_each_refusal_has_its_own_message(tmp_path, hub):
    gated, missing, gguf, invalid = load(tmp_path, hub.server_port, "org/gated", "org/missing", "org/gguf", "no such")
    assert "is gated. Ask for access" in gated
    assert "nor a repo on the Hub" in missing
    assert "has no tokenizer file" in gguf
    assert "nor a Hub id" in invalid


def test_a_hub_that_cannot_be_reached(tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        (message,) = load(tmp_path, closed.getsockname()[1], "org/model")
    assert "Check the connection" in message
