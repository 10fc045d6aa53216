"""Recognising a built-in format in a derived one. A built-in also knows what models write beyond their template."""

from collections.abc import Iterator
from dataclasses import replace

from unspool.derivation.markup import squeeze
from unspool.formats import CallSyntax, Format, JsonObject, ReasoningSyntax, catalog, patterns
from unspool.formats.lookup import get_format
from unspool.formats.writing import usual_syntax


def known_reasoning(format: Format, is_spelled: bool = False) -> tuple[Format, str]:
    """The format with the built-in that has the markers of its reasoning, if there is one, and that one's name.

    If the template `is_spelled` out in its markers, whitespace and all, they stay.
    """
    own = format.reasoning
    if own is None:
        return format, ""
    alike = {name: entry.format for name, entry in catalog.REASONING.items() if _same(entry.format.reasoning, own)}
    syntaxes = {name: known.reasoning for name, known in alike.items() if known.reasoning}
    if not syntaxes:
        return format, ""
    name = max(syntaxes, key=lambda name: syntaxes[name].starts_open == own.starts_open)
    reasoning = replace(syntaxes[name], starts_open=own.starts_open, may_start_open=own.may_start_open)
    if is_spelled:
        reasoning = replace(reasoning, open=own.open, close=own.close)
    return replace(_merged(alike[name], format), reasoning=reasoning), name


def known_calls(format: Format, example: str = "") -> Iterator[tuple[Format, str]]:
    """The format with the calls of each built-in that starts a call as it does, and that one's name.

    Formats of channels have no one opener, so they are offered if `example`, a rendered call, has their markers.
    """
    for name, entry in catalog.CALLS.items():
        known = entry.format
        if known.channels:
            if known.channels.body in example:
                yield replace(known, end=tuple(dict.fromkeys(known.end + _unclaimed(format.end, known)))), name
            continue
        alike = next((syntax for syntax in known.calls if format.calls and _opens_alike(syntax, format)), None)
        if alike is None:
            continue
        if alike != usual_syntax(known):  # the usual syntax is the one that gets written
            known = replace(known, calls=(alike, *(syntax for syntax in known.calls if syntax != alike)))
        demands_ids = format.call_id != Format().call_id
        yield replace(_merged(known, format), call_id=format.call_id if demands_ids else known.call_id), name


def with_requested_calls(format: Format, prompt: str) -> Format:
    """The format with the built-in calls that the prompt asks for, if its own have no opener.

    Some templates write bare calls into the history, while their prompt asks the model for a known marker.
    """
    if not format.calls or _opener(format.calls[0]).strip("[_"):
        return format
    for entry in catalog.CALLS.values():
        for syntax in entry.format.calls[:1]:
            alike = type(syntax.arguments) is type(format.calls[0].arguments)
            if alike and _opener(syntax).strip("[_") and _opener(syntax) in squeeze(prompt):
                return replace(format, calls=(syntax, *(replace(own, written=None) for own in format.calls)))
    return format


def _merged(known: Format, own: Format) -> Format:
    """The built-in, with the markers that only the template has."""
    merged = get_format(known, replace(own, noise=_unclaimed(own.noise, known), end=_unclaimed(own.end, known)))
    # The first is the one that gets written.
    openers = _unclaimed(own.content_open, replace(known, content_open=()))
    return replace(merged, content_open=openers + _unclaimed(known.content_open, Format(noise=openers)))


def _unclaimed(markers: tuple[str, ...], known: Format) -> tuple[str, ...]:
    """The markers that the built-in does not have."""
    claimed = [marker.split() for marker in (*known.markers, *known.end)]
    return tuple(marker for marker in markers if marker.split() not in claimed)


def _same(known: ReasoningSyntax | None, own: ReasoningSyntax) -> bool:
    return known is not None and (squeeze(known.open), squeeze(known.close)) == (squeeze(own.open), squeeze(own.close))


def _opener(syntax: CallSyntax) -> str:
    """What starts a call, without whitespace, and with `_` for each hole."""
    return squeeze(patterns.HOLE.sub("_", syntax.open + syntax.head))


def _opens_alike(known: CallSyntax, format: Format) -> bool:
    """Whether a built-in syntax starts a call as the format does, and has the same kind of arguments."""
    own = usual_syntax(format)
    if type(known.arguments) is not type(own.arguments) or _opener(known) != _opener(own):
        return False
    if isinstance(mine := own.arguments, JsonObject) and isinstance(theirs := known.arguments, JsonObject):
        return (mine.name_key, mine.arguments_keys[0]) == (theirs.name_key, theirs.arguments_keys[0])
    return True
