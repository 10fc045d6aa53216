"""From a request and an episode's turns, the next prompt; and from its output, the turn to store."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from unspool.chat.request import ChatRequest
from unspool.conversation.bridge import Bridge
from unspool.conversation.output import TurnStart
from unspool.conversation.parts import ModelParts
from unspool.decoding import Vocabulary
from unspool.episodes.matching import History, Match
from unspool.episodes.turns import (
    Branch,
    Difference,
    Place,
    Provenance,
    StoredCall,
    StoredTurn,
    ids_of,
    pack_details,
    pack_ids,
    pack_logprobs,
    unpack_ids,
)
from unspool.errors import RequestError, TemplateError
from unspool.events import Content
from unspool.message import Message
from unspool.prompts.renderer import Opening

# What the model sees of its earlier turns: the ids that it sampled, or those only where a server would send their text.
HistoryKind = Literal["sampled", "served"]


@dataclass(frozen=True, slots=True, kw_only=True)
class NextPrompt:
    """A prompt, of whose `ids` the first `kept` are stored already. The output will go on from the text `prefill`."""

    ids: list[int]
    kept: int
    place: Place
    branch: Branch | None
    differences: list[Difference]
    prefill: str
    request: int = field(default_factory=lambda: int.from_bytes(os.urandom(4)))

    def turn(
        self,
        ids: Iterable[int],
        logprobs: Iterable[float],
        message: Message,
        provenance: Provenance,
        delivered: bool = True,
    ) -> StoredTurn:
        """The turn to store for one output of this prompt."""
        return StoredTurn(
            place=self.place,
            prompt=pack_ids(self.ids[self.kept :]),
            output=pack_ids(ids),
            logprobs=pack_logprobs(logprobs),
            content=self.prefill + message.content,
            reasoning=message.reasoning,
            calls=tuple(StoredCall(call.id, call.name, call.arguments) for call in message.tool_calls),
            has_pieces=sum(isinstance(part, Content) for part in message.parts) > 1,
            broken_calls=sum(problem.kind in ("truncated", "malformed") for problem in message.problems),
            delivered=delivered,
            packed_details=pack_details(message, self.request, self.branch, self.differences, provenance),
        )


def next_prompt(
    parts: ModelParts,
    turns: Sequence[StoredTurn],
    kind: HistoryKind,
    request: ChatRequest,
    opening: Opening = "turn",
    context: int | None = None,
) -> NextPrompt:
    """The prompt for a request in an episode. It fails only where the same request would outside one."""
    history = History(request)
    path = history.deepest_path(turns)
    renderer = parts.renderer()
    branch: Branch | None = None
    ids: list[int] = []
    kept = 0

    if path and kind == "sampled":
        try:
            seam = _seam_ids(parts, turns[path[-1].turn], path[-1], request, opening)
        except (TemplateError, RequestError):
            branch, path = "template", []
        else:
            ids = ids_of(turns[match.turn] for match in path).tolist()
            kept = len(ids)
            ids += seam
            if context and len(ids) >= context:  # without the reasoning that was kept, it may yet fit
                branch, path = "context", []
    if not path:
        ids, kept = renderer.prompt(request, opening, context), 0
    elif kind == "served":
        fresh = renderer.prompt(request, opening, context)
        count, covered = _turns_in(fresh, [turns[match.turn] for match in path], renderer.vocabulary)
        if count < len(path):
            branch, path = "rendering", path[:count]
        ids = ids_of(turns[match.turn] for match in path).tolist()
        kept = len(ids)
        ids += fresh[covered:]
        if context and len(ids) >= context:
            branch, path, ids, kept = "context", [], fresh, 0

    place = history.place_after(path[-1] if path else None)
    prefill = request.messages[-1].text if request.continues_message else ""
    return NextPrompt(
        ids=ids,
        kept=kept,
        place=place,
        branch=branch or _reason_to_branch(turns, place, history),
        differences=sorted({difference for match in path for difference in match.differences}),
        prefill=prefill.encode(errors="replace").decode(),
    )


def _seam_ids(parts: ModelParts, turn: StoredTurn, match: Match, request: ChatRequest, opening: Opening) -> list[int]:
    """The ids from the end of a matched turn through the rest of the request."""
    start = TurnStart(unpack_ids(turn.prompt), [tool.definition for tool in request.tools])
    bridge = Bridge(parts, [*request.messages[: match.start], match.reply], start, unpack_ids(turn.output))
    return bridge.ids(bridge.seam(replace(request, messages=request.messages[match.end :]), opening))


def _turns_in(fresh: list[int], turns: list[StoredTurn], vocabulary: Vocabulary) -> tuple[int, int]:
    """How many of the turns have the text with which a fresh prompt starts, and how many of its ids spell that text."""
    covered = 0
    for count, turn in enumerate(turns):
        ids = ids_of([turn]).tolist()
        end = covered + len(ids)
        if fresh[covered:end] != ids:
            text = b"".join(map(vocabulary.token_bytes, ids))
            end, matched = covered, 0
            while matched < len(text):
                if end == len(fresh) or not text.startswith(token := vocabulary.token_bytes(fresh[end]), matched):
                    return count, covered
                end, matched = end + 1, matched + len(token)
        covered = end
    return len(turns), covered


def _reason_to_branch(turns: Sequence[StoredTurn], place: Place, history: History) -> Branch | None:
    siblings = [turn.place for turn in turns if turn.place.parent == place.parent]
    if place in siblings:
        return "retry"
    if place.parent is not None:
        return "edit" if siblings else None
    if not siblings:
        return None
    return "history" if any(each.setup == history.setup for each in siblings) else "tools"
