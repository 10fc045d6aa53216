"""Redraws trace.svg from what `unspool trace` prints for three of the example rollouts."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

DOCS = Path(__file__).parent
WIDTH = 128
COLOURS = [
    (72, 79, 88),
    (255, 123, 114),
    (86, 211, 100),
    (227, 179, 65),
    (88, 166, 255),
    (210, 168, 255),
    (86, 212, 221),
]
THEME = TerminalTheme((13, 17, 23), (230, 237, 243), [*COLOURS, (230, 237, 243)])
ARGUMENTS = ["trace", "ibm-granite/granite-4.0-350m"]
ROLLOUTS = (DOCS.parent / "examples" / "rollouts.jsonl").read_text("utf-8").splitlines(keepends=True)
SHOWN = "".join(ROLLOUTS[index] for index in (33, 29, 11))

terminal = {**os.environ, "FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "COLUMNS": str(WIDTH)}
output = subprocess.check_output(
    [sys.executable, "-m", "unspool", *ARGUMENTS], input=SHOWN, env=terminal, encoding="utf-8"
)
console = Console(record=True, width=WIDTH, file=io.StringIO())
console.print(Text.from_ansi(output.rstrip() + "\n "))
svg = console.export_svg(title="unspool trace", theme=THEME, unique_id="trace")
svg = re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # rich would load its font from the web
svg = svg.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")
(DOCS / "trace.svg").write_text(svg, encoding="utf-8")
