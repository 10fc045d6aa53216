"""The whole path's cost per token, as a picture."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from parts import CHAT, PLAIN_CHAT, POSTPROCESSOR, VLLM, Results
from targets import digits

SERIES = {VLLM: ("#c2410c", "s"), PLAIN_CHAT: ("#94a3b8", "o"), POSTPROCESSOR: ("#38bdf8", "D"), CHAT: ("#1d4ed8", "o")}


def draw(results: Results, path: Path) -> None:
    """Dots and not bars, since a bar's length means nothing on a logarithmic axis."""
    cells = {(name, who): c for (part, name, step, who), c in results.items() if (part, step) == ("whole", 1)}
    names = list(dict.fromkeys(name for name, _ in cells))
    figure = Figure(figsize=(9, 1.6 + 0.36 * len(names)), layout="constrained")
    axes = figure.subplots()
    for who, (colour, marker) in SERIES.items():
        axes.plot([], [], marker, color=colour, label=str(who))
        for row, name in enumerate(names):
            if (cell := cells.get((name, who))) and not cell.wrong:
                micros = cell.seconds * 1e6
                axes.plot(micros, row, marker, color=colour, markerfacecolor="white" if cell.capped else colour)
                if who in (CHAT, VLLM):
                    offset, side = ((-8, 0), "right") if who.ours else ((8, 0), "left")
                    axes.annotate(
                        digits(micros), (micros, row), offset, textcoords="offset points", ha=side, va="center"
                    )
    axes.set(xscale="log", xlabel="CPU time per token, µs (logarithmic; hollow marks are capped runs)")
    axes.set_yticks(range(len(names)), names)
    axes.set_title("Token ids to OpenAI chat chunks, one token per step", loc="left", fontweight="bold")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.07)
    axes.grid(color="#e2e8f0")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(SERIES), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "unspool"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
