"""A model's format, with the story of how it was found."""

from dataclasses import dataclass
from typing import Literal

from unspool.formats import Format

Source = Literal["response_template", "template", "model_type", "vocabulary", "default"]


@dataclass(frozen=True)
class ProbeResult:
    """A probe is `skipped` where the template cannot express it. `output` is the turn as the template writes it."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    output: str = ""


@dataclass(frozen=True)
class Finding:
    """`source` is what decided the calls or, where there are none, the rest.

    `calls` and `reasoning` name the built-in formats in use, and are "" for parts that are derived or absent.
    `notes` say why earlier sources were passed over. `problem` is what a user must be told: that the template
    does not run, or that some of what it renders is not read back.
    """

    format: Format
    source: Source
    calls: str = ""
    reasoning: str = ""
    probes: tuple[ProbeResult, ...] = ()
    notes: tuple[str, ...] = ()
    problem: str = ""
