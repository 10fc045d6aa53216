"""From a template to a proved format: derive candidates, prove each, and prefer a built-in that does as well."""

import warnings
from dataclasses import replace
from functools import lru_cache
from itertools import chain

from unspool.errors import FormatError, TemplateError, UnspoolWarning
from unspool.formats import Format
from unspool.templates.finding import Finding, ProbeResult
from unspool.templates.frames import derive_calls
from unspool.templates.known import known_calls, known_reasoning, with_requested_calls
from unspool.templates.layout import Layout
from unspool.templates.prober import ONE_CALL, Prober
from unspool.templates.probes import PROOFS
from unspool.templates.proof import Proof
from unspool.templates.template import ChatTemplate

REMEDY = (
    "Name a format with --tool-call-parser, or with load(source, format=get_format(calls=...)); "
    "`unspool inspect` shows what the template writes."
)
_ESSENTIAL = ("call", "parallel calls")


def derive_format(chat_template: str, bos_token: str = "", eos_token: str = "") -> Format:
    """The format in which this Jinja chat template writes an assistant's turn.

    Raises `TemplateError` if the template does not run, or renders calls that cannot be read back. Where only
    some turns cannot, such as those with one type of argument, it warns.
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
    """Where calls cannot be read back, the finding has the rest of the format, and a `problem`."""
    prober = Prober(template)
    try:
        layout = Layout(prober)
    except FormatError as error:
        raise TemplateError(f"The chat template's markers make no format ({error}). {REMEDY}") from error
    base, reasoning = known_reasoning(layout.format)
    syntaxes = derive_calls(layout.calls_only) if layout.renders_calls else iter(())
    first = next(syntaxes, None)
    proof = Proof(prober, base.reasoning, first[0].arguments if first else None)

    def proved(format: Format, calls: str = "") -> Finding:
        return Finding(format, "template", calls, calls if format.channels else reasoning, proof.run(format))

    best = None
    for calls in chain([first], syntaxes) if first else ():
        finding = proved(replace(base, calls=calls))
        best = finding if best is None or _merit(finding) > _merit(best) else best
        if not _failures(best):
            break
    best = best or proved(base)
    for format, name in known_calls(best.format, prober.body(ONE_CALL)):
        if _merit(finding := proved(format, name)) >= _merit(best):
            best = finding
            break
    if (asked := with_requested_calls(best.format, prober.prompt())) != best.format:
        best = max(proved(asked, best.calls), best, key=_merit)
    return _judged(best, base, reasoning)


def _failures(finding: Finding) -> list[ProbeResult]:
    return [probe for probe in finding.probes if probe.status == "failed"]


def _merit(finding: Finding) -> tuple[int, int]:
    failures = _failures(finding)
    return -sum(probe.name in _ESSENTIAL for probe in failures), -len(failures)


def _judged(finding: Finding, without_calls: Format, reasoning: str) -> Finding:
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
