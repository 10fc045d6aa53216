"""One generation, from token ids to a sink."""

from typing import Final, final

from mypy_extensions import i64

from unspool.errors import InputError
from unspool.message import FinishReason, Message, Problem
from unspool.parsing.machine import Machine
from unspool.parsing.settings import already_finished, as_count, as_text
from unspool.parsing.sink import Sink
from unspool.parsing.tools import Tools
from unspool.stream.plan import END, MARKER, ORDINARY, Plan
from unspool.stream.prompt import Prompt
from unspool.stream.spans import find_spans, token_offsets, tokens_at
from unspool.stream.strays import Strays

_MOST_TOKENS_IN_A_TEXT: Final = 1 << 24


@final
class Pipeline:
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
        seed: str | None = None,
    ) -> None:
        grammar = plan.grammar(tools.any())
        earlier_calls = max(earlier_calls, prompt.count(grammar.prompt_reader.counted_marker))
        self.tokens: i64 = 0
        self.done = False
        self.finished = False  # the caller has said so
        self._plan: Final = plan
        self._decoder: Final = plan.vocabulary.decoder(prompt.context(), keep=plan.kept)
        turn, masked = prompt.last_turn()
        self._machine: Final = Machine(grammar, sink, tools, turn, hold, stops, earlier_calls, max_calls, masked, seed)
        # Text that may end the turn goes in token by token, so that it ends at the same one however they are batched.
        self._text_may_end = bool(stops) or not plan.ends_are_tokens
        self._lengths: Final[list[int]] = []  # see `spans`
        self._has_ids = False
        self._strays: Strays | None = None
        self._finish_reason: FinishReason | None = None
        self._message: Message | None = None

    def feed(self, ids: list[int]) -> None:
        """Ids that come once the stream is done are not read: engines pad a batch, and stop a little late."""
        if self.finished:
            raise already_finished()
        self._has_ids = True
        before = self.tokens
        if not self.done:
            self._read(ids)
        if self.done and self.tokens - before < len(ids) and not self._machine.transcript.content.stopped:
            self._stray().after.extend(ids[self.tokens - before :])

    def _read(self, ids: list[int]) -> None:
        machine, plan = self._machine, self._plan
        batch: list[str] | None = None if self._text_may_end or len(ids) == 1 else []
        offset = machine.scanner.length
        ended = False
        for token in ids:
            self.tokens += 1
            role = plan.role(token)
            if role == END:
                ended = True
                break
            text = self._decoder.advance(token)
            if role == MARKER:
                machine.allow_marker(offset + text.rfind(plan.spellings[token]))
            elif role != ORDINARY:
                self._stray().skipped.append((self.tokens - 1, offset, token))
            self._lengths.append(len(text))
            offset += len(text)
            if batch is not None:
                batch.append(text)
                continue
            machine.push(text)
            if machine.stopped():
                self._end(cut=False)
                return
        if batch is not None:
            machine.push("".join(batch))
        if ended:
            self._end(cut=False)
            self._lengths.append(0)
        machine.flush()

    def feed_text(self, text: object, count: object) -> None:
        if self.finished:
            raise already_finished()
        piece = as_text(text, "text")
        tokens = as_count(count, "tokens", "tokens that the text stands for")
        if tokens > _MOST_TOKENS_IN_A_TEXT:
            raise InputError(f"tokens can be at most {_MOST_TOKENS_IN_A_TEXT} in one call; got {tokens}")
        machine = self._machine
        if self.done:
            if not machine.transcript.content.stopped:
                self._stray().after.append(piece)
            return
        # The text goes on where the ids left off, and the next id goes on from the text.
        self._push_extra(self._decoder.finish())
        self._decoder.reset([self._plan.some_word])
        self._text_may_end = True
        self._stray().add_text(machine.scanner.length, machine.scanner.length + len(piece))
        if tokens or piece:
            self._lengths.extend([0] * (tokens - 1) + [len(piece) if tokens else -len(piece)])
        machine.push_text(piece)
        self.tokens += tokens
        if machine.stopped():
            self._end(cut=False)
        machine.flush()

    def finish(self, cut: bool | None) -> None:
        self.finished = True
        if not self.done:
            self._end(cut)

    def wire_finish_reason(self) -> str:
        """SSE cannot take back a call that broke off, so the client must not be told to run the calls."""
        if self._finish_reason == "tool_calls" and self._machine.transcript.broke_off:
            return "stop"
        return self._finish_reason or "stop"

    def message(self, with_spans: bool = True) -> Message:
        if self._message is not None:
            return self._message
        output, transcript = self._machine.output(), self._machine.transcript
        spans = find_spans(self._lengths, transcript.segments()) if with_spans else []
        message = transcript.message(output, self._finish_reason, self._problems(output), spans)
        if self.done and with_spans:
            self._message = message
        return message

    def _problems(self, output: str) -> list[Problem]:
        problems, strays = self._machine.problems(output), self._strays
        if strays is None and self._machine.turn_end() < len(output):
            strays = Strays(self._plan)
        if strays is not None:
            problems += strays.problems(output, self._machine.turn_end(), self.tokens)
            problems.sort(key=lambda problem: problem.offset)
        if not problems or not self._has_ids:
            return problems
        offsets = token_offsets(self._lengths)
        return [
            Problem(
                each.kind,
                each.raw,
                each.detail,
                each.offset,
                each.tokens or tokens_at(offsets, each.offset, each.offset + len(each.raw)),
            )
            for each in problems
        ]

    def _stray(self) -> Strays:
        """Made on first use, since nearly all streams have none."""
        self._message = None
        if self._strays is None:
            self._strays = Strays(self._plan)
        return self._strays

    def _push_extra(self, text: str) -> None:
        if text:
            self._lengths.append(-len(text))
            self._machine.push(text)

    def _end(self, cut: bool | None) -> None:
        self.done = True
        self._push_extra(self._decoder.finish())
        self._finish_reason = self._machine.finish(cut)
