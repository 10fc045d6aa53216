"""Random turns in any format, and the rules that hold for every output. The fuzzer shares them."""

import itertools
import json

import unspool
from unspool.formats import NestedXml, Tagged, catalog
from unspool.formats.writing import usual_syntax, write_turn

FORMATS = {name: unspool.get_format(name, name if name in catalog.REASONING else "think") for name in catalog.CALLS} | {
    f"hermes+{name}": unspool.get_format("hermes", name) for name in ("deepseek_r1", "apriel")
}

# It is no part of any marker or name, so wherever it is put in an output, it has to come out again.
CANARY = "☃"

WORDS = [
    "tide",
    "Oban",
    "5 km",
    "東京",
    "🦀",
    "naïve",
    "a<b",
    "x > y",
    "it's",
    "(so)",
    "1.",
    "#",
    "&amp;",
    "\n",
    "\n\n",
]
AWKWARD = [
    *WORDS,
    *('"', "'", '"""', "\\", "\\n", "\\u12", "\t", "\r\n", "  ", "{", "}", "[", "]", ",", ":", "<", "</", "<|", "]]>"),
    *("```", "\n```json\n", "null", "true", "007", "12", "-0.5", '{"a": 1}', "\x00", "\u2028", "</think>"),
]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def random_turn(rng, format):
    """The text of a turn, the tools that it needs, and the reasoning, content and calls that it stands for."""
    quotes = _quotable_markers(format)
    calls = [(f"tool_{index}", _object(rng, quotes, 0)) for index in range(rng.choice([0, 1, 1, 2, 3]))]
    tools = [tool(name, _schema(arguments)["properties"]) for name, arguments in calls] or [tool("unused")]
    must_reason = format.reasoning and format.reasoning.starts_open
    reasoning = _prose(rng) if must_reason or rng.random() < 0.6 else ""
    content = _prose(rng) if not calls or rng.random() < 0.5 else ""
    return write_turn(format, reasoning, content, calls), tools, (reasoning, content, calls)


def tool(name, properties=None, **schema):
    parameters = {"type": "object", "properties": properties or {}, **schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def reply(message):
    return message.reasoning, message.content, [(call.name, json.loads(call.arguments)) for call in message.tool_calls]


def essence(message):
    """All of a message but its generated ids."""
    calls = [(call.name, call.arguments) for call in message.tool_calls]
    parts = [getattr(part, "name", part) for part in message.parts]
    return (
        message.reasoning,
        message.content,
        calls,
        message.finish_reason,
        message.problems,
        message.stop_string,
        parts,
    )


def random_cuts(rng, sequence, longest=12):
    start = 0
    while start < len(sequence):
        end = start + rng.randint(1, longest)
        yield sequence[start:end]
        start = end


def mutate(rng, text, format):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        end = min(len(text), start + rng.choice([0, 1, 1, 4, 20]))
        other = rng.randint(0, len(text))
        patch = rng.choice(["", rng.choice(AWKWARD), rng.choice(format.markers), text[other : other + 40]])
        text = text[:start] + patch + text[end:]
    return text[: rng.randint(0, len(text))] if rng.random() < 0.3 else text


def run(stream, pieces, finish_reason="stop"):
    events = [event for piece in pieces for event in stream.feed(piece)]
    return events + stream.finish(finish_reason)


def check_events(events, message):
    """The events are well formed, and add up to the message."""
    texts = {unspool.Content: "", unspool.Reasoning: ""}
    calls, indices, current = [], itertools.count(), None
    for event in events:
        match event:
            case unspool.CallStart(index, id, name):
                assert current is None and index == next(indices)
                current = [index, id, name, ""]
            case unspool.CallArguments(index, text):
                assert text and index == current[0]
                current[3] += text
            case unspool.CallEnd(index, complete):
                assert index == current[0]
                calls += [unspool.ToolCall(*current[1:])] if complete else []
                current = None
            case _:
                assert event.text
                texts[type(event)] += event.text
    assert current is None
    assert (texts[unspool.Content], texts[unspool.Reasoning]) == (message.content, message.reasoning)
    assert calls == message.tool_calls == [part for part in message.parts if isinstance(part, unspool.ToolCall)]
    assert texts == {kind: "".join(part.text for part in message.parts if type(part) is kind) for kind in texts}


def check_rules(rng, text, format, tools, prompt="", finish_reason="stop"):
    """Rules 1 to 3 and 15: every cut agrees, nothing raises, nothing is lost, and all arguments are JSON objects."""
    whole = unspool.parse(text, format, tools, prompt, finish_reason)
    for call in whole.tool_calls:
        assert isinstance(json.loads(call.arguments, parse_int=str, parse_constant=_not_json), dict)
    assert len({call.id for call in whole.tool_calls}) == len(whole.tool_calls)
    for problem in whole.problems:
        assert text[problem.offset :].startswith(problem.raw)
    # A call's own id is syntax, whatever it holds.
    if text.count(CANARY) == 1 and 'id"' not in text:
        kept = [whole.reasoning, whole.content, *(problem.raw for problem in whole.problems)]
        assert CANARY in "".join([*kept, *(call.name + call.arguments for call in whole.tool_calls)])
    for pieces, hold in ((text, 0), (random_cuts(rng, text), rng.choice([0, 30, 512, None]))):
        parser = unspool.MessageParser(format, tools, prompt, hold)
        events = run(parser, pieces, finish_reason)
        assert essence(parser.message) == essence(whole)
        check_events(events, parser.message)
    return whole


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def _quotable_markers(format):
    """Markers that a string value can hold. Where values are not quoted, text has to follow a marker."""
    if not format.calls:
        return list(format.markers)
    arguments = usual_syntax(format).arguments
    if isinstance(arguments, Tagged | NestedXml):
        return [f"x{marker.strip()} x" for marker in format.markers]
    return [marker for marker in format.markers if marker != getattr(arguments, "quote", None)]


def _prose(rng):
    return "So " + " ".join(rng.choices(WORDS, k=rng.randint(0, 6))) + " then."


def _object(rng, quotes, depth):
    keys = rng.sample(["city", "max-size", "name", "arguments", "item", "_x", "größe"], rng.randint(0, 3))
    return {key: _value(rng, quotes, depth + 1) for key in keys}


def _value(rng, quotes, depth):
    kind = rng.randrange(6 if depth < 3 else 4)
    if kind < 3:
        return "".join(rng.choice(AWKWARD if rng.random() < 0.8 else quotes) for _ in range(rng.randint(0, 5)))
    if kind == 3:
        return rng.choice([True, False, None, 0, -18, 2.5, 1e-07, 7203685477580123457])
    return (
        [_value(rng, quotes, depth + 1) for _ in range(rng.randint(0, 3))] if kind == 4 else _object(rng, quotes, depth)
    )


def _schema(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _schema(item) for key, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [_schema(item) for item in value]}
    return {"type": TYPES[type(value)]}
