"""A Dynamo fleet on loopback, with discovery through a folder: its workers, and `unspool serve` in front of them."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import openai

from tests.support.chat_model import END_ID, encode
from tests.support.serving import fetch, free_port, wait_for

ENDPOINT = "dyn://dynamo.backend.generate"
KEY = "sesame"


class Fleet(ExitStack):
    """Closing it kills the processes that it started. Their logs stay in `folder`."""

    def __init__(self, folder, model):
        super().__init__()
        self.folder, self.model = folder, model
        self.variables = {
            "HOME": str(folder),
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(folder / "discovery"),
            "DYN_TCP_RPC_HOST": "127.0.0.1",
            "DYN_TCP_RESPONSE_STREAM_HOST": "127.0.0.1",
            "DYN_EVENT_PLANE_HOST": "127.0.0.1",
            "DYN_LOG": "warn",
            "RUST_BACKTRACE": "0",
        }
        self.say("Hello there")

    def say(self, text, fault=None, at=0, delay=0):
        """Sets the script of every scripted worker, and forgets their events."""
        script = {"ids": [*encode(text), END_ID], "fault": fault, "at": at, "delay": delay}
        (self.folder / "script.json").write_text(json.dumps(script))
        (self.folder / "events.jsonl").write_text("")

    def events(self, kind):
        lines = (self.folder / "events.jsonl").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def last_request(self):
        return self.events("request")[-1]["request"]

    def add_scripted(self, name="tiny", endpoint=ENDPOINT, kind="vllm"):
        return self._start(Path(__file__).with_name("worker.py"), self.folder, self.model, name, endpoint, kind)

    def add_mocker(self, *flags, **variables):
        model = ["--model-path", self.model, "--model-name", "tiny", "--block-size", 16, "--max-model-len", 1024]
        return self._start("-m", "dynamo.mocker", *model, *flags, **variables)

    def add_replica(self, *flags, model="tiny", **variables):
        port = free_port()
        engine = ["--engine", "dynamo", "--engine-url", ENDPOINT, *(["--engine-model", model] if model else [])]
        server = ["--served-model-name", "tiny", "--port", port, "--api-key", KEY]
        return Replica(self._start("-m", "unspool", "serve", self.model, *engine, *server, *flags, **variables), port)

    def wait_for_workers(self, count):
        """Until so many have registered their endpoint, which they do last."""
        wait_for(lambda: len(list(self.folder.glob("discovery/v1/instances/*%2Fgenerate%2F*"))) == count)

    def _start(self, *arguments, **variables):
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | self.variables | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_kill, process)
        return process


def _kill(process):
    if process.poll() is None:
        os.killpg(process.pid, 9)
    process.wait()


class Replica:
    def __init__(self, process, port):
        self.process, self.port, self.url = process, port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=60)

    def health(self):
        assert self.process.poll() is None, "unspool ended early"
        try:
            return fetch(f"{self.url}/health")[0]
        except OSError:
            return None

    def ready(self):
        wait_for(lambda: self.health() == 200)
        return self

    def chat(self, content="Hi", **fields):
        return self.client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": content}], **fields
        )

    def post(self, route="chat/completions", **fields):
        """The status, and the error if there is one."""
        if route == "chat/completions":
            fields.setdefault("messages", [{"role": "user", "content": "Hi"}])
        status, text = fetch(f"{self.url}/v1/{route}", fields, {"Authorization": f"Bearer {KEY}"})
        return status, json.loads(text).get("error")


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
