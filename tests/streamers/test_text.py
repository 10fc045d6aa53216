import io
import random
import shutil

import numpy
import pytest

from tests.support.vocabularies import MULTILINGUAL, SMOLLM, hub_tokenizer, tokenizer_file, vocabulary_of
from unspool.errors import InputError
from unspool.model import load
from unspool.streamers import StreamingStatus, TextStreamer

T5 = "google-t5/t5-small"
START, END, HI = 1, 2, 26843
PARTY = [15107, 232, 227]  # " 🎉": a space with the first two bytes, then one byte each


def chunks_of(ids, repo_id=SMOLLM, prompt=(), **params):
    """What a two-parameter callback gets from each write, and last from `end`."""
    steps = []
    streamer = TextStreamer(vocabulary_of(repo_id), lambda text, tokens: steps[-1].append((text, tokens)), params)
    streamer.begin(prompt)
    for id in ids:
        steps.append([])
        assert streamer.write(id) is StreamingStatus.RUNNING
    steps.append([])
    streamer.end()
    return steps


def test_text_comes_as_soon_as_it_is_certain():
    pieces = []
    streamer = TextStreamer(vocabulary_of(SMOLLM), pieces.append)
    for id in [HI, *PARTY, END, PARTY[0]]:
        streamer.write(id)
    assert pieces == ["Hi", " ", "🎉", " "]
    streamer.end()
    streamer.write(numpy.array([HI, *PARTY]))
    streamer.end()
    assert pieces[4:] == ["\ufffd", "Hi 🎉"]


def test_a_split_character_comes_whole_with_all_its_ids():
    assert chunks_of([HI, *PARTY]) == [[("Hi", [HI])], [], [], [(" 🎉", PARTY)], []]


def test_skipped_special_tokens_come_at_once_unless_ids_are_held():
    held = [PARTY[0], START, *PARTY[1:]]
    assert chunks_of([START, *held, END]) == [[("", [START])], [], [], [], [(" 🎉", held)], [("", [END])], []]
    assert chunks_of([END], skip_special_tokens=False) == [[("<|im_end|>", [END])], []]


def test_the_end_delivers_held_ids():
    assert chunks_of(PARTY[:2]) == [[], [], [(" \ufffd", PARTY[:2])]]


def test_the_prompt_is_context():
    assert chunks_of(PARTY[2:], prompt=PARTY[:2]) == [[("🎉", PARTY[2:])], []]


@pytest.mark.parametrize("repo_id", [SMOLLM, T5])
def test_every_id_comes_once_with_the_text_that_it_made(repo_id):
    library, vocabulary, rng = hub_tokenizer(repo_id), vocabulary_of(repo_id), random.Random(4)
    pool = [*library.encode(MULTILINGUAL).ids, START, END, len(vocabulary)]
    for _ in range(300):
        ids = rng.choices(pool, k=20)
        text, seen = "", []
        for piece, tokens in (chunk for step in chunks_of(ids, repo_id) for chunk in step):
            text, seen = text + piece, seen + tokens
            assert text == vocabulary.decode(seen)
        assert seen == ids


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        *((status, status) for status in StreamingStatus),
        (True, StreamingStatus.STOP),
        *((other, StreamingStatus.RUNNING) for other in (None, False, 1, 2, "STOP", [1])),
    ],
)
def test_what_the_callback_returns(answer, status):
    for callback in (lambda text: answer, lambda text, tokens: answer):
        assert TextStreamer(vocabulary_of(SMOLLM), callback).write(HI) is status


def test_a_stop_within_one_write_loses_no_id():
    seen = []
    streamer = TextStreamer(vocabulary_of(SMOLLM), lambda text, tokens: seen.extend(tokens) or tokens == [START])
    assert (streamer.write([HI, START, HI]), seen) == (StreamingStatus.STOP, [HI, START, HI])


def test_only_two_required_parameters_ask_for_tokens(capsys):
    calls, file = [], io.StringIO()
    callbacks = [print, file.write, lambda text, end="!": calls.append((text, end)), lambda *all: calls.append(all)]
    for callback in callbacks:
        assert TextStreamer(vocabulary_of(SMOLLM), callback).write(HI) is StreamingStatus.RUNNING
    assert (capsys.readouterr().out, file.getvalue(), calls) == ("Hi\n", "Hi", [("Hi", "!"), ("Hi",)])


def test_any_source_will_do(tmp_path):
    shutil.copy(tokenizer_file(SMOLLM), tmp_path)
    (tmp_path / "openvino_model.xml").touch()
    for source in (tmp_path, hub_tokenizer(SMOLLM), load(vocabulary_of(SMOLLM))):
        pieces = []
        TextStreamer(source, pieces.append).write(HI)
        assert pieces == ["Hi"]


async def asynchronous(text):
    pass


@pytest.mark.parametrize(
    ("callback", "params", "message"),
    [
        (None, {}, "cannot be called"),
        (lambda: None, {}, r"has the parameters \(\)"),
        (lambda a, b, c: None, {}, "has the parameters"),
        (asynchronous, {}, "never be awaited"),
        (print, {"skip_specials": True}, "skip_special_tokens"),
    ],
)
def test_mistakes_are_named(callback, params, message):
    with pytest.raises(InputError, match=message):
        TextStreamer(vocabulary_of(SMOLLM), callback, params)


def test_a_bad_id_loses_nothing():
    chunks = []
    streamer = TextStreamer(vocabulary_of(SMOLLM), lambda text, tokens: chunks.append((text, tokens)))
    streamer.write(PARTY[0])
    with pytest.raises(InputError):
        streamer.write([PARTY[1], -1])
    streamer.write(PARTY[1:])
    assert chunks == [(" 🎉", PARTY)]
