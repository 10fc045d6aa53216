"""One nested value, in any of three dialects, as JSON text.

JSON is checked and copied as written. Python adds its own quotes, keywords and numbers, tuples and trailing
commas. The brace dialect adds to that bare keys and words, and strings between a marker that escape nothing.
"""

from typing import Final, final

from unspool.parsing.arguments.scalars import read_scalar, scalar_as_json
from unspool.parsing.arguments.strings import RawText, read_json_string, read_python_string
from unspool.parsing.characters import END, QUOTE, is_letter, quote
from unspool.parsing.markers import MarkerStarts, Word
from unspool.parsing.scanner import MAX_DEPTH, MAX_NAME_LENGTH, MalformedCall, Reading, Scanner, resume

OPEN_BRACE: Final = 123
CLOSE_BRACE: Final = 125
OPEN_BRACKET: Final = 91
OPEN_PAREN: Final = 40
CLOSE_PAREN: Final = 41
COMMA: Final = 44
COLON: Final = 58
APOSTROPHE: Final = 39

_RAW_PREFIXES: Final = [Word('r"'), Word("r'")]


@final
class Dialect:
    def __init__(self, lenient: bool, delimiter: Word | None = None) -> None:
        self.lenient = lenient
        self.delimiter = delimiter
        self.string_end = MarkerStarts([delimiter])


JSON: Final = Dialect(lenient=False)
PYTHON: Final = Dialect(lenient=True)


def read_value(scanner: Scanner, out: list[str], dialect: Dialect, depth: int = 0) -> Reading[None]:
    """Read the value at the cursor, which stands inside `depth` others."""
    # A stack and not recursion, so that resuming in a long string costs the same at any depth.
    closers: list[int] = []
    while True:
        while _space(scanner, out, dialect):
            yield
        char = scanner.peek()
        if char == OPEN_BRACE or char == OPEN_BRACKET or (char == OPEN_PAREN and dialect.lenient):
            if depth + len(closers) == MAX_DEPTH:
                raise MalformedCall(f"values nest more than {MAX_DEPTH} deep")
            scanner.skip()
            closers.append(CLOSE_PAREN if char == OPEN_PAREN else char + 2)
            out.append("{" if char == OPEN_BRACE else "[")
            first = True
        else:
            if char == QUOTE and not dialect.lenient:
                yield from read_json_string(scanner, out)
            elif not (dialect.lenient and (yield from _read_string(scanner, out, dialect))):
                out.append((yield from _read_word(scanner, dialect)))
            first = False
        while closers and not (yield from next_member(scanner, out, dialect, closers[-1], first)):
            out.append("}" if closers.pop() == CLOSE_BRACE else "]")
            first = False
        if not closers:
            return
        if closers[-1] == CLOSE_BRACE:
            out.append((yield from read_key(scanner, dialect)))


def next_member(scanner: Scanner, out: list[str], dialect: Dialect, closer: int, first: bool) -> Reading[bool]:
    """Move on to a container's next member, or else past its closer."""
    while _space(scanner, out, dialect):
        yield
    comma = not first and scanner.peek() == COMMA
    if comma:
        scanner.skip()
        if not dialect.lenient:
            out.append(",")
        while _space(scanner, out, dialect):
            yield
    if scanner.peek() == closer and (dialect.lenient or not comma):
        scanner.skip()
        return False
    if not first and not comma:
        raise MalformedCall(f"a comma or {chr(closer)!r} was expected")
    if comma and dialect.lenient:
        out.append(", ")
    return True


def read_key(scanner: Scanner, dialect: Dialect) -> Reading[str]:
    """Read a key and its colon."""
    key: list[str] = []
    if not dialect.lenient:
        if scanner.peek() != QUOTE:
            raise MalformedCall("a quoted key was expected")
        yield from read_json_string(scanner, key)
    elif not (yield from _read_string(scanner, key, dialect)):
        if dialect.delimiter is None:
            key.append(quote((yield from read_scalar(scanner, True))))
        else:
            key.append(quote((yield from _read_bare(scanner, ":,{}[]<\n"))))
    while _space(scanner, key, dialect):
        yield
    scanner.expect(COLON)
    key.append(": " if dialect.lenient else ":")
    return "".join(key)


def _read_string(scanner: Scanner, out: list[str], dialect: Dialect) -> Reading[bool]:
    """Read a string of a lenient dialect, if one is next."""
    if (yield from scanner.at_word(dialect.delimiter)):
        out.append('"')
        yield from read_delimited(scanner, RawText(out), dialect)
        return True
    raw = False
    if is_letter(scanner.peek()):
        raw = (yield from scanner.at_word(_RAW_PREFIXES[0])) or (yield from scanner.at_word(_RAW_PREFIXES[1]))
    if raw:
        scanner.skip()
    elif scanner.peek() != QUOTE and scanner.peek() != APOSTROPHE:
        return False
    yield from read_python_string(scanner, out, raw)
    return True


def read_delimited(scanner: Scanner, value: RawText, dialect: Dialect) -> Reading[None]:
    """Read from the dialect's delimiter, which is at the cursor, to the next one."""
    delimiter = dialect.string_end.words[0]
    scanner.skip(len(delimiter.text))
    while True:
        if value.take(scanner, dialect.string_end):
            yield
        elif (yield from scanner.at_word(delimiter)):
            break
        else:
            value.add(scanner.take(1))
    scanner.skip(len(delimiter.text))
    value.close()


def _read_word(scanner: Scanner, dialect: Dialect) -> Reading[str]:
    if dialect.delimiter is None:
        return (yield from read_scalar(scanner, dialect.lenient))
    word = yield from _read_bare(scanner, ",{}[])<\n")
    return scalar_as_json(word, True) or quote(word)


def _read_bare(scanner: Scanner, enders: str) -> Reading[str]:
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


def _space(scanner: Scanner, out: list[str], dialect: Dialect) -> bool:
    """Pass the whitespace in view, copying it if the dialect is JSON, and say whether to wait and call again."""
    count = scanner.space_ahead()
    if count and not dialect.lenient:
        out.append(scanner.take(count))
    else:
        scanner.skip(count)
    return scanner.waiting()


def as_json(text: str, dialect: Dialect) -> str:
    """The whole text as one JSON value, or "" if it is not one value of the dialect."""
    scanner = Scanner(text)
    scanner.finish(truncated=False)
    out: list[str] = []
    try:
        resume(read_only_value(scanner, out, dialect))
    except MalformedCall:
        return ""
    return "".join(out)


def read_only_value(scanner: Scanner, out: list[str], dialect: Dialect) -> Reading[None]:
    """Read a value that has nothing but whitespace around it."""
    while scanner.skip_space():
        yield
    yield from read_value(scanner, out, dialect, 1)
    while scanner.skip_space():
        yield
    if scanner.peek() != END:
        raise MalformedCall("text follows the value")
