"""Reading from the end of a prompt where the output starts: in content, in reasoning or inside a call.

The answer is a piece of the prompt, from the marker that is still open. The machine replays it before the
output and sends none of it, and so arrives in the right state by its usual rules.
"""

import re
from collections.abc import Iterable

from unspool.formats import patterns
from unspool.formats.call_ids import next_index
from unspool.formats.format import USUAL_TURN_MARKERS, Format

_FIRST_LOOK = 256
# A turn's opening lines name the role and end in punctuation; a marker in mid-sentence is only mentioned.
_ROLE_BEFORE = re.compile(r"(?:^|[\n>\]:：])[ \t]*\Z")
_BLANK = re.compile(r"\s*")
_UNMARKED_CALL = re.compile(r"\s*+\w*+\s*+(?=[\[{])")


class PromptReader:
    def __init__(self, format: Format, calls: bool) -> None:
        reasoning = format.reasoning
        syntaxes = format.calls if calls else ()
        entries = [syntax.open.strip() or syntax.head for syntax in syntaxes]
        marked = [entry for entry in entries if len(patterns.lead(entry)) > 1]
        self._unmarked = len(marked) < len(entries)
        self._entry = _any_of([*marked, *format.content_open], partly=True)
        opens = [reasoning.open, *reasoning.also_open] if reasoning else []
        openers = [patterns.lead(marker) for marker in [*marked, *format.content_open, *opens]]
        self._begun = tuple({word[:length] for word in openers for length in range(2, len(word))})
        self._header = _any_of([format.channels.start] if format.channels else [])
        self._opener = _any_of(opens)
        self._closer = _any_of([reasoning.close, *reasoning.also_close, *format.content_open] if reasoning else [])
        # These part turns, which keeps a user's `<think>` from opening the answer's.
        own = _any_of([marker for marker in (format.turn_start, *format.end) if marker])
        self._boundary = re.compile(f"{own.pattern}|{USUAL_TURN_MARKERS}" if own else USUAL_TURN_MARKERS)
        self._markers = "\n".join(format.markers)
        self._without_prompt = reasoning.open if reasoning and reasoning.starts_open else ""
        # The text that stands once in each call, if call ids are counted across the conversation.
        self.counted = patterns.lead(syntaxes[0].head) if syntaxes and "{index}" in format.call_id else ""
        self._call_end = patterns.lead(syntaxes[0].tail) if syntaxes else ""

    def call_index(self, history: str, replay: str) -> int:
        """The index of the next call, or of the one that the prompt has begun."""
        if not self.counted:
            return 0
        ids = re.findall(rf"{re.escape(self.counted)}([^<\n]*)", history)
        begun = replay.rfind(self.counted) > (replay.rfind(self._call_end) if self._call_end else -1)
        return next_index(ids[:-1] if begun else ids)

    def replay(self, prompt: str | None) -> str:
        """What to replay of a prompt, or of its end. None is no prompt."""
        if prompt is None:
            return self._without_prompt
        if not prompt:
            return ""
        turn = self._last_turn(prompt)
        if header := _last(self._header, turn):
            return turn[header.start() :]
        closer = _last(self._closer, turn)
        for opener in self._opener.finditer(turn, closer.end() if closer else 0) if self._opener else ():
            before = turn[max(opener.start() - 32, 0) : opener.start()]
            if _ROLE_BEFORE.search(before) or _BLANK.fullmatch(turn, opener.end()):
                return turn[opener.start() :]
        if closer and closer.end() == len(turn):
            return closer[0]
        entry = _last(self._entry, turn)
        if entry and not (closer and closer.start() > entry.start()):
            return turn[entry.start() :]
        if turn.endswith(self._begun):
            return max(filter(turn.endswith, self._begun), key=len)
        unmarked = _UNMARKED_CALL.match(turn, closer.end() if closer else 0) if self._unmarked else None
        return turn[unmarked.end() :] if unmarked else ""

    def _last_turn(self, prompt: str) -> str:
        length = _FIRST_LOOK
        while True:
            tail = prompt[-length:]
            ends = [found.end() for found in self._boundary.finditer(tail) if found[0] not in self._markers]
            if ends or length >= len(prompt) or _last(self._header, tail):
                return tail[max(ends, default=0) :]
            length *= 8


def _any_of(markers: Iterable[str], partly: bool = False) -> re.Pattern[str] | None:
    """Finds the markers up to their first hole; with `partly`, also a marker's first words at the very end."""
    choices = []
    for marker in markers:
        words = patterns.HOLE.split(marker)[0].split()
        first, *rest = map(re.escape, words)
        choices.append(first + "".join(rf"\s*(?:{word}|\Z)" if partly else rf"\s*{word}" for word in rest))
    return re.compile("|".join(choices)) if choices else None


def _last(pattern: re.Pattern[str] | None, text: str) -> re.Match[str] | None:
    last = None
    for last in pattern.finditer(text) if pattern else ():  # noqa: B007
        pass
    return last
