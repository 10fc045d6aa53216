"""What the compiled build is to reach at one token per call, and whether it did. The worst case decides."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

from footprint import Costs
from measuring import Cell, Contender
from parts import CHAT, DECODER, DECODING_ALONE, POSTPROCESSOR, SPLINTR, VLLM, Results, pairs

COMPARISONS = {"at least": operator.ge, "over": operator.gt, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Verdict:
    what: str
    target: str
    measured: str
    met: bool


def verdicts(results: Results, costs: Costs) -> Iterator[Verdict]:
    """One for each target that was measured."""

    def speedups(part: str, ours: Contender, peer: Contender, only: str = "") -> dict[str, float | None]:
        names = [name for p, name, step, who in results if (p, step, who) == (part, 1, peer) and only in name]
        cells = {name: (results.get((part, name, 1, ours)), results[part, name, 1, peer]) for name in names}
        # A peer's wrong answer sets no mark.
        return {name: _ratio(theirs, our, our) for name, (our, theirs) in cells.items() if our and not theirs.wrong}

    def growth(part: str) -> dict[str, float | None]:
        return {name: _ratio(long, short, long) for name, (short, long) in pairs(results, part).items()}

    def cost(name: str, unit: float | tuple[str, str]) -> dict[str, float | None]:
        ours, scale = costs.get((name, "compiled")), costs.get(unit) if isinstance(unit, tuple) else unit
        return {"": ours / scale} if ours is not None and scale else {}

    decode, feed, load = "`decoder.step`, speed against splintr", "`ChatStream.feed`, speed against", "Loading 128,000"
    for what, figures, comparison, mark, unit in [
        (f"{decode}, English", speedups("decoding", DECODER, SPLINTR, "English"), "at least", 5, "×"),
        (f"{decode}, CJK with emoji", speedups("decoding", DECODER, SPLINTR, "CJK"), "at least", 2, "×"),
        (f"{feed} vLLM's Python path", speedups("whole", CHAT, VLLM), "at least", 100, "×"),
        ("`Postprocessor`, the same", speedups("whole", POSTPROCESSOR, VLLM), "at least", 40, "×"),
        (f"{feed} `DecodeStream.step` alone", speedups("whole", CHAT, DECODING_ALONE), "over", 1, "×"),
        ("Cost per token, long argument against short, in every reader", growth("readers"), "at most", 1.5, "×"),
        ("The same for the worst cases", growth("worst"), "at most", 1.5, "×"),
        (
            "Opening a stream with 50 tools and a 32,000-token prompt, against `json.loads` of the request",
            cost("open time", ("json.loads time", "compiled")),
            *("at most", 0.1, "×"),
        ),
        (f"{load} tokens, time against tokenizers", cost("load time", ("load time", "tokenizers")), "at most", 1, "×"),
        ("The same, memory kept", cost("load bytes", ("load bytes", "tokenizers")), "at most", 1, "×"),
        ("The same, peak memory", cost("load peak bytes", ("load peak bytes", "tokenizers")), "at most", 1, "×"),
        ("An idle stream", cost("idle bytes", 1e3), "under", 4, " KB"),
        ("`import unspool`", cost("import time", 1e-3), "under", 50, " ms"),
    ]:
        if figures:
            yield Verdict(what, f"{comparison} {mark}{unit}", *_judge(figures, comparison, mark, unit))


def digits(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _ratio(above: Cell, below: Cell, ours: Cell) -> float | None:
    return None if above.wrong or below.wrong or ours.capped else above.seconds / below.seconds


def _judge(figures: dict[str, float | None], comparison: str, mark: float, unit: str) -> tuple[str, bool]:
    known = {name: figure for name, figure in figures.items() if figure is not None}
    if failed := [name for name in figures if name not in known]:
        return f"wrong or capped: {'; '.join(failed)}", False
    worst, *others = sorted(known, key=known.__getitem__, reverse=comparison in ("at most", "under"))
    missed = sum(not COMPARISONS[comparison](figure, mark) for figure in known.values())
    text = digits(known[worst]) + unit
    if others:
        text += f" at worst ({worst}), {digits(known[others[-1]])}{unit} at best"
        text += f"; {missed} of {len(known)} miss" if missed else ""
    return text, not missed
