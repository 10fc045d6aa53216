"""The results as Markdown, with each target judged from them."""

from statistics import median

from frontends.capacity import Streams
from frontends.client import Tally
from frontends.contenders import CORE, DYNAMO, HTTP, SMG, VLLM_RS, Contender
from frontends.costs import AGENTS, CHATTERS, Costs
from frontends.stalls import Stall

ROWS = {
    "agent": (f"An agent's request, {AGENTS} at once", "ms", 1e-3),
    "prompt": ("Its prompt alone", "ms", 1e-3),
    "first": ("The same, first in its conversation", "ms", 1e-3),
    "chat": (f"A token of chat, {CHATTERS} streams", "µs", 1e-6),
    "reads": ("Tokens that a client got in one read of that chat", "", 1),
    "tiny": ("A tiny request", "ms", 1e-3),
    "open": ("An open agent stream", "KB", 1e3),
    "start": ("Start-up", "s", 1),
    "resident": ("Resident after it", "MB", 1e6),
}
# The most CPU time, as a multiple of vllm-rs's.
MULTIPLES = {
    "agent": {HTTP: 0.9, CORE: 0.75},
    "prompt": {HTTP: 1, CORE: 0.9},
    "first": {HTTP: 1.3, CORE: 1.2},
    "chat": {HTTP: 1, CORE: 0.7},
    "tiny": {HTTP: 1.6, CORE: 1.4},
    "start": {HTTP: 2, CORE: 2},
}
AHEAD_IN = ("agent", "chat")
STREAM_KB, GROWTH_MB, DELAY_MS = 250, 2, 100


def comparison(costs: Costs, tallies: dict[Contender, Tally]) -> str:
    contenders = list(next(iter(costs.samples.values()), []))
    rows = []
    for row, (title, unit, scale) in ROWS.items():
        if samples := costs.samples.get(row):
            size = " ({:,.0f} tokens in, {:,.0f} out)".format(*costs.sizes[row]) if row in costs.sizes else ""
            figures = [_digits(median(samples[who]) / scale) for who in contenders]
            rows.append([title + size + (unit and f", {unit}"), *figures])
    if rows:
        rows.append(["Wrong replies", *(_wrong(tallies[who]) for who in contenders)])
    return table(["", *(who.title for who in contenders)], rows)


def targets(costs: Costs) -> str:
    rows = []
    ours = [who for who in next(iter(costs.samples.values()), []) if who.ours]
    for row in MULTIPLES:
        samples = costs.samples.get(row, {})
        if VLLM_RS in samples:
            cells = [_ratio(samples[who], samples[VLLM_RS], MULTIPLES[row][who]) for who in ours]
            rows.append([f"{ROWS[row][0]}, against vllm-rs", *cells])
        for peer in (SMG, DYNAMO):
            if row in AHEAD_IN and peer in samples:
                cells = [_ratio(samples[who], samples[peer], 1 if who is CORE else None) for who in ours]
                rows.append([f"{ROWS[row][0]}, against {peer.title}", *cells])
    if samples := costs.samples.get("open"):
        sizes = [median(samples[who]) / 1e3 for who in ours]
        rows.append([f"{ROWS['open'][0]}, at most {STREAM_KB} KB", *(verdict(size <= STREAM_KB) for size in sizes)])
    return table(["", *(who.title for who in ours)], rows if ours else [], "---")


def capacity(streams: dict[Contender, Streams], sizes: dict[Contender, list[int]], requests: int) -> str:
    rows = []
    if results := list(streams.values()):
        cells = [
            f"{each.open:,} open, {each.intact:,} intact: {verdict(each.open == each.intact == each.asked)}"
            for each in results
        ]
        rows.append([f"{results[0].asked:,} streams at once", *cells])
        rows.append(["Their flags", *(f"`{' '.join(each.flags)}`" for each in results)])
        rows.append(["Resident with all open, MB", *(_digits(each.resident_bytes / 1e6) for each in results)])
    if sizes:
        spans = [(each[1] / 1e6, each[-1] / 1e6) for each in sizes.values()]
        cells = [f"{first:.1f}, {last:.1f}: {verdict(last - first < GROWTH_MB)}" for first, last in spans]
        rows.append([f"MB after {requests // 5:,} and {requests:,} requests, within {GROWTH_MB}", *cells])
    return table(["", *(who.title for who in streams or sizes)], rows, "---")


def stalls(found: dict[Contender, list[Stall]]) -> str:
    """A row for each kind of request, with the worst of its routes."""
    rows, every = [], next(iter(found.values()), [])
    for name in dict.fromkeys(stall.name for stall in every):
        routes = [stall.route.removesuffix("/completions").split("/")[-1] for stall in every if stall.name == name]
        row = [name, "all six" if len(routes) == 6 else ", ".join(filter(None, routes))]
        for group in ([stall for stall in each if stall.name == name] for each in found.values()):
            delay = max(stall.delay for stall in group) * 1e3
            cpu, peak = max(stall.cpu_seconds for stall in group), max(stall.peak_bytes for stall in group)
            row.append(", ".join(dict.fromkeys(stall.status for stall in group)))
            row.append(f"{delay:,.0f}: {verdict(delay <= DELAY_MS)}" if any(routes) else f"{delay:,.0f}")
            row.append(f"{cpu:.2f}; {peak / 1e6:,.0f}")
        rows.append(row)
    columns = [[f"Status, {who.title}", f"Delay, at most {DELAY_MS} ms", "CPU, s; MB"] for who in found]
    return table(["Heavy request", "Routes", *(title for titles in columns for title in titles)], rows, "---")


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def table(head: list[str], rows: list[list[str]], rule: str = "---:") -> str:
    lines = [head, ["---", *[rule] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _ratio(ours: list[float], theirs: list[float], most: float | None) -> str:
    """Ratios are taken within a round."""
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    text = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{text}; at most {most}×: {verdict(median(ratios) <= most)}" if most else text


def _wrong(tally: Tally) -> str:
    kinds = ", ".join(kind for kind, _ in tally.wrong.most_common())
    return f"{tally.wrong.total():,} of {tally.replies:,}" + (kinds and f" ({kinds})")


def _digits(figure: float) -> str:
    return f"{figure:,.0f}" if abs(figure) >= 100 else f"{figure:#.3g}"
