"""Awkward tools with arguments that fit them, and the two things to prove of a grammar."""

import json

import jsonschema

import unspool
from tests.grammars.matchers import refusal
from tests.support.turns import FORMATS as USUAL_FORMATS
from tests.support.turns import tool
from unspool.formats import NestedXml, catalog
from unspool.formats.writing import spelling, write_turn

FORMATS = USUAL_FORMATS | {
    f"hermes+{name}": unspool.get_format("hermes", name) for name in catalog.REASONING if name not in catalog.CALLS
}

TEXT = {"type": "string"}
TREE = {
    "type": "object",
    "properties": {"label": TEXT, "kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 2}},
    "required": ["label"],
}
PETS = [
    {"type": "object", "properties": {"kind": {"const": kind}, key: schema}, "required": ["kind", key]}
    for kind, key, schema in [("cat", "lives", {"type": "integer", "maximum": 9}), ("cow", "loud", {"type": "boolean"})]
]
CODE = 'if a < b:\n\tprint("it\'s", x["y"], "\\n")  # naïve 🦀\n'

# Each tool, and arguments that it must admit.
CASES = [
    (tool("now"), [{}]),
    (
        tool("note", {"text": TEXT, "title": TEXT | {"minLength": 2, "maxLength": 16}}, required=["text"]),
        [{"text": CODE}, {"title": "a<b [c]", "text": ""}, {"text": " <div> 12 </div> "}],
    ),
    (
        tool(
            "note_all",
            {
                "unit": {"enum": ["c", "cm", 'in"', "größe"]},
                "max-size": {"type": "integer", "minimum": -12, "exclusiveMaximum": 250},
                "share": {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
                "any": {"anyOf": [{"type": "number"}, {"type": "null"}, {"type": "boolean"}]},
            },
            required=["unit", "share"],
        ),
        [{"share": 0.25, "unit": "cm", "any": None}, {"unit": 'in"', "max-size": -12, "share": 1.5, "any": 1e-07}],
    ),
    (
        tool(
            "book",
            {
                "code": TEXT | {"pattern": r"^[A-Z]{2,3}-\d+$"},
                "day": TEXT | {"format": "date"},
                "at": {"type": "array", "prefixItems": [{"type": "number"}, TEXT], "minItems": 2, "maxItems": 2},
                "who": {"type": ["string", "null"]},
            },
            required=["code", "at"],
        ),
        [{"at": [-1.5, "x y"], "code": "AB-12", "day": "2024-02-29", "who": "Ann"}],
    ),
    (
        tool(
            "plant.tree",
            {"tree": {"$ref": "#/$defs/Tree"}, "pet": {"oneOf": PETS}},
            required=["tree"],
            **{"$defs": {"Tree": TREE}},
        ),
        [{"pet": {"loud": True, "kind": "cow"}, "tree": {"label": "a", "kids": [{"kids": [], "label": "b, c"}]}}],
    ),
    (
        tool("wide", {key: {"type": "boolean"} for key in "abcdefgh"}, required=["c", "f"]),
        [{"c": True, "f": False}, {"a": False, "c": True, "e": True, "f": False, "h": True}],
    ),
    (
        tool("tally", {"name": TEXT, "by": {"additionalProperties": {"type": "integer"}}}, additionalProperties=TEXT),
        [{"by": {"x": 1, "y": 2}, "name": "n", "names": "m"}],
    ),
]
TOOLS = [each for each, _ in CASES]
NAMES = tuple(each["function"]["name"] for each in TOOLS)
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ANSWER = {"type": "object", "properties": {"name": TEXT, "pet": {"oneOf": PETS}}, "required": ["name"]}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(name) for name in names]}}


REQUESTS = [
    {"tools": TOOLS},
    {"tools": TOOLS, "tool_choice": "required"},
    {"tools": TOOLS, "tool_choice": named("note")},
    {"tools": TOOLS, "tool_choice": allowed("auto", "now", "book"), "parallel_tool_calls": False},
    {"tools": TOOLS[:2], "response_format": AS_JSON},
    {"tools": [], "response_format": AS_JSON},
]


def fault(model, request, ids, finished, prompt=()):
    """What is wrong with an output that the request's grammar admitted, or None; and the message."""
    is_json, choice = "response_format" in request, request.get("tool_choice", "auto")
    reason = "stop" if finished else "length"
    message = model.parse(ids, request["tools"], prompt, finish_reason=reason, json_answer=is_json)
    names = [call.name for call in message.tool_calls]
    # A grammar cannot compare one key of the model's own choice with another, and says so in `unenforced`.
    problems = [each for each in message.problems if not (each.kind == "invalid" and "tally" in each.raw)]
    if problems and (finished or {each.kind for each in problems} != {"truncated"}):
        return problems, message
    values = [(SCHEMAS[call.name], call.arguments) for call in message.tool_calls]
    values += [(ANSWER, message.content)] if is_json and finished and not names else []
    for schema, text in values:
        try:
            jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(
                json.loads(text)
            )
        except (ValueError, jsonschema.ValidationError) as error:
            return str(error)[:200], message
    if isinstance(choice, dict):
        tools = choice["allowed_tools"]["tools"] if "allowed_tools" in choice else [choice]
        if len(names) > 1 or not all(named(name) in tools for name in names):
            return "these calls were not allowed", message
    is_forced = choice == "required" or (isinstance(choice, dict) and "function" in choice)
    if (is_forced and finished and not names) or ((is_forced or (is_json and names)) and message.content):
        return "there should be calls, and no content", message
    return None, message


def for_walks(format, request):
    """A closing tag that repeats a key of the model's own choice is beyond any grammar, as `unenforced` says."""
    repeats_keys = format.reads_calls and isinstance(spelling(format).arguments, NestedXml)
    return request | {"tools": request["tools"][:6]} if repeats_keys else request


def turns(format):
    """Turns in the format's own writing, each with the requests (by index) that must admit it."""
    calls = [(each["function"]["name"], arguments) for each, examples in CASES for arguments in examples]
    thought = "Hm: a < b, so [x].\nThen {go}." if format.reasoning or format.channels else ""
    must = thought if format.reasoning and format.reasoning.starts_open else ""
    answer = json.dumps({"pet": {"kind": "cat", "lives": 9}, "name": "a < b"})
    plans = [((must, "", [call]), [0, 1]) for call in calls]
    plans += [((thought, "", calls[1:4]), [0, 1, 4]), ((thought, "", calls[1:2]), [2]), ((must, "", calls[:1]), [3, 4])]
    plans += [
        ((thought, "I will look.", calls[:2]), [0]),
        ((must, 'See [1], {"name": "Bo"} & <b>f(x)</b>', []), [0, 3]),
    ]
    plans += [((thought, answer, []), [4, 5]), ((must, answer, []), [4, 5])]
    channels = format.channels
    for plan, requests in plans:
        text = write_turn(format, *plan)
        if must:
            text = text.removeprefix(format.reasoning.open)
        yield text + (channels.ends[-1] if channels and channels.namespace and plan[2] else ""), requests


def refusals(matcher, world, format, indices=None):
    model, written = world.model(format), list(turns(format))
    found = []
    for index in indices or range(len(REQUESTS)):
        matcher.load(model.grammar(**REQUESTS[index]))
        found += [refusal(matcher, world, world.encode(text)) for text, requests in written if index in requests]
    assert found
    return list(filter(None, found))
