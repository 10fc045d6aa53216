"""What a template writes between an assistant's turn and the start of its next, read off one rendering.

The turn is replaced by a stand-in that ends in a placeholder. What follows that is the turn's own closers, the marker
that ends it, the new messages, and the next prompt.
"""

import json
import re
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any, NamedTuple

from unspool.derivation.markup import ATOM
from unspool.errors import RequestError, TemplateError
from unspool.formats import Format
from unspool.formats.writing import write_turn
from unspool.prompts.discovery import ASK
from unspool.prompts.probes import CALL, CONTENT, FOLLOW_UP, REASONING, VALUES, Turn
from unspool.prompts.renderer import PLACEHOLDER

History = list[dict[str, Any]]
Render = Callable[[History], str]

_NEXT = PLACEHOLDER.swapcase()
_STAND_IN = {"qzkey": PLACEHOLDER}
# Past this many messages a history is left out, where that changes nothing. A turn then costs the same however late.
_SHORT = 16


class Seam(NamedTuple):
    """`closers` are what the model writes after its last value or word. `rest` starts with `end`, if there is one."""

    closers: str
    end: str
    rest: str


class Seams:
    """`render` gives a history's prompt. `ends` are the markers, besides the format's, that may end a turn."""

    def __init__(self, render: Render, format: Format, ends: Collection[str] = ()) -> None:
        self._render = render
        self._format = format
        markers = {end.strip() for end in (*ends, *format.end, *(format.channels.ends if format.channels else ()))}
        self._ends = re.compile("|".join(map(re.escape, sorted(markers - {""}, key=len, reverse=True))) or "(?!)")
        self._looks_back: bool | None = None

    def after(self, history: History, added: History) -> Seam:
        """`history` ends with the assistant's turn."""
        if len(history) > _SHORT and self._looks_back is None:
            self._looks_back = self._counts_earlier_turns()
        return self._seam(history if len(history) <= _SHORT or self._looks_back else _shortened(history), added)

    def rewrites(self, thinks: bool) -> str:
        """What the template changes in a turn once more follows; "" if it leaves earlier turns alone."""
        history = _loop(self._format, 1, REASONING if thinks else "")
        for turns, count in enumerate(range(1, len(history), 2), 1):
            self.after(history[: count + 1], [history[count + 1]])
            later, when = self._render(history[: count + 2]), f"once a {history[count + 1]['role']} message follows"
            if thinks and later.count(REASONING) < turns:
                return f"it drops a turn's reasoning {when}"
            if not later.startswith(self._render(history[:count])):
                return f"it changes a turn's prompt {when}"
            alone = self._render(history[: count + 1])
            last = max(alone.rfind(VALUES[1]), alone.rfind(CONTENT), 0)
            if (end := self._ends.search(alone, last)) and not later.startswith(alone[: end.start()].rstrip()):
                return f"it writes a turn differently {when}"
        return ""

    def _seam(self, history: History, added: History) -> Seam:
        *earlier, turn = history
        marked = [{**message, "content": _NEXT} for message in added]
        # A template that takes one call at a time would put results between the calls.
        for calls in (turn.get("tool_calls", []), turn.get("tool_calls", [])[:1]):
            before = [*earlier, _stand_in(calls)]
            head, found, tail = self._render(before + marked).rpartition(PLACEHOLDER)
            if found and _NEXT not in head and _NEXT in tail:
                break
        else:
            fault = "writes the new messages before the turn that they follow" if found else "leaves the turn out"
            raise TemplateError(f"This conversation cannot be extended, since the chat template {fault}.")
        between = tail.partition(_NEXT)[0]
        end = self._ends.search(between)
        closers = between[: end.start()] if end else self._closers(calls, between)
        text = self._render(before + added).rpartition(PLACEHOLDER)[2]
        return Seam(closers, end[0] if end else "", text[len(closers) :])

    def _closers(self, calls: list[dict[str, Any]], text: str) -> str:
        """Where no marker ends the turn, it runs through the last of the format's closers that the template writes."""
        written = [(call["function"]["name"], _STAND_IN) for call in calls if self._format.reads_calls]
        turn = write_turn(self._format, "", "" if written else PLACEHOLDER, written)
        atoms = ATOM.findall(turn.rpartition(PLACEHOLDER)[2])
        last = next((atom for atom in reversed(atoms) if atom in text), None)
        return "" if last is None else "".join(re.split(f"({re.escape(last)})", text)[: 2 * atoms.count(last)])

    def _counts_earlier_turns(self) -> bool:
        history = _loop(self._format, 2)
        pairs = [(history[:count], history[count : count + 1]) for count in range(2, len(history), 2)]
        try:
            return any(self._seam(past, added) != self._seam(_shortened(past), added) for past, added in pairs)
        except (TemplateError, RequestError):
            return True


def _stand_in(calls: list[dict[str, Any]]) -> dict[str, Any]:
    if not calls:
        return {"role": "assistant", "content": PLACEHOLDER}
    calls = [{**call, "function": {**call["function"], "arguments": json.dumps(_STAND_IN)}} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _shortened(history: History) -> History:
    """Some templates repeat the system prompt beside the last of the user's."""
    return [*takewhile(lambda message: message["role"] in ("system", "developer"), history), ASK, history[-1]]


def _loop(format: Format, rounds: int, reasoning: str = "") -> History:
    """A question and then, for each round, a call, its result, an answer and another question."""
    history: History = [ASK]
    for index in range(rounds):
        turn = Turn(reasoning, calls=(CALL,)).message()
        turn["tool_calls"][0]["id"] = id = f"Qzround{index:02}"
        history += [turn, {"role": "tool", "tool_call_id": id, "content": "Qzresult"}] if format.reads_calls else []
        history += [{"role": "assistant", "content": CONTENT, "reasoning_content": reasoning}]
        history += [{"role": "user", "content": f"{FOLLOW_UP}{index}"}]
    return history
