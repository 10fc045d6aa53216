"""Choosing a model's format from all that its checkpoint says."""

import warnings
from dataclasses import replace

from unspool.decoding.vocabulary import Vocabulary
from unspool.errors import FormatError, TemplateError, UnspoolWarning
from unspool.formats import Format
from unspool.formats.lookup import get_format
from unspool.templates import hints
from unspool.templates.derive import examine, is_unreadable
from unspool.templates.finding import Finding
from unspool.templates.known import known_calls, known_reasoning
from unspool.templates.response_template import from_response_template
from unspool.templates.template import ChatTemplate


def find_format(vocabulary: Vocabulary) -> Finding:
    """The format by the checkpoint's `response_template`, else its chat template, else its type and tokens.

    A template that fails does not keep a model from loading, since its text can still be read. That is a warning.
    """
    finding = search(vocabulary)
    if finding.problem:
        warnings.warn(finding.problem, UnspoolWarning, stacklevel=3)
    return finding


def search(vocabulary: Vocabulary) -> Finding:
    checkpoint = vocabulary.checkpoint
    template = ChatTemplate.of(checkpoint, tools=True)
    shown = _by_template(template)
    if checkpoint.response_template is not None:
        try:
            return _declared(from_response_template(checkpoint.response_template), shown)
        except FormatError as error:
            shown = replace(shown, notes=(str(error), *shown.notes))
    # Tokens would only suggest a built-in format, and the template has just proved those wrong.
    return shown if is_unreadable(shown) else _completed(shown, vocabulary)


def _by_template(template: ChatTemplate | None) -> Finding:
    if template is None:
        return Finding(Format(), "default", notes=("there is no chat template",))
    try:
        finding = examine(template)
    except TemplateError as error:
        return Finding(Format(), "default", problem=f"No format could be derived: {error}")
    renders_calls = finding.format.reads_calls or is_unreadable(finding)
    return finding if renders_calls else replace(finding, notes=("the chat template renders no calls",))


def _declared(format: Format, shown: Finding) -> Finding:
    """The declared format, with what a `response_template` cannot say taken from the chat template."""
    format = replace(format, call_id=shown.format.call_id, end=format.end or shown.format.end)
    if format.reasoning and shown.format.reasoning:
        format = replace(format, reasoning=replace(format.reasoning, starts_open=shown.format.reasoning.starts_open))
    format, reasoning = known_reasoning(format)
    known, calls = next(known_calls(format), (format, ""))
    return Finding(known, "response_template", calls, reasoning)


def _completed(finding: Finding, vocabulary: Vocabulary) -> Finding:
    """The finding, with the parts that it lacks as the model's type and tokens suggest them."""
    tokens, format = vocabulary.added_tokens, finding.format
    if not format.reads_calls:
        by_type = hints.calls_by_model_type(vocabulary.checkpoint.model_type)
        if calls := by_type or hints.calls_by_tokens(tokens):
            format = get_format(calls, format)
            finding = replace(finding, calls=calls, source="model_type" if by_type else "vocabulary")
    if not (format.reasoning or format.channels) and (reasoning := hints.reasoning_by_tokens(tokens)):
        format = get_format(format, reasoning)
        source = "vocabulary" if finding.source == "default" else finding.source
        finding = replace(finding, reasoning=reasoning, source=source)
    return replace(finding, format=format)
