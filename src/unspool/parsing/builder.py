"""The message as it takes shape, and the decision of when each part of it goes to the sink."""

from typing import Final, final

from mypy_extensions import i64

from unspool.formats.call_ids import CallIds
from unspool.message import FinishReason, Message, Problem, ProblemKind, Span, SpanField, ToolCall
from unspool.parsing.characters import quote
from unspool.parsing.demands import Fault, call_fault
from unspool.parsing.options import Options
from unspool.parsing.scanner import MAX_CALL_LENGTH, MAX_NAME_LENGTH, MalformedCall, ProblemSpan
from unspool.parsing.schema import Schema
from unspool.parsing.sink import Sink
from unspool.parsing.stops import StopStrings
from unspool.parsing.text import Segment, TextField
from unspool.parsing.tools import Tools
from unspool.parsing.validation import Allowance
from unspool.parsing.wrapper import may_be_wrapped, unwrap, wrapper_key


@final
class PartialCall:
    """A call that is being read. `start` and `end` are its offsets in the output."""

    def __init__(self, start: i64, tools: Tools, marked: bool) -> None:
        self.start: i64 = start
        self.end = start
        self.tools = tools
        self.marked = marked  # if not, only its name and shape tell it from text
        self.must_be_offered = not marked
        self.name = ""
        self.written_id = ""
        self.arguments: list[str] = []  # pieces of JSON text
        # Where values are raw text: the keys so far, and whether a value holds a marker that may have been meant.
        self.keys: set[str] = set()
        self.in_doubt = False
        # Set once the call has been announced.
        self.index: i64 = -1
        self.id = ""
        self.sent: i64 = 0  # how many pieces of the arguments
        self.wrapped: bool | None = None  # arguments that may have to be unwrapped are not streamed

    def set_name(self, name: str) -> None:
        """Name the call, or raise MalformedCall if this cannot be its name."""
        if not name or len(name) > MAX_NAME_LENGTH:
            raise MalformedCall(f"the name is empty, or longer than {MAX_NAME_LENGTH} characters")
        if self.must_be_offered and not self.tools.allows(name):
            raise MalformedCall("no such tool was offered")
        self.name = name

    def start_argument(self, key: str) -> None:
        """Write the JSON that comes before an argument's value."""
        self.keys.add(key)
        separator = ", " if self.arguments else "{"
        self.arguments.append(f"{separator}{quote(key)}: ")

    def recognised(self) -> bool:
        """Whether this is by now more likely a call than text."""
        return self.marked or bool(self.name and (self.arguments or self.tools.known))

    def lacks(self, key: str) -> bool:
        """Whether the tool has this argument, and the call has not given it yet."""
        return key not in self.keys and self.schema().declares(key)

    def may_lack(self, key: str) -> bool:
        """Like `lacks`; but with no schema, any plain key may be an argument."""
        if self.schema().known():
            return self.lacks(key)
        return key not in self.keys and key.isidentifier()

    def schema(self) -> Schema:
        return self.tools.schema(self.name)


