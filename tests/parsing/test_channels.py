"""What the words of a channel header mean."""

import random

import pytest

from tests.support.turns import check_rules, reply
from unspool import get_format

ANSWER, CALL = ("", "{}", []), ("", "", [("moor", {})])


@pytest.mark.parametrize(
    ("header", "meant", "strays"),
    [
        ("final to=user", ANSWER, []),
        ("commentary to=assistant", ANSWER, []),
        ("analysis to=assistant", ("{}", "", []), []),
        ("final <|constrain|>json", ANSWER, []),
        ("commentary to=functions.moor json", CALL, []),
        ("analysis to=functions.moor code", CALL, []),
        ("final to=functions.moor", CALL, []),
        ("final Hello", ANSWER, ["Hello"]),
        ("Hello", ANSWER, ["Hello"]),
        ("final <|constrain|>Hello", ANSWER, ["Hello"]),
        ("commentary to=functions.moor Hello", CALL, ["Hello"]),
        ("commentary to=functions.moor to=functions.sail", CALL, ["functions.sail"]),
        ("commentary<|channel|>final", ANSWER, ["<|channel|>commentary<|channel|>final"]),
        ("final to=browser", ANSWER, ["<|channel|>final to=browser<|message|>"]),
    ],
)
def test_no_word_is_lost_and_neither_is_the_answer(header, meant, strays):
    end = "<|call|>" if meant is CALL else "<|end|>"
    message = check_rules(random.Random(0), f"<|channel|>{header}<|message|>{{}}{end}", get_format("harmony"), None)
    assert reply(message) == meant
    assert [(each.kind, each.raw) for each in message.problems] == [("stray", raw) for raw in strays]
