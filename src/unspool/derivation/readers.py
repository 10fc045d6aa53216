"""Telling from a rendered call how its arguments are written, and where they start and end."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from unspool.derivation.literals import json_objects, unquoted
from unspool.derivation.markup import ATOM, shared_end, shared_start, spelled, without_end
from unspool.errors import FormatError
from unspool.formats import Brace, HeaderJson, JsonObject, NestedXml, Pythonic, Tagged
from unspool.formats.arguments import Arguments
from unspool.prompts.probes import CALL, IDS, KEYS, NAMES, NUMBER, VALUES, Turn, calling

Render = Callable[[Turn], str]


class ArgumentCandidate(NamedTuple):
    """A reader, and how to find the spans that it would read in a rendering of the probe's calls."""

    arguments: Arguments
    spans: Callable[[str], list[tuple[int, int]]]


class _Gaps(NamedTuple):
    """The text around the keys and values: `lead KEY assign VALUE between KEY assign VALUE rest`."""

    lead: str
    assign: str
    between: str
    rest: str


def candidates(render: Render) -> Iterator[ArgumentCandidate]:
    """Each way to read the template's calls that fits their look, the likeliest first."""
    text = render(Turn(calls=(CALL,)))
    yield from _json_candidates(text)
    found = re.search(rf"{NAMES[0]}((?:(?!{NAMES[0]}).)*?){KEYS[0]}(.*?){VALUES[0]}(.*?){KEYS[1]}", text, re.DOTALL)
    if found and VALUES[1] in text:
        rest = text.rpartition(VALUES[1])[2].replace(KEYS[1], "{key}")
        gaps = _Gaps(found[1], found[2].replace(KEYS[0], "{_}"), found[3].replace(KEYS[0], "{key}"), rest)
        for read in (_pythonic, _brace, _nested_xml, _tagged):
            with suppress(FormatError):
                if candidate := read(gaps, render):
                    yield candidate


def _objects(text: str, wanted: Callable[[dict[str, Any]], bool]) -> list[tuple[dict[str, Any], int, int]]:
    return [found for found in json_objects(text) if wanted(found[0])]


def _is_arguments(value: Any) -> bool:
    return bool(unquoted(value) == CALL.arguments)


def _is_call(value: dict[str, Any]) -> bool:
    return any(map(_is_arguments, value.values())) and any(name in (*value, *value.values()) for name in NAMES)


def _json_candidates(text: str) -> Iterator[ArgumentCandidate]:
    """Readers of JSON: of an object that holds the whole call, and of one that holds only its arguments."""

    def spans(wanted: Callable[[dict[str, Any]], bool]) -> Callable[[str], list[tuple[int, int]]]:
        return lambda text: [(start, end) for _, start, end in _objects(text, wanted)]

    for call, _, _ in _objects(text, _is_call):
        name_key = next((key for key, value in call.items() if value == NAMES[0]), "")
        id_key = next((key for key, value in call.items() if value == IDS[0]), "id")
        keys = tuple(key for key, value in call.items() if _is_arguments(value) and name_key)
        usual = JsonObject().arguments_keys
        yield ArgumentCandidate(JsonObject(name_key, tuple(dict.fromkeys(keys + usual)), id_key), spans(_is_call))
    if _objects(text, _is_arguments):
        yield ArgumentCandidate(HeaderJson(), spans(_is_arguments))


def _between(first: str, last: str) -> Callable[[str], list[tuple[int, int]]]:
    """Finds the spans from `first`, before a call's first key, through `last`, after its last value."""
    pattern = re.compile(rf"{spelled(first)}\s*{KEYS[0]}.*?{VALUES[1]}\s*{spelled(last)}", re.DOTALL)
    return lambda text: [found.span() for found in pattern.finditer(text)]


def _pythonic(gaps: _Gaps, render: Render) -> ArgumentCandidate | None:
    """The reader for `name(key=value)`, if the gaps look so."""
    assign = re.fullmatch(r"""\s*=\s*(["']?)""", gaps.assign)
    if assign and gaps.lead.rstrip().endswith("("):
        return ArgumentCandidate(Pythonic(), _between("(", f"{assign[1]})"))
    return None


