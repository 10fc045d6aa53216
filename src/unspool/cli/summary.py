"""What `unspool parse` has seen, for people and as JSON."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from unspool.cli.console import counted, visible
from unspool.message import Message

# A model can make up names without end, and memory must not grow with them.
_MOST_NAMES = 1000
_ROWS_SHOWN = 10
_OTHERS = "(others)"


# How often each thing was seen, by a path such as ("problems", kind, cause).
Counts = Counter[tuple[str, ...]]


def facts_of(messages: list[Message]) -> Iterator[tuple[str, ...]]:
    """The paths to count for a record's messages. One that could not be read has no messages."""
    yield ("records",) if messages else ("unreadable",)
    for message in messages:
        yield "finish_reasons", str(message.finish_reason)
        for call in message.tool_calls:
            yield "calls", call.name
        for problem in message.problems:
            yield "problems", problem.kind, problem.detail.partition(": ")[0]
        if not message.problems:
            yield ("clean",)


class Summary:
    """The counts of all batches."""

    def __init__(self) -> None:
        self.counts: Counts = Counter()
        self._names: Counter[str] = Counter()

    def add(self, counts: Counts) -> None:
        for path, count in counts.items():
            if path not in self.counts:
                self._names[path[0]] += 1
                if self._names[path[0]] > _MOST_NAMES:
                    path = (*path[:-1], _OTHERS)
            self.counts[path] += count

    def to_dict(self) -> dict[str, Any]:
        outputs, clean = sum(self._under("finish_reasons").values()), self.counts["clean",]
        problems = {
            kind: {"count": n, "causes": self._under("problems", kind)} for kind, n in self._under("problems").items()
        }
        return {
            "records": self.counts["records",],
            "unreadable": self.counts["unreadable",],
            "outputs": outputs,
            "clean": clean,
            "clean_share": clean / outputs if outputs else None,
            "finish_reasons": self._under("finish_reasons"),
            "problems": problems,
            "calls": self._under("calls"),
        }

    def headline(self) -> str:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self._under("problems").items())
        sentences = [f"Parsed {counted(self.counts['records',], 'record')}."]
        sentences.append(f"Problems: {kinds}." if kinds else "No problems.")
        if unreadable := self.counts["unreadable",]:
            sentences.append(f'Could not read {counted(unreadable, "record")}; see "error" in the output.')
        return " ".join(sentences)

    def details(self) -> Iterator[str]:
        facts = self.to_dict()
        if not facts["outputs"]:
            return
        yield f"Clean: {facts['clean']:,} of {counted(facts['outputs'], 'output')} ({facts['clean_share']:.1%})"
        tables = {f"Problems, {kind}": each["causes"] for kind, each in facts["problems"].items()}
        for title, table in {"Finish reasons": facts["finish_reasons"], **tables, "Calls": facts["calls"]}.items():
            rows = list(table.items())
            if rest := rows[_ROWS_SHOWN:]:
                rows[_ROWS_SHOWN:] = [(f"({len(rest):,} more)", sum(count for _, count in rest))]
            if rows:
                yield title
            yield from (f"{count:>9,}  {visible(name)}" for name, count in rows)

    def _under(self, *start: str) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for path, count in self.counts.items():
            if path[: len(start)] == start:
                totals[path[len(start)]] += count
        return dict(totals.most_common())
