"""Finding the model's own turns in a rollout that has no mask, by what its template writes around the others'.

Trainers log a whole tool loop as one text, and most leave the special tokens out. So each way in which the template
opens and closes another's message is looked for twice: as it is written, and without those tokens.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from unspool.chat.request import Call, ChatMessage, ChatRequest, Text, Thinking
from unspool.chat.tools import function_tool
from unspool.derivation.markup import TAG
from unspool.derivation.seams import Seams
from unspool.errors import UnspoolError
from unspool.model import Model, renderer_of

_TEXT, _NAME, _ID = "Qztext", "qzname", "Qzcallid0"
# What differs from one result to the next: the tool's name, and the call's id or number.
_VARYING = re.compile(rf"{_NAME}|{_ID}|\d+")


class OwnTurn(NamedTuple):
    """The model wrote the characters from `start` to `end`, after the text `prompt` if that is not the first turn."""

    start: int
    end: int
    prompt: str


class _Aside(NamedTuple):
    """What stands before another's message, and what leads from it to the model's next turn.

    Unless the opening `is_markup`, the model may have written it as words, and it counts only if the closing follows.
    """

    is_result: bool
    opening: re.Pattern[str]
    closing: re.Pattern[str] | None
    is_markup: bool


class Speakers:
    def __init__(self, model: Model) -> None:
        self._asides = list(_asides(model))

    def own_turns(self, text: str, has_user_turns: bool) -> list[OwnTurn]:
        """The model's turns in a text, between the tools' results and, if there can be any, the user's messages."""
        found = {aside: _find(aside, text, 0) for aside in self._asides if aside.is_result or has_user_turns}
        turns: list[OwnTurn] = []
        start, prompt = 0, ""
        while True:
            # Only an aside that was passed is looked for again, so the text is gone through once for each.
            found = {
                aside: place if place[0] >= start else _find(aside, text, start)
                for aside, place in found.items()
                if place
            }
            places = [place for place in found.values() if place]
            if not places:
                return [*turns, OwnTurn(start, len(text), prompt)]
            end, closing = min(places, key=lambda place: place[0])
            turns.append(OwnTurn(start, end, prompt))
            if closing is None or closing.end() == len(text):  # the rollout was cut before the model's next turn
                return turns
            start, prompt = closing.end(), closing[0]


def _find(aside: _Aside, text: str, start: int) -> tuple[int, re.Match[str] | None] | None:
    """Where the next such aside begins, and its closing."""
    opening = aside.opening.search(text, start)
    if opening is None:
        return None
    closing = aside.closing.search(text, opening.end()) if aside.closing else None
    if closing is None and not (aside.is_markup and aside.is_result):
        return None
    return opening.start(), closing


def _asides(model: Model) -> Iterator[_Aside]:
    vocabulary = model.vocabulary
    special = [spelling for spelling, token in vocabulary.added_tokens.items() if token in vocabulary.special_ids]
    for is_result in (True, False):
        # A model with no template, or with one that cannot be extended, has no rollouts of several turns.
        with suppress(UnspoolError):
            ways = [_around(model, is_result, thinks) for thinks in (None, True, False)]
            opening = ways[0][0]
            closings = sorted({closing for _, closing in ways}, key=len, reverse=True)
            for dropped in ([], special):
                start = _without(dropped, opening)
                # Some trainers go on right after the end token, without the newline that the template has there.
                start = start.lstrip() if _stands_out(start.lstrip()) else start
                if _stands_out(start):
                    ends = [_pattern(end) for each in closings if _stands_out(end := _without(dropped, each))]
                    ending = re.compile("|".join(ends)) if ends else None
                    yield _Aside(is_result, re.compile(_pattern(start)), ending, is_markup=bool(TAG.search(start)))


def _around(model: Model, is_result: bool, thinks: bool | None) -> tuple[str, str]:
    """What the template writes before and after a result, or a user's message."""
    question = ChatMessage("user", (Text(_TEXT),))
    turn, added, tools = ChatMessage("assistant"), question, []
    if is_result:
        turn = ChatMessage("assistant", calls=(Call(_ID, _NAME, "{}"),))
        added = ChatMessage("tool", (Text(_TEXT),), call_id=_ID)
        tools = [function_tool(_NAME, "A tool.", {"type": "object", "properties": {}})]
    request = ChatRequest(messages=[], tools=tools, thinking=Thinking(thinks))
    seam = Seams(renderer_of(model), request, model.stop_ids).after([question, turn], [added])
    before, _, after = seam.rest.partition(_TEXT)
    # The end stays with the model's turn, unless it is all that opens the next speaker's.
    return before if before.strip() == seam.end else before.removeprefix(seam.end), after


def _stands_out(text: str) -> bool:
    """Whether it is more than a word that any sentence may have."""
    return bool(text.strip()) and ("\n" in text or TAG.search(text) is not None)


def _without(spellings: list[str], text: str) -> str:
    for spelling in spellings:
        text = text.replace(spelling, "")
    return text


def _pattern(text: str) -> str:
    return r"[\w.:-]{1,256}".join(map(re.escape, _VARYING.split(text)))