def _brace(gaps: _Gaps, render: Render) -> ArgumentCandidate | None:
    """The reader for `{key:value}` with quotes of its own, if the gaps look so."""
    assign = re.fullmatch(r"\s*:\s*(\S+)", gaps.assign)
    if not (assign and gaps.lead.rstrip().endswith("{") and gaps.rest.startswith(assign[1])):
        return None
    quote = assign[1]
    quotes_all = f"{quote}{NUMBER}" in _with_value(render, NUMBER)
    return ArgumentCandidate(Brace(quote, quotes_all), _between("{", quote + "}"))


def _with_value(render: Render, value: Any) -> str:
    """A call whose one argument has this value."""
    return render(calling(NAMES[0], **{KEYS[0]: value}))


def _edges(gaps: _Gaps) -> tuple[str, str, str]:
    """What stands before each key, after each value, and between two arguments."""
    before = shared_end(gaps.between, gaps.lead)
    after = shared_start(gaps.between, gaps.rest)
    if len(before) + len(after) > len(gaps.between):
        # The two overlap. Punctuation that ends a tag belongs to the tag before it.
        if before == gaps.between:
            before = re.sub(r"""^["'>\]]+\s*(?=\S)""", "", before)
        after = shared_start(gaps.between[: len(gaps.between) - len(before)], gaps.rest) or after
        before = gaps.between[max(len(after), len(gaps.between) - len(before)) :]
    return before, after, gaps.between[len(after) : len(gaps.between) - len(before)]


def _nested_xml(gaps: _Gaps, render: Render) -> ArgumentCandidate | None:
    """The reader for elements that are named by their keys, if the gaps look so."""
    before, after, _ = _edges(gaps)
    nested = _with_value(render, [VALUES[0]])
    item = re.search(rf"{spelled(before)}(\w+){spelled(gaps.assign)}\s*{VALUES[0]}", nested)
    if "{key}" not in after:
        return None
    reader = NestedXml(f"{before}{{key}}{gaps.assign}", after, item[1] if item else NestedXml.item)
    return ArgumentCandidate(reader, _between(before, after.replace("{key}", KEYS[1])))


def _tagged(gaps: _Gaps, render: Render) -> ArgumentCandidate | None:
    """The reader for a tag around each value. More renderings show its types, quotes and escapes."""
    before, after, separator = _edges(gaps)
    last = after.lstrip().replace("{key}", KEYS[1])
    quoted = gaps.assign.endswith('"') and after.startswith('"') and f'"{NUMBER}' not in _with_value(render, NUMBER)
    if quoted:
        gaps, after = gaps._replace(assign=gaps.assign[:-1]), after[1:]
    assign, close = gaps.assign.rstrip(), after.lstrip()
    padding = gaps.assign[len(assign) :]
    if not after.startswith(padding):
        assign, padding = gaps.assign, ""
    string_type = ""
    number = re.search(rf"{KEYS[0]}(.*?){NUMBER}", _with_value(render, NUMBER), re.DOTALL)
    if number and (other := number[1].replace(KEYS[0], "{_}")).strip() != assign.strip():
        assign, string_type = _with_type_hole(assign, other)
    cdata = "<![CDATA[" in _with_value(render, "<&\n") and "<![CDATA[" not in assign
    escaped_keys = "&amp;" in render(calling(NAMES[0], **{f"{KEYS[0]}&": VALUES[0]}))
    reader = Tagged(f"{before}{{key}}{assign}", close, separator, padding, string_type, cdata, escaped_keys, quoted)
    return ArgumentCandidate(reader, _between(before, last))


def _with_type_hole(of_string: str, of_number: str) -> tuple[str, str]:
    """The opener's end with a `{type}` where the two differ by one word, and that word for a string."""
    by = re.compile(r"\w+|\S")
    start, end = shared_start(of_string, of_number, by), shared_end(of_string, of_number, by)
    word = without_end(of_string[len(start) :], end).strip()
    if not (word and ATOM.fullmatch(word) and word.isidentifier()):
        return of_string, ""
    return start + of_string[len(start) :].replace(word, "{type}", 1), word
