"""Proving a format: turns that had no part in deriving it are rendered, and must be parsed back."""

import json
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from unspool.derivation.literals import holds_arguments, same
from unspool.derivation.markup import starts_with, without_end, without_start
from unspool.derivation.prober import Prober
from unspool.formats import Format, ReasoningSyntax
from unspool.formats.arguments import Arguments
from unspool.parsing.parser import parse
from unspool.parsing.scanner import MISSPELT, SIBLING
from unspool.prompts.probes import PROOFS, Turn


@dataclass(frozen=True)
class ProbeResult:
    """How one probe fared.

    A probe is `skipped` where the template cannot express it. `output` is the turn as the template writes it.
    """

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    output: str = ""


class _Sample(NamedTuple):
    """A probe as the template writes it, and why it proves nothing, if it does not."""

    turn: Turn
    body: str
    obstacle: str


class Proof:
    """The probes as one template renders them. `reader` is the kind of arguments that its calls appear to have."""

    def __init__(self, prober: Prober, reasoning: ReasoningSyntax | None, reader: Arguments | None) -> None:
        self._prober = prober
        self._prompts = {prober.prefill(setting).strip(): prober.prompt(setting) for setting in prober.settings}
        self._samples = {}
        for name, turn in PROOFS.items():
            body = prober.body(turn)
            if reasoning and turn.reasoning and starts_with(body, turn.reasoning):
                body = reasoning.open + body  # only the prompt writes the opener
            self._samples[name] = _Sample(turn, body, self._obstacle(turn, body, reasoning, reader))

    def run(self, format: Format) -> tuple[ProbeResult, ...]:
        """Parse each probe with this format."""
        return tuple(self._run(format, name) for name in self._samples)

    def _run(self, format: Format, name: str) -> ProbeResult:
        turn, body, obstacle = self._samples[name]
        if obstacle:
            return ProbeResult(name, "skipped", obstacle, body)
        repair = ""
        for prompt, output in self._cuts(body):
            message = parse(output, format, tools=turn.tools(), prompt=prompt)
            calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
            for field, got, wanted in (
                ("calls", calls, [tuple(call) for call in turn.calls]),
                ("reasoning", message.reasoning.strip(), turn.reasoning),
                ("content", message.content.strip(), turn.content),
            ):
                if not same(got, wanted):
                    return ProbeResult(name, "failed", f"{field} came back as {got!r}, not {wanted!r}", body)
            problems = [problem for problem in message.problems if problem.raw.strip() not in format.end]
            for problem in problems:
                if problem.detail in (MISSPELT, SIBLING):  # the template spells it right, so the format is wrong
                    return ProbeResult(name, "failed", problem.detail, body)
            repair = f"{problems[0].kind}: {problems[0].detail}" if problems else repair
        return ProbeResult(name, "passed", repair, body)

    def _cuts(self, body: str) -> list[tuple[str, str]]:
        """Each way to divide the turn between a prompt of the template's and the model's output."""
        prompts = self._prompts.items()
        cuts = [(prompt, without_start(body, prefill)) for prefill, prompt in prompts if starts_with(body, prefill)]
        return cuts or [(without_end(self._prober.prompt(), self._prober.prefill()), body)]

    def _obstacle(self, turn: Turn, body: str, reasoning: ReasoningSyntax | None, reader: Arguments | None) -> str:
        """Why no format could read this turn back; "" if one could."""
        if not body:
            return "the template does not render such a turn"
        if any(call.name not in body for call in turn.calls):
            return "the template leaves calls out"
        if turn.reasoning not in body:
            return "the template leaves the reasoning out"
        if turn.reasoning and not reasoning:
            return "the template does not set the reasoning apart"
        lines = turn.content.splitlines()
        if any(line not in body for line in lines):
            return "the template leaves the content out"
        if lines and (eos := self._prober.template.eos_token) and eos in body.partition(lines[0])[0]:
            return "the template puts the content in a turn of its own"
        if turn.content and turn.calls and body == self._prober.body(replace(turn, reasoning=turn.content, content="")):
            return "the template writes such content as reasoning"
        if not all(holds_arguments(body, call, reader) for call in turn.calls):
            return "the template does not write these arguments faithfully"
        return ""
