"""Writes formats.md from the catalog: `python docs/list_formats.py`. A test fails when the page is out of date."""

from pathlib import Path

from unspool.formats import catalog
from unspool.formats.writing import write_turn

INTRODUCTION = """# Built-in formats

These are the names that `get_format(calls=..., reasoning=...)`, `--tool-call-parser` and `--reasoning-parser` take.
You rarely need one, since [`load` finds a model's format](derivation.md). The aliases are vLLM's and SGLang's names.
Case and the characters `-_.` do not matter. For a format that is not here, see [adding a format](custom-formats.md).
In the examples, `\\n` is a line break.
"""


def table(entries, **turn):
    rows = ["| Name | Aliases | Models | Example |", "| --- | --- | --- | --- |"]
    for name, entry in entries.items():
        example = write_turn(entry.format, **turn).strip().replace("\n", "\\n").replace("|", "\\|")
        aliases = ", ".join(f"`{alias}`" for alias in entry.aliases)
        rows.append(f"| `{name}` | {aliases} | {entry.models} | `` {example} `` |")
    return "\n".join(rows)


def page():
    calls = table(catalog.CALLS, calls=[("tide", {"port": "Oban"})])
    reasoning = table(catalog.REASONING, reasoning="Six sevens.", content="42")
    return f"{INTRODUCTION}\n## Tool calls\n\n{calls}\n\n## Reasoning\n\n{reasoning}\n"


if __name__ == "__main__":
    Path(__file__).with_name("formats.md").write_text(page(), encoding="utf-8")
