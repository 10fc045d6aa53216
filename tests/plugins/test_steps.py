"""An output reads the same however a host cuts it into steps."""

import pytest

import unspool
from tests.support.vocabularies import GRANITE, hub_tokenizer
from unspool.parsing.options import Options
from unspool.plugins.steps import StepReader, Stopping

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "END"}}\n</tool_call>'
END = Stopping(strings=["END", "\nObservation:"])


@pytest.fixture(scope="module")
def model():
    return unspool.load(GRANITE, unspool.get_format("hermes", "think"))


@pytest.mark.parametrize(
    ("text", "stopping", "expected"),
    [
        ("<think>a</think>b EN<|end_of_text|>", END, ("a", "b EN", "")),
        ("<think>one END", END, ("one ", "", "")),
        ("<think>a Hello", Stopping(strings=["ell"]), ("a H", "", "")),
        ("<think>a EN</think>D b\nObservation:", END, ("a EN", "D b", "")),
        ("so it ends in EN", END, ("", "so it ends in EN", "")),
        ("END b c d END", Stopping(strings=["END"], min_tokens=3), ("", "END b c d ", "")),
        ("a\n\n", Stopping(strings=["\n"]), ("", "a", "")),
        (f"Well.{CALL}", Stopping(strings=["</tool_call>"]), ("", "Well.", '{"a": "END"}')),
        ("Well." + CALL[: CALL.index("END") + 3], END, ("", "Well.", "")),
        ("a<|end_of_text|> b", Stopping(ignores_end=True), ("", "a b", "")),
    ],
)
def test_every_step_size_gives_the_same(model, text, stopping, expected):
    ids = hub_tokenizer(GRANITE).encode(text).ids
    for size in range(1, len(ids) + 1):
        reader = StepReader(model, Options(prompt="Hi"), stopping)
        starts = range(0, len(ids), size)
        deltas = [reader.read(ids[start : start + size], is_last=start == starts[-1]) for start in starts]
        reasoning, content = "".join(each.reasoning for each in deltas), "".join(each.content for each in deltas)
        arguments = "".join(call.arguments for each in deltas for call in each.calls)
        assert (reasoning, content, arguments) == expected, size
