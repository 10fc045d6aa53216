"""Rules 23 and 25: recasting a history so that a template shows all of it, and each result answers its own call.

After its first instructions, a history is a row of steps. A step is the assistant's turns, and then what others reply:
results, and notes such as a user's question or a client's reminder. `recast` takes one step at a time. It moves nothing
out of its step, since that would spoil the engine's cache.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Final, NamedTuple, final

from msgspec.structs import replace

from unspool.chat.request import Call, ChatMessage, Part, Text
from unspool.formats import Format
from unspool.formats.writing import text_header, write_turn
from unspool.pacing import ITEM, advance
from unspool.prompts.conventions import decoded
from unspool.prompts.encoders.spellings import GUARD
from unspool.prompts.notations import to_json
from unspool.prompts.remedies import Remedies

INSTRUCTIONS: Final = ("system", "developer")
_NO_RESULT = "[No result.]"
_NOTE_LABELS = {"user": "[The user adds:]", "system": "[A system message:]", "developer": "[A system message:]"}
_LONGEST_QUOTE = 200  # characters of a call's arguments, in the label of a result that came late
# They enclose notes that ride through the template inside a result. No user can guess them.
_NOTES_START, _NOTES_END = (f"Qz{os.urandom(8).hex()}" for _ in range(2))


class UserTurnMarkup(NamedTuple):
    """How a template writes a user's message that follows a result.

    Many templates take any user's message for a new question, and drop the reasoning before it. So such a message is
    hidden inside the result while the template runs, and is then given the markup that it would have had.
    """

    result_end: str
    before: str
    after: str

    def restore(self, prompt: str) -> str | None:
        """The prompt with each hidden message as a user's turn; None if the template wrote a result in another way."""
        if _NOTES_START not in prompt:
            return prompt
        prompt = prompt.replace(_NOTES_START, self.before).replace(_NOTES_END + self.result_end, self.after)
        return None if _NOTES_END in prompt else prompt


def recast(
    messages: Sequence[ChatMessage], remedies: Remedies, format: Format, hides_notes: bool = False
) -> list[ChatMessage]:
    """The history with the remedies applied. With `hides_notes`, its rendering needs `UserTurnMarkup.restore`."""
    return _Recaster(remedies, format, hides_notes).recast(messages)


def count_instructions(messages: Sequence[ChatMessage]) -> int:
    """How many system and developer messages the history starts with."""
    for index, message in enumerate(messages):
        if message.role not in INSTRUCTIONS:
            return index
    return len(messages)


def with_paragraph(message: ChatMessage, text: str) -> ChatMessage:
    """The message with more text at its end."""
    return replace(message, content=_paragraphs([message.content, (Text(text),)]))


