"""One run, inside the network namespace."""

import gc
import os
import platform
import resource
import tempfile
import time
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

import environment
import uvloop
from cpuinfo import get_cpu_info

from frontends import capacity, costs, stalls, tables
from frontends.contenders import CONTENDERS, Bench, Contender

START, END = "<!-- server results -->", "<!-- end of server results -->"


def run(options: Namespace) -> str | None:
    """Why the run failed, if it did."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="frontends-") as folder:
        bench = Bench(options.model, options.compiled, Path(folder), options.attach)
        gc.freeze()
        try:
            sections = uvloop.run(_measure(bench, options))
        except ChildProcessError as error:
            return str(error)
    text = "\n\n".join(filter(None, [_machine(options.compiled, time.monotonic() - started), *sections]))
    print(text)
    if wrong := {who.name: dict(tally.wrong) for who, tally in bench.tallies.items() if who.ours and tally.wrong}:
        return f"unspool gave wrong replies: {wrong}"
    if options.docs:
        before, rest = (environment.ROOT / "docs/benchmarks.md").read_text(encoding="utf-8").split(START)
        options.docs.mkdir(parents=True, exist_ok=True)
        page = f"{before}{START}\n\n{text}\n\n{END}{rest.split(END)[1]}"
        (options.docs / "benchmarks.md").write_text(page, encoding="utf-8")
    return None


async def _measure(bench: Bench, options: Namespace) -> list[str]:
    contenders, found = [CONTENDERS[name] for name in options.contenders], costs.Costs()
    if rows := [row for row in options.rows if row in costs.LOADS]:
        await costs.cpu(bench, found, rows, contenders, options.rounds or (2 if options.quick else 11))
    if "open" in options.rows:
        await costs.open_streams(bench, found, contenders, 300 if options.quick else 900)
    if "start" in options.rows:
        await costs.start_up(bench, found, contenders, 1 if options.quick else 7)
    sections = [tables.comparison(found, bench.tallies), tables.targets(found)]

    def ours(row: str) -> list[Contender]:
        return [who for who in contenders if who.ours and row in options.rows]

    streams, requests = (1_000, 2_000) if options.quick else (10_000, 20_000)
    held = {who: await capacity.streams(bench, who, streams) for who in ours("streams")}
    sizes = {who: await capacity.flat(bench, who, requests) for who in ours("flat")}
    delays = {who: await stalls.measure(bench, who, options.stalls) for who in ours("stalls")}
    return [*sections, tables.capacity(held, sizes, requests), tables.stalls(delays)]


def _machine(build: Path, seconds: float) -> str:
    peers = ", ".join(f"{name} {version(name)}" for name in ("vllm", "smg", "ai-dynamo"))
    return (
        f"{get_cpu_info().get('brand_raw', platform.machine())}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}; unspool {'compiled' if environment.is_compiled(build) else 'plain'}, "
        f"{peers}. The run took {seconds:.0f} s and ended at a load average of {os.getloadavg()[0]:.1f}."
    )
