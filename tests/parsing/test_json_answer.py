"""Rule 10: in the strings of a JSON answer, markers are text."""

import json
import random

import pytest

from tests.support.marked_models import marked_model
from tests.support.turns import FORMATS, essence, random_cuts, reply, run, tool
from unspool.formats.writing import write_turn

TOOLS = [tool("f")]


@pytest.mark.parametrize("markers", ["ordinary", "special"])
@pytest.mark.parametrize("name", ["qwen3_coder", "llama3_json", "pythonic", "harmony", "command_r7b", "glm45"])
def test_an_answer_that_holds_call_syntax_stays_an_answer(name, markers):
    format = FORMATS[name]
    model, encode = marked_model(format, markers)
    quoted = write_turn(format, "a", "b", [("f", {})]) + " ".join(format.markers)
    answer = json.dumps([{"say": '\\"' + quoted}, {"name": "f", "parameters": {}}], ensure_ascii=False)
    ids = encode(write_turn(format, "Hm.", answer))
    message = model.parse(ids, TOOLS, json_answer=True)
    assert (reply(message), message.problems) == (("Hm.", answer, []), [])
    for longest in (1, 5):
        stream = model.stream(TOOLS, json_answer=True)
        run(stream, random_cuts(random.Random(1), ids, longest))
        assert essence(stream.message) == essence(message)


@pytest.mark.parametrize("content", ["", 'Let me "look.', '{"a": "b"}', '{"a": '])
def test_a_call_outside_its_strings_is_still_a_call(content):
    model, encode = marked_model(FORMATS["qwen3_coder"], "ordinary")
    message = model.parse(encode(write_turn(model.format, "", content, [("f", {})])), TOOLS, json_answer=True)
    assert (message.content.strip(), reply(message)[2]) == (content.strip(), [("f", {})])
