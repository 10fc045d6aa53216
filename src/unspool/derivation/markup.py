"""Comparing and cutting rendered text without splitting a marker, and without regard to whitespace."""

import re

_NAME = r"[|｜]?/?[^\W\d][\w |｜▁:/-]{0,60}"
_TAG = "|".join(
    [
        r"<<[^<>\n]{1,80}>>|<[^<>\n]{1,80}>",
        rf"\[\[{_NAME}\]\]|\[{_NAME}\]",
        r"[⟦⟨⟪〈《«‹◁【〔「『][^\s⟧⟩⟫〉》»›▷】〕」』]{1,60}[⟧⟩⟫〉》»›▷】〕」』]",
        *(rf"{sign}{{1,3}}/?[\w｜▁:/-]{{2,60}}{sign}{{1,3}}" for sign in map(re.escape, "§¤")),
        *(rf"{sign}{{2}}/?[\w｜▁:/-]{{2,60}}{sign}{{2}}" for sign in map(re.escape, "@#$%~^!=+")),
    ]
)
_HOLE = r"\{(?:name|id|key|type|_)\}"

# Whatever looks like one token. Text with other markers is still compared, by words and signs.
TAG = re.compile(_TAG)
ATOM = re.compile(rf"{_TAG}|{_HOLE}|\w+|\S")
# Some markers are a word between two tokens, as in `<|close|>think<|sep|>`, and some a run of one sign.
UNIT = re.compile(rf"(?:{_TAG})(?:\w+(?:{_TAG}))?|{_HOLE}|\w+|([^\s\[\]{{}}()<>])\1*|\S")


def squeeze(text: str) -> str:
    """The text without any whitespace."""
    return "".join(text.split())


def shared_start(text: str, other: str, by: re.Pattern[str] = UNIT) -> str:
    """The start of `text` with which `other` starts too."""
    end = 0
    for mine, theirs in zip(by.finditer(text), by.finditer(other), strict=False):
        if mine[0] != theirs[0]:
            break
        end = mine.end()
    return text[:end]


def shared_end(text: str, other: str, by: re.Pattern[str] = UNIT) -> str:
    """The end of `text` with which `other` ends too."""
    start = len(text)
    for mine, theirs in zip(list(by.finditer(text))[::-1], list(by.finditer(other))[::-1], strict=False):
        if mine[0] != theirs[0]:
            break
        start = mine.start()
    return text[start:]


def spelled(marker: str) -> str:
    """A regular expression for `marker` with any whitespace in it."""
    return r"\s*".join(map(re.escape, squeeze(marker)))


def starts_with(text: str, start: str) -> bool:
    return squeeze(text).startswith(squeeze(start))


def ends_with(text: str, end: str) -> bool:
    return squeeze(text).endswith(squeeze(end))


def without_start(text: str, *starts: str) -> str:
    """`text` less each of `starts` in turn, where it starts so."""
    for start in starts:
        if starts_with(text, start):
            text = text[_offset(text, len(squeeze(start))) :]
    return text


def without_end(text: str, end: str) -> str:
    """`text` less `end`, where it ends so."""
    return without_start(text[::-1], end[::-1])[::-1]


def _offset(text: str, count: int) -> int:
    """Where the first `count` characters that are not whitespace end."""
    ends = [0, *(match.end() for match in re.finditer(r"\S", text))]
    return ends[count]


def markers(text: str) -> list[str]:
    """`text` as a row of markers. Each is a tag with whatever leads up to it on its line, or the rest of a line."""
    found = []
    for line in text.splitlines():
        start = 0
        for unit in UNIT.finditer(line):
            if TAG.match(unit[0]) and not _is_namespace(line, unit.end()):
                found.append(line[start : unit.end()].strip())
                start = unit.end()
        found.append(line[start:].strip())
    return [marker for marker in found if marker]


def _is_namespace(line: str, end: int) -> bool:
    """Whether the tag that ends here is tied by punctuation to the next, as in `]<]ns[>[<call>`."""
    return re.match(r"[^\w\s<]+<", line[end:]) is not None


def first_marker(text: str) -> str:
    return next(iter(markers(text)), "")


def last_marker(text: str) -> str:
    return next(reversed(markers(text)), "")


def closer_of(opener: str) -> str:
    """The closer that a tag suggests, by the habit of XML; "" if it is no opening tag."""
    return re.sub(r"^(\W+)", r"\1/", opener) if TAG.fullmatch(opener) and "/" not in opener else ""


def opener_of(closer: str) -> str:
    """The opener that a closing tag suggests; "" if it is none."""
    return closer.replace("/", "", 1) if TAG.fullmatch(closer) and re.match(r"\W*/", closer) else ""
