"""The message as it takes shape, and the decision of when each part of it goes to the sink."""

from typing import Final, final

from mypy_extensions import i64

from unspool.message import FinishReason, Message, Problem, Span, ToolCall
from unspool.parsing.call_ids import CallIds
from unspool.parsing.draft import Draft
from unspool.parsing.fields import Segment, TextField
from unspool.parsing.limits import MAX_CALL_LENGTH
from unspool.parsing.scanner import Note
from unspool.parsing.sink import Sink
from unspool.parsing.stops import StopStrings


@final
class Transcript:
    def __init__(self, sink: Sink, ids: CallIds, stops: list[str], hold: int | None, max_calls: int | None) -> None:
        self._stops = StopStrings(stops) if stops else None
        self.reasoning: Final = TextField("reasoning", sink)
        self.content: Final = TextField("content", sink, self._stops)
        self.draft: Draft | None = None  # the call being read, if it may stream
        self.broke_off = False  # a call went out that is not in the message
        self._sink: Final = sink
        self._ids = ids
        self._hold: i64 = -1 if hold is None else min(hold, MAX_CALL_LENGTH)
        self._max_calls = max_calls
        self._calls: list[Draft] = []
        self._announced = 0
        self._notes: list[Note] = []

    def stream(self, offset: i64) -> None:
        """Send what there is of the current call, if it has run past the hold."""
        draft = self.draft
        if draft is None:
            return
        if draft.index < 0:
            named = bool(draft.name) and (draft.marked or bool(draft.arguments))
            if not (named and 0 <= self._hold < offset - draft.start and offset >= 0 and self._has_room()):
                return
            self._announce(draft)
        self._send_arguments(draft)

    def add_call(self, draft: Draft) -> None:
        self.draft = None
        self.content.call()
        if not self._has_room():
            self.set_aside(Note("stray", draft.start, draft.end, "the request allows only one call"))
            return
        if draft.index < 0:
            self._announce(draft)
        self._send_arguments(draft)
        self._sink.call_end(draft.index, True)
        draft.arguments = ["".join(draft.arguments)]
        self._calls.append(draft)
        if not draft.tools.allows(draft.name):
            self.note(Note("unknown_tool", draft.start, draft.end, f"no tool called {draft.name!r} was offered"))
        if fault := draft.tools.fault(draft.name, draft.arguments[0]):
            self.note(Note("invalid", draft.start, draft.end, fault))

    def drop_call(self) -> None:
        draft, self.draft = self.draft, None
        if draft is not None and draft.index >= 0:
            self.broke_off = True
            self._sink.call_end(draft.index, False)

    def note(self, note: Note) -> None:
        if (note.end > 0 or note.start == 0) and not self.content.stopped:
            note.start = max(note.start, 0)
            self._notes.append(note)

    def set_aside(self, note: Note) -> None:
        """Note a problem whose text goes to no field."""
        note.set_aside = True
        self.note(note)

    def has_calls(self) -> bool:
        return bool(self._calls)

    def segments(self) -> list[Segment]:
        """Where each part of the message stood in the output, in order."""
        calls = [Segment("tool_call", call.start, call.end, index) for index, call in enumerate(self._calls)]
        problems = [Segment("problem", note.start, note.end) for note in self._notes if note.set_aside]
        segments = self.reasoning.segments() + self.content.segments() + calls + problems
        return sorted(segments, key=lambda segment: segment.start)

    def problems(self, text: str, more: list[Note]) -> list[Problem]:
        notes = self._notes + more
        if len(notes) > 1:
            notes.sort(key=lambda note: note.start)
        return [Problem(note.kind, text[note.start : note.end], note.detail, note.start) for note in notes]

    def message(
        self, text: str, finish_reason: FinishReason | None, problems: list[Problem], spans: list[Span]
    ) -> Message:
        return Message(
            content=self.content.text(text),
            reasoning=self.reasoning.text(text),
            tool_calls=[ToolCall(call.id, call.name, call.arguments[0]) for call in self._calls],
            finish_reason=finish_reason,
            problems=problems,
            stop_string=None if self._stops is None else self._stops.match,
            spans=spans,
        )

    def _has_room(self) -> bool:
        return not self.content.stopped and (self._max_calls is None or len(self._calls) < self._max_calls)

    def _announce(self, draft: Draft) -> None:
        draft.index = self._announced
        draft.id = self._ids.next(draft.name, draft.written_id)
        self._announced += 1
        self._sink.call_start(draft.index, draft.id, draft.name)

    def _send_arguments(self, draft: Draft) -> None:
        sent: i64 = draft.sent
        count: i64 = len(draft.arguments)
        if count > sent:
            text = draft.arguments[sent] if count == sent + 1 else "".join(draft.arguments[sent:])
            draft.sent = count
            self._sink.call_arguments(draft.index, text)
