"""Rule 21, and the other signals that a reward rests on, on Granite's tokenizer."""

import json
import random
from pathlib import Path

import pytest

import unspool
from tests.support.marked_models import marked_model
from tests.support.turns import essence, random_cuts, run, tool
from tests.support.vocabularies import GRANITE, hub_tokenizer, vocabulary_of
from unspool.formats.writing import write_turn

END, PAD = "<|end_of_text|>", "<|pad|>"
TIDE = tool(
    "tide",
    {"port": {"type": "string"}, "days": {"$ref": "#/$defs/n"}},
    required=["port"],
    **{"$defs": {"n": {"type": "integer", "minimum": 1}}},
)
ROLLOUTS = Path(__file__).parents[2] / "examples" / "rollouts.jsonl"


@pytest.fixture(scope="module")
def model():
    return unspool.load(vocabulary_of(GRANITE))


def encode(text):
    return hub_tokenizer(GRANITE).encode(text).ids


def call(arguments):
    return f'<tool_call>\n{{"name": "tide", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hi<|start_of_role|>user<|end_of_role|>more", [("stray", "<|start_of_role|>"), ("stray", "<|end_of_role|>")]),
        (f"a{PAD}{PAD}b", [("stray", PAD * 2)]),
        (f"<think>Hm{END}", [("repaired", f"<think>Hm{END}")]),
        (f"<think>Hm {call('{}')}", [("repaired", "<think>Hm ")]),
        ("Hm</think>Yes", [("stray", "</think>")]),
        ("Yes<think>Hm", [("stray", "<think>")]),
        ("</think>Yes", [("repaired", "</think>")]),
        ("<think>a</think><think>b</think>c", [("repaired", "<think>")]),
        (f"Hi{END}\n<|start_of_role|>user", [("stray", "\n<|start_of_role|>user")]),
        ("Hi." + call('{"a": 1, "\\u0061": 2}'), [("invalid", call('{"a": 1, "\\u0061": 2}'))]),
        (call('{"a": [{"b": 1, "b": 1}]}'), [("invalid", call('{"a": [{"b": 1, "b": 1}]}'))]),
        ("Hi." + call("{oops}") + "Bye", [("malformed", call("{oops}"))]),
        (f"<think>Hm</think>Yes{call('{}')}{END}\n{PAD}{END}", []),
        (f"Hi{PAD}{PAD}", []),
    ],
)
def test_problems_and_their_tokens(model, text, expected):
    ids = encode(text)
    whole = model.parse(ids)
    assert [
        (each.kind, model.vocabulary.decode(ids[each.tokens.start : each.tokens.stop], False).removesuffix(END))
        for each in whole.problems
    ] == [(kind, raw.removesuffix(END)) for kind, raw in expected]
    for longest in (1, 3):
        stream = model.stream()
        run(stream, random_cuts(random.Random(0), ids, longest))
        assert essence(stream.message) == essence(whole)


def test_the_same_is_noted_in_text_which_has_no_tokens(model):
    stream = model.stream()
    for piece in ("Hi<|start_of", "_role|>", f"{END}{PAD}", "more"):
        stream.feed_text(piece)
    assert [(each.raw, each.tokens) for each in stream.message.problems] == [
        ("<|start_of_role|>", None),
        (f"{PAD}more", None),
    ]


def test_an_id_past_the_vocabulary(model):
    (problem,) = model.parse([*encode("Hi"), 10**6, *encode(" there")]).problems
    assert (problem.kind, problem.tokens, problem.detail) == (
        "stray",
        range(1, 2),
        "an id is past the vocabulary: 1000000",
    )


def test_what_is_no_fault_of_the_model(model):
    assert model.parse(encode("<think>Hm"), finish_reason="length").problems == []
    assert model.parse(encode("one two three"), stop="two").problems == []
    assert model.parse(encode("a <") + encode("think") + encode(">")).problems == []


def test_reasoning_that_the_prompt_opened_and_nothing_closed(model):
    assert [each.kind for each in model.parse(encode(END), prompt=encode("<think>")).problems] == ["repaired"]


@pytest.mark.parametrize("calls", ["qwen3_coder", "glm45", "gemma4", "pythonic", "minimax_m3"])
def test_a_repeated_key_in_other_syntaxes(calls):
    format = unspool.get_format(calls)
    text = write_turn(format, calls=[("tide", {"port": "Oban", "other": "Wick"})]).replace("other", "port")
    assert [each.detail for each in unspool.parse(text, format).problems] == ["a key is repeated: 'port'"]


@pytest.mark.parametrize(
    ("text", "stop", "reason"),
    [("Hi", (), "length"), (f"Hi{END}", (), "stop"), ("Hi you", "you", "stop"), (call("{}") + END, (), "tool_calls")],
)
def test_the_finish_reason_can_be_inferred(model, text, stop, reason):
    assert model.parse(encode(text), stop=stop, finish_reason=None).finish_reason == reason


def test_an_end_token_after_which_the_format_goes_on_is_a_stop_too():
    harmony = unspool.get_format("harmony")
    model, encode = marked_model(harmony, "special")
    text = write_turn(harmony, calls=[("tide", {})])
    for ending, reason in (("", "length"), ("<|call|>", "tool_calls")):
        assert model.parse(encode(text + ending), finish_reason=None).finish_reason == reason
        assert unspool.parse(text + ending, harmony, finish_reason=None).finish_reason == reason


def test_inferred_reasons_are_the_real_ones(model):
    for rollout in map(json.loads, ROLLOUTS.read_bytes().splitlines()):
        inferred = model.parse(rollout["token_ids"], rollout["tools"], finish_reason=None).finish_reason
        assert inferred.replace("tool_calls", "stop") == rollout["finish_reason"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('{"port": "Oban", "days": 2}', None),
        ('{"days": 2}', "'required'"),
        ('{"port": "Oban", "days": 0}', "'minimum': $.days"),
        (f'{{"port": "Oban", "days": {"9" * 5000}}}', "cannot be checked"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_validation(model, arguments, cause):
    ids = encode(call(arguments))
    message = model.parse(ids, [TIDE], validate=True)
    assert [(each.kind, cause in each.detail, each.tokens) for each in message.problems] == [
        ("invalid", True, range(len(ids)))
    ] * bool(cause)
    assert (len(message.tool_calls), model.parse(ids, [TIDE]).problems) == (1, [])
    assert len(unspool.parse(call(arguments), model.format, [TIDE], validate=True).problems) == bool(cause)


def test_a_seed_makes_call_ids_repeatable(model):
    def ids(seed):
        return [each.id for each in model.parse(encode(call("{}") * 2), seed=seed).tool_calls]

    assert ids(1) == ids(1)
    assert len({*ids(1), *ids(2), *ids(None), *ids(None)}) == 8
