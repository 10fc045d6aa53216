"""One nested value, in any of three notations, as JSON text.

JSON is checked and copied as written. Python adds its own quotes, keywords and numbers, tuples and trailing
commas. The brace notation adds to that bare keys and words, and strings between a marker that escape nothing.

Slips are repaired only in a call's own syntax. In raw text they show that the value is a string.
"""

import json
from typing import Final, final

from unspool.parsing.arguments.scalars import read_scalar, scalar_as_json, type_of
from unspool.parsing.arguments.strings import RawText, read_json_string, read_python_string
from unspool.parsing.characters import END, QUOTE, is_letter, quote
from unspool.parsing.markers import MarkerStarts, Word
from unspool.parsing.scanner import MAX_DEPTH, MAX_NAME_LENGTH, TOO_DEEP, MalformedCall, Reading, Scanner, resume
from unspool.parsing.schema import ANY, INTEGER, STRING, Schema

OPEN_BRACE: Final = 123
CLOSE_BRACE: Final = 125
OPEN_BRACKET: Final = 91
CLOSE_BRACKET: Final = 93
OPEN_PAREN: Final = 40
CLOSE_PAREN: Final = 41
COMMA: Final = 44
COLON: Final = 58
APOSTROPHE: Final = 39

_BARE_KEY_ENDS: Final = ":,{}[]<\n"
_BRACKETED_KEY_ENDS: Final = ":,{}<\n"
_BARE_VALUE_ENDS: Final = ",{}[])<\n"
_RAW_PREFIXES: Final[list[Word | None]] = [Word('r"'), Word("r'")]


@final
class Notation:
    """How values are written.

    `lenient` adds Python's spellings to JSON's, and a `delimiter` makes it the brace notation. With `repairs`,
    slips are repaired and noted.
    """

    def __init__(self, lenient: bool, repairs: bool = False, delimiter: Word | None = None) -> None:
        self.repairs = repairs
        self.lenient = lenient
        self.delimiter = delimiter
        self.string_end = MarkerStarts([delimiter])


JSON: Final = Notation(lenient=False)
PYTHON: Final = Notation(lenient=True)
JSON_CALL: Final = Notation(lenient=False, repairs=True)
PYTHON_CALL: Final = Notation(lenient=True, repairs=True)


@final
class _Container:
    """An object or a list that is open."""

    def __init__(self, closer: int, keyed: bool, schema: Schema | None) -> None:
        self.closer = closer
        self.keyed = keyed
        self.schema = schema
        self.count = 0


def read_value(
    scanner: Scanner, out: list[str], notation: Notation, depth: int = 0, schema: Schema | None = None
) -> Reading[None]:
    """Read the value at the cursor, which stands inside `depth` others. The `schema` types its bare words."""
    # A stack and not recursion, so that resuming in a long string costs the same at any depth.
    containers: list[_Container] = []
    while True:
        while _pass_space(scanner, out, notation):
            yield
        char = scanner.peek()
        if char == OPEN_BRACE or char == OPEN_BRACKET or (char == OPEN_PAREN and notation.lenient):
            if depth + len(containers) == MAX_DEPTH:
                raise MalformedCall(TOO_DEEP)
            scanner.skip()
            keyed = char == OPEN_BRACE
            if keyed and notation is PYTHON_CALL and (yield from _is_set(scanner)):
                keyed = False
            containers.append(_Container(_closer_of(char), keyed, schema))
            out.append("{" if keyed else "[")
        elif char == QUOTE and not notation.lenient:
            yield from read_json_string(scanner, out, notation.repairs)
        elif not (notation.lenient and (yield from _read_string(scanner, out, notation))):
            out.append((yield from _read_word(scanner, notation, schema)))
        while containers:
            inner = containers[-1]
            if (yield from next_member(scanner, out, notation, inner.closer, first=not inner.count)):
                break
            out.append("}" if containers.pop().keyed else "]")
        else:
            return
        if inner.keyed:
            out.append((yield from read_key(scanner, notation, inner.schema)))
        if inner.schema is not None:
            if inner.keyed:
                schema = inner.schema.member(key_text(out[-1]))
            else:
                schema = inner.schema.item(inner.count)
        inner.count += 1


