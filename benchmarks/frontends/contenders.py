"""How each frontend is started in front of its engine, and what can be read off its process."""

import asyncio
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import aiohttp
import psutil
from msgspec import json

from frontends.client import CHAT, Client, Tally
from frontends.engines.batch import NAME, STEP_TIMES
from frontends.workloads import Workloads

STEP = 0.01
_START_SECONDS = 90


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    engine: str
    command: str

    @property
    def ours(self) -> bool:
        return self.command.startswith(_UNSPOOL)


_UNSPOOL = "{python} -m unspool serve {model} --served-model-name {name} --port {port}"
HTTP = Contender("http", "`--engine vllm`", "http", _UNSPOOL + " --engine vllm --engine-url http://127.0.0.1:{engine}")
CORE = Contender(
    "core", "`--engine vllm-core`", "core", _UNSPOOL + " --engine vllm-core --engine-url tcp://127.0.0.1:{engine}"
)
VLLM_RS = Contender(
    "vllm-rs",
    "vllm-rs",
    "core",
    "{vllm_rs} serve {model} --served-model-name {name} --host 127.0.0.1 --port {port} --data-parallel-size-local 0"
    " --data-parallel-rpc-port {engine} --tool-call-parser hermes --reasoning-parser none",
)
SMG = Contender(
    "smg",
    "smg",
    "smg",
    "{bin}/smg launch --model-path {model} --host 127.0.0.1 --port {port} --worker-urls grpc://127.0.0.1:{engine}"
    " --prometheus-host 127.0.0.1 --prometheus-port {spare} --tool-call-parser qwen --policy round_robin"
    " --log-level warn --tokenizer-cache-enable-l1",
)
DYNAMO = Contender("dynamo", "Dynamo", "dynamo", "{python} -m dynamo.frontend --http-host 127.0.0.1 --http-port {port}")
CONTENDERS = {each.name: each for each in (HTTP, CORE, VLLM_RS, SMG, DYNAMO)}

_VARIABLES = {
    "PATH": os.defpath,
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_EVENT_PLANE": "zmq",
    "DYN_TCP_RPC_HOST": "127.0.0.1",
    "DYN_TCP_RESPONSE_STREAM_HOST": "lo",
    "DYN_TOKENIZER": "fastokens",
    "DYN_TOKENIZER_CACHE": "1",
}


@dataclass(frozen=True)
class Frontend:
    """A contender that is running."""

    port: int
    home: Path
    process: subprocess.Popen
    engine: subprocess.Popen
    tally: Tally

    def client(self) -> Client:
        return Client(f"http://127.0.0.1:{self.port}", self.tally)

    def cpu_seconds(self) -> float:
        """Of all its threads, from the clock that `clock_getcpuclockid` would name. /proc counts only in 10 ms."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def resident_bytes(self, peak: bool = False) -> int:
        """With its workers, if it has any."""
        pids = [self.process.pid, *(child.pid for child in psutil.Process(self.process.pid).children())]
        status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return 1024 * sum(map(int, re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)))

    def forget_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def step_times(self) -> list[float]:
        """When the engine gave each token of the last reply that was timed."""
        return [float(line) for line in (self.home / STEP_TIMES).read_text().splitlines()]

    def release(self) -> None:
        """Lets the engine go on with the replies that it holds."""
        self.engine.send_signal(signal.SIGUSR1)


class Bench:
    def __init__(self, model: Path, build: Path, folder: Path, attach: str | None) -> None:
        self.workloads = Workloads(model)
        self.tallies: dict[Contender, Tally] = defaultdict(Tally)
        self.folder = folder
        self._model, self._build, self._attach = model, build, attach
        self._ports = itertools.count(8000)  # all are free in our own network namespace
        self._scripts = folder / "scripts.json"
        self._scripts.write_bytes(json.encode(self.workloads.scripts))

    @asynccontextmanager
    async def start(self, who: Contender, flags: Sequence[str] = (), step: float = STEP) -> AsyncIterator[Frontend]:
        """Fresh processes with an empty home, once they have answered a request."""
        ports = {key: next(self._ports) for key in ("port", "engine", "spare")}
        home = self.folder / str(ports["port"])
        home.mkdir()
        variables = _VARIABLES | {"HOME": home, "TMPDIR": home, "DYN_FILE_KV": home / "discovery"}
        variables["PYTHONPATH"] = f"{self._build}:{Path(__file__).parent.parent}"
        values = {"python": sys.executable, "bin": Path(sys.executable).parent, "model": self._model, "name": NAME}
        values |= ports | {"vllm_rs": distribution("vllm").locate_file("vllm/vllm-rs")}
        command = [*(word.format(**values) for word in who.command.split()), *flags]
        scripted = [sys.executable, "-m", "frontends.engines", who.engine, ports["engine"], step]
        with ExitStack() as stack:
            log = stack.enter_context((home / "log").open("a+"))
            settings = {"env": variables, "cwd": home, "stdout": log, "stderr": log}
            engine = stack.enter_context(_running([*scripted, self._scripts, self._model], **settings))
            while "Ready\n" not in (home / "log").read_text() and engine.poll() is None:
                await asyncio.sleep(0.05)
            process = stack.enter_context(_running(command, **settings))
            frontend = Frontend(ports["port"], home, process, engine, self.tallies[who])
            if not await self._comes_up(frontend):
                raise ChildProcessError(f"{who.name} did not start:\n{(home / 'log').read_text()[-3000:]}")
            print(f"{who.name} has pid {process.pid}, and logs to {home / 'log'}", file=sys.stderr)
            if self._attach and who.ours:
                profiler = shlex.split(self._attach.format(pid=process.pid, name=who.name))
                stack.enter_context(_running(profiler, signal.SIGINT, stdout=sys.stderr))
            yield frontend

    async def _comes_up(self, frontend: Frontend) -> bool:
        body, deadline = self.workloads.chat(self.workloads.words).body, time.monotonic() + _START_SECONDS
        async with frontend.client() as client:
            while time.monotonic() < deadline and frontend.process.poll() is None and frontend.engine.poll() is None:
                with suppress(aiohttp.ClientError):
                    async with client.session.post(CHAT, data=body) as response:
                        if response.ok and b"[DONE]" in await response.read():
                            return True
                await asyncio.sleep(0.1)
        return False


@contextmanager
def _running(command: list[object], end: int = signal.SIGKILL, **settings: object) -> Iterator[subprocess.Popen]:
    """A process that ends with the block, workers and all, or with this program if that is killed."""
    command = ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
    with subprocess.Popen(command, process_group=0, **settings) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, end)
