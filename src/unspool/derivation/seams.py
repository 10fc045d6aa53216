"""What a template writes between an assistant's turn and the start of its next, read off a rendering.

The turn is replaced by a stand-in that ends in a placeholder. What follows that is the turn's own closers, the marker
that ends it, the new messages, and the next prompt.
"""

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from unspool.chat.request import Call, ChatMessage, ChatRequest, Text
from unspool.derivation.markup import ATOM
from unspool.derivation.search import turn_ends
from unspool.errors import RequestError, TemplateError
from unspool.formats import Format
from unspool.formats.writing import write_turn
from unspool.prompts.probes import CALL, CONTENT, FOLLOW_UP, QUESTION, REASONING, VALUES
from unspool.prompts.renderer import Opening, Renderer

History = Sequence[ChatMessage]

# These stand for the end of the turn and for the text of each new message. No user can guess them.
_TURN, _NEXT = f"Qz{os.urandom(8).hex()}", f"Qz{os.urandom(8).hex()}"
_ARGUMENTS = {"qzkey": _TURN}
_ASK = ChatMessage("user", (Text(QUESTION),))
# Past this many messages a history is left out, where that changes nothing. A turn then costs the same however late.
_SHORT = 16


class Seam(NamedTuple):
    """`closers` are what the model writes after its last value or word. `rest` starts with `end`, if there is one."""

    closers: str
    end: str
    rest: str


class _Ending(NamedTuple):
    """How a turn ends before some messages. `one_call` if the template takes only one call at a time."""

    closers: str
    end: str
    one_call: bool


@dataclass
class _Learned:
    """What renderings have shown of one template, so that most seams take only one more.

    `endings` is by the turn's number of calls, up to two, and the roles that follow it.
    """

    end_markers: re.Pattern[str]
    counts_turns: bool | None = None
    endings: dict[tuple[int, tuple[str, ...]], _Ending] = field(default_factory=dict)


_learned: WeakKeyDictionary[Renderer, dict[object, _Learned]] = WeakKeyDictionary()


