"""Choosing a model's format from all that its checkpoint says."""

import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from unspool.decoding.vocabulary import Vocabulary
from unspool.derivation.derive import Finding, examine, is_unreadable
from unspool.derivation.known import known_calls, known_reasoning
from unspool.derivation.layout import Layout
from unspool.derivation.markup import TAG
from unspool.derivation.prober import Prober
from unspool.derivation.response_template import from_response_template
from unspool.errors import FormatError, TemplateError, UnspoolWarning
from unspool.formats import Format, catalog, patterns
from unspool.formats.lookup import get_format
from unspool.prompts.template import ChatTemplate


def find_format(vocabulary: Vocabulary) -> Finding:
    """The format by the checkpoint's `response_template`, else its chat template, else its type and tokens.

    A template that fails does not keep a model from loading, since its text can still be read. That is a warning.
    """
    finding = search(vocabulary)
    if finding.problem:
        warnings.warn(finding.problem, UnspoolWarning, stacklevel=3)
    return finding


def search(vocabulary: Vocabulary) -> Finding:
    """As `find_format`, but a `problem` is left to the caller to tell."""
    checkpoint = vocabulary.checkpoint
    template = ChatTemplate.of(checkpoint, tools=True)
    shown = _by_template(template)
    if shown.source == "default" and shown.problem and (plain := ChatTemplate.of(checkpoint)) != template:
        # Such as one that wants tools in a shape of its own. Requests without tools never use it.
        problem = "The model's tool_use template cannot render OpenAI tools. To offer any, pass a chat_template."
        shown = replace(_by_template(plain), problem=problem)
    if checkpoint.response_template is not None:
        try:
            return _declared(from_response_template(checkpoint.response_template), shown)
        except FormatError as error:
            shown = replace(shown, notes=(str(error), *shown.notes))
    # Tokens would only suggest a built-in format, and the template has just proved those wrong.
    return shown if is_unreadable(shown) else _completed(shown, vocabulary)


def turn_ends(vocabulary: Vocabulary) -> tuple[str, ...]:
    """What ends a turn by the checkpoint's own account, with no calls derived or proved. Empty if it does not say."""
    checkpoint = vocabulary.checkpoint
    with suppress(FormatError):
        if checkpoint.response_template and (ends := from_response_template(checkpoint.response_template).end):
            return ends
    template = ChatTemplate.of(checkpoint, tools=True)
    return _template_ends(template) if template else ()


@lru_cache(maxsize=32)
def _template_ends(template: ChatTemplate) -> tuple[str, ...]:
    try:
        return Layout(Prober(template)).format.end
    except (FormatError, TemplateError):
        return ()


def _by_template(template: ChatTemplate | None) -> Finding:
    """What the chat template says. One that does not run gives plain text, and a `problem`."""
    if template is None:
        return Finding(Format(), "default", notes=("there is no chat template",))
    try:
        finding = examine(template)
    except TemplateError as error:
        return Finding(Format(), "default", problem=f"No format could be derived: {error}")
    renders_calls = finding.format.reads_calls or is_unreadable(finding) or finding.fault
    return finding if renders_calls else replace(finding, notes=("the chat template renders no calls",))


def _declared(format: Format, shown: Finding) -> Finding:
    """The declared format, with what a `response_template` cannot say taken from the chat template."""
    format = replace(
        format, call_id=shown.format.call_id, end=format.end or shown.format.end, turn_start=shown.format.turn_start
    )
    if format.reasoning and shown.format.reasoning:
        format = replace(format, reasoning=replace(format.reasoning, starts_open=shown.format.reasoning.starts_open))
    format, reasoning = known_reasoning(format)
    known, calls = next(known_calls(format), (format, ""))
    return Finding(known, "response_template", calls, reasoning, problem=shown.fault, fault=shown.fault)


def _completed(finding: Finding, vocabulary: Vocabulary) -> Finding:
    """The finding, with the parts that it lacks as the model's type and tokens suggest them."""
    tokens, format = vocabulary.added_tokens, finding.format
    if not format.reads_calls:
        model_type = vocabulary.checkpoint.model_type.removesuffix("_text")
        by_type = next((name for name, entry in catalog.CALLS.items() if entry.model_type == model_type), "")
        if calls := by_type or _best(catalog.CALLS, tokens):
            format = get_format(calls, format)
            finding = replace(finding, calls=calls, source="model_type" if by_type else "vocabulary")
    if not (format.reasoning or format.channels) and (reasoning := _best(catalog.REASONING, tokens)):
        format = get_format(format, reasoning)
        source = "vocabulary" if finding.source == "default" else finding.source
        finding = replace(finding, reasoning=reasoning, source=source)
    return replace(finding, format=format)


def _best(entries: Mapping[str, catalog.Entry], tokens: Collection[str]) -> str:
    """The entry with the most tokens, of those whose every fixed tag is one. The first listed wins a tie."""
    counts = {name: _count(entry.format, tokens) for name, entry in entries.items()}
    return max((name for name in counts if counts[name]), key=counts.__getitem__, default="")


def _count(format: Format, tokens: Collection[str]) -> int:
    """How many tags the format has, in the fullest of its ways to write whose every tag is a token."""
    if channels := format.channels:
        ways = [(channels.start, channels.body, channels.channel, *channels.ends)]
    elif reasoning := format.reasoning:
        ways = [(reasoning.open, reasoning.close)]
    else:
        ways = [Format(calls=(syntax,)).markers for syntax in format.calls]
    tags = [{tag for pattern in way for tag in _fixed_tags(pattern)} for way in ways]
    return max((len(each) for each in tags if all(tag in tokens for tag in each)), default=0)


def _fixed_tags(pattern: str) -> list[str]:
    return [tag for tag in TAG.findall(pattern) if not re.search(patterns.HOLE, tag)]
