"""A conversation as token ids, in which what the model sampled is never encoded again.

The same text has many encodings, and a template does not write a turn just as the model did. So a prompt that is
rendered afresh is not what the model saw, which spoils both a trainer's gradients and an engine's cache.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy, deepcopy
from typing import Any, get_args

from unspool.chat.fields import refuse
from unspool.chat.history import read_messages
from unspool.chat.request import PREFILL_FLAGS, ChatRequest
from unspool.decoding.ids import as_ids
from unspool.derivation.markup import ends_with
from unspool.derivation.seams import History, Seam, Seams
from unspool.derivation.search import turn_ends
from unspool.errors import InputError
from unspool.message import Message, Span, SpanField
from unspool.prompts.renderer import Renderer
from unspool.signatures import Ids, Json

_FIELDS = get_args(SpanField)
# Tokens; more than a turn takes to close.
_LONGEST_END = 32


class Conversation:
    """Get one from `Model.conversation`. A call that raises leaves it as it was, and a copy goes its own way."""

    def __init__(
        self,
        renderer: Renderer,
        parse: Callable[..., Message],
        stop_ids: Collection[int],
        request: ChatRequest,
        knows_tools: bool,
    ) -> None:
        self._vocabulary = vocabulary = renderer.vocabulary
        self._renderer, self._parse, self._stop_ids = renderer, parse, frozenset(stop_ids)
        self._knows_tools = knows_tools
        # No list is ever changed in place, so copies can share them.
        self._ids = renderer.prompt(request)
        self._history = deepcopy([message.to_dict() for message in request.messages])
        self._tools, variables = deepcopy((request.tools, request.variables))
        self._prefill = [self._history.pop()] if request.continues_message else []
        self._spans: list[Span] = []  # of the turns that are over
        self._start = len(self._ids)  # of this turn's output
        self._output: Message | None = None

        self._template_ends = turn_ends(vocabulary)
        stops = [spelling for spelling, token in vocabulary.added_tokens.items() if token in self._stop_ids]
        self._seams = Seams(
            lambda history: renderer.text(read_messages(history), self._tools, variables),
            renderer.format,
            [*self._template_ends, *stops],
        )

    @property
    def ids(self) -> list[int]:
        """The next prompt. It only ever grows."""
        return self._ids.copy()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The same conversation as OpenAI messages."""
        history = deepcopy(self._history + self._turn())
        return [{**each, "content": each["content"] or None} if "tool_calls" in each else each for each in history]

    def add_output(self, ids: Ids, finish_reason: str | None = None, **options: Any) -> Message:
        """Adds the ids as they were sampled, and gives the turn's message. `options` are those of `Model.parse`.

        An output that was cut can be continued by another. Padding after the end token is not added.
        """
        if self._has_ended():
            raise InputError("The model has ended its turn. Call add_messages before the next add_output.")
        prompt, output = self._ids[: self._start], self._ids[self._start :] + self._unpadded(as_ids(ids))
        tools = [tool.definition for tool in self._tools] if self._knows_tools else None
        self._output = self._parse(output, tools, prompt, finish_reason=finish_reason, **options)
        self._ids = prompt + output
        return self._output

    def add_messages(self, messages: Sequence[Json]) -> None:
        """Ends the turn if the model did not, and adds these messages and the start of the next turn."""
        if self._output is None:
            raise InputError(
                "The assistant's turn has begun, and has no output yet. Give all the messages between two turns "
                "in one call, or call add_output([]) for an empty turn."
            )
        history = self._history + self._turn()
        read = read_messages(messages, read_messages(history))
        added = [message.to_dict() for message in read]
        if read[-1].is_prefill:
            refuse(f"messages[{len(added) - 1}]", "only a conversation's first turn can continue a message")
        ids = self._ids + self._unwritten(self._seams.after(history, added), self._output)
        self._history, self._spans = history + deepcopy(added), self._spans + self._output_spans()
        self._ids, self._start, self._prefill, self._output = ids, len(ids), [], None

    def mask(self, fields: SpanField | Collection[SpanField] | None = None) -> list[bool]:
        """For each of `ids`, whether the model sampled it, and it is in a span of one of these fields."""
        is_many = isinstance(fields, Iterable) and not isinstance(fields, str)
        wanted = _FIELDS if fields is None else tuple(fields) if is_many else (fields,)
        if unknown := [field for field in wanted if field not in _FIELDS]:
            raise InputError(f"There is no field {unknown[0]!r}. The fields are {', '.join(_FIELDS)}.")
        mask = [False] * len(self._ids)
        for span in (*self._spans, *self._output_spans()):
            if span.field in wanted:
                mask[span.start : span.end] = [True] * (span.end - span.start)
        return mask

    def __deepcopy__(self, memo: object) -> "Conversation":
        return copy(self)

    def _turn(self) -> History:
        """The assistant's message so far, if there is one."""
        if self._output is None:
            return self._prefill
        begun = {key: value for each in self._prefill for key, value in each.items() if key not in PREFILL_FLAGS}
        return [{**begun, **self._output.to_dict(), "content": begun.get("content", "") + self._output.content}]

    def _has_ended(self) -> bool:
        return self._output is not None and (self._output.finish_reason != "length" or self._ends_with_stop())

    def _ends_with_stop(self) -> bool:
        return len(self._ids) > self._start and self._ids[-1] in self._stop_ids

    def _unpadded(self, ids: list[int]) -> list[int]:
        end = next((index + 1 for index, token in enumerate(ids) if token in self._stop_ids), len(ids))
        pad = self._vocabulary.added_tokens.get(self._vocabulary.checkpoint.special_tokens.get("pad_token", ""))
        return ids[:end] if set(ids[end:]) <= {pad, *self._stop_ids} else ids

    def _unwritten(self, seam: Seam, output: Message) -> list[int]:
        """The part of the seam that the model has not written itself."""
        rest, last = self._renderer.ids(seam.rest), self._ids[max(self._start, len(self._ids) - _LONGEST_END) :]
        if written := next((count for count in range(len(last), 0, -1) if last[-count:] == rest[:count]), 0):
            return rest[written:]
        if self._ends_with_stop():
            # Another end token does as well, unless the template has several: each then says who speaks next.
            is_replaced = len(self._template_ends) < 2 and seam.end in self._vocabulary.added_tokens
            return rest[1:] if is_replaced else rest
        # The closers are an answer's, and would close nothing in reasoning or a call that was cut.
        is_in_answer = not output.tool_calls and [span.field for span in output.spans[-1:]] == ["content"]
        is_open = is_in_answer and not ends_with(self._vocabulary.decode(last, False), seam.closers)
        return self._renderer.ids(seam.closers + seam.rest) if is_open else rest

    def _output_spans(self) -> list[Span]:
        spans = [] if self._output is None else self._output.spans
        start, unread = self._start, self._start + (spans[-1].end if spans else 0)
        moved = [Span(span.field, start + span.start, start + span.end) for span in spans]
        return [*moved, Span("problem", unread, len(self._ids))]
