"""Checking calls against their schemas: for a strict tool, and with `validate`."""

import http.server
import json
import threading

import pytest

import unspool
from tests.support.marked_models import marked_model
from tests.support.turns import tool
from unspool.openai import ChatStream


@pytest.fixture(scope="module")
def model():
    return marked_model(unspool.get_format("hermes"), "ordinary")[0]


def call(arguments):
    return f"<tool_call>{json.dumps({'name': 'tide', 'arguments': arguments})}</tool_call>"


def strict_details(model, schema, *values):
    function = {"name": "tide", "strict": True, "parameters": {"properties": {"a": schema}}}
    stream = ChatStream(model, {"tools": [{"type": "function", "function": function}]}, [])
    stream.feed_text("".join(call({"a": value}) for value in values))
    stream.finish()
    assert len(stream.message().tool_calls) == len(values)
    return [problem.detail for problem in stream.message().problems]


DRAFT_7 = "http://json-schema.org/draft-07/schema#"
KEY_PATTERNS = {"patternProperties": {"^x": {"type": "integer"}}}
# A schema, a value that it admits and one that it does not. Keywords stand where they are only data or names.
VERDICTS = {
    "$schema in a const": ({"const": {"$schema": "v1"}}, {"$schema": "v1"}, {}),
    "keywords in an enum": ({"enum": [KEY_PATTERNS]}, KEY_PATTERNS, {}),
    "a property named $schema": ({"properties": {"$schema": {"type": "integer"}}}, {"$schema": 1}, {"$schema": "1"}),
    "a property named patternProperties": (
        {"properties": {"patternProperties": {"type": "integer"}}, "additionalProperties": False},
        {"patternProperties": 1},
        {"patternProperties": 1, "b": 2},
    ),
    "unevaluatedProperties beside that name": (
        {"properties": {"patternProperties": {}}, "unevaluatedProperties": False},
        {"patternProperties": 1},
        {"b": 2},
    ),
    "key patterns": (KEY_PATTERNS | {"additionalProperties": False}, {"x1": 1}, {"y": 1}),
    "a key pattern's value": (KEY_PATTERNS, {"x1": 1, "y": ""}, {"x1": ""}),
    "unevaluatedProperties beside key patterns": (KEY_PATTERNS | {"unevaluatedProperties": False}, {"x": 1}, {"y": 1}),
    "a subschema with its own draft": ({"$schema": DRAFT_7, "maximum": 3}, 3, 4),
    "a decimal step": ({"multipleOf": 0.01}, 0.07, 0.075),
    "a Unicode class": ({"pattern": r"^\p{Lu}"}, "Östra", "östra"),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), VERDICTS.values(), ids=VERDICTS)
def test_a_strict_tool_and_validate_give_one_verdict(model, schema, valid, invalid):
    assert strict_details(model, schema, valid) == []
    (detail,) = strict_details(model, schema, invalid)
    assert "break the schema" in detail
    tools = [tool("tide", {"a": schema})]
    message = unspool.parse(call({"a": valid}) + call({"a": invalid}), model.format, tools, validate=True)
    assert [problem.detail for problem in message.problems] == [detail]


def test_a_strict_tools_items_are_unique_as_json_schema_has_it(model):
    distinct = [[1, True, "1", [1], [True], {"a": 1}, {"a": True}, 0, False, None], [{"a": n} for n in range(3000)]]
    assert strict_details(model, {"uniqueItems": True}, *distinct) == []
    details = strict_details(model, {"uniqueItems": True}, [1, 1.0], [{"a": [1], "b": 2}, {"b": 2, "a": [1]}])
    assert ["uniqueItems" in detail for detail in details] == [True, True]


def test_no_strict_schema_is_checked_for_ever(model):
    nested = {"type": "object"}
    for _ in range(30):
        nested = {"allOf": [nested], "unevaluatedProperties": False}
    for schema, value in [(nested, {}), ({"pattern": "^(a|aa)+$"}, "a" * 80 + "b")]:
        assert ["takes too long" in detail for detail in strict_details(model, schema, value, value)] == [True, True]


def test_a_key_pattern_that_may_backtrack_is_never_passed_over_in_silence(model):
    schema = {"patternProperties": {"^(a|aa)+$": {}}, "unevaluatedProperties": False}
    (detail,) = strict_details(model, schema, {"b": 1})
    assert "cannot be checked" in detail
    (problem,) = unspool.parse(
        call({"a": {"b": 1}}), model.format, [tool("tide", {"a": schema})], validate=True
    ).problems
    assert "'unevaluatedProperties'" in problem.detail


def test_a_remote_reference_is_not_fetched(model):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        remote = tool("tide", {"port": {"$ref": f"http://127.0.0.1:{server.server_port}/port.json"}})
        (problem,) = unspool.parse(call({"port": 1}), model.format, [remote], validate=True).problems
        server.shutdown()
    assert (asked, "cannot be checked" in problem.detail) == ([], True)


def test_a_wrong_schema_is_the_callers_fault(model):
    with pytest.raises(unspool.InputError, match="'tide' are not a JSON Schema"):
        model.stream([tool("tide", required="port")], validate=True)
