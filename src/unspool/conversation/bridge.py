"""The ids that lead from a sampled output to the start of the assistant's next turn."""

import re
from array import array
from collections.abc import Sequence

from msgspec.structs import replace

from unspool.chat.request import ChatMessage, ChatRequest
from unspool.conversation.output import ParseSettings, TurnStart, open_turn
from unspool.conversation.parts import ModelParts
from unspool.derivation.markup import ends_with
from unspool.derivation.seams import Seam, Seams
from unspool.derivation.search import turn_ends
from unspool.formats.call_ids import ID_HOLE
from unspool.formats.patterns import fill
from unspool.prompts.renderer import Opening
from unspool.stream.generation import Generation

# Tokens; more than a turn takes to close.
_LONGEST_END = 32


class Bridge:
    """Leads on from one turn, whose `output` was sampled after `start`. Its message ends the `history`."""

    def __init__(
        self, parts: ModelParts, history: Sequence[ChatMessage], start: TurnStart, output: "array[int]"
    ) -> None:
        self._parts = parts
        self._renderer = parts.renderer()
        self._history = history
        self._start = start
        self._output = output

    def seam(self, request: ChatRequest, opening: Opening = "turn") -> Seam:
        """The template's text for the request's messages, which follow the turn."""
        turn, added = self._history[-1], request.messages
        if written := self._ids_as_written(turn):
            calls = [replace(call, id=written.get(call.id, call.id)) for call in turn.calls]
            turn = replace(turn, calls=tuple(calls))
            added = [
                replace(each, call_id=written[each.call_id]) if each.call_id in written else each for each in added
            ]
        seams = Seams(self._renderer, request, self._parts.stop_ids)
        return seams.after([*self._history[:-1], turn], added, opening)

    def ids(self, seam: Seam) -> list[int]:
        """The ids of the seam, less what the model has written of it, and after the closers that a cut left out."""
        rest = self._renderer.ids(seam.rest)
        last = self._output[-_LONGEST_END:].tolist()
        for count in range(len(last), 0, -1):
            if last[-count:] == rest[:count]:
                return rest[count:]

        vocabulary = self._renderer.vocabulary
        if last and last[-1] in self._parts.stop_ids:
            # Another end token does as well, unless the template has several: each then says who speaks next.
            is_replaced = seam.end in vocabulary.added_tokens and len(turn_ends(vocabulary)) < 2
            return rest[1:] if is_replaced else rest
        closers = self._closers(seam)
        if ends_with(vocabulary.decode(last, False), closers):
            return rest
        return self._renderer.ids(closers + seam.rest)

    def _closers(self, seam: Seam) -> str:
        """What closes the part in which the output broke off. A call stays open: closed, it would look meant."""
        generation, reasoning = self._reread(), self._renderer.format.reasoning
        if generation.phase() == "reasoning":
            return fill(reasoning.close) if reasoning else ""
        generation.finish(True)
        message = generation.message()
        if message.spans and message.spans[-1].field == "content" and not message.tool_calls:
            return seam.closers
        return ""

    def _ids_as_written(self, turn: ChatMessage) -> dict[str, str]:
        """For each call whose id is not the one that the model wrote, that one. A result must name what is there."""
        format = self._renderer.format
        if not turn.calls or not any("{id}" in marker for marker in format.markers):
            return {}
        generation = self._reread()
        generation.finish(False)
        renamed = {}
        for call, written in zip(turn.calls, generation.written_ids(), strict=False):
            if written and "{index}" in format.call_id:
                written = _counted_id(format.call_id, call.name, written)
            if written and written != call.id:
                renamed[call.id] = written
        return renamed

    def _reread(self) -> Generation:
        generation = open_turn(self._parts, self._start, ParseSettings())
        generation.feed(self._output.tolist())
        return generation


def _counted_id(form: str, name: str, written: str) -> str:
    """The whole id, of which a call's head may hold only the number."""

    def value(hole: re.Match[str]) -> str:
        return name if hole[1] == "name" else written.rpartition(":")[2].strip()

    return ID_HOLE.sub(value, form)
