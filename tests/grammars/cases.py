"""Awkward tools with arguments that fit them, and the two things to prove of a grammar."""

import json
import os
from contextlib import suppress
from functools import cache

import jsonschema

import unspool
from tests.grammars.matchers import refusal
from tests.support.real_templates import BOS, EOS, package_templates
from tests.support.turns import FORMATS as USUAL_FORMATS
from tests.support.turns import tool
from unspool.formats import NestedXml, Pythonic, catalog
from unspool.formats.writing import usual_syntax, write_turn
from unspool.templates import ChatTemplate

# Multiplies the random walks and the drawn values.
EFFORT = int(os.environ.get("GRAMMAR_EFFORT", 1))

FORMATS = USUAL_FORMATS | {
    f"hermes+{name}": unspool.get_format("hermes", name) for name in catalog.REASONING if name not in catalog.CALLS
}

# One for each reader, and each way to frame a turn.
VARIED = ["hermes", "qwen3_coder", "pythonic", "llama3_json", "gemma4", "harmony", "deepseek_v32", "minimax_m3"]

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
COUNTS = {"type": "object", "additionalProperties": {"type": "integer"}}
CODE = 'if a < b:\n\tprint("it\'s", x["y"], "\\n")  # naïve 🦀\n'

# Each tool, and arguments that it must admit.
CASES = [
    (tool("now", additionalProperties=False), [{}]),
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
        tool("tally", {"name": TEXT, "by": COUNTS}, additionalProperties=TEXT),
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


def violations(schema, text, unenforced):
    """How JSON text breaks a schema, other than by one of the `unenforced` keywords."""
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = kind(schema, format_checker=jsonschema.FormatChecker(["date", "email", "ipv4", "uuid"]))
    return [error.message for error in validator.iter_errors(json.loads(text)) if error.validator not in unenforced]


def fault(model, request, ids, finished, prompt=()):
    """What is wrong with an output that the request's grammar admitted, or None; and the message."""
    listed = model.grammar(**request, prompt=prompt).unenforced
    is_json, choice = "response_format" in request, request.get("tool_choice", "auto")
    reason = "stop" if finished else "length"
    message = model.parse(ids, request["tools"], prompt, finish_reason=reason, json_answer=is_json)
    names = [call.name for call in message.tool_calls]
    # Where a key can come twice, `unenforced` says so.
    repeats = {name for name, _, keyword in listed if keyword in ("properties", "additionalProperties")}
    problems = [each for each in message.problems if not (each.kind == "invalid" and repeats.intersection(names))]
    problems = [each for each in problems if "a key stands in quotes" not in each.detail]  # a free one may look so
    # Prose is free to quote a tool's name with arguments, which rule 21 notes.
    problems = [each for each in problems if not (each.kind == "stray" and each.raw[:1] in ("(", "{"))]
    if not finished and "```" in message.content:  # a call in an open fence stays text if the turn is cut (rule 13)
        return None, message
    if problems and (finished or {each.kind for each in problems} != {"truncated"}):
        return problems, message
    values = [(call.name, SCHEMAS[call.name], call.arguments) for call in message.tool_calls]
    values += [(None, ANSWER, message.content)] if is_json and finished and not names else []
    for name, schema, text in values:
        if found := violations(schema, text, {keyword for tool, _, keyword in listed if tool == name}):
            return found, message
    if isinstance(choice, dict):
        tools = choice["allowed_tools"]["tools"] if "allowed_tools" in choice else [choice]
        if len(names) > 1 or not all(named(name) in tools for name in names):
            return "these calls were not allowed", message
    is_forced = choice == "required" or (isinstance(choice, dict) and "function" in choice)
    if finished and ((is_forced and not names) or ((is_forced or (is_json and names)) and message.content)):
        return "there should be calls, and no content", message
    return None, message


def for_walks(format, request):
    """The request, without free keys where no grammar can hold them, as `unenforced` says.

    A closing tag cannot be made to repeat a key of the model's choice, and a keyword has too many letters to list.
    """
    if any(isinstance(syntax.arguments, NestedXml | Pythonic) for syntax in format.calls):
        return request | {"tools": request["tools"][:6]}
    return request


def ended(format, text):
    """The writer leaves out what ends a turn, and in a channel format that is the call's own closer."""
    return text + format.channels.ends[-1] if format.channels and format.channels.namespace else text


def turns(format):
    """Turns in the format's own writing, each with the requests (by index) that must admit it."""
    calls = [(each["function"]["name"], arguments) for each, examples in CASES for arguments in examples]
    thought = "Hm: a < b, so [x].\nThen {go}." if format.reasoning or format.channels else ""
    must = thought if format.reasoning and format.reasoning.starts_open else ""
    answer = json.dumps({"name": "a < b", "pet": {"kind": "cat", "lives": 9}})
    plans = [((must, "", [call]), [0, 1]) for call in calls]
    plans += [((thought, "", calls[1:4]), [0, 1, 4]), ((thought, "", calls[1:2]), [2]), ((must, "", calls[:1]), [3, 4])]
    plans += [
        ((thought, "I will look.", calls[:2]), [0]),
        ((must, 'See [1], {"name": "Bo"} & <b>f(x)</b>', []), [0, 3]),
    ]
    plans += [((thought, answer, []), [4, 5]), ((must, answer, []), [4, 5])]
    # The writer leaves out what ends the turn, and in a few formats that is the call's own closer.
    channels = format.channels
    closer = channels.ends[-1] if channels and channels.namespace else usual_syntax(format).tail.strip()
    for plan, requests in plans:
        text = write_turn(format, *plan).removeprefix(format.reasoning.open if must else "")
        ends_turn = plan[2] and closer in (*format.noise, *(channels.ends if channels else ()))
        yield text + (closer if ends_turn and not text.endswith(closer) else ""), requests


def refusals(matcher, world, model, format, indices=None):
    written = list(turns(format))
    found = []
    for index in indices or range(len(REQUESTS)):
        matcher.load(model.grammar(**REQUESTS[index]))
        found += [refusal(matcher, world, world.encode(text)) for text, requests in written if index in requests]
    assert found
    return list(filter(None, found))


@cache
def real_templates():
    """For each distinct format with calls among llama.cpp's and trl's templates, one of its templates."""
    found = {}
    for source, _ in package_templates("llama.cpp") + package_templates("trl"):
        with suppress(unspool.UnspoolError):
            found.setdefault(unspool.derive_format(source, BOS, EOS), ChatTemplate(source, BOS, EOS))
    return {format: template for format, template in found.items() if format.reads_calls}
