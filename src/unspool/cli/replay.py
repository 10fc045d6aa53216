"""Feeding a generation one token at a time, to learn where each token went and when."""

from dataclasses import dataclass
from itertools import accumulate

from unspool.cli.rollouts import Rollout
from unspool.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from unspool.message import Message
from unspool.model import Model, open_generation
from unspool.parsing.options import Options
from unspool.parsing.sink import EventSink
from unspool.parsing.text import Segment
from unspool.stream.spans import tokens_at
from unspool.stream.stream import Stream


@dataclass(frozen=True)
class Replay:
    """In a generation given as text, each character counts as a token.

    `held` are the tokens whose text went out in a later feed than their own. `problem_tokens` has the tokens of
    each of the message's problems, and `broken_off` the names of the calls that began to stream and did not end.
    """

    message: Message
    held: set[int]
    problem_tokens: list[range]
    broken_off: list[str]


def replay(model: Model, rollout: Rollout, validate: bool) -> Replay:
    """Feed a rollout as a server would, and note when each token's text went out."""
    sink = EventSink()
    generation = open_generation(
        model, sink, Options(rollout.tools.for_parser(validate), prompt=rollout.prompt, hold=512)
    )
    stream = Stream(generation, sink)
    feeds = [stream.feed_text(token, 1) if isinstance(token, str) else stream.feed(token) for token in rollout.output]
    feeds.append(stream.finish(rollout.finish_reason))
    message, offsets = stream.message, generation.offsets()
    offsets += offsets[-1:] * (len(feeds) - len(offsets))  # for the tokens after the end

    held = _held_in_calls(message, feeds)
    for kind, field in ((Reasoning, "reasoning"), (Content, "content")):
        segments = [segment for segment in generation.segments() if segment.field == field]
        lengths = (sum(len(event.text) for event in feed if isinstance(event, kind)) for feed in feeds)
        held |= _held_in_text(segments, offsets, list(accumulate(lengths)))
    # Special tokens that decode to nothing have no text to hold.
    special = model.vocabulary.special_ids
    held = {index for index in held if rollout.output[index] not in special or offsets[index] < offsets[index + 1]}

    places = [each.tokens or tokens_at(offsets, each.offset, each.offset + len(each.raw)) for each in message.problems]
    events = [event for feed in feeds for event in feed]
    names = [event.name for event in events if isinstance(event, CallStart)]
    broken_off = [names[event.index] for event in events if isinstance(event, CallEnd) and not event.complete]
    return Replay(message, held, places, broken_off)


def _held_in_text(segments: list[Segment], offsets: list[int], sent: list[int]) -> set[int]:
    """The held tokens of one field. `sent` is how many characters of the field had gone out after each feed."""
    held = set()
    before = 0
    for segment in segments:
        for index in tokens_at(offsets, segment.start, segment.end):
            end = min(max(offsets[index + 1], offsets[index] + 1), segment.end)
            if sent[index] < before + end - segment.start:
                held.add(index)
        before += segment.end - segment.start
    return held


def _held_in_calls(message: Message, feeds: list[list[Event]]) -> set[int]:
    """The held tokens of calls. A call goes out as JSON, so a token counts if nothing of its call does until later."""
    sent_at: dict[str, list[int]] = {}
    current: list[int] = []
    for index, feed in enumerate(feeds):
        for event in feed:
            if isinstance(event, CallStart):
                current = sent_at[event.id] = []
            if isinstance(event, CallStart | CallArguments):
                current.append(index)
    held: set[int] = set()
    for span in message.spans:
        if span.field == "tool_call" and span.index is not None:
            times = sent_at[message.tool_calls[span.index].id]
            held |= set(range(span.start, min(span.end, times[-1]))).difference(times)
    return held
