"""Reading from the end of a prompt where the output starts: in content, in reasoning or inside a call.

The answer is a piece of the prompt, from the marker that is still open. The machine replays it before the
output and sends none of it, and so arrives in the right state by its usual rules.
"""

import re
from collections.abc import Iterable
from typing import Final

from unspool.formats import patterns
from unspool.formats.call_ids import next_index
from unspool.formats.format import USUAL_TURN_MARKERS, Format

_FIRST_LOOK: Final = 256
# A turn's opening lines name the role and end in punctuation; a marker in mid-sentence is only mentioned.
_ROLE_BEFORE: Final = re.compile(r"(?:^|[\n>\]:：])[ \t]*\Z")
_ROLE_LENGTH: Final = 32
_BLANK: Final = re.compile(r"\s*")
_UNMARKED_CALL: Final = re.compile(r"\s*+\w*+\s*+(?=[\[{])")


class PromptReader:
    """Finds a format's open markers in prompts. Without `calls`, call syntax is text."""

    def __init__(self, format: Format, calls: bool) -> None:
        syntaxes = format.calls if calls else ()
        call_starts = [syntax.open.strip() or syntax.head for syntax in syntaxes]
        marked_starts = [start for start in call_starts if len(patterns.lead(start)) > 1]
        self._has_unmarked_calls = len(marked_starts) < len(call_starts)

        openers: list[str] = []
        closers: list[str] = []
        self._without_prompt = ""
        if format.reasoning is not None:
            openers = [format.reasoning.open, *format.reasoning.also_open]
            closers = [format.reasoning.close, *format.reasoning.also_close, *format.content_open]
            if format.reasoning.starts_open:
                self._without_prompt = format.reasoning.open
        self._reasoning_opener = _any_of(openers)
        self._reasoning_closer = _any_of(closers)
        self._other_opener = _any_of([*marked_starts, *format.content_open], partly=True)
        leads = [patterns.lead(marker) for marker in [*marked_starts, *format.content_open, *openers]]
        self._begun_openers = tuple({lead[:length] for lead in leads for length in range(2, len(lead))})
        self._header = _any_of([format.channels.start] if format.channels else [])

        # These part turns, which keeps a user's `<think>` from opening the answer's.
        boundaries = USUAL_TURN_MARKERS
        own = _any_of([marker for marker in (format.turn_start, *format.end) if marker])
        if own is not None:
            boundaries = f"{own.pattern}|{boundaries}"
        self._boundary = re.compile(boundaries)
        self._markers = "\n".join(format.markers)

        # The text that stands once in each call, if call ids are counted across the conversation; and its end.
        self.counted = ""
        self._call_end = ""
        if syntaxes and "{index}" in format.call_id:
            self.counted = patterns.lead(syntaxes[0].head)
            self._call_end = patterns.lead(syntaxes[0].tail)

    def call_index(self, history: str, replay: str) -> int:
        """Work out the index of the next call, or of the one that the prompt has begun."""
        if not self.counted:
            return 0
        ids = re.findall(rf"{re.escape(self.counted)}([^<\n]*)", history)
        last_end = replay.rfind(self._call_end) if self._call_end else -1
        if replay.rfind(self.counted) > last_end:
            ids = ids[:-1]
        return next_index(ids)

    def replay(self, prompt: str | None) -> str:
        """Find what to replay of a prompt, or of its end. None is no prompt."""
        if prompt is None:
            return self._without_prompt
        if not prompt:
            return ""
        turn = self._last_turn(prompt)
        header = _last(self._header, turn)
        if header is not None:
            return turn[header.start() :]

        closer = _last(self._reasoning_closer, turn)
        after_closer = 0 if closer is None else closer.end()
        reasoning = self._open_reasoning(turn, after_closer)
        if reasoning:
            return reasoning
        if closer is not None and after_closer == len(turn):
            return closer[0]

        opener = _last(self._other_opener, turn)
        if opener is not None and (closer is None or closer.start() <= opener.start()):
            return turn[opener.start() :]
        if turn.endswith(self._begun_openers):
            return max(filter(turn.endswith, self._begun_openers), key=len)
        if self._has_unmarked_calls and (before_call := _UNMARKED_CALL.match(turn, after_closer)):
            return turn[before_call.end() :]
        return ""

    def _open_reasoning(self, turn: str, start: int) -> str:
        """Return the turn from the first reasoning opener after `start` that is not only mentioned, or ""."""
        if self._reasoning_opener is None:
            return ""
        for opener in self._reasoning_opener.finditer(turn, start):
            before = turn[max(opener.start() - _ROLE_LENGTH, 0) : opener.start()]
            if _ROLE_BEFORE.search(before) or _BLANK.fullmatch(turn, opener.end()):
                return turn[opener.start() :]
        return ""

    def _last_turn(self, prompt: str) -> str:
        """Cut off the prompt's last turn, looking at no more of a long prompt than that takes."""
        length = _FIRST_LOOK
        while True:
            tail = prompt[-length:]
            ends = [found.end() for found in self._boundary.finditer(tail) if found[0] not in self._markers]
            if ends or length >= len(prompt) or _last(self._header, tail):
                return tail[max(ends, default=0) :]
            length *= 8


def _any_of(markers: Iterable[str], partly: bool = False) -> re.Pattern[str] | None:
    """Compile a search for the markers up to their first hole; with `partly`, also for their first words at the end."""
    choices = []
    for marker in markers:
        words = patterns.HOLE.split(marker)[0].split()
        first, *rest = map(re.escape, words)
        if partly:
            rest = [rf"(?:{word}|\Z)" for word in rest]
        choices.append(r"\s*".join([first, *rest]))
    if not choices:
        return None
    return re.compile("|".join(choices))


def _last(pattern: re.Pattern[str] | None, text: str) -> re.Match[str] | None:
    """Find a pattern's last match."""
    last = None
    if pattern is not None:
        for found in pattern.finditer(text):
            last = found
    return last
