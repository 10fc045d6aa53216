import asyncio
import itertools
import time

import pytest

from tests.support.vocabularies import SMOLLM, hub_tokenizer, vocabulary_of
from unspool.errors import InputError
from unspool.events import CallArguments, CallEnd, CallStart, Content, Reasoning
from unspool.formats import get_format
from unspool.model import load
from unspool.streamers import EventStreamer, StreamingStatus, generate_in_thread

TURN = '<think>Hm</think>Hi<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|im_end|>'


@pytest.fixture(scope="module")
def model():
    return load(vocabulary_of(SMOLLM), get_format("hermes", "think"))


def encode(text):
    return hub_tokenizer(SMOLLM).encode(text).ids


def start(streamer, ids):
    """A scripted engine. Its result is the number of ids that it wrote."""

    def generate():
        count = 0
        for count, id in enumerate(ids, 1):  # noqa: B007
            time.sleep(0.001)
            if streamer.write(id):
                break
        streamer.end()
        return count

    return generate_in_thread(generate, streamer)


def take(streamer, count=None):
    return list(itertools.islice(streamer, count))


def take_async(streamer, count=None):
    async def consume():
        events = []
        async for event in streamer:
            events.append(event)
            if len(events) == count:
                break
        return events

    return asyncio.run(consume())


both_ways = pytest.mark.parametrize("consume", [take, take_async])


@both_ways
def test_events_and_the_message(model, consume):
    streamer = EventStreamer(model)
    start(streamer, encode(TURN))
    events = consume(streamer)
    assert [kind for kind, _ in itertools.groupby(map(type, events))] == [
        Reasoning,
        Content,
        CallStart,
        CallArguments,
        CallEnd,
    ]
    assert (streamer.message.reasoning, streamer.message.content, streamer.message.finish_reason) == (
        "Hm",
        "Hi",
        "tool_calls",
    )
    assert consume(streamer) == []


@both_ways
def test_leaving_the_loop_stops_the_generation(model, consume):
    streamer = EventStreamer(model)
    written = start(streamer, encode("word") * 5000)
    assert consume(streamer, 2) == [Content("word")] * 2
    assert written.result(30) < 5000


@both_ways
def test_a_failure_reaches_the_consumer(model, consume):
    streamer = EventStreamer(model)
    future = start(streamer, [*encode("word"), -1])
    with pytest.raises(InputError, match="negative") as raised:
        consume(streamer)
    assert future.exception() is raised.value


def test_a_failure_after_the_end_is_not_taken_for_the_length_limit(model):
    streamer = EventStreamer(model)
    generate_in_thread(lambda: streamer.finish("length") or 1 / 0, streamer)
    with pytest.raises(ZeroDivisionError):
        list(streamer)


def test_a_streamer_that_was_left_out_does_not_hang(model):
    streamer = EventStreamer(model)
    generate_in_thread(lambda: None, streamer)
    with pytest.raises(InputError, match="without this streamer"):
        list(streamer)


def test_a_stop_string_stops_the_generation(model):
    streamer = EventStreamer(model, stop=["two"])
    assert [streamer.write(id) for id in encode("one two")] == [StreamingStatus.RUNNING, StreamingStatus.STOP]
    streamer.end()
    assert "".join(event.text for event in streamer) == "one "


def test_the_prompt_and_the_finish_reason(model):
    streamer = EventStreamer(model)
    streamer.begin(encode("<|im_start|>assistant\n<think>\n"))
    streamer.write(encode("Hi"))
    streamer.finish("length")
    assert (list(streamer), streamer.message.finish_reason) == ([Reasoning("Hi")], "length")
    with pytest.raises(InputError, match="one generation"):
        streamer.write(1)
