"""Token ids to messages, on SmolLM2's tokenizer."""

import copy
import json
import multiprocessing
import pickle
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy
import pytest

import unspool
from tests.support.marked_models import END_ID, marked_model, marker_tokens, ordinary
from tests.support.turns import FORMATS, check_events, essence, mutate, random_cuts, random_turn, reply, run, tool
from tests.support.vocabularies import SMOLLM
from unspool import Content, get_format
from unspool.formats.writing import write_turn

HERMES = get_format("hermes", "think")
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban 🌊"}}\n</tool_call>'
OBAN = [("tide", {"port": "Oban 🌊"})]

# One vocabulary with every format's tokens, since making one takes a while.
ALL_TOKENS = sorted({token for format in FORMATS.values() for token in marker_tokens(format)})


def any_format_model(format, markers):
    # A token of another format that is part of this one's marker would count as one of its own, and so it should.
    return marked_model(format, markers, ALL_TOKENS)


@pytest.fixture(scope="module")
def special():
    return marked_model(HERMES, "special")


@pytest.fixture(scope="module")
def model():
    return marked_model(HERMES, "ordinary")[0]


@pytest.mark.parametrize("markers", ["ordinary", "added", "special"])
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_every_format_from_ids(format, markers):
    model, encode = any_format_model(format, markers)
    rng = random.Random(4)
    for _ in range(6):
        text, tools, meant = random_turn(rng, format)
        if markers == "special" and "</think>" in text and "\n</think>" not in format.markers:
            continue  # there it is some other special token, and skipped
        assert json.dumps(reply(model.parse([*encode(text), END_ID], tools))) == json.dumps(meant), text

        ids, stop = encode(mutate(rng, text, format)), rng.choice([[], ["then", "\n\n"]])
        whole = model.parse(ids, tools, stop=stop, finish_reason="length")
        stream = model.stream(tools, stop=stop, hold=rng.choice([0, 40]))
        check_events(run(stream, random_cuts(rng, ids, 4), "length"), stream.message)
        assert (essence(stream.message), stream.message.spans) == (essence(whole), whole.spans)


@pytest.mark.parametrize("markers", ["added", "special"])
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_marker_spelled_in_ordinary_tokens_is_text(format, markers):
    model, encode = any_format_model(format, markers)
    look_alike = "".join(marker_tokens(format)) + " x"
    before, middle, after = write_turn(format, "So @ then.", "So @ then.").split("@")
    ids = encode(before) + ordinary(look_alike) + encode(middle) + ordinary(look_alike) + encode(after)
    assert reply(model.parse(ids)) == (f"So {look_alike} then.", f"So {look_alike} then.", [])


def test_a_look_alike_is_not_even_held(special):
    model, _ = special
    assert model.stream().feed(ordinary("<")) == [Content("<")]
    assert reply(model.parse(ordinary(CALL))) == ("", CALL, [])


def test_a_look_alike_does_not_end_a_value():
    model, encode = marked_model(get_format("glm45"), "special")
    value = "a</arg_value></tool_call>"
    ids = encode("<tool_call>f<arg_key>k</arg_key><arg_value>") + ordinary(value) + encode("</arg_value></tool_call>")
    assert reply(model.parse(ids)) == ("", "", [("f", {"k": value})])


def test_text_matches_by_spelling_and_mixes_with_ids(special):
    model, encode = special
    stream = model.stream()
    stream.feed(encode("<think>a"))
    stream.feed_text(" 🦀</thi", tokens=4)
    stream.feed_text("nk>b", tokens=2)
    stream.feed(encode(CALL))
    stream.feed_text("<|im_end|>", tokens=1)
    assert stream.done
    assert reply(stream.message) == ("a 🦀", "b", OBAN)
    assert stream.message.spans[-1].end == len(encode("<think>a" + CALL)) + 7


def test_other_special_tokens_are_skipped_and_an_end_token_ends(model):
    stream = model.stream()
    assert "".join(event.text for event in stream.feed(ordinary("a<|im_start|> <tool<|im_end|>b"))) == "a <tool"
    assert stream.done
    assert stream.feed(ordinary("c")) == stream.finish("length") == []
    assert (stream.message.content, stream.message.finish_reason) == ("a <tool", "stop")


@pytest.mark.parametrize("pieces", [["a<|im_end|>b"], ["a<|im_", "end|>", "b"]])
def test_text_after_the_end_is_one_problem_however_it_is_cut(model, pieces):
    stream = model.stream()
    for piece in pieces:
        stream.feed_text(piece)
    assert (stream.done, stream.message.content, [each.raw for each in stream.message.problems]) == (True, "a", ["b"])


