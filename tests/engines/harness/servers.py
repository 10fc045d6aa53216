"""The tests' side of the harness: an engine's server in its own environment, and `unspool serve` in front of it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import openai
import psutil

from tests.engines.harness.script import VARIABLE, Stage
from tests.support.gguf_models import MINILM
from tests.support.hub import hub_folder
from tests.support.needs import lacking
from tests.support.serving import fetch, free_port, running, wait_for
from tests.support.vocabularies import GRANITE

ROOT = Path(__file__).parents[3]
PYTHON = ROOT / ".venv-engines/bin/python"
CHAT_MODEL, EMBEDDING_MODEL = GRANITE, MINILM


def model_folder(name=CHAT_MODEL):
    """A model's files without its weights."""
    return name if isinstance(name, Path) else hub_folder(name, "*.json", "*.jinja")


@dataclass
class Engine:
    name: str
    url: str
    model: Path
    stage: Stage
    group: int


class Launcher(ExitStack):
    """Starts engines. `folder` takes their files, and is their home."""

    def __init__(self, folder):
        super().__init__()
        if not PYTHON.exists():
            lacking("vLLM and SGLang are not installed; .ci/engines does that")
        if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
            lacking("vLLM and SGLang run only where there is no network but loopback; .ci/engines sees to that")
        self._folder = folder
        self._forkservers = {}

    @contextmanager
    def start(self, kind, *flags, model=CHAT_MODEL, port=None, site=None, release=None, sampling=None):
        """`kind` is "vllm", "vllm-rs" for its Rust frontend, "vllm-core" for none, or "sglang".

        `site` is a folder of packages that are installed beside this one server. `release` is an older one of
        vLLM's, and `sampling` the defaults to put in the model's generation_config.json.
        """
        name, port, scheme = kind.removesuffix("-rs"), port or free_port(), "http"
        if kind == "vllm-core":
            scheme = "tcp"
            flags += ("--headless", "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", port)
        stage = Stage(tempfile.mkdtemp(prefix=f"{kind}-", dir=self._folder))
        stage.set([])
        # vLLM refuses some of the links of which the hub's cache is made.
        folder = shutil.copytree(
            model_folder(model), stage.folder / "model", ignore=shutil.ignore_patterns("*.safetensors")
        )
        if sampling:
            config = folder / "generation_config.json"
            config.write_text(json.dumps(json.loads(config.read_text()) | sampling))
        log = stage.folder / "log"
        log.touch()
        arguments = [str(each) for each in [folder, "--port", port, "--served-model-name", "base", *flags]]
        environment = {VARIABLE: str(stage.folder), "VLLM_USE_RUST_FRONTEND": str(int(kind != name))}
        if site:
            environment["PYTHONPATH"] = str(site)
        package = name.removesuffix("-core")
        forkserver = self._forkserver(package, release)
        print(json.dumps([arguments, environment, str(log)]), file=forkserver.stdin, flush=True)
        group = forkserver.stdout.readline()
        assert group, (self._folder / f"{package}.log").read_text()[-5000:]
        engine = Engine(name, f"{scheme}://127.0.0.1:{port}", folder, stage, int(group))

        def is_up():
            assert Path(f"/proc/{engine.group}").exists(), log.read_text()[-5000:]
            with suppress(OSError):
                return fetch(f"{engine.url}/health")[0] == 200

        try:
            if "--headless" not in flags:
                wait_for(is_up, 300)
            yield engine
        finally:
            with suppress(ProcessLookupError):
                os.killpg(engine.group, signal.SIGKILL)

    @contextmanager
    def route(self, router, policy, workers):
        """A router in front of `workers`, as an engine. `router` is "smg", "sglang_router" or "vllm_router"."""
        port = free_port()
        command = [PYTHON, "-m", f"{router}.launch_router", "--host", "127.0.0.1", "--port", port, "--policy", policy]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--worker-urls", *(worker.url for worker in workers)]
        with running(command, port, env=self._environment()) as process:
            url = f"http://127.0.0.1:{port}"
            if router != "vllm_router":  # these answer before they have met their workers
                wait_for(lambda: _healthy_workers(url) == len(workers))
            yield replace(workers[0], url=url, group=process.pid)

    def _environment(self):
        environment = {"PATH": os.defpath, "HOME": str(self._folder), "OMP_NUM_THREADS": "1"}
        return environment | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}

    def _forkserver(self, name, release):
        if (name, release) not in self._forkservers:
            command = [PYTHON, "-m", "tests.engines.harness.forkserver", f"tests.engines.harness.{name}_engine"]
            environment = self._environment()
            if release:
                environment["PYTHONPATH"] = str(ROOT / f".venv-engines/{name}-{release}")
                assert Path(environment["PYTHONPATH"]).exists(), f"{name} {release} is not installed"
            log = self.enter_context((self._folder / f"{name}.log").open("a"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes)
            self._forkservers[name, release] = self.enter_context(process)
        return self._forkservers[name, release]


def _healthy_workers(url):
    return sum(worker["is_healthy"] for worker in json.loads(fetch(f"{url}/workers")[1])["workers"])


@dataclass
class Server:
    """`unspool serve`, and the engine behind it."""

    url: str
    engine: Engine
    client: openai.OpenAI

    def chat(self, content="Hi", **fields):
        return self.client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}], **fields)

    def post(self, route="chat/completions", **fields):
        if route == "chat/completions":
            fields.setdefault("messages", [{"role": "user", "content": "Hi"}])
        status, text = fetch(f"{self.url}/v1/{route}", fields)
        return status, json.loads(text) if text.startswith("{") else text


@contextmanager
def in_front_of(engine, *flags):
    """Once the engine is ready."""
    port = free_port()
    command = [sys.executable, "-m", "unspool", "serve", engine.model, "--port", port, "--served-model-name", "m"]
    url = f"http://127.0.0.1:{port}"
    with (
        running([*command, "--engine", engine.name, "--engine-url", engine.url, *flags], port),
        openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client,
    ):
        yield Server(url, engine, client)
