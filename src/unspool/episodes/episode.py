"""An episode in the library: prompts for histories, and outputs for prompts."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, get_args

from unspool.chat.fields import one_of
from unspool.chat.history import read_messages
from unspool.chat.request import ChatRequest, call_ids
from unspool.chat.tools import read_tools
from unspool.conversation.output import OutputReader, ParseSettings, TurnStart, packed
from unspool.conversation.parts import ModelParts
from unspool.decoding.ids import as_ids
from unspool.episodes.export import export
from unspool.episodes.prompts import HistoryKind, NextPrompt, next_prompt
from unspool.episodes.turns import Provenance, StoredTurn, load_turn, save_turn
from unspool.errors import InputError
from unspool.formats.call_ids import index_after
from unspool.logprobs import Logprobs
from unspool.message import Message
from unspool.signatures import Ids, Json, Stop, ToolDefinitions


@dataclass(frozen=True, slots=True)
class EpisodePrompt:
    """What to send to the engine for one request. Give it back to `add_output` with each output."""

    _next: NextPrompt = field(repr=False)
    _start: TurnStart = field(repr=False)
    _parent: StoredTurn | None = field(repr=False)

    @property
    def ids(self) -> list[int]:
        return self._next.ids.copy()


class Episode:
    """Get one from `Model.episode`. Threads may share it, and a copy goes its own way."""

    def __init__(self, parts: ModelParts, history: HistoryKind) -> None:
        self._parts = parts
        self._kind: HistoryKind = one_of(history, get_args(HistoryKind), "history")
        self._turns: list[StoredTurn] = []

    def prompt(
        self,
        messages: Sequence[Json],
        tools: ToolDefinitions = None,
        *,
        continue_final_message: bool = False,
        **template_variables: Any,
    ) -> EpisodePrompt:
        """The prompt for a whole history, in which the turns that this episode has sampled keep their ids."""
        request = ChatRequest(
            messages=read_messages(messages),
            tools=read_tools(tools),
            variables=template_variables,
            continue_final_message=continue_final_message,
        )
        turns = self._turns.copy()
        prompt = next_prompt(self._parts, turns, self._kind, request)
        start = TurnStart(
            packed(prompt.ids[prompt.kept :]),
            None if tools is None else deepcopy([tool.definition for tool in request.tools]),
            index_after(self._parts.renderer().format.call_id, call_ids(request.messages)),
        )
        return EpisodePrompt(prompt, start, None if prompt.place.parent is None else turns[prompt.place.parent])

    def add_output(
        self,
        prompt: EpisodePrompt,
        ids: Ids,
        finish_reason: str | None = None,
        logprobs: Logprobs = None,
        *,
        weight_version: str | int | None = None,
        stop: Stop = (),
        validate: bool = False,
        seed: int | str | None = None,
        json_answer: bool = False,
    ) -> Message:
        """Store a whole output, less any padding, and give its message. Several for one prompt are siblings."""
        if not isinstance(prompt, EpisodePrompt):
            raise InputError(f"prompt must be what episode.prompt returns, not {type(prompt).__name__}.")
        planned, start, parent = prompt._next, prompt._start, prompt._parent  # noqa: SLF001
        number = planned.place.parent
        if number is not None and self._turns[number : number + 1] != [parent]:
            raise InputError("This prompt goes on from a turn of another episode.")

        settings = ParseSettings(stop, validate, seed, json_answer)
        output = OutputReader(self._parts, start).add(as_ids(ids), finish_reason, logprobs, settings)
        provenance = Provenance(weight_versions=[] if weight_version is None else [(0, str(weight_version))])
        self._turns.append(planned.turn(output.ids, output.logprobs, output.message, provenance))
        return output.message

    def export(self, shape: str | None = None) -> dict[str, Any]:
        """The `turns` and `sequences`. The `shape` "trl", "verl" or "slime" gives those that trainer's keys."""
        return export(self._turns.copy(), shape)

    def __deepcopy__(self, memo: object) -> "Episode":
        return self.__copy__()

    def __copy__(self) -> "Episode":
        other = Episode(self._parts, self._kind)
        other._turns = self._turns.copy()
        return other

    def __getstate__(self) -> tuple[ModelParts, HistoryKind, list[bytes]]:
        return self._parts, self._kind, [save_turn(turn) for turn in self._turns]

    def __setstate__(self, state: tuple[ModelParts, HistoryKind, list[bytes]]) -> None:
        self._parts, self._kind, saved = state
        self._turns = [load_turn(each) for each in saved]