def test_the_format_may_go_on_after_an_end_token(model):
    format = unspool.Format(calls=[unspool.formats.CallSyntax(unspool.formats.JsonObject(), head="<|im_end|>call")])
    going_on = unspool.Model(model.vocabulary, format)
    assert reply(going_on.parse(ordinary('a<|im_end|>call{"name": "f"}'))) == ("", "a", [("f", {})])
    assert reply(going_on.parse(ordinary("a<|im_end|>"))) == ("", "a", [])


@pytest.mark.parametrize(
    ("prompt", "reasoning"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("<|im_start|>assistant\n<think>\n" + "Long thoughts. " * 500, True),
        ("<|im_start|>user\n<think>\n<|im_end|>\n<|im_start|>assistant\n", False),
    ],
    ids=["opened", "resumed", "mentioned"],
)
def test_the_prompt_may_open_reasoning(special, prompt, reasoning):
    model, encode = special
    for given in (prompt, encode(prompt), numpy.array([encode(prompt)])):
        assert reply(model.parse(encode("a"), prompt=given)) == (("a", "", []) if reasoning else ("", "a", []))


def test_look_alikes_in_the_prompt_are_text(special):
    model, encode = special
    assert model.parse(encode("a"), prompt=ordinary("<think>\n")).content == "a"
    assert model.parse(encode("a"), prompt=encode("<think>") + ordinary("</think>" + " so" * 400)).reasoning == "a"


def test_a_prompt_may_end_in_mid_character(model):
    ids = ordinary("Hi 🦀!")
    assert model.parse(ids[-2:], prompt=ids[:-2]).content == "🦀!"


def test_counted_ids_go_on_from_the_prompt():
    model, encode = marked_model(get_format("kimi_k2"), "special")
    call = encode(write_turn(model.format, calls=OBAN))
    assert model.parse(call, prompt=call * 2 + [END_ID]).tool_calls[0].id == "functions.tide:2"


@pytest.mark.parametrize(
    ("text", "stop", "content", "matched"),
    [
        ("one two three", ["two"], "one ", "two"),
        ("abcde", ["abcd", "bc"], "a", "bc"),
        ("abcde", ["cd", "bcd"], "a", "bcd"),
        ("aaab aab", "aab", "a", "aab"),
        ("Hi 🦀🌊 there", "🌊", "Hi 🦀", "🌊"),
        ("it ends in sto", "stop", "it ends in sto", None),
        ("<think>stop</think>\n\ngo", ["stop", "\n\n"], "go", None),
        ("a\n\n", "\n\n", "a", "\n\n"),
        (f"a\n\n{CALL}", ["\n\n", "Oban"], "a", None),
        (f"st{CALL}op", "stop", "stop", None),
    ],
)
def test_stop_strings(model, text, stop, content, matched):
    stream = model.stream(stop=stop)
    check_events(run(stream, ordinary(text), "length"), stream.message)
    assert (stream.message.content, stream.message.stop_string) == (content, matched)
    assert stream.message.finish_reason == ("stop" if matched else "length")


def test_nothing_after_a_stop_string_is_read(model):
    stream = model.stream(stop="two")
    stream.feed_text(f"one two {CALL}")
    assert (stream.done, reply(stream.message)) == (True, ("", "one ", []))


def test_spans_say_which_tokens_made_which_field(special):
    model, encode = special
    parts = [
        ("marker", "<think>"),
        ("reasoning", "Hm 🦀"),
        ("marker", "</think>"),
        ("content", "On it."),
        ("tool_call", CALL),
        ("problem", CALL[:30]),
    ]
    ids = encode("".join(text for _, text in parts))
    spans = model.parse(ids, finish_reason="length").spans
    assert [(span.field, model.vocabulary.decode(ids[span.start : span.end], False)) for span in spans] == parts
    assert [span.index for span in spans] == [None, None, None, None, 0, None]


def test_ids_come_in_any_container(model):
    ids = ordinary("Hi 🦀")
    for given in (tuple(ids), numpy.array(ids), numpy.array([ids], dtype=numpy.int32), iter(ids), [*ids, 10**30]):
        assert model.parse(given).content == "Hi 🦀"


def test_a_bad_feed_loses_nothing(model):
    stream = model.stream()
    for bad in ([*ordinary("b"), -1], "b", [1.5]):
        with pytest.raises(unspool.InputError):
            stream.feed(bad)
    assert run(stream, ordinary("a")) == [Content("a")]
    with pytest.raises(unspool.InputError, match="stop must be"):
        model.stream(stop=[""])