@final
class _Recaster:
    """Builds the recast history, a step at a time."""

    def __init__(self, remedies: Remedies, format: Format, hides_notes: bool) -> None:
        self._remedies = remedies
        self._moves_words = not remedies.calls_as_text and (
            remedies.words_apart
            or remedies.words_apart_once_answered
            or remedies.words_after_reasoning
            or remedies.words_in_result
        )
        self._format = format
        self._hides_notes = hides_notes
        self._history: list[ChatMessage] = []
        self._calls: dict[str, Call] = {}  # all so far, by id
        self._loop_has_reasoning = False  # whether a turn since the user's last message has any

    def recast(self, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
        start = count_instructions(messages)
        steps = _steps(messages[start:])
        last_answer = len(steps) - 1
        while last_answer >= 0 and not _has_answer(steps[last_answer][0]):
            last_answer -= 1
        for index, (turns, replies) in enumerate(steps):
            advance(ITEM)
            self._add_step(turns, replies, is_answered=index <= last_answer)
        return self._finished(self._opening(list(messages[:start])) + self._history)

    def _add_step(self, turns: list[ChatMessage], replies: list[ChatMessage], is_answered: bool) -> None:
        """Add one step. `is_answered` says that a turn without calls comes in it or later."""
        if self._is_plain(turns, replies):
            self._calls[turns[0].calls[0].id] = turns[0].calls[0]
            self._add_turn_and_results(turns[0], replies, is_answered)
            return
        if _is_question(turns, replies):
            for turn in turns:
                self._add_turn(turn, is_answered)
            self._add_apart(replies)
            return

        remedies = self._remedies
        if remedies.join_assistants and len(turns) > 1:
            turns = _joined_turns(turns)
        calls = [call for turn in turns for call in turn.calls]
        self._calls.update((call.id, call) for call in calls)
        places = self._places_of_results(calls, replies)

        if not self._must_arrange(places, replies):
            for turn in turns:
                self._add_turn(turn, is_answered)
            self._add_replies(replies, set(places))
            return

        filled = self._count_calls_to_answer(turns, places, replies)
        pending = iter(enumerate(places))
        for turn in self._split(turns):
            results: list[tuple[int, ChatMessage]] = []
            for call, (index, place) in zip(turn.calls, pending, strict=False):
                if place is not None:
                    results.append((place, replace(replies[place], call_id=call.id)))
                elif index < filled:
                    results.append((len(replies), ChatMessage("tool", (Text(_NO_RESULT),), call_id=call.id)))
            if not remedies.order_results:
                results.sort(key=lambda result: result[0])
            self._add_turn_and_results(turn, [result for _, result in results], is_answered)
        taken = set(places)
        self._add_notes([reply for place, reply in enumerate(replies) if place not in taken])

    def _is_plain(self, turns: list[ChatMessage], replies: list[ChatMessage]) -> bool:
        """Whether the step is one call and its result, as most of an agent's are."""
        if len(turns) != 1 or len(replies) != 1 or len(turns[0].calls) != 1:
            return False
        return replies[0].role == "tool" and replies[0].call_id == turns[0].calls[0].id

    def _places_of_results(self, calls: list[Call], replies: list[ChatMessage]) -> list[int | None]:
        """For each call, where its result is among the replies."""
        places = [place for place, reply in enumerate(replies) if reply.role == "tool"]
        ids = [replies[place].call_id or "" for place in places]
        # A client that makes up new ids for its results has only their order to go by.
        if ids == [call.id for call in calls] or (len(ids) == len(calls) and self._calls.keys().isdisjoint(ids)):
            return list(places)
        by_id: dict[str, deque[int]] = {}
        for id, place in zip(ids, places, strict=True):
            by_id.setdefault(id, deque()).append(place)
        return [by_id[call.id].popleft() if by_id.get(call.id) else None for call in calls]

    def _must_arrange(self, places: list[int | None], replies: list[ChatMessage]) -> bool:
        """Whether each turn is to be followed by its own results, with the notes after all of them."""
        remedies = self._remedies
        if not places:
            return False
        if remedies.results_follow_calls or remedies.one_call_at_a_time or remedies.answer_every_call:
            return True
        if remedies.words_in_result:
            return True
        results = [place for place, reply in enumerate(replies) if reply.role == "tool"]
        return remedies.order_results and any(found != place for found, place in zip(results, places, strict=False))

    def _count_calls_to_answer(
        self, turns: list[ChatMessage], places: list[int | None], replies: list[ChatMessage]
    ) -> int:
        """How many of the step's calls, from the first, must have a result."""
        if self._remedies.answer_every_call:
            return len(places) if replies else len(places) - len(turns[-1].calls)
        if not self._remedies.order_results:
            return 0
        # Where results bear no ids, a missing one would leave its place to the next.
        answered = [index for index, place in enumerate(places) if place is not None]
        has_stray = sum(reply.role == "tool" for reply in replies) > len(answered)
        return len(places) if has_stray else max(answered, default=0)

    def _split(self, turns: list[ChatMessage]) -> Iterator[ChatMessage]:
        """The turns, with one call in each if the template needs that."""
        for turn in turns:
            if self._remedies.one_call_at_a_time and len(turn.calls) > 1:
                yield replace(turn, calls=turn.calls[:1])
                yield from (ChatMessage("assistant", calls=(call,)) for call in turn.calls[1:])
            else:
                yield turn

    def _add_turn_and_results(self, turn: ChatMessage, results: list[ChatMessage], is_answered: bool) -> None:
        if self._remedies.words_in_result and results and turn.text:
            words = (Text(f"[Before this call, you said: {turn.text}]"),)
            results[0] = replace(results[0], content=_paragraphs([words, results[0].content]))
            turn = replace(turn, content=())
        self._add_turn(turn, is_answered)
        for result in results:
            self._add_result(result)

    def _add_turn(self, turn: ChatMessage, is_answered: bool) -> None:
        """Add an assistant's turn, with its words, reasoning and calls where the template shows them."""
        remedies = self._remedies
        if turn.reasoning:
            self._loop_has_reasoning = True
        if self._moves_words and turn.calls and (words := turn.text):
            if remedies.words_apart or (remedies.words_apart_once_answered and is_answered):
                self._history.append(ChatMessage("assistant", turn.content))
                turn = replace(turn, content=())
            elif remedies.words_after_reasoning and turn.reasoning:
                turn = replace(turn, content=(), reasoning=turn.reasoning + _preamble_opener(self._format) + words)
            elif remedies.words_in_result:  # there is no result to put them in
                turn = _with_calls_as_text(turn, self._format)
        if remedies.reasoning_as_text and turn.reasoning:
            turn = replace(turn, content=(Text(write_turn(self._format, turn.reasoning, turn.text)),), reasoning="")
        if remedies.calls_as_text and turn.calls:
            turn = _with_calls_as_text(turn, self._format)
        self._history.append(turn)

    def _add_replies(self, replies: list[ChatMessage], places_of_results: set[int | None]) -> None:
        """Add the replies in the order in which they came."""
        notes: list[ChatMessage] = []
        for place, reply in enumerate(replies):
            if place in places_of_results:
                self._add_notes(notes)
                notes = []
                self._add_result(reply)
            else:
                notes.append(reply)
        self._add_notes(notes)

    def _add_result(self, result: ChatMessage) -> None:
        if self._remedies.results_as_user:
            result = _as_user(result)
        self._history.append(result)

    def _add_notes(self, notes: list[ChatMessage]) -> None:
        """Add replies that are no results of this step's calls."""
        if not notes:
            return
        for is_result, run in groupby(map(self._labelled, notes), lambda note: note.role == "tool"):
            if is_result:
                self._history += run
            elif self._history and self._history[-1].role == "tool":
                self._add_after_result(list(run))
            else:
                self._add_apart(list(run))

    def _labelled(self, note: ChatMessage) -> ChatMessage:
        """A result that stands apart from its call, or has none, says so where the template would not."""
        remedies = self._remedies
        if note.role != "tool":
            return note
        is_told = remedies.strays_as_user or remedies.results_as_user
        call = self._calls.get(note.call_id or "")
        if call is None or not (is_told or remedies.order_results):
            return _as_user(note) if is_told else note
        arguments = to_json(decoded(call.arguments))[:_LONGEST_QUOTE].removesuffix(GUARD[0])
        content = (Text(f"[The result of your earlier call of {call.name} with {arguments}:]"), *note.content)
        return ChatMessage("user", content) if is_told else replace(note, content=content)

    def _add_after_result(self, notes: list[ChatMessage]) -> None:
        """Add notes that follow a result: inside it if they would cost the loop something, or else apart."""
        remedies = self._remedies
        has_user = any(note.role == "user" for note in notes)
        has_recast_reminder = remedies.reminders_as_user and notes[0].role in INSTRUCTIONS
        if remedies.user_in_result:
            goes_in_result = has_user or has_recast_reminder
        elif has_user:
            # With no reasoning to lose, a user's message is left to the template.
            goes_in_result = remedies.keep_loop and self._loop_has_reasoning
        else:
            goes_in_result = remedies.keep_loop and has_recast_reminder
        if not goes_in_result:
            self._add_apart(notes)
            return

        result = self._history[-1]
        if self._hides_notes:
            hidden = "\n\n".join([note.text for note in notes])
            content: tuple[Part, ...] = (Text(result.text + _NOTES_START + hidden + _NOTES_END),)
        else:
            content = _paragraphs([result.content, *((Text(_NOTE_LABELS[n.role]), *n.content) for n in notes)])
        self._history[-1] = replace(result, content=content)

    def _add_apart(self, notes: list[ChatMessage]) -> None:
        """Add notes as messages of their own."""
        for note in notes:
            if note.role in INSTRUCTIONS and not self._takes_instruction():
                note = _as_user(note)
            if note.role == "user":
                self._loop_has_reasoning = False
            self._history.append(note)

    def _takes_instruction(self) -> bool:
        """Whether the template shows a system message that comes next."""
        last = self._history[-1].role
        if last == "tool":
            return not self._remedies.reminders_as_user
        if last == "assistant":
            return not self._remedies.instructions_after_turn_as_user
        return not self._remedies.instructions_after_user_as_user

    def _opening(self, instructions: list[ChatMessage]) -> list[ChatMessage]:
        """What goes before the steps: the first instructions, and a user's message if the template needs one."""
        remedies, history = self._remedies, self._history
        if remedies.drop_blank_instructions and history:
            instructions = [each for each in instructions if each.text.strip()]
        if remedies.join_instructions and len(instructions) > 1:
            instructions = [_merged(instructions)]
        is_asked = bool(history) and history[-1].role == "user"
        if instructions and (remedies.system_as_user or (remedies.system_as_user_unless_asked and not is_asked)):
            return [_as_user(each) for each in instructions]
        lacks_first_user = remedies.start_with_user and bool(history) and history[0].role != "user"
        if lacks_first_user or (remedies.add_user and not any(each.role == "user" for each in history)):
            return [*instructions, ChatMessage("user")]
        return instructions

    def _finished(self, history: list[ChatMessage]) -> list[ChatMessage]:
        """Join what has come to stand side by side, and fill what is still empty."""
        remedies = self._remedies
        if remedies.join_users or remedies.join_assistants:
            runs = [[message] for message in history[:1]]
            for last, message in pairwise(history):
                if self._joins(last, message):
                    runs[-1].append(message)
                else:
                    runs.append([message])
            history = [_merged(run) for run in runs]
        if remedies.fill_blanks:
            history = [each if each.calls or each.text else replace(each, content=(Text(" "),)) for each in history]
        if remedies.fill_reasoning:
            history = [_with_some_reasoning(each) for each in history]
        return history

    def _joins(self, last: ChatMessage, message: ChatMessage) -> bool:
        if last.role != message.role or last.calls:
            return False
        if message.role == "assistant":
            return self._remedies.join_assistants
        return message.role == "user" and self._remedies.join_users


def _steps(messages: Sequence[ChatMessage]) -> list[tuple[list[ChatMessage], list[ChatMessage]]]:
    """Each step's turns and replies. The first may have no turns, and the last no replies."""
    steps = []
    turns: list[ChatMessage] = []
    replies: list[ChatMessage] = []
    for message in messages:
        if message.role != "assistant":
            replies.append(message)
        elif replies:
            steps.append((turns, replies))
            turns, replies = [message], []
        else:
            turns.append(message)
    steps.append((turns, replies))
    return steps


def _is_question(turns: list[ChatMessage], replies: list[ChatMessage]) -> bool:
    """Whether the step is a user's message after at most one answer, as most of a chat's are."""
    return len(replies) == 1 and replies[0].role == "user" and len(turns) <= 1 and not (turns and turns[0].calls)


def _has_answer(turns: list[ChatMessage]) -> bool:
    for turn in turns:
        if not turn.calls:
            return True
    return False


def _joined_turns(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Each turn without calls joined to the next."""
    runs: list[list[ChatMessage]] = [[]]
    for turn in turns:
        runs[-1].append(turn)
        if turn.calls:
            runs.append([])
    return [_merged(run) for run in runs if run]


def _with_calls_as_text(turn: ChatMessage, format: Format) -> ChatMessage:
    calls = [(call.name, decoded(call.arguments)) for call in turn.calls]
    if format.reads_calls:
        written = write_turn(format, calls=calls)
    else:
        written = "\n".join([to_json({"name": name, "arguments": arguments}) for name, arguments in calls])
    words = turn.text
    gap = "\n\n" if words and not words.endswith("\n") else ""
    return replace(turn, content=(Text(words + gap + written),), calls=())


def _preamble_opener(format: Format) -> str:
    """What the model writes between its reasoning and the words that it says before a call."""
    channels = format.channels
    if channels and channels.calls:
        return channels.ends[0] + channels.start + text_header(channels, channels.calls)
    return "\n\n"


def _with_some_reasoning(message: ChatMessage) -> ChatMessage:
    if message.role != "assistant" or message.reasoning:
        return message
    return replace(message, reasoning=" ")


def _as_user(message: ChatMessage) -> ChatMessage:
    if message.role == "tool":
        return ChatMessage("user", (Text("[A tool's result:]"), *message.content))
    return ChatMessage("user", message.content)


def _merged(run: list[ChatMessage]) -> ChatMessage:
    """Messages of one role as one. Only the last may have calls."""
    if len(run) == 1:
        return run[0]
    reasoning = "\n\n".join([each.reasoning for each in run if each.reasoning])
    content = _paragraphs([each.content for each in run])
    return replace(run[0], content=content, reasoning=reasoning, calls=run[-1].calls)


def _paragraphs(contents: list[tuple[Part, ...]]) -> tuple[Part, ...]:
    """The contents with an empty line between them. Parts stand a line apart, so that is an empty part."""
    parts: list[Part] = []
    for content in contents:
        if any(part != Text("") for part in content):
            parts += (Text(""), *content) if parts else content
    return tuple(parts)