@final
class MessageBuilder:
    """Collects the text, calls and problems of one output, and sends each to the sink when it is due."""

    def __init__(self, sink: Sink, ids: CallIds, options: Options) -> None:
        self._stops = StopStrings(options.stops) if options.stops else None
        self._order: Final[list[tuple[SpanField, int]]] = []
        self.reasoning: Final = TextField("reasoning", sink, self._order, None)
        self.content: Final = TextField("content", sink, self._order, self._stops)
        self.call: PartialCall | None = None  # the call being read, if it may stream
        self.broke_off = False  # a call went out that is not in the message
        self.breach = ""  # the first way in which the output breaks what the request demands
        self._demands: Final = options.demands
        self._sink: Final = sink
        self._ids = ids
        self._hold: i64 = -1 if options.hold is None else min(options.hold, MAX_CALL_LENGTH)
        self._max_calls = options.max_calls
        self.calls: list[PartialCall] = []
        self._announced = 0
        self._notes: list[ProblemSpan] = []
        self._allowance: Allowance | None = None

    def stream(self, offset: i64) -> None:
        """Send what there is of the current call, if it has run past the hold."""
        call = self.call
        if call is None:
            return
        if call.index < 0:
            if not self._may_start_streaming(call, offset):
                return
            self._announce(call)
        if not call.sent:
            if call.wrapped is None:
                call.wrapped = may_be_wrapped(call.arguments, call.schema())
            if call.wrapped is not False:
                return
        self._send_arguments(call)

    def add_call(self, call: PartialCall) -> None:
        """Check a complete call, send what is left of it, and add it to the message."""
        self.call = None
        self.content.call()
        if not self._has_room():
            self.set_aside("stray", call.start, call.end, "the request allows only one call")
            return
        arguments = "".join(call.arguments)
        if (key := wrapper_key(arguments)) and (inner := unwrap(arguments, key, call.schema())):
            self.note("repaired", call.start, call.end, f"the arguments are wrapped in {key!r}")
            arguments = inner
        if not self._passes_checks(call, arguments):
            self.call = call
            self.drop_call()
            return
        if call.index < 0:
            self._announce(call)
        if call.sent:
            self._send_arguments(call)
        else:
            self._sink.call_arguments(call.index, arguments)
        self._sink.call_end(call.index, True)
        call.arguments = [arguments]
        self._order.append(("tool_call", len(self.calls)))
        self.calls.append(call)

    def check_demands(self, output: str, tools: Tools) -> None:
        """Check a turn that has ended normally against what the request demands (rule 28)."""
        for note in self._notes:
            if note.kind == "malformed" and any([name in output[note.start : note.end] for name in tools.strict]):
                self.breach = self.breach or f"a call of a strict tool cannot be read: {note.detail}"
        if self.breach or not (self._demands.call or self._demands.json_answer):
            return
        if any([tools.allows(call.name) for call in self.calls]) or (self.calls and not self._demands.call):
            return
        fault = self._demands.answer_fault(self.content.text(output), self._checking_time())
        if fault is not None:
            segments = self.content.segments()
            start = segments[0].start if segments else len(output)
            self._note_fault("invalid", start, len(output), fault)

    def drop_call(self) -> None:
        """Give up the current call. If it has begun to stream, tell the sink that it broke off."""
        call, self.call = self.call, None
        if call is not None and call.index >= 0:
            self.broke_off = True
            self._sink.call_end(call.index, False)

    def suspend_stops(self, suspended: bool) -> None:
        """Have the stop strings count for nothing in the text that follows, or count again."""
        if self._stops is not None:
            self._stops.suspended = suspended

    def stop_at(self, stop: str) -> None:
        """Record that the output has ended at a token which this stop string spells."""
        if self._stops is not None and not self.content.stopped:
            self._stops.match = stop
            self.content.stopped = True

    def note(self, kind: ProblemKind, start: i64, end: i64, detail: str) -> ProblemSpan:
        """Note a problem, unless it lies in the prompt or after a stop string."""
        note = ProblemSpan(kind, max(start, 0), end, detail)
        if (end > 0 or start == 0) and not self.content.stopped:  # what stands in the prompt is not the model's
            self._notes.append(note)
        return note

    def note_all(self, notes: list[ProblemSpan]) -> None:
        for each in notes:
            self.note(each.kind, each.start, each.end, each.detail)

    def set_aside(self, kind: ProblemKind, start: i64, end: i64, detail: str) -> None:
        """Note a problem whose text goes to no field."""
        self.note(kind, start, end, detail).set_aside = True

    def segments(self) -> list[Segment]:
        """List where each part of the message stood in the output, in order."""
        calls = [Segment("tool_call", call.start, call.end, index) for index, call in enumerate(self.calls)]
        problems = [Segment("problem", note.start, note.end) for note in self._notes if note.set_aside]
        segments = self.reasoning.segments() + self.content.segments() + calls + problems
        return sorted(segments, key=lambda segment: segment.start)

    def problems(self, text: str) -> list[Problem]:
        return [Problem(note.kind, text[note.start : note.end], note.detail, note.start) for note in self._notes]

    def message(self, text: str, reason: FinishReason | None, problems: list[Problem], spans: list[Span]) -> Message:
        """Put the message together. `text` is the output."""
        if len(problems) > 1:
            problems.sort(key=lambda problem: problem.offset)
        calls = [ToolCall(call.id, call.name, call.arguments[0]) for call in self.calls]
        content, reasoning = self.content.text(text), self.reasoning.text(text)
        stop = None if self._stops is None else self._stops.match
        # In the order of the fields: keywords make this call slower, and every stream makes it.
        return Message(content, reasoning, calls, reason, problems, stop, spans, list(self._order))

    def _passes_checks(self, call: PartialCall, arguments: str) -> bool:
        """Note what is wrong with a complete call, and say whether it may go out all the same."""
        is_breach = False
        if not call.tools.allows(call.name):
            is_breach = self._demands.call
            unknown = Fault(f"no tool called {call.name!r} was offered", is_breach)
            self._note_fault("unknown_tool", call.start, call.end, unknown)
        fault = call_fault(call.tools, call.name, arguments, self._checking_time())
        if fault is not None:
            is_breach = is_breach or fault.is_breach
            self._note_fault("invalid", call.start, call.end, fault)
        return not (is_breach and self._demands.enforced)

    def _note_fault(self, kind: ProblemKind, start: i64, end: i64, fault: Fault) -> None:
        self.note(kind, start, end, fault.detail)
        if fault.is_breach and not self.breach:
            self.breach = fault.detail

    def _checking_time(self) -> Allowance:
        if self._allowance is None:
            self._allowance = Allowance()
        return self._allowance

    def _may_start_streaming(self, call: PartialCall, offset: i64) -> bool:
        """Whether a call that has been read to `offset` is past the hold, and sure enough to be announced."""
        if self._hold < 0 or offset - call.start <= self._hold or offset < 0:
            return False
        return bool(call.name) and (call.marked or bool(call.arguments)) and self._has_room()

    def _has_room(self) -> bool:
        """Whether one more call may go out."""
        return not self.content.stopped and (self._max_calls is None or len(self.calls) < self._max_calls)

    def _announce(self, call: PartialCall) -> None:
        """Give a call its index and id, and send its start."""
        call.index = self._announced
        call.id = self._ids.next(call.name, call.written_id)
        self._announced += 1
        self._sink.call_start(call.index, call.id, call.name)

    def _send_arguments(self, call: PartialCall) -> None:
        """Send the pieces of a call's arguments that have not gone out yet."""
        sent: i64 = call.sent
        count: i64 = len(call.arguments)
        if count > sent:
            text = call.arguments[sent]
            if count > sent + 1:
                text = "".join(call.arguments[sent:])
            call.sent = count
            self._sink.call_arguments(call.index, text)