def _closer_of(opener: int) -> int:
    if opener == OPEN_BRACE:
        return CLOSE_BRACE
    if opener == OPEN_BRACKET:
        return CLOSE_BRACKET
    return CLOSE_PAREN


def _is_set(scanner: Scanner) -> Reading[bool]:
    """After a brace: whether the first member has no colon."""
    bookmark = scanner.bookmark()
    while scanner.skip_space():
        yield
    if scanner.peek() != CLOSE_BRACE and not (yield from _read_string(scanner, [], PYTHON)):
        yield from read_scalar(scanner)
    while scanner.skip_space():
        yield
    found = scanner.peek() != COLON and bool(scanner.slice(bookmark.offset, scanner.offset()).strip())
    scanner.restore(bookmark)
    if found:
        scanner.repaired(bookmark.offset - 1, "a set stands for a list")
    return found


def next_member(scanner: Scanner, out: list[str], notation: Notation, closer: int, first: bool) -> Reading[bool]:
    """Move on to a container's next member, or else past its closer."""
    while _pass_space(scanner, out, notation):
        yield
    start = scanner.offset()
    comma = not first and scanner.peek() == COMMA
    if comma:
        scanner.skip()
        while scanner.skip_space():
            yield
    after = scanner.offset()
    # In a list, two commas may stand around a member that was left out.
    while comma and notation.repairs and closer == CLOSE_BRACE and scanner.peek() == COMMA:
        scanner.skip()
        while scanner.skip_space():
            yield
    closes = scanner.peek() == closer and (notation.lenient or notation.repairs or not comma)
    if scanner.offset() > after or (closes and comma and not notation.lenient):
        scanner.repaired(start, "a comma is surplus")
    if closes:
        scanner.skip()
        return False
    if first:
        return True
    if not comma:
        yield from _repair_missing_comma(scanner, notation, closer)
    if notation.lenient:
        out.append(", ")
    elif after == start + 1:
        out.append(",")
    else:
        out.append(scanner.slice(start, after))
    return True


def _repair_missing_comma(scanner: Scanner, notation: Notation, closer: int) -> Reading[None]:
    """Note a missing comma before a bare key of one word. Raise anywhere else."""
    if notation.delimiter is None or closer != CLOSE_BRACE or not is_letter(scanner.peek()):
        raise MalformedCall(f"a comma or {chr(closer)!r} was expected")
    bookmark = scanner.bookmark()
    key = yield from _read_bare(scanner, _BARE_KEY_ENDS)
    if " " in key.partition("=")[0].rstrip():
        raise MalformedCall("words stand between members")
    scanner.restore(bookmark)
    scanner.repaired(bookmark.offset, "a comma is missing")


def read_key(scanner: Scanner, notation: Notation, schema: Schema | None) -> Reading[str]:
    """Read a key and its colon, and return them as JSON. The `schema` is the object's."""
    key: list[str] = []
    start = scanner.offset()
    if not notation.lenient:
        if scanner.peek() != QUOTE:
            raise MalformedCall("a quoted key was expected")
        yield from read_json_string(scanner, key, notation.repairs)
    elif not (yield from _read_string(scanner, key, notation)):
        if notation.delimiter is None:
            key.append(quote((yield from _read_word(scanner, PYTHON, None))))
        else:
            word = yield from _read_bare(scanner, _BARE_KEY_ENDS)
            name, equals, rest = word.partition("=")
            if name and equals and (scanner.peek() != COLON or rest.lstrip().startswith(("'", '"'))):
                scanner.seek(start + len(name) + 1)
                scanner.repaired(start, "an equals sign stands for a colon")
                return quote(name.rstrip()) + ": "
            key.append(quote((yield from _extend_bare_key(scanner, start, word, schema))))
    while _pass_space(scanner, key, notation):
        yield
    scanner.expect(COLON)
    key.append(": " if notation.lenient else ":")
    return "".join(key)


def _extend_bare_key(scanner: Scanner, start: int, word: str, schema: Schema | None) -> Reading[str]:
    """Read on to the end of a key such as `page[size]` or, if the schema declares it, `xml:lang`."""
    if scanner.peek() == OPEN_BRACKET:
        yield from _read_bare(scanner, _BRACKETED_KEY_ENDS)
        word = scanner.slice(start, scanner.offset()).rstrip()
        if word.count("[") != word.count("]"):
            raise MalformedCall("a key's brackets do not match")
    if schema is not None and scanner.peek() == COLON:
        for key in schema.keys_starting_with(word + ":"):
            if (yield from scanner.at_word(Word(key[len(word) :] + ":"))):
                scanner.skip(len(key) - len(word))
                return key
    return word


