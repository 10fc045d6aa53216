"""A conversation as token ids, in which what the model sampled is never encoded again.

The same text has many encodings, and a template does not write a turn just as the model did. So a prompt that is
rendered afresh is not what the model saw, which spoils both a trainer's gradients and an engine's cache.
"""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from typing import Any, get_args

from unspool.decoding.ids import as_ids
from unspool.derivation.markup import ends_with
from unspool.derivation.seams import Seam, Seams
from unspool.derivation.search import turn_ends
from unspool.errors import InputError
from unspool.message import Message, Span, SpanField
from unspool.prompts.history import read_messages, read_tools
from unspool.prompts.renderer import Renderer
from unspool.signatures import Ids, Json, ToolDefinitions

_FIELDS = get_args(SpanField)
# Tokens; more than a turn takes to close.
_LONGEST_END = 32


class Conversation:
    """Get one from `Model.conversation`. A call that raises leaves it as it was."""

    def __init__(
        self,
        renderer: Renderer,
        parse: Callable[..., Message],
        stop_ids: Collection[int],
        messages: Sequence[Json],
        tools: ToolDefinitions,
        variables: Json,
    ) -> None:
        self._vocabulary = vocabulary = renderer.vocabulary
        self._renderer, self._parse, self._stop_ids = renderer, parse, frozenset(stop_ids)
        self._history = deepcopy(read_messages(messages))
        self._tools, variables = deepcopy((read_tools(tools), variables))
        self._knows_tools = tools is not None
        self._ids = renderer.render(self._history, self._tools, variables)
        self._spans: list[Span] = []  # of the turns that are over
        self._start = len(self._ids)  # of this turn's output
        self._output: Message | None = None

        self._template_ends = turn_ends(vocabulary)
        stops = [spelling for spelling, token in vocabulary.added_tokens.items() if token in self._stop_ids]
        self._seams = Seams(
            lambda history: renderer.text(history, self._tools, variables),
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
        history = deepcopy(self._history) + ([] if self._output is None else [self._output.to_dict()])
        return [{**each, "content": each["content"] or None} if "tool_calls" in each else each for each in history]

    def add_output(self, ids: Ids, finish_reason: str | None = None, **options: Any) -> Message:
        """Adds the ids as they were sampled, and gives the turn's message. `options` are those of `Model.parse`.

        An output that was cut can be continued by another. Padding after the end token is not added.
        """
        if self._has_ended():
            raise InputError("The model has ended its turn. Call add_messages before the next add_output.")
        output = self._ids[self._start :] + self._unpadded(as_ids(ids))
        tools = self._tools if self._knows_tools else None
        self._output = self._parse(output, tools, self._ids[: self._start], finish_reason=finish_reason, **options)
        self._ids[self._start :] = output
        return self._output

    def add_messages(self, messages: Sequence[Json]) -> None:
        """Ends the turn if the model did not, and adds these messages and the start of the next turn."""
        if self._output is None:
            raise InputError(
                "The assistant's turn has begun, and has no output yet. Give all the messages between two turns "
                "in one call, or call add_output([]) for an empty turn."
            )
        history = [*self._history, *read_messages([self._output])]
        added = deepcopy(read_messages(messages, history))
        ids = self._unwritten(self._seams.after(history, added), "tool_calls" in history[-1])
        self._spans += self._output_spans()
        self._ids += ids
        self._history, self._start, self._output = history + added, len(self._ids), None

    def mask(self, fields: SpanField | Collection[SpanField] | None = None) -> list[bool]:
        """For each of `ids`, whether the model sampled it, and it is in a span of one of these fields."""
        wanted = _FIELDS if fields is None else (fields,) if isinstance(fields, str) else tuple(fields)
        if unknown := [field for field in wanted if field not in _FIELDS]:
            raise InputError(f"There is no field {unknown[0]!r}. The fields are {', '.join(_FIELDS)}.")
        mask = [False] * len(self._ids)
        for span in (*self._spans, *self._output_spans()):
            if span.field in wanted:
                mask[span.start : span.end] = [True] * (span.end - span.start)
        return mask

    def _has_ended(self) -> bool:
        return self._output is not None and (self._output.finish_reason != "length" or self._ends_with_stop())

    def _ends_with_stop(self) -> bool:
        return len(self._ids) > self._start and self._ids[-1] in self._stop_ids

    def _unpadded(self, ids: list[int]) -> list[int]:
        end = next((index + 1 for index, token in enumerate(ids) if token in self._stop_ids), len(ids))
        pad = self._vocabulary.added_tokens.get(self._vocabulary.checkpoint.special_tokens.get("pad_token", ""))
        return ids[:end] if set(ids[end:]) <= {pad, *self._stop_ids} else ids

    def _unwritten(self, seam: Seam, after_calls: bool) -> list[int]:
        """The part of the seam that the model has not written itself."""
        rest, last = self._renderer.ids(seam.rest), self._ids[max(self._start, len(self._ids) - _LONGEST_END) :]
        if written := next((count for count in range(len(last), 0, -1) if last[-count:] == rest[:count]), 0):
            return rest[written:]
        if self._ends_with_stop():
            # Another end token does as well, unless the template has several: each then says who speaks next.
            is_replaced = len(self._template_ends) < 2 and seam.end in self._vocabulary.added_tokens
            return rest[1:] if is_replaced else rest
        is_closed = after_calls or ends_with(self._vocabulary.decode(last, False), seam.closers)
        return rest if is_closed else self._renderer.ids(seam.closers + seam.rest)

    def _output_spans(self) -> list[Span]:
        spans = [] if self._output is None else self._output.spans
        start, unread = self._start, self._start + (spans[-1].end if spans else 0)
        moved = [Span(span.field, start + span.start, start + span.end) for span in spans]
        return [*moved, Span("problem", unread, len(self._ids))]
