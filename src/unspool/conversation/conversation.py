"""A conversation: prompts and outputs in turn, as token ids."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from copy import copy, deepcopy
from typing import Any, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import asdict, replace

from unspool.chat.fields import refuse
from unspool.chat.history import read_messages
from unspool.chat.image_files import Image
from unspool.chat.images import spliced
from unspool.chat.request import PREFILL_FLAGS, Call, ChatMessage, ChatRequest, Text, Thinking, Tool, call_ids
from unspool.chat.tools import read_tools
from unspool.conversation.bridge import Bridge
from unspool.conversation.images import Expanded, as_text, read_images, to_dict
from unspool.conversation.output import Output, OutputReader, ParseSettings, TurnStart, packed
from unspool.conversation.parts import ModelParts
from unspool.conversation.tool_changes import seam_with_new_tools
from unspool.conversation.transcript import TurnWriter, in_turns, is_trained_on, with_reasoning_apart
from unspool.decoding.ids import as_ids
from unspool.errors import InputError
from unspool.formats.call_ids import index_after
from unspool.logprobs import Logprobs
from unspool.message import Message, SpanField
from unspool.prompts.values import copied
from unspool.signatures import Ids, Json, Stop, ToolDefinitions

_FIELDS = get_args(SpanField)


class Turn(NamedTuple):
    """A sampled turn. `tokens` index the conversation's ids; the message's spans count from the first of them."""

    tokens: range
    message: Message


class _Step(NamedTuple):
    """Some messages, their ids, and the output that followed. Steps never change, so conversations share them.

    The output goes on from the `prefill`, if there is one. In a transcript it was written from the `given` message.
    """

    before: "_Step | None"
    messages: list[ChatMessage]
    start: TurnStart
    prefill: ChatMessage | None = None
    output: Output | None = None
    given: ChatMessage | None = None
    images: tuple[Image, ...] = ()  # their offsets count from the step's first id

    def turn(self) -> list[ChatMessage]:
        """The assistant's message so far, if there is one."""
        if self.given:
            return [self.given]
        if self.output is None:
            return [self.prefill] if self.prefill else []
        message, begun = self.output.message, self.prefill or ChatMessage("assistant")
        turn = ChatMessage(
            "assistant",
            (Text(begun.text + message.content),),
            message.reasoning or begun.reasoning,
            tuple(Call(call.id, call.name, call.arguments) for call in message.tool_calls),
            given={key: value for key, value in begun.given.items() if key not in PREFILL_FLAGS},
        )
        return [turn]


