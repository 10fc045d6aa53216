"""Reading off a template what stands around its calls: the markers of each call, and of a section of them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from unspool.derivation.markup import TAG, closer_of, first_marker, shared_end, shared_start, without_end, without_start
from unspool.derivation.prober import ONE_CALL, TWO_CALLS
from unspool.derivation.readers import ArgumentCandidate, Render, candidates
from unspool.errors import FormatError
from unspool.formats import CallSyntax, JsonObject, NoArguments, Spelling, Tagged
from unspool.prompts.probes import IDS, NAMES, calling

_COUNTER = re.compile(r"(?<![^\W_])\d+(?![^\W_])")
_CHARACTER = re.compile(".", re.DOTALL)
_BRACKET = re.compile(r"(?<=\S)(?=\[\s*$)|(?<=^\])(?=\S)")


def derive_calls(render: Render) -> Iterator[tuple[CallSyntax, ...]]:
    """Candidates for `Format.calls`. `render` gives a turn's calls with nothing before or after them."""
    for candidate in candidates(render):
        with suppress(FormatError):
            if syntax := _syntax(candidate, render):
                yield (syntax,)
                bare = _without_arguments(syntax, render)
                yield bare, syntax
                yield syntax, bare


def derive_spellings(render: Render, indent: str, separator: str) -> Iterator[Spelling]:
    """Candidates for the text around the calls' arguments, to the character. It starts with `indent`.

    `separator` is for templates that write one call a turn.
    """
    for candidate in candidates(render):
        arguments = candidate.arguments
        gaps = _gaps(candidate, render(TWO_CALLS))
        if len(gaps) != 3:  # the template writes one call a turn
            gaps = _gaps(candidate, render(ONE_CALL))
        if isinstance(arguments, JsonObject) or len(gaps) not in (2, 3):
            continue
        counted = _with_counters(gaps)
        first_index = _first_index(gaps[0], counted[0])
        before, *between, after = (gap.replace("{_}", "{index}") for gap in counted)
        middle = "".join(between) or after + separator + before
        head = shared_end(before, middle, _CHARACTER)
        tail = shared_start(after, middle.removesuffix(head), _CHARACTER)
        opener = before.removesuffix(head)
        gap = middle.removesuffix(head).removeprefix(tail)
        closer = after.removeprefix(tail)
        if isinstance(arguments, Tagged) and arguments.separator.isspace() and tail.startswith(arguments.separator):
            # It follows the last argument too, and so is absent from a call with none.
            tail = tail.removeprefix(arguments.separator)
            arguments = replace(arguments, close=arguments.close + arguments.separator, separator="")
        yield Spelling(arguments, head, tail, indent + opener, gap, closer, first_index)


def _first_index(gap: str, pattern: str) -> int:
    """The number from which the template counts calls. `pattern` is the first gap with a hole in its place."""
    if "{_}" not in pattern:
        return 0
    number = re.match(r"\d+", gap[pattern.index("{_}") :])
    return int(number[0]) if number else 0


def _gaps(candidate: ArgumentCandidate, text: str) -> list[str]:
    """The text before, between and after the calls' arguments, as patterns."""
    edges = [0, *(edge for span in candidate.spans(text) for edge in span), len(text)]
    return [_with_holes(text[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _with_holes(text: str) -> str:
    """The text as a pattern, with holes for the probe's ids and names."""
    text = re.sub("|".join(IDS), "{id}", text)
    return re.sub("|".join(NAMES), "{name}", text)


def _syntax(candidate: ArgumentCandidate, render: Render) -> CallSyntax | None:
    """The syntax whose markers are what stands around the candidate's arguments; None if it finds none."""
    gaps = _gaps(candidate, render(TWO_CALLS))
    if len(gaps) == 3:
        before, between, after = _with_counters(gaps)
        head = shared_end(before, between)
        tail = shared_start(between[: len(between) - len(shared_end(between, before))], after)
        separator = without_end(between[len(tail) :], head)
        opener, closer = before[: len(before) - len(head)], after[len(tail) :]
    else:  # the template writes one call a turn
        gaps = _gaps(candidate, render(ONE_CALL))
        if len(gaps) != 2:
            return None
        head, tail = _with_counters(gaps)
        opener = separator = closer = ""
        is_list = head.rstrip().endswith("[") and tail.lstrip().startswith("]")
        if is_list and isinstance(candidate.arguments, JsonObject):
            opener, separator, closer = head, ", ", tail
            head = tail = ""
    if not (opener + separator + closer).strip():
        opener, head, tail, closer = _without_envelope(head, tail)
    opener, closer, separator = (re.sub(r"\{(name|id)\}", "{_}", text) for text in (opener, closer, separator))
    if "{name}" in head:  # only the last is read
        head = head.replace("{name}", "{_}", head.count("{name}") - 1)
    if isinstance(candidate.arguments, JsonObject):
        head = head.replace("{name}", "{_}")
    if separator.strip() == ",":  # a list, whose brackets may stand apart from the markers around them
        opener, closer = _BRACKET.sub(" ", opener), _BRACKET.sub(" ", closer.lstrip())
    return CallSyntax(candidate.arguments, head, tail, opener, separator, closer)


def _without_envelope(head: str, tail: str) -> tuple[str, str, str, str]:
    """Takes an outer element for the markers of a section, so that a call is still read when a model forgets it."""
    outer = first_marker(head)
    inner_head, inner_tail = without_start(head, outer).lstrip(), without_end(tail, closer_of(outer))
    if "{" in outer or inner_tail == tail or not TAG.match(inner_head) or not inner_tail.strip():
        return "", head, tail, ""
    return head.removesuffix(inner_head), inner_head, inner_tail, tail.removeprefix(inner_tail)


def _with_counters(gaps: list[str]) -> list[str]:
    """The gaps with `{_}` for each number that counts the calls."""

    def context(number: re.Match[str]) -> str:
        return number.string[: number.start()][-3:]

    seen = defaultdict(set)
    for gap in gaps:
        for number in _COUNTER.finditer(gap):
            seen[context(number)].add(number[0])
    return [_COUNTER.sub(lambda number: "{_}" if len(seen[context(number)]) > 1 else number[0], gap) for gap in gaps]


def _without_arguments(syntax: CallSyntax, render: Render) -> CallSyntax:
    """The syntax for a template that writes a call without arguments in a way of its own."""
    text = _with_holes(render(calling(NAMES[0])))
    if "{_}" in syntax.head:
        text = _COUNTER.sub("{_}", text).replace("{name}", "{_}", max(text.count("{name}") - 1, 0))
    head = without_end(without_start(text, syntax.open), syntax.close).lstrip()
    return replace(syntax, arguments=NoArguments(), head=head, tail="")
