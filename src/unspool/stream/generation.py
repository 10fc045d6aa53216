"""One generation, from token ids to a sink."""

from typing import Final, final

from mypy_extensions import i64

from unspool.errors import InputError
from unspool.message import Message, Phase, Problem
from unspool.parsing.machine import Machine
from unspool.parsing.options import Options, already_finished, as_count, as_text
from unspool.parsing.sink import Sink
from unspool.parsing.text import Segment
from unspool.stream.prompt import call_heads, last_turn
from unspool.stream.roles import END, MARKER, ORDINARY, TokenRoles
from unspool.stream.spans import find_spans, lengths_of_text, token_offsets, tokens_at
from unspool.stream.strays import SkippedToken, Strays
from unspool.stream.thinking import ThinkingLimit, ThinkingWatch

_MOST_TOKENS_IN_A_TEXT: Final = 1 << 24


@final
class Generation:
    """Reads one generation's ids or text: decodes, parses, and stops at an end token or a stop string.

    Get one from `open_generation`. `tokens` counts those that were read. Under `limit_thinking`, a feed may stop
    short and leave it `interrupted`. It then takes only `close_reasoning`.
    """

    def __init__(self, roles: TokenRoles, sink: Sink, options: Options) -> None:
        rules, prompt = roles.rules(options.tools.callable), options.prompt
        self.tokens: i64 = 0
        self.done = False
        self.finished = False  # the caller has said so
        self.interrupted = False
        self._thinking: ThinkingWatch | None = None
        self._enforces: Final = options.demands.enforced
        self._roles: Final = roles
        if not len(prompt):
            machine = Machine(rules, sink, options, None, history="")
            prompt = ()
        elif isinstance(prompt, str):
            machine = Machine(rules, sink, options, prompt, history=prompt)
            prompt = [roles.context_token]  # the decoder needs to know only that there was some
        else:
            turn, masked = last_turn(roles, prompt)
            counted = rules.prompt_reader.counted
            history = call_heads(roles, prompt, counted) if counted else ""
            machine = Machine(rules, sink, options, turn, masked=masked, history=history)
        self._machine: Final = machine
        self._decoder: Final = roles.vocabulary.decoder(prompt, keep=roles.kept)
        self._has_stops: Final = bool(options.stops)
        self._min_tokens: Final[i64] = options.min_tokens if self._has_stops else 0
        self._stop_tokens: Final = _stop_tokens(roles, options)
        # Text that may end the turn goes in token by token, so that it ends at the same one however they are batched.
        self._text_may_end = self._has_stops or self._stop_tokens is not None or not roles.ends_are_tokens
        self._end_token: str | None = None  # its spelling, if it is one of the format's markers
        # Nearly every piece of text that the machine gets is one token's. For the others: their `lengths`, by index.
        self._uneven: Final[dict[int, list[int]]] = {}
        self._has_ids = False
        self._strays: Strays | None = None
        self._message: Message | None = None

    def feed(self, ids: list[int]) -> None:
        """Read ids. Those that come once it is `done` are only noted: engines pad a batch, and stop a little late."""
        if self.finished:
            raise already_finished()
        self._has_ids = True
        before = self.tokens
        if len(ids) > 1 and not (self._text_may_end or self.done):
            self._read_together(ids)
        machine = self._machine
        for index in range(self.tokens - before, len(ids)):
            if self.done:
                if not machine.builder.content.stopped:
                    self._stray().after.extend(ids[index:])
                return
            token = ids[index]
            role = self._roles.role(token)
            if role == END:
                if self.rescue():
                    break
                self.tokens += 1
                self._end_token = self._roles.spellings.get(token, "")
                self._end(truncated=False)
                continue
            if self._stop_tokens is not None and self._stops_at(token):
                continue
            if self._min_tokens:
                machine.builder.suspend_stops(self.tokens < self._min_tokens)
            machine.push(self._decode(token, role, machine.scanner.length))
            if machine.stopped():
                self._end(truncated=False)
            elif self._thinking is not None and self._thinking.is_spent(self.tokens, 1, self._decoder.pending):
                self.interrupted = True
                break
        machine.flush()

    def limit_thinking(self, limit: ThinkingLimit) -> None:
        """Keep the reasoning to a limit (rule 29). A prompt that has opened it may be past a budget of 0 already."""
        self._thinking = watch = ThinkingWatch(limit, self._machine)
        if watch.has_budget:
            self._text_may_end = True
        self.interrupted = watch.is_spent(tokens=0, added=0, inside_character=False)

    def rescue(self) -> bool:
        """Interrupt a model that is ending its turn, if it has only reasoned, and say whether that was so."""
        self.interrupted = self._thinking is not None and self._thinking.rescues(self.tokens)
        return self.interrupted

    def close_reasoning(self) -> list[int]:
        """End an interruption. The ids that close the reasoning are read as output, and returned."""
        watch = self._thinking
        assert watch is not None
        closer = watch.close()
        self.interrupted = False
        self._thinking = None  # the closer's own tokens must not interrupt it
        self.feed(closer)
        self._thinking = watch
        return closer

    def _stops_at(self, token: int) -> bool:
        """End the output if this token is a stop id, or is spelled by a stop string (rule 20).

        A special token is never in the content, so it has to be matched here.
        """
        stop = (self._stop_tokens or {}).get(token)
        if stop is None or (stop and (self.tokens < self._min_tokens or self._machine.phase() == "reasoning")):
            return False
        self.tokens += 1
        self._end_token = ""
        self._end(truncated=False)
        if stop:
            self._machine.builder.stop_at(stop)
        return True

    def _read_together(self, ids: list[int]) -> None:
        """Push the text of all the ids before an end token in one piece."""
        texts: list[str] = []
        offset = self._machine.scanner.length
        for token in ids:
            role = self._roles.role(token)
            if role == END:
                break
            texts.append(self._decode(token, role, offset))
            offset += len(texts[-1])
        self._note_lengths([len(text) for text in texts])
        self._machine.push("".join(texts))

    def _decode(self, token: int, role: i64, offset: i64) -> str:
        """Count a token and return its text, which will stand at `offset`."""
        text = self._decoder._advance(token)  # noqa: SLF001 - `step` would check the id again
        if role == MARKER:
            self._machine.allow_marker(offset + text.rfind(self._roles.spellings[token]))
        elif role != ORDINARY:
            self._stray().skipped.append(SkippedToken(token, self.tokens, offset))
        self.tokens += 1
        return text

    def feed_text(self, text: object, count: object) -> None:
        """Read text that stands for `count` tokens."""
        if self.finished:
            raise already_finished()
        piece = as_text(text, "text")
        tokens = as_count(count, "tokens", "tokens that the text stands for")
        if tokens > _MOST_TOKENS_IN_A_TEXT:
            raise InputError(f"tokens can be at most {_MOST_TOKENS_IN_A_TEXT} in one call; got {tokens}")
        machine = self._machine
        if self.done:
            if not machine.builder.content.stopped:
                self._stray().after.append(piece)
            return
        # The text goes on where the ids left off, and the next id goes on from the text.
        self._push_extra(self._decoder.finish())
        self._decoder.reset([self._roles.context_token])
        self._text_may_end = True
        self._stray().add_text(machine.scanner.length, machine.scanner.length + len(piece))
        self._note_lengths(lengths_of_text(len(piece), tokens))
        if self._min_tokens:
            machine.builder.suspend_stops(self.tokens + tokens <= self._min_tokens)
        machine.push_text(piece)
        self.tokens += tokens
        if machine.stopped():
            self._end(truncated=False)
        elif self._thinking is not None:
            self.interrupted = self._thinking.is_spent(self.tokens, tokens, inside_character=False)
        machine.flush()

    def finish(self, truncated: bool | None) -> None:
        """End the output. If `truncated` is None, it was cut unless it ends as a turn does."""
        self.finished = True
        if not self.done:
            self._end(truncated)

    def phase(self) -> Phase:
        return self._machine.phase()

    def text(self, start: int) -> str:
        """The output as written from an offset on, as far as it is sure to come before any stop string."""
        scanner = self._machine.scanner
        end = self._machine.settled() if self._has_stops else scanner.length
        text = scanner.slice(start, end) if end > start else ""
        if self._end_token and end == scanner.length:
            text += self._end_token
        return text

    def offsets(self) -> list[int]:
        """List where each token's text starts in the output, and where the last one's ends."""
        return token_offsets(self._lengths())

    def segments(self) -> list[Segment]:
        return self._machine.builder.segments()

    def written_ids(self) -> list[str]:
        """For each call, what the model wrote as its id, or "". The call has another id where that one was taken."""
        return [call.written_id for call in self._machine.builder.calls]

    def breach(self) -> str:
        """How an output that has ended normally breaks a demand that is enforced (rule 28), or ""."""
        if not self._enforces or self._machine.finish_reason == "length":
            return ""
        return self._machine.builder.breach

    def wire_finish_reason(self) -> str:
        """The finish reason for a client of SSE.

        SSE cannot take back a call that broke off, so the client must then not be told to run the calls.
        """
        reason = self._machine.finish_reason
        if reason is None or (reason == "tool_calls" and self._machine.builder.broke_off):
            return "stop"
        return reason

    def message(self, with_spans: bool = True) -> Message:
        """Put the message together. Once the generation is done, it is kept."""
        if self._message is not None:
            return self._message
        output, builder = self._machine.output(), self._machine.builder
        spans = find_spans(self._lengths(), builder.segments()) if with_spans else []
        message = builder.message(output, self._machine.finish_reason, self._problems(output), spans)
        if self.done and with_spans:
            self._message = message
        return message

    def _problems(self, output: str) -> list[Problem]:
        """List the machine's problems and the stream's own, each with its tokens."""
        problems, strays = self._machine.problems(output), self._strays
        if strays is None and self._machine.turn_end() < len(output):
            strays = Strays(self._roles)
        if strays is not None:
            problems += strays.problems(output, self._machine.turn_end(), self.tokens)
        if not problems or not self._has_ids:
            return problems
        offsets = self.offsets()
        return [_with_tokens(problem, offsets) for problem in problems]

    def _note_lengths(self, lengths: list[int]) -> None:
        """Record the tokens' `lengths` for the next piece of text, which is not just one token's."""
        self._uneven[len(self._machine.scanner.pieces)] = lengths

    def _lengths(self) -> list[int]:
        """List the length of each token's text, as `spans` takes them."""
        lengths: list[int] = []
        pieces = self._machine.scanner.pieces
        for index in range(1, len(pieces)):
            if self._uneven and index in self._uneven:
                lengths += self._uneven[index]
            else:
                lengths.append(len(pieces[index]))
        if self._end_token is not None:
            lengths.append(0)
        return lengths

    def _stray(self) -> Strays:
        """Get the record of strays, to add to it. It is made on first use, since nearly all streams have none."""
        self._message = None
        if self._strays is None:
            self._strays = Strays(self._roles)
        return self._strays

    def _push_extra(self, text: str) -> None:
        """Push text that stands for no token."""
        if text:
            self._note_lengths([-len(text)])
            self._machine.push(text)

    def _end(self, truncated: bool | None) -> None:
        """Flush the decoder and finish the machine."""
        self.done = True
        rest = self._decoder.finish()
        if rest:  # it is read only with the end in view, as it may be half a character of a marker
            self._note_lengths([-len(rest)])
            self._machine.scanner.push(rest)
        self._machine.finish(truncated)


def _stop_tokens(roles: TokenRoles, options: Options) -> dict[int, str] | None:
    """Map each token that stops this output to the stop string that spells it. A stop id has none."""
    tokens = roles.special_tokens(options.stops) if options.stops else None
    if not options.stop_ids:
        return tokens
    return (tokens or {}) | dict.fromkeys(options.stop_ids, "")


def _with_tokens(problem: Problem, offsets: list[int]) -> Problem:
    """Add to a problem the tokens that made its text, unless it has them."""
    if problem.tokens:
        return problem
    tokens = tokens_at(offsets, problem.offset, problem.offset + len(problem.raw))
    return Problem(problem.kind, problem.raw, problem.detail, problem.offset, tokens)
