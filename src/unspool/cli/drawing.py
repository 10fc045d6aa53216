"""A replay as rows of text. Colour only repeats what the characters say, so a pipe loses nothing."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text

from unspool.cli.replay import Replay
from unspool.decoding.vocabulary import Vocabulary
from unspool.message import Message

LEGEND = "│ ends a token   ~ buffered, and sent with a later token   ! part of a problem"

_STYLES = {"reasoning": "magenta", "content": "green", "tool_call": "cyan", "problem": "red", "marker": "yellow"}
_MARGIN = 21
_BYTES = {0xDC00 + byte: f"\\x{byte:02x}" for byte in range(0x80, 0x100)}
_NOT_PLAIN = re.compile(r"[^\n -~]+")


@dataclass(frozen=True)
class _Cell:
    index: int
    text: str
    held: bool


def draw(replay: Replay, output: Sequence[int] | str, vocabulary: Vocabulary, width: int) -> Iterator[Text]:
    """The tokens, a new row for each field and problem, and then the message."""
    separator = "" if isinstance(output, str) else "│"
    in_problem = {index for tokens in replay.problem_tokens for index in tokens}
    notes: dict[int, list[Text]] = {}
    for problem, tokens in zip(replay.message.problems, replay.problem_tokens, strict=True):
        notes.setdefault(tokens.stop - 1, []).append(_note(problem.kind, problem.detail))

    for label, style, indices in _stretches(replay.message, len(output), in_problem, set(notes)):
        cells = [_Cell(index, _spell(output[index], vocabulary), index in replay.held) for index in indices]
        flag = "!" if indices[0] in in_problem else " "
        for row in _wrap(cells, width - _MARGIN, len(separator)):
            margin = Text.assemble((f"{row[0].index:>6} ", "dim"), (f"{label:<11} ", style), (f"{flag} ", "bold red"))
            yield margin + _row([cell.text for cell in row], separator, style)
            if any(cell.held for cell in row):
                marks = (("~" if cell.held else " ") * cell_len(cell.text) for cell in row)
                yield Text(" " * _MARGIN + (" " * len(separator)).join(marks).rstrip(), "dim")
        yield from notes.pop(indices[-1], ())
    for left in notes.values():
        yield from left
    for name in replay.broken_off:
        yield _note("broke off", f"a streaming client has already been sent the start of the call to {name}")
    yield Text()
    yield from _message(replay.message)


def shown(text: str) -> str:
    """Brackets set escapes apart from a backslash that the model wrote."""
    return _NOT_PLAIN.sub(_bracket_escapes, text).replace("\n", "↵")


def _bracket_escapes(found: re.Match[str]) -> str:
    runs = ((printable, "".join(run)) for printable, run in groupby(found[0], str.isprintable))
    return "".join(run if printable else f"‹{_escapes(run)}›" for printable, run in runs)


def _escapes(text: str) -> str:
    return "".join(_BYTES.get(ord(each)) or ascii(each)[1:-1] for each in text)


def _spell(token: int | str, vocabulary: Vocabulary) -> str:
    if isinstance(token, str):
        return shown(token)
    return shown(vocabulary.token_bytes(token).decode(errors="surrogateescape")) or f"‹id {token}›"


def _stretches(
    message: Message, count: int, in_problem: set[int], problem_ends: set[int]
) -> Iterator[tuple[str, str, range]]:
    """The spans, each with its label and style, cut where a problem starts or ends."""
    for span in message.spans:
        label = span.field if span.index is None else f"{span.field} {span.index}"
        start = span.start
        for end in range(span.start + 1, span.end + 1):
            if end == span.end or end - 1 in problem_ends or (end in in_problem) != (start in in_problem):
                yield label, _STYLES[span.field], range(start, end)
                start = end
    read = message.spans[-1].end if message.spans else 0
    if read < count:
        yield "after end", "dim", range(read, count)


def _wrap(cells: list[_Cell], width: int, gap: int) -> Iterator[list[_Cell]]:
    row: list[_Cell] = []
    used = 0
    for cell in cells:
        if row and used + cell_len(cell.text) + gap > width:
            yield row
            row, used = [], 0
        row.append(cell)
        used += cell_len(cell.text) + gap
    yield row


def _row(texts: list[str], separator: str, style: str) -> Text:
    if not separator:
        return Text("".join(texts), style)
    return Text.assemble(*(part for text in texts for part in ((text, style), (separator, "dim"))))


def _note(kind: str, detail: str) -> Text:
    return Text(f"{'!':>{_MARGIN - 1}} {kind}: {shown(detail)}", "bold red")


def _message(message: Message) -> Iterator[Text]:
    parts = [("reasoning", "reasoning", message.reasoning), ("content", "content", message.content)]
    for index, call in enumerate(message.tool_calls):
        parts.append((f"tool_call {index}", "tool_call", f"{call.name} {call.arguments}"))
    for label, field, text in parts:
        if text:
            yield Text.assemble(f"{'=':>6} ", (f"{label:<13} ", _STYLES[field]), shown(text))
    yield Text(f"{'=':>6} finish_reason {message.finish_reason}")