class Conversation:
    """Get one from `Model.conversation`. A call that raises leaves it as it was, and a copy goes its own way."""

    def __init__(self, parts: ModelParts, request: ChatRequest, knows_tools: bool) -> None:
        messages, seeing = read_images(parts.renderer(), request.messages, bool(request.tools))
        request = replace(request, messages=messages)
        ids, images = seeing.image_prompt(request) if seeing else (parts.renderer().prompt(request), ())
        request = _own_copy(request)
        messages = request.messages.copy()
        prefill = messages.pop() if request.continues_message else None
        tools = [tool.definition for tool in request.tools] if knows_tools else None

        self._parts = parts
        self._request = replace(request, continue_final_message=False)  # for its tools and variables
        self._last = _Step(
            None, messages, TurnStart(packed(ids), tools, self._call_index(messages)), prefill, images=images
        )
        self._reader: OutputReader | None = None

    @property
    def ids(self) -> list[int]:
        """The next prompt. It only ever grows."""
        ids: list[int] = []
        for step in self._steps():
            ids += step.start.prompt
            if step.output:
                ids += step.output.ids
        return ids

    @property
    def images(self) -> list[Image]:
        """Each image's bytes as `data`, and the `offset` in `ids` of its `placeholder`, which the engine expands."""
        images: list[Image] = []
        start = 0
        for step in self._steps():
            images += [replace(image, offset=start + image.offset) for image in step.images]
            start += len(step.start.prompt) + (step.output.size if step.output else 0)
        return images

    @property
    def logprobs(self) -> list[float]:
        """For each of `ids`, the logprob that `add_output` was given, or else 0.0."""
        logprobs: list[float] = []
        for step in self._steps():
            logprobs += [0.0] * len(step.start.prompt)
            if step.output:
                logprobs += step.output.logprobs
        return logprobs

    @property
    def turns(self) -> list[Turn]:
        """The sampled turns, in order."""
        turns = []
        end = 0
        for step in self._steps():
            if step.output:
                start = end + len(step.start.prompt)
                end = start + step.output.size
                turns.append(Turn(range(start, end), step.output.message))
        return turns

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The same conversation as OpenAI messages."""
        messages = deepcopy([to_dict(message) for message in self._history()])
        for message in messages:
            if "tool_calls" in message and not message["content"]:
                message["content"] = None
        return messages

    def add_output(
        self,
        ids: Ids,
        finish_reason: str | None = None,
        logprobs: Logprobs = None,
        *,
        stop: Stop = (),
        validate: bool = False,
        seed: int | str | None = None,
        json_answer: bool = False,
    ) -> Message:
        """Add ids as they were sampled, less any padding, and give the turn's message so far.

        An output that was cut can be continued by another. The keywords are those of `Model.parse`.
        """
        step = self._last
        if step.output and step.output.has_ended:
            raise InputError("The model has ended its turn. Call add_messages before the next add_output.")
        reader = self._reader or OutputReader(self._parts, step.start, step.output)
        output = reader.add(as_ids(ids), finish_reason, logprobs, ParseSettings(stop, validate, seed, json_answer))
        self._last, self._reader = step._replace(output=output), reader
        return output.message

    def add_messages(self, messages: Sequence[Json], tools: ToolDefinitions = None) -> None:
        """End the turn if the model did not, and add these messages and the start of the next turn.

        `tools` replace those that were offered so far.
        """
        if self._last.output is None:
            raise InputError(
                "The assistant's turn has begun, and has no output yet. Give all the messages between two turns "
                "in one call, or call add_output([]) for an empty turn."
            )
        history = self._history()
        added = read_messages(messages, history)
        if added[-1].is_prefill:
            refuse(f"messages[{len(added) - 1}]", "only a conversation's first turn can continue a message")
        self._go_on(history, self._last.output, added, None if tools is None else read_tools(tools))

    def mask(self, fields: SpanField | Collection[SpanField] | None = None) -> list[bool]:
        """For each of `ids`, whether the model sampled it, and it is in a span of one of these fields."""
        wanted = _read_fields(fields)
        mask: list[bool] = []
        for step in self._steps():
            mask += [False] * len(step.start.prompt)
            if step.output is None:
                continue
            if step.given and not is_trained_on(step.given):
                mask += [False] * step.output.size
                continue
            end = len(mask) + step.output.size
            if fields is not None:
                for span in step.output.message.spans:
                    mask += [span.field in wanted] * (span.end - span.start)
            mask += ["problem" in wanted] * (end - len(mask))  # what follows the end of a turn is in no span
        return mask

    def expanded(self, runs: Sequence[Ids], fields: SpanField | Collection[SpanField] | None = None) -> Expanded:
        """The ids, mask and logprobs, with one of the `runs` in place of each image's placeholder.

        A run is the ids that the model's processor makes of that placeholder. The mask is false there.
        """
        images, ids = self.images, [as_ids(run) for run in runs]
        if len(ids) != len(images):
            raise InputError(f"Give a run of ids for each of the {len(images)} images, and not {len(ids)}.")
        return Expanded(
            spliced(self.ids, images, ids),
            spliced(self.mask(fields), images, [[False] * len(run) for run in ids]),
            spliced(self.logprobs, images, [[0.0] * len(run) for run in ids]),
        )

    def __copy__(self) -> "Conversation":
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__, _reader=None)
        return other

    def __deepcopy__(self, memo: object) -> "Conversation":
        return copy(self)

    def __getstate__(self) -> tuple[ModelParts, ChatRequest, list[_Step]]:
        # Linked, a long conversation's steps would pass Python's limit on recursion.
        return self._parts, self._request, [step._replace(before=None) for step in self._steps()]

    def __setstate__(self, state: tuple[ModelParts, ChatRequest, list[_Step]]) -> None:
        self._parts, self._request, (self._last, *later) = state
        self._reader = None
        for step in later:
            self._last = step._replace(before=self._last)

    @classmethod
    def _transcribed(cls, parts: ModelParts, request: ChatRequest, knows_tools: bool) -> "Conversation":
        """The conversation in which the model had sampled the request's assistant's turns."""
        steps = in_turns(request.messages)
        if steps[0][1] is None:
            refuse("messages", "a transcript needs an assistant's message that follows another's")
        talk = cls(parts, replace(request, messages=steps[0][0]), knows_tools)
        history: list[ChatMessage] = []
        for index, (leading, turn) in enumerate(steps):
            if turn is None:
                break
            history += [*leading, turn]
            following = steps[index + 1][0] if index + 1 < len(steps) else []
            ids = TurnWriter(parts, replace(request, messages=history), talk._last.start).ids(as_text(following))
            output = OutputReader(parts, talk._last.start).add(ids, "stop", None, ParseSettings())
            talk._last = talk._last._replace(output=_with_call_ids(output, turn), given=_own_copy(turn))
            if following:
                talk._go_on(history, output, following, None)
        return talk

    def _go_on(
        self, history: list[ChatMessage], output: Output, added: list[ChatMessage], tools: list[Tool] | None
    ) -> None:
        """Add messages that have been checked, after the last output. With None, the tools stay as they are."""
        has_tools = bool(self._request.tools if tools is None else tools)
        added, seeing = read_images(self._parts.renderer(), added, has_tools)
        parts, request = self._parts, replace(self._request, messages=added)
        unplaced: list[Image] = []
        if seeing:
            marked, unplaced = seeing.marked(added)
            parts, request = parts._replace(renderer=lambda: seeing), replace(request, messages=marked)
        bridge = Bridge(parts, history, self._last.start, packed(output.ids))
        if tools is None or tools == request.tools:
            seam = bridge.seam(request)
        else:
            seam = seam_with_new_tools(bridge, self._parts.renderer(), replace(request, tools=tools), request.tools)
        if seeing:
            rest, unplaced = seeing.unmarked(seam.rest, unplaced)
            seam = seam._replace(rest=rest)
        ids = bridge.ids(seam)
        images = seeing.placed(ids, unplaced) if seeing else ()

        added, definitions = _own_copy(added), self._last.start.tools
        if tools is not None:
            self._request = replace(self._request, tools=_own_copy(tools))
            definitions = [tool.definition for tool in self._request.tools]
        start = TurnStart(packed(ids), definitions, self._call_index([*history, *added]))
        self._last, self._reader = _Step(self._last, added, start, images=images), None

    def _steps(self) -> list[_Step]:
        steps = [self._last]
        while before := steps[-1].before:
            steps.append(before)
        return steps[::-1]

    def _history(self) -> list[ChatMessage]:
        return [message for step in self._steps() for message in (*step.messages, *step.turn())]

    def _call_index(self, history: list[ChatMessage]) -> int:
        return index_after(self._parts.renderer().format.call_id, call_ids(history))


def transcribe(parts: ModelParts, request: ChatRequest, knows_tools: bool) -> Conversation:
    """`Model.transcript`, for a request that has been read."""
    syntax = parts.renderer().format.reasoning
    request = replace(request, messages=[with_reasoning_apart(message, syntax) for message in request.messages])
    if any(message.reasoning for message in request.messages):
        # By default some templates close the reasoning in the prompt. A variable of the caller's still overrides this.
        request = replace(request, thinking=Thinking(enabled=True))
    return Conversation._transcribed(parts, request, knows_tools)  # noqa: SLF001


def _with_call_ids(output: Output, turn: ChatMessage) -> Output:
    """The output, with the ids that the turn's calls have in the transcript."""
    parsed = output.message.tool_calls
    if len(parsed) != len(turn.calls):
        return output
    calls = [dataclasses.replace(call, id=given.id) for call, given in zip(parsed, turn.calls, strict=True)]
    return output._replace(message=dataclasses.replace(output.message, tool_calls=calls))


def _read_fields(fields: object) -> tuple[object, ...]:
    if fields is None:
        return _FIELDS
    wanted: tuple[object, ...] = (fields,)
    if isinstance(fields, Iterable) and not isinstance(fields, str):
        wanted = tuple(fields)
    for field in wanted:
        if field not in _FIELDS:
            raise InputError(f"There is no field {field!r}. The fields are {', '.join(_FIELDS)}.")
    return wanted


def _own_copy(value: Any) -> Any:
    """A deep copy of a request or a part of one. Unlike `deepcopy`, it takes a mapping that is read-only."""
    if isinstance(value, Struct):
        return replace(value, **{name: _own_copy(member) for name, member in asdict(value).items()})
    if type(value) in (list, tuple):
        return type(value)(map(_own_copy, value))
    return copied(value)
