"""One generation, from token ids to a sink."""

from typing import Final, final

from mypy_extensions import i64

from unspool.errors import InputError
from unspool.message import FinishReason, Message
from unspool.parsing.machine import Machine
from unspool.parsing.settings import already_finished, as_count, as_text
from unspool.parsing.sink import Sink
from unspool.parsing.tools import Tools
from unspool.stream.plan import END, MARKER, Plan
from unspool.stream.prompt import Prompt
from unspool.stream.spans import find_spans

_MOST_TOKENS_IN_A_TEXT: Final = 1 << 24


@final
class Pipeline:
    """The machine gets one piece of text per token, so it stops at the same token however the ids were batched."""

    def __init__(
        self,
        plan: Plan,
        sink: Sink,
        tools: Tools,
        prompt: Prompt,
        stops: list[str],
        hold: int | None,
        earlier_calls: int = 0,
        max_calls: int | None = None,
    ) -> None:
        grammar = plan.grammar(tools.any())
        earlier_calls = max(earlier_calls, prompt.count(grammar.prompt_reader.counted_marker))
        self.tokens: i64 = 0
        self.done = False
        self.finished = False  # the caller has said so
        self._plan: Final = plan
        self._decoder: Final = plan.vocabulary.decoder(prompt.context(), keep=plan.kept)
        turn, masked = prompt.last_turn()
        self._machine: Final = Machine(grammar, sink, tools, turn, hold, stops, earlier_calls, max_calls, masked)
        self._not_tokens: list[int] = []  # the machine's pieces of text that stand for no token
        self._finish_reason: FinishReason | None = None
        self._message: Message | None = None

    def feed(self, ids: list[int]) -> None:
        """Ids that come once the stream is done are ignored: engines pad a batch, and stop a little late."""
        if self.finished:
            raise already_finished()
        machine = self._machine
        for token in ids:
            if self.done:
                return
            self.tokens += 1
            role = self._plan.role(token)
            if role == END:
                self._end(cut=False)
                machine.scanner.pieces.append("")
                return
            text = self._decoder.advance(token)
            if role == MARKER:
                machine.allow_marker(text.rfind(self._plan.spellings[token]))
            machine.push(text)
            if machine.stopped():
                self._end(cut=False)
        machine.flush()

    def feed_text(self, text: object, count: object) -> None:
        if self.finished:
            raise already_finished()
        piece = as_text(text, "text")
        tokens = as_count(count, "tokens", "tokens that the text stands for")
        if tokens > _MOST_TOKENS_IN_A_TEXT:
            raise InputError(f"tokens can be at most {_MOST_TOKENS_IN_A_TEXT} in one call; got {tokens}")
        if self.done:
            return
        # The text goes on where the ids left off, and the next id goes on from the text.
        self._push_extra(self._decoder.finish())
        self._decoder.reset([self._plan.some_word])
        for _ in range(tokens - 1):
            self._machine.push("")
        if not tokens:
            self._not_tokens.append(len(self._machine.scanner.pieces) - 1)
        self._machine.push_text(piece)
        self.tokens += tokens
        if self._machine.stopped():
            self._end(cut=False)
        self._machine.flush()

    def finish(self, cut: bool) -> None:
        self.finished = True
        if not self.done:
            self._end(cut)

    def wire_finish_reason(self) -> str:
        """SSE cannot take back a call that broke off, so the client must not be told to run the calls."""
        if self._finish_reason == "tool_calls" and self._machine.transcript.broke_off:
            return "stop"
        return self._finish_reason or "stop"

    def message(self) -> Message:
        if self._message is not None:
            return self._message
        machine = self._machine
        spans = find_spans(machine.scanner.pieces[1:], set(self._not_tokens), machine.transcript.segments())
        message = machine.message(self._finish_reason, spans)
        if self.done:
            self._message = message
        return message

    def _push_extra(self, text: str) -> None:
        if text:
            self._not_tokens.append(len(self._machine.scanner.pieces) - 1)
            self._machine.push(text)

    def _end(self, cut: bool) -> None:
        self.done = True
        self._push_extra(self._decoder.finish())
        self._finish_reason = self._machine.finish(cut)
