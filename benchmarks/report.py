"""The results as Markdown."""

import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from cpuinfo import get_cpu_info
from footprint import Costs
from measuring import Cell
from parts import CHAT, POSTPROCESSOR, VLLM, Results, pairs
from targets import digits, verdicts

START, END = "<!-- results -->", "<!-- end of results -->"
TITLES = {"whole": "Ids to SSE frames", "decoding": "Decoding", "parsing": "Parsing"}
GROWTH_TITLES = {"readers": "Long arguments", "worst": "Worst cases"}
COSTS = {
    "open time": ("Opening a stream, µs", 1e-6),
    "json.loads time": ("`json.loads` of its request, µs", 1e-6),
    "idle bytes": ("An idle stream, KB", 1e3),
    "load time": ("Loading 128,000 tokens, ms", 1e-3),
    "load bytes": ("Memory kept, MB", 1e6),
    "load peak bytes": ("Peak memory, MB", 1e6),
    "import time": ("`import unspool`, ms", 1e-3),
    "first use time": ("Then the first use of `load` and `ChatStream`, which imports them, ms", 1e-3),
}


def markdown(results: Results, costs: Costs, seconds: float, in_full: bool) -> str:
    """The page leaves out the tables that its targets sum up, and most of those for 8 tokens."""
    judged = [[v.what, v.target, v.measured, "yes" if v.met else "**no**"] for v in verdicts(results, costs)]
    sections = {"Targets": _table(["What", "Target", "Measured", "Met"], judged, numeric=False)}
    for part, title in TITLES.items():
        for step, words in {1: "one token", 8: "8 tokens"}.items():
            if in_full or step == 1:
                sections[f"{title}, {words} per step (ns per token)"] = _comparison(results, part, step)
    for part, title in GROWTH_TITLES.items() if in_full else ():
        sections[f"{title} (`ChatStream`, compiled, ns per token)"] = _growth(results, part)
    sections["Footprint"] = _footprint(costs)
    wrong = [["{}: {}, {} per step".format(*key), str(key[3]), c.wrong] for key, c in results.items() if c.wrong]
    sections["Wrong answers"] = _table(["Where", "Who", "What it gave"], wrong, numeric=False)
    return "\n\n".join([_machine(seconds), *(f"### {title}\n\n{table}" for title, table in sections.items() if table)])


def rewrite(source: Path, target: Path, text: str) -> None:
    before, rest = source.read_text(encoding="utf-8").split(START)
    _, after = rest.split(END)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(
        f"{before}{START}\n\n![Cost per token](benchmarks.svg)\n\n{text}\n\n{END}{after}", encoding="utf-8"
    )


def _machine(seconds: float) -> str:
    peers = ", ".join(f"{n} {version(n)}" for n in ("vllm", "sglang", "transformers", "tokenizers", "splintr-rs"))
    return (
        f"{get_cpu_info().get('brand_raw', platform.machine())}, {os.cpu_count()} cores, {platform.system()}, "
        f"Python {platform.python_version()}; {peers}. "
        f"The run took {seconds:.0f} s and ended at a load average of {os.getloadavg()[0]:.1f}."
    )


def _comparison(results: Results, part: str, step: int) -> str:
    cells = {(name, who): cell for (p, name, s, who), cell in results.items() if (p, s) == (part, step)}
    names, contenders = dict.fromkeys(name for name, _ in cells), dict.fromkeys(who for _, who in cells)
    compared = [ours for ours in (CHAT, POSTPROCESSOR) if ours in contenders and VLLM in contenders]
    rows = [
        [name]
        + [_cell(cells.get((name, who))) for who in contenders]
        + [_ratio(cells.get((name, VLLM)), cells.get((name, ours))) for ours in compared]
        for name in names
    ]
    return _table(["Workload", *map(str, contenders), *(f"vLLM's ÷ {ours.name}" for ours in compared)], rows)


def _growth(results: Results, part: str) -> str:
    sizes = dict.fromkeys(name.rpartition(": ")[2] for owner, name, _, _ in results if owner == part)
    rows = [
        [name, _cell(short), _cell(long), _ratio(long, short)] for name, (short, long) in pairs(results, part).items()
    ]
    return _table(["Case", *sizes, "Growth"], rows)


def _footprint(costs: Costs) -> str:
    columns = ("compiled", "plain", "tokenizers")
    rows = [
        [label, *(digits(costs[name, who] / unit) if (name, who) in costs else "" for who in columns)]
        for name, (label, unit) in COSTS.items()
    ]
    return _table(["What", "unspool (compiled)", "unspool (plain)", "tokenizers"], [r for r in rows if any(r[1:])])


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return ""
    if cell.wrong:
        return "**wrong**"
    share = f"{cell.capped:.0%}" if cell.capped >= 0.01 else "under 1%"
    return f"{cell.seconds * 1e9:,.0f}" + (f" (capped at {share})" if cell.capped else "")


def _ratio(above: Cell | None, below: Cell | None) -> str:
    if not above or not below or above.wrong or below.wrong or below.capped:
        return ""
    return digits(above.seconds / below.seconds) + ("× (capped)" if above.capped else "×")


def _table(head: list[str], rows: list[list[str]], numeric: bool = True) -> str:
    rule = ["---", *["---:" if numeric else "---"] * (len(head) - 1)]
    return "\n".join(map(_row, [head, rule, *rows])) if rows else ""


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"