def key_text(key: str) -> str:
    """Take the key itself out of what `read_key` returns in a lenient notation."""
    quoted = key.removesuffix(": ")
    if "\\" in quoted:
        return str(json.loads(quoted))
    return quoted[1:-1]


def _read_string(scanner: Scanner, out: list[str], notation: Notation) -> Reading[bool]:
    """Read a string of a lenient notation, if one is next."""
    if (yield from scanner.at_word(notation.delimiter)):
        out.append('"')
        yield from read_delimited(scanner, RawText(out), notation)
        return True
    raw = is_letter(scanner.peek()) and (yield from scanner.at_any(_RAW_PREFIXES))
    if raw:
        scanner.skip()
    elif scanner.peek() != QUOTE and scanner.peek() != APOSTROPHE:
        return False
    yield from read_python_string(scanner, out, raw)
    return True


def read_delimited(scanner: Scanner, value: RawText, notation: Notation) -> Reading[None]:
    """Read from the notation's delimiter, which is at the cursor, to the next one."""
    delimiter = notation.string_end.words[0]
    scanner.skip(len(delimiter.text))
    while True:
        if value.take(scanner, notation.string_end):
            yield
        elif (yield from scanner.at_word(delimiter)):
            break
        else:
            value.add(scanner.take(1))
    scanner.skip(len(delimiter.text))
    value.close()


def _read_word(scanner: Scanner, notation: Notation, schema: Schema | None) -> Reading[str]:
    """Read a value that has no quotes, and return it as JSON."""
    start = scanner.offset()
    bare = notation.delimiter is not None  # whether a word that is no literal is a string
    if bare:
        word = yield from _read_bare(scanner, _BARE_VALUE_ENDS)
    else:
        word = yield from read_scalar(scanner)
    literal = scalar_as_json(word, notation.lenient)
    if literal and not bare:
        return literal
    types = ANY if schema is None else schema.types()
    if word.isascii() and word.isdigit() and not literal and types & INTEGER and not types & STRING:
        scanner.repaired(start, "a number has leading zeros")
        return word.lstrip("0") or "0"
    if not bare:
        raise MalformedCall("a value was expected")
    if literal and (type_of(literal) & types or not types & STRING):
        return literal
    return quote(word)


def _read_bare(scanner: Scanner, enders: str) -> Reading[str]:
    """Take the text up to one of the `enders`, without the whitespace at its end."""
    start = scanner.offset()
    while True:
        while scanner.waiting():
            yield
        if scanner.peek() == END or chr(scanner.peek()) in enders:
            break
        scanner.skip()
        if scanner.offset() - start > MAX_NAME_LENGTH:
            raise MalformedCall(f"a bare word is longer than {MAX_NAME_LENGTH} characters")
    word = scanner.slice(start, scanner.offset()).rstrip()
    if not word:
        raise MalformedCall("a key or a value was expected")
    return word


def _pass_space(scanner: Scanner, out: list[str], notation: Notation) -> bool:
    """Pass the whitespace in view, copying it if the notation is JSON, and say whether to wait and call again."""
    count = scanner.space_ahead()
    if count and not notation.lenient:
        out.append(scanner.take(count))
    else:
        scanner.skip(count)
    return scanner.waiting()


def to_json(text: str, notation: Notation) -> str:
    """Write a whole text as one JSON value. Return "" if it is not one value of the notation."""
    scanner = Scanner(text)
    scanner.finish(truncated=False)
    out: list[str] = []
    try:
        resume(read_only_value(scanner, out, notation))
    except MalformedCall:
        return ""
    return "".join(out)


def read_only_value(scanner: Scanner, out: list[str], notation: Notation) -> Reading[None]:
    """Read a value that has nothing but whitespace around it."""
    while scanner.skip_space():
        yield
    yield from read_value(scanner, out, notation, depth=1)
    while scanner.skip_space():
        yield
    if scanner.peek() != END:
        raise MalformedCall("text follows the value")