def test_offering_tools_to_a_plain_model_warns():
    with pytest.warns(unspool.UnspoolWarning, match="--tool-call-parser"):
        unspool.load(SMOLLM).stream([tool("tide")])


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_the_phase_and_the_parts_follow_the_turn(format):
    model, encode = any_format_model(format, "special")
    stream, phases = model.stream(hold=None), {}
    for token in encode(
        write_turn(format, "One thought more.", "One answer more.", [("tide", {"port": "One west more"})])
    ):
        stream.feed(token)
        phases[model.vocabulary.decode(token).strip()] = stream.phase
    stream.finish()
    assert [phases[word] for word in ("thought", "answer", "west")] == ["reasoning", "content", "call"]
    thought, answer, call = stream.message.parts[:3]
    assert (thought, answer) == (unspool.Reasoning("One thought more."), Content("One answer more."))
    assert stream.message.parts[2:] == [call] == stream.message.tool_calls


@pytest.mark.parametrize(
    ("calls", "text", "phase"),
    [
        ("hermes", "", "content"),
        ("hermes", "<think>", "reasoning"),
        ("hermes", "<think>\n<tool_call>", "reasoning"),
        ("hermes", "<think>\n</think>", "content"),
        ("hermes", "<tool_call>", "call"),
        ("hermes", CALL, "content"),
        ("harmony", "<|start|>assistant<|channel|>analysis<|message|>", "reasoning"),
        ("harmony", "<|start|>assistant to=functions.tide<|channel|>commentary<|message|>", "call"),
    ],
)
def test_the_phase_is_known_at_once_from_the_prompt_or_the_output(calls, text, phase):
    model, encode = any_format_model(FORMATS[calls], "special")
    stream = model.stream()
    stream.feed(encode(text))
    assert stream.phase == model.stream(prompt=encode(text)).phase == phase
    assert unspool.MessageParser(model.format, prompt=text).phase == phase


def test_parts_keep_the_order_of_messages():
    said = [("analysis", "First."), ("commentary", "Checking."), ("analysis", "Second."), ("final", "Done.")]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{channel}<|message|>{words}" for channel, words in said)
    kinds = [unspool.Reasoning, Content] * 2
    assert unspool.parse(text, FORMATS["harmony"]).parts == [
        kind(each[1]) for kind, each in zip(kinds, said, strict=True)
    ]
    assert unspool.Message("b", "a").parts == [unspool.Reasoning("a"), Content("b")]


def test_a_model_made_by_hand_ends_its_turn_where_its_template_does():
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<file_sep>\n{% endfor %}"
    template += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    vocabulary = unspool.load_vocabulary(SMOLLM, chat_template=template)
    end = vocabulary.added_tokens["<file_sep>"]
    assert end not in vocabulary.end_ids
    made = unspool.Model(vocabulary, HERMES)
    for model in (made, pickle.loads(pickle.dumps(made)), unspool.load(vocabulary, HERMES)):
        message = model.parse([*ordinary("Hi"), end], finish_reason=None)
        assert (message.content, message.finish_reason, message.problems) == ("Hi", "stop", [])
        assert end in model.stop_ids


def test_a_turn_starts_where_its_format_says():
    prompt = "User: Why?\n<think>\nabc\n\nAssistant:"
    template = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n\n{% endfor %}"
    template += "{% if add_generation_prompt %}Assistant:{% if think %} <think>{% endif %}{% endif %}"
    format = unspool.derive_format(template)
    assert reply(unspool.parse(" So.", format, prompt=prompt)) == ("", " So.", [])
    assert reply(unspool.parse("So.", format, prompt=prompt + " <think>")) == ("So.", "", [])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda model: unspool.Model(model.vocabulary, "hermes"),
        lambda model: unspool.Model("gpt2", HERMES),
        lambda model: model.parse([1], finish_reason=numpy.array(["stop", "length"])),
        lambda model: model.parse([1], tools=numpy.array([1, 2])),
        lambda model: unspool.openai.ChatStream(model, {}, system_fingerprint=1),
        lambda model: copy.copy(model.stream()),
        lambda model: copy.copy(unspool.MessageParser(HERMES)),
        lambda model: copy.deepcopy(unspool.openai.ChatStream(model, {})),
    ],
)
def test_mistakes_are_our_own_errors(model, mistake):
    with pytest.raises(unspool.InputError):
        mistake(model)


def test_one_model_serves_many_threads_and_processes(model):
    turns = [random_turn(random.Random(seed), HERMES) for seed in range(64)]
    ids, tools, meant = [ordinary(turn[0]) for turn in turns], [turn[1] for turn in turns], [turn[2] for turn in turns]
    with ThreadPoolExecutor(8) as threads:
        assert [reply(message) for message in threads.map(model.parse, ids, tools)] == meant
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
        assert [reply(message) for message in workers.map(model.parse, ids, tools, chunksize=64)] == meant
