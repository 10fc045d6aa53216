from decimal import Decimal

import pytest

from unspool.errors import InputError
from unspool.streamers import (
    DeepSeekR1ReasoningParser,
    Llama3JsonToolParser,
    Llama3PythonicToolParser,
    Parser,
    ReasoningParser,
    parse_texts,
)


class Shouting(Parser):
    def parse(self, message):
        message["content"] = message["content"].upper()


def test_parsers_run_in_order_over_each_text():
    parsers = [ReasoningParser(keep_original_content=False), Llama3PythonicToolParser(), Shouting()]
    assert parse_texts(["<think>Call [g()]?</think>[f(a=1)]", "hi"], parsers) == [
        {
            "reasoning_content": "Call [g()]?",
            "tool_calls": [{"name": "f", "arguments": {"a": 1}}],
            "content": "[F(A=1)]",
        },
        {"reasoning_content": "", "content": "HI"},
    ]


def test_one_text_gives_one_message():
    assert parse_texts("a</think>b", [DeepSeekR1ReasoningParser()]) == [
        {"content": "a</think>b", "reasoning_content": "a"}
    ]


def test_other_tags():
    parser = ReasoningParser(True, False, "[THINK]", "[/THINK]")
    assert parse_texts("[THINK]a[/THINK]b", [parser]) == [{"content": "b", "reasoning_content": "a"}]


def test_a_number_too_long_for_python_does_not_raise():
    (message,) = parse_texts('{"name": "f", "parameters": {"a": ' + "9" * 5000 + "}}", [Llama3JsonToolParser()])
    assert message["tool_calls"] == [{"name": "f", "parameters": {"a": Decimal("9" * 5000)}}]


def test_formats_can_be_named_as_for_the_streamers():
    (message,) = parse_texts(
        '<think>Hm.</think>So.<tool_call>{"name": "f", "arguments": {}}</tool_call>', ["think", "hermes"]
    )
    assert (message["reasoning_content"], message["content"], message["tool_calls"][0]["name"]) == ("Hm.", "So.", "f")


def test_mistakes_are_named():
    with pytest.raises(InputError, match="an instance of"):
        parse_texts(["a"], [ReasoningParser])
    with pytest.raises(InputError, match='as its "content"'):
        ReasoningParser().parse("a")