class Seams:
    """The seams of conversations with the request's tools and variables. `stop_ids` may end a turn too."""

    def __init__(self, renderer: Renderer, request: ChatRequest, stop_ids: Collection[int] = ()) -> None:
        self._renderer = renderer
        self._request = request
        self._format = renderer.format
        # A model may have another template for requests with tools.
        known, key = _learned.setdefault(renderer, {}), (bool(request.tools), frozenset(stop_ids))
        if key not in known:
            known[key] = _Learned(_end_markers(renderer, stop_ids))
        self._learned = known[key]

    def after(self, history: History, added: History, opening: Opening = "turn") -> Seam:
        """The seam from the assistant's turn that ends `history`, through `added`, as far as the `opening`."""
        return self._seam(self.needed(history), added, opening)

    def needed(self, history: History) -> History:
        """As much of a history as bears on how the template writes its last message, and what follows that."""
        if len(history) <= _SHORT:
            return history
        if self._learned.counts_turns is None:
            self._learned.counts_turns = self._counts_earlier_turns()
        return history if self._learned.counts_turns else _shortened(history)

    def rewrites(self, thinks: bool) -> str:
        """What the template changes in a turn once more follows; "" if it leaves earlier turns alone."""
        history = _tool_loop(self._format, 1, REASONING if thinks else "")
        for turns, count in enumerate(range(1, len(history), 2), 1):
            following = history[count + 1]
            self.after(history[: count + 1], [following])  # it raises for a template that cannot be extended
            later = self._render(history[: count + 2])
            if thinks and later.count(REASONING) < turns:
                return f"it drops a turn's reasoning once a {following.role} message follows"
            if not later.startswith(self._render(history[:count])):
                return f"it changes a turn's prompt once a {following.role} message follows"
            alone = self._render(history[: count + 1])
            last_word = max(alone.rfind(VALUES[1]), alone.rfind(CONTENT), 0)
            end = self._learned.end_markers.search(alone, last_word)
            if end and not later.startswith(alone[: end.start()].rstrip()):
                return f"it writes a turn differently once a {following.role} message follows"
        return ""

    def _seam(self, history: History, added: History, opening: Opening = "turn") -> Seam:
        *earlier, turn = history
        shape = min(len(turn.calls), 2), tuple(dict.fromkeys(message.role for message in added))

        def read(ending: _Ending) -> Seam | None:
            stand_in = _stand_in(turn.calls[:1] if ending.one_call else turn.calls)
            request = replace(self._request, messages=[*earlier, stand_in, *added])
            _, found, text = self._renderer.prompt_text(request, opening).rpartition(_TURN)
            if found and text.startswith(ending.closers + ending.end):
                return Seam(ending.closers, ending.end, text[len(ending.closers) :])
            return None

        if (known := self._learned.endings.get(shape)) and (seam := read(known)):
            return seam
        ending = self._learned.endings[shape] = self._ending(earlier, turn, added)
        if seam := read(ending):
            return seam
        raise _cannot_extend("ends a turn differently for other text in the messages after it")

    def _ending(self, earlier: History, turn: ChatMessage, added: History) -> _Ending:
        marked = [replace(message, content=(Text(_NEXT),), given={}) for message in added]
        # A template that takes one call at a time would put results between the calls.
        for calls in (turn.calls, turn.calls[:1]):
            head, found, tail = self._render([*earlier, _stand_in(calls), *marked]).rpartition(_TURN)
            if found and _NEXT not in head and _NEXT in tail:
                break
        else:
            if found:
                raise _cannot_extend("writes the new messages before the turn that they follow")
            raise _cannot_extend("leaves the turn out")
        between, one_call = tail.partition(_NEXT)[0], len(calls) < len(turn.calls)
        if end := self._learned.end_markers.search(between):
            return _Ending(between[: end.start()], end[0], one_call)
        return _Ending(self._closers(calls, between), "", one_call)

    def _closers(self, calls: Sequence[Call], text: str) -> str:
        """Where no marker ends the turn, it runs through the last of the format's closers that the template writes."""
        written = [(call.name, _ARGUMENTS) for call in calls if self._format.reads_calls]
        turn = write_turn(self._format, content="" if written else _TURN, calls=written)
        atoms = ATOM.findall(turn.rpartition(_TURN)[2])
        last = next((atom for atom in reversed(atoms) if atom in text), None)
        if last is None:
            return ""
        pieces = re.split(f"({re.escape(last)})", text)
        return "".join(pieces[: 2 * atoms.count(last)])

    def _counts_earlier_turns(self) -> bool:
        history = _tool_loop(self._format, 2)
        probes = Seams(self._renderer, replace(self._request, continue_final_message=False))
        try:
            for count in range(2, len(history), 2):
                past, added = history[:count], history[count : count + 1]
                if probes.after(past, added) != probes.after(_shortened(past), added):
                    return True
        except (TemplateError, RequestError):
            return True
        return False

    def _render(self, history: History) -> str:
        return self._renderer.prompt_text(replace(self._request, messages=list(history), continue_final_message=False))


def _end_markers(renderer: Renderer, stop_ids: Collection[int]) -> re.Pattern[str]:
    """A pattern for whatever may end a turn."""
    format, vocabulary = renderer.format, renderer.vocabulary
    ends = [*turn_ends(vocabulary), *format.end, *(format.channels.ends if format.channels else ())]
    ends += [spelling for spelling, token in vocabulary.added_tokens.items() if token in stop_ids]
    longest_first = sorted({end.strip() for end in ends} - {""}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _cannot_extend(fault: str) -> TemplateError:
    return TemplateError(f"This conversation cannot be extended, since the chat template {fault}.")


def _stand_in(calls: Sequence[Call]) -> ChatMessage:
    if not calls:
        return ChatMessage("assistant", (Text(_TURN),))
    return ChatMessage("assistant", calls=tuple(replace(call, arguments=json.dumps(_ARGUMENTS)) for call in calls))


def _shortened(history: History) -> History:
    """The last message, after one question. The system prompt stays, since some templates repeat it."""
    return [*takewhile(lambda message: message.role in ("system", "developer"), history), _ASK, history[-1]]


def _tool_loop(format: Format, rounds: int, reasoning: str = "") -> list[ChatMessage]:
    """A question and then, for each round, a call, its result, an answer and another question."""
    history = [_ASK]
    for index in range(rounds):
        if format.reads_calls:
            call = Call(f"Qzround{index:02}", CALL.name, json.dumps(CALL.arguments))
            history.append(ChatMessage("assistant", (), reasoning, (call,)))
            history.append(ChatMessage("tool", (Text("Qzresult"),), call_id=call.id))
        history.append(ChatMessage("assistant", (Text(CONTENT),), reasoning))
        history.append(ChatMessage("user", (Text(f"{FOLLOW_UP}{index}"),)))
    return history
