"""Timing contenders in turn, each library in a process of its own."""

import gc
import logging
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

from trial import Trial, Workload


@dataclass(frozen=True)
class Effort:
    rounds: int
    cap: float  # seconds for one run of a peer
    budget: float  # seconds for one cell, after which it gets no further round
    largest: str


FULL = Effort(rounds=5, cap=1.5, budget=0.8, largest="1 MB")
QUICK = Effort(rounds=3, cap=0.4, budget=0.3, largest="100 KB")
# Short runs are repeated for this long in each round, since the first after a change of process finds cold caches.
BURST = 0.03
OUR_CAP = 20.0


@dataclass(frozen=True)
class Contender:
    """`function` in `contenders/module.py` runs a Trial, and returns a function that reads the answer."""

    name: str
    module: str
    function: str
    build: str = ""

    @property
    def ours(self) -> bool:
        return bool(self.build)

    def __str__(self) -> str:
        return f"{self.name} ({self.build})" if self.ours else self.name


@dataclass
class Cell:
    """CPU seconds per token. `capped` is the share of the tokens that a run got through, if it was cut short."""

    seconds: float = float("inf")
    capped: float = 0.0
    wrong: str = ""
    spent: float = 0.0


class Bench(ExitStack):
    def __init__(self, builds: dict[str, Path], effort: Effort, only: list[str]) -> None:
        super().__init__()
        self.builds = builds
        self.effort = effort
        self._only = only
        self._workers: dict[tuple[str, str], ProcessPoolExecutor] = {}

    def wants(self, name: str) -> bool:
        return all(re.search(pattern, name, re.IGNORECASE) for pattern in self._only)

    def compare(self, entries: list[tuple[Contender, Workload]], step: int) -> list[Cell]:
        """The best run of each entry. They take turns, so that a slow spell of the machine falls on all."""
        cells = [Cell() for _ in entries]
        for round in range(self.effort.rounds):
            for cell, (contender, workload) in zip(cells, entries, strict=True):
                # The first run stores its outputs for the check, so even a slow one gets a second.
                if cell.wrong or cell.capped or (round > 1 and cell.spent > self.effort.budget):
                    continue
                cap = OUR_CAP if contender.ours else self.effort.cap
                new = self._worker(contender).submit(_sample, contender, workload, step, cap, round == 0).result()
                cell.spent += new.spent
                if round == 0 or not new.capped:
                    cell.seconds, cell.capped, cell.wrong = min(cell.seconds, new.seconds), new.capped, new.wrong
        return cells

    def pair(self, entries: list[tuple[Contender, Workload]], step: int) -> list[Cell]:
        """One contender on a short and a long workload: the round with the median ratio between the two."""
        if len(entries) < 2:
            return self.compare(entries, step)
        (contender, short), (_, long) = entries
        return self._worker(contender).submit(_pair, contender, short, long, step, self.effort.rounds).result()

    def _worker(self, contender: Contender) -> ProcessPoolExecutor:
        key = contender.module, contender.build
        if key not in self._workers:
            arguments = (contender.module, self.builds.get(contender.build))
            self._workers[key] = self.enter_context(ProcessPoolExecutor(1, get_context("spawn"), _prepare, arguments))
        return self._workers[key]


def _prepare(module: str, build: Path | None) -> None:
    logging.disable()  # the servers complain of every GPU library that they miss
    if build:
        sys.path.insert(0, str(build))
        assert Path(import_module("unspool").__file__).is_relative_to(build)
    import_module(f"contenders.{module}")
    # As servers do, so that no collection walks through torch's modules.
    gc.freeze()


def _pair(contender: Contender, short: Workload, long: Workload, step: int, rounds: int) -> list[Cell]:
    """The best of many short runs would find a quiet moment that no long run fits into. So the short workload is
    averaged over as many tokens as the long one has, half before it and half after.
    """
    checks = [_sample(contender, workload, step, OUR_CAP, True) for workload in (short, long)]
    if any(cell.wrong or cell.capped for cell in checks):
        return checks

    def times(workload: Workload, count: int) -> list[float]:
        return [_sample(contender, workload, step, OUR_CAP, False, burst=0).seconds for _ in range(count)]

    half = max(1, len(long.ids) // len(short.ids) // 2)
    samples = []
    for _ in range(rounds):
        before, middle, after = times(short, half), times(long, 1), times(short, half)
        samples.append([Cell(fmean(before + after)), Cell(fmean(middle))])
    return sorted(samples, key=lambda cells: cells[1].seconds / cells[0].seconds)[rounds // 2]


def _sample(
    contender: Contender, workload: Workload, step: int, cap: float, checked: bool, burst: float = BURST
) -> Cell:
    run = getattr(import_module(f"contenders.{contender.module}"), contender.function)
    cell, deadline = Cell(), time.monotonic() + burst
    while not cell.spent or time.monotonic() < deadline:
        trial = Trial(workload, step, cap, checked)
        try:
            read = run(trial)
            if checked and not trial.capped:
                answer = read()
                if answer != (workload.text if isinstance(answer, str) else workload.answer):
                    return Cell(wrong="a different answer")
        except Exception as error:
            if not trial.capped:
                return Cell(wrong=f"{type(error).__name__}: {error}"[:200])
        finally:
            trial.cancel()
        cell.seconds = min(cell.seconds, trial.seconds / trial.tokens)
        cell.capped = trial.tokens / len(workload.ids) if trial.capped else 0.0
        cell.spent += trial.seconds
        checked = False
    return cell
