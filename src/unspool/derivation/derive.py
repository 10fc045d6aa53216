"""From a template to a proved format: derive candidates, prove each, and prefer a built-in that does as well."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Literal

from unspool.derivation.frames import derive_calls, derive_spellings
from unspool.derivation.known import known_calls, known_reasoning, with_requested_calls
from unspool.derivation.layout import Layout
from unspool.derivation.prober import ONE_CALL, Prober
from unspool.derivation.proof import ProbeResult, Proof
from unspool.errors import FormatError, TemplateError, UnspoolWarning
from unspool.formats import Format
from unspool.formats.writing import spelling, usual_syntax, write_calls
from unspool.parsing.parser import parse
from unspool.prompts.probes import CALL, PROOFS
from unspool.prompts.template import ChatTemplate

Source = Literal["response_template", "template", "model_type", "vocabulary", "default"]


@dataclass(frozen=True)
class Finding:
    """A model's format, with how it was found.

    `source` is what decided the calls or, where there are none, the rest.
    `calls` and `reasoning` name the built-in formats in use, and are "" for parts that are derived or absent.
    `notes` say why earlier sources were passed over. `problem` is what a user must be told: that the template
    does not run, or that some of what it renders is not read back. `fault` is the part of it, if any, which says
    that the template breaks on tools or calls.
    """

    format: Format
    source: Source
    calls: str = ""
    reasoning: str = ""
    probes: tuple[ProbeResult, ...] = ()
    notes: tuple[str, ...] = ()
    problem: str = ""
    fault: str = ""


REMEDY = (
    "Name a format with --tool-call-parser, or with load(source, format=get_format(calls=...)); "
    "`unspool inspect` shows what the template writes."
)
_ESSENTIAL = ("call", "parallel calls")


def derive_format(chat_template: str, bos_token: str = "", eos_token: str = "") -> Format:
    """The format in which this Jinja chat template writes an assistant's turn.

    Raises `TemplateError` if the template does not run, or renders calls that cannot be read back. Where only
    some turns cannot, such as those with one type of argument, or the template breaks on a call, it warns.
    """
    finding = examine(ChatTemplate(chat_template, bos_token, eos_token))
    if is_unreadable(finding):
        raise TemplateError(finding.problem)
    if finding.problem:
        warnings.warn(finding.problem, UnspoolWarning, stacklevel=2)
    return finding.format


def is_unreadable(finding: Finding) -> bool:
    """Whether the template renders calls for which no format was found."""
    failed_calls = [probe for probe in finding.probes if probe.status == "failed" and PROOFS[probe.name].calls]
    return bool(failed_calls) and not finding.format.reads_calls


@lru_cache(maxsize=32)
def examine(template: ChatTemplate) -> Finding:
    """Derive a template's format, and prove it.

    Where calls cannot be read back, the finding has the rest of the format, and a `problem`.
    """
    prober = Prober(template)
    try:
        layout = Layout(prober)
    except FormatError as error:
        raise TemplateError(f"The chat template's markers make no format ({error}). {REMEDY}") from error
    base, reasoning = known_reasoning(layout.format, is_spelled=bool(prober.conventions.reasoning))
    syntaxes = derive_calls(layout.calls_only) if layout.renders_calls else iter(())
    first = next(syntaxes, None)
    proof = Proof(prober, base.reasoning, first[0].arguments if first else None)

    def proved(format: Format, calls: str = "") -> Finding:
        return Finding(format, "template", calls, calls if format.channels else reasoning, proof.run(format))

    derived = chain([first], syntaxes) if first else ()
    best = _best(proved(replace(base, calls=calls)) for calls in derived) or proved(base)
    for format, name in known_calls(best.format, prober.body(ONE_CALL)):
        if _merit(finding := proved(format, name)) >= _merit(best):
            best = finding
            break
    best = replace(best, format=_spelled(best.format, layout))
    asked = with_requested_calls(best.format, prober.prompt_with_tools or prober.prompt())
    if asked != best.format:
        best = max(proved(asked, best.calls), best, key=_merit)
    best = _judged(best, base, reasoning)
    fault = _fault(prober, layout, best)
    return replace(best, problem=f"{fault} {best.problem}".strip(), fault=fault)


def _best(findings: Iterable[Finding]) -> Finding | None:
    """The first finding with no failure, or else the first of those with the most merit."""
    best = None
    for finding in findings:
        if best is None or _merit(finding) > _merit(best):
            best = finding
        if not _failures(best):
            break
    return best


def _fault(prober: Prober, layout: Layout, finding: Finding) -> str:
    """How the template breaks on tools or calls; "" if it does not.

    A template that breaks on calls shows none, and must not be taken for one that has none.
    """
    if not layout.renders_calls and (error := prober.fault_in_calls()):
        return f"The chat template fails on a turn with a call ({error}), so it gives no format for calls. {REMEDY}"
    if error := prober.fault_in_tools():
        return f"The chat template fails when it is given tools ({error})."
    if not layout.renders_calls:
        return ""
    for probe in finding.probes:
        if not probe.output and PROOFS[probe.name].calls and (error := prober.fault_in(PROOFS[probe.name])):
            return f"The chat template fails on the probe {probe.name!r} ({error}), so it cannot render such a history."
    return ""


def _spelled(format: Format, layout: Layout) -> Format:
    """The format with the first spelling of the template's that it reads back."""
    if not (format.reads_calls and layout.renders_calls):
        return format
    for written in derive_spellings(layout.calls_only, layout.indent(), spelling(format).separator):
        message = parse(write_calls(written, format.call_id, [CALL]), replace(format, reasoning=None))
        if [(each.name, json.loads(each.arguments)) for each in message.tool_calls] != [CALL]:
            continue
        if format.channels:
            return replace(format, channels=replace(format.channels, written=written))
        usual = usual_syntax(format)
        return replace(
            format, calls=tuple(replace(each, written=written) if each is usual else each for each in format.calls)
        )
    return format


def _failures(finding: Finding) -> list[ProbeResult]:
    return [probe for probe in finding.probes if probe.status == "failed"]


def _merit(finding: Finding) -> tuple[int, int]:
    """Fewer failures are better, and the essential probes count first."""
    failures = _failures(finding)
    return -sum(probe.name in _ESSENTIAL for probe in failures), -len(failures)


def _judged(finding: Finding, without_calls: Format, reasoning: str) -> Finding:
    """The finding with a `problem` for its failures. One that is fatal also takes its calls away."""
    failures = _failures(finding)
    if not failures:
        return finding
    reads_a_call = any(probe.status == "passed" and PROOFS[probe.name].calls for probe in finding.probes)
    fatal = [probe for probe in failures if probe.name in _ESSENTIAL or (PROOFS[probe.name].calls and not reads_a_call)]
    probe = (fatal or failures)[0]
    story = f"the probe {probe.name!r} is written as {probe.output.strip()!r}, and its {probe.detail}. {REMEDY}"
    if fatal:
        problem = f"The chat template's tool calls cannot be read back: {story}"
        return replace(finding, format=without_calls, calls="", reasoning=reasoning, problem=problem)
    return replace(finding, problem=f"Some of the chat template's turns are not read back: {story}")
