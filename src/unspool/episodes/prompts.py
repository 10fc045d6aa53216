"""From a request and an episode's turns, the next prompt; and from its output, the turn to store."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Final, Literal

from msgspec.structs import replace

from unspool.chat.request import ChatRequest
from unspool.conversation.bridge import Bridge
from unspool.conversation.output import TurnStart
from unspool.conversation.parts import ModelParts
from unspool.decoding.vocabulary import Vocabulary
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
    path_to,
    unpack_ids,
)
from unspool.errors import RequestError, TemplateError
from unspool.events import Content
from unspool.message import Message
from unspool.prompts.renderer import Opening, PromptTooLong

# What the model sees of its earlier turns: the ids that it sampled, or those only where a server would send their text.
HistoryKind = Literal["sampled", "served"]
# The setup of a turn whose prompt was no chat.
_RAW: Final = 0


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
    renderer = parts.renderer()
    renderer.check_size(request, context)
    history = History(request)
    path = history.deepest_path(turns)
    branch: Branch | None = None
    rest: list[int] = []
    if path and kind == "sampled":
        try:
            rest = _seam_ids(parts, turns[path[-1].turn], path[-1], request, opening, context)
        except (TemplateError, RequestError):
            branch, path = "template", []
    elif path:
        fresh = renderer.prompt(request, opening, context)
        count, covered = _turns_in(fresh, [turns[match.turn] for match in path], renderer.vocabulary)
        rest = fresh[covered:]
        if count < len(path):
            branch, path = "rendering", path[:count]

    ids = ids_of(turns[match.turn] for match in path).tolist()
    kept = len(ids)
    ids += rest
    if context and len(ids) >= context:  # without the reasoning that was kept, it may yet fit
        branch, path, ids = "context", [], []
    if not ids:
        ids, kept = renderer.prompt(request, opening, context), 0

    place = history.place_after(path[-1] if path else None)
    prefill = request.messages[-1].text if request.continues_message else ""
    return NextPrompt(
        ids=ids,
        kept=kept,
        place=place,
        branch=branch or _reason_to_branch(turns, place),
        differences=sorted({difference for match in path for difference in match.differences}),
        prefill=prefill.encode(errors="replace").decode(),
    )


def next_raw_prompt(
    vocabulary: Vocabulary, turns: Sequence[StoredTurn], given: list[int], *, is_text: bool, context: int | None
) -> NextPrompt:
    """The same for a raw prompt, which goes on from the turns with which it starts.

    If the client sent text, those need only have the same text, and they keep their own ids.
    """
    covered: dict[int | None, int] = {None: 0}
    for number, turn in enumerate(turns):
        if turn.place.setup == _RAW and (start := covered.get(turn.place.parent)) is not None:
            end = _end_of(turn, given, start, vocabulary if is_text else None)
            if end is not None:
                covered[number] = end
    parent = max(reversed(covered), key=covered.__getitem__)
    ids = ids_of(turns[number] for number in path_to(turns, parent)).tolist()
    rest = given[covered[parent] :]
    branch: Branch | None = None
    if context and len(ids) + len(rest) >= context:
        branch, parent, ids, rest = "context", None, [], given

    place = Place(parent, _RAW, 0, blake2b(pack_ids(rest), digest_size=16).digest())
    branch = branch or _reason_to_branch(turns, place)
    return NextPrompt(ids=ids + rest, kept=len(ids), place=place, branch=branch, differences=[], prefill="")


def _seam_ids(
    parts: ModelParts, turn: StoredTurn, match: Match, request: ChatRequest, opening: Opening, context: int | None
) -> list[int]:
    """The ids from the end of a matched turn through the rest of the request."""
    start = TurnStart(unpack_ids(turn.prompt), [tool.definition for tool in request.tools])
    bridge = Bridge(parts, [*request.messages[: match.start], match.reply], start, unpack_ids(turn.output))
    seam = bridge.seam(replace(request, messages=request.messages[match.end :]), opening)
    if context and parts.renderer().encoder.exceeds(seam.rest, context):  # which is quick, however long the text
        raise PromptTooLong("more tokens", request.names.messages, context)
    return bridge.ids(seam)


def _turns_in(fresh: list[int], turns: list[StoredTurn], vocabulary: Vocabulary) -> tuple[int, int]:
    """How many of the turns have the text with which a fresh prompt starts, and how many of its ids spell that text."""
    covered = 0
    for count, turn in enumerate(turns):
        end = _end_of(turn, fresh, covered, vocabulary)
        if end is None:
            return count, covered
        covered = end
    return len(turns), covered


def _end_of(turn: StoredTurn, prompt: list[int], start: int, vocabulary: Vocabulary | None) -> int | None:
    """Where a turn ends in a prompt that has it at `start`: in the same ids or, with a vocabulary, the same text."""
    ids = ids_of([turn]).tolist()
    if prompt[start : start + len(ids)] == ids:
        return start + len(ids)
    if vocabulary is None:
        return None
    text = b"".join(map(vocabulary.token_bytes, ids))
    end, matched = start, 0
    while matched < len(text):
        if end == len(prompt) or not text.startswith(token := vocabulary.token_bytes(prompt[end]), matched):
            return None
        end += 1
        matched += len(token)
    return end


def _reason_to_branch(turns: Sequence[StoredTurn], place: Place) -> Branch | None:
    siblings = [turn.place for turn in turns if turn.place.parent == place.parent]
    if place in siblings:
        return "retry"
    if place.parent is not None:
        return "edit" if siblings else None
    if not siblings:
        return None
    return "history" if any(each.setup == place.setup for each in siblings) else "tools"
