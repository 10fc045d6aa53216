"""Rule 27: the engines admit every valid call that the parser reads with no problem, however it is spelled."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import pytest

import unspool
from tests.grammars import drawn
from tests.grammars.cases import EFFORT, FORMATS, TEXT, VARIED, ended, real_templates
from tests.grammars.matchers import ENGINES, Llguidance, World, each_engine, refusal
from tests.support.real_templates import EOS
from tests.support.turns import reply, tool
from unspool.formats.writing import spelling, write_calls, write_turn

pytestmark = pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")

DRAWS = 12 * EFFORT  # for each tool


def refusals(matchers, world, model, tools, turns, prompt=""):
    """Where matchers stop turns, each a text and its calls, that the parser reads as meant; and their number."""
    encoded = [(world.encode(text), calls) for text, calls in turns]
    clean = []
    for ids, calls in encoded:
        message = model.parse(ids, tools, prompt)
        if not message.problems and reply(message)[2] == calls:
            clean.append(ids)
    stops = []
    for matcher in matchers:
        matcher.load(model.grammar(tools, prompt=prompt))
        stops += [(type(matcher).__name__, found[-160:]) for ids in clean if (found := refusal(matcher, world, ids))]
    return stops, len(clean)


def after_reasoning(format):
    """A prompt from which the model can go straight on to a call."""
    return format.reasoning.close if format.reasoning else ""


def engines_for(index, is_important=False):
    """All the engines, or to save time each in its turn."""
    return ENGINES if is_important or EFFORT > 1 else [ENGINES[index % len(ENGINES)]]


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_drawn_calls_in_every_format(name):
    format, calls = FORMATS[name], drawn.calls(DRAWS)
    if name not in VARIED:
        calls = random.Random(name).sample(calls, len(calls) // 5)
    turns = [(ended(format, write_turn(format, calls=[call])), [call]) for call in calls]
    world = World([format], True)
    matchers = [engine(world) for engine in engines_for(list(FORMATS).index(name), name in VARIED)]
    found, checked = refusals(matchers, world, world.model(format), drawn.TOOLS, turns, after_reasoning(format))
    assert found == [] and checked > len(calls) // 3


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_drawn_answers_with_and_without_escapes(engine):
    world = World([FORMATS["hermes"]], True)
    matcher, model = engine(world), world.model(FORMATS["hermes"])
    for name in ("list_tickets", "commit", "search"):
        schema = drawn.SCHEMAS[name]
        matcher.load(model.grammar(response_format={"type": "json_schema", "json_schema": {"schema": schema}}))
        for value in drawn.arguments(name, DRAWS):
            ordered = {key: value[key] for key in schema["properties"] if key in value}
            for text in (json.dumps(ordered, separators=(",", ":")), json.dumps(ordered, ensure_ascii=False)):
                assert refusal(matcher, world, list(text.encode())) is None


def rendered(template, format, calls):
    """The end of the template's prompt, and the turn that it writes after that for each call."""
    question = [{"role": "user", "content": "Go"}]
    tools = [tool("unused")]
    prompt = template.render_request(question, tools)
    turns = []
    for name, value in calls:
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": name, "arguments": json.dumps(value)}}
        with suppress(unspool.UnspoolError):
            text = template.render_request([*question, {"role": "assistant", "tool_calls": [call]}], tools, False)
            if text.startswith(prompt):
                text = text[len(prompt) :]
                ends = [text.index(end.strip()) for end in (*format.end, EOS) if end.strip() in text]
                turns.append((text[: min(ends, default=None)].strip(), [(name, value)]))
    return prompt.rpartition("Go")[2], turns


@pytest.mark.slow
def test_drawn_calls_as_real_templates_write_them():
    rng, calls, total = random.Random(5), drawn.calls(DRAWS), 0
    for index, (format, template) in enumerate(real_templates().items()):
        prompt, turns = rendered(template, format, rng.sample(calls, len(calls) // 10))
        world = World([format], True)
        judges = [engine(world) for engine in engines_for(index)]
        found, checked = refusals(judges, world, world.model(format), drawn.TOOLS, turns, prompt)
        assert found == []
        total += checked
    assert total > len(real_templates()) * len(calls) // 25


TOOLS = [tool("tide", {"port": TEXT}), tool("bell", additionalProperties=False)]
TIDE, BELL = ("tide", {"port": "Oban"}), ("bell", {})


@pytest.mark.slow
@each_engine
def test_every_syntax_of_a_format(engine):
    for name, format in FORMATS.items():
        if len(format.calls) > 1 and not format.channels:
            world = World([format], True)
            forms = [spelling(replace(format, calls=(syntax,))) for syntax in format.calls]
            turns = [
                (write_calls(form, format.call_id, calls), calls)
                for form in forms
                for calls in ([TIDE], [BELL], [BELL, TIDE])
            ]
            found, checked = refusals(
                [engine(world)], world, world.model(format), TOOLS, turns, after_reasoning(format)
            )
            assert (name, found) == (name, []) and checked


PORT = '{"port":"Oban"}'
HEADERS = [
    "<|channel|>commentary to=functions.tide <|constrain|>json",
    "<|channel|>commentary to=functions.tide<|constrain|>json",
    "<|channel|>commentary to=functions.tide json",
    "<|channel|>commentary to=functions.tide",
    "<|channel|>analysis to=functions.tide code",
    "<|channel|>commentary <|constrain|>json to=functions.tide",
    " to=functions.tide<|channel|>commentary json",
    " to=functions.tide<|channel|>commentary <|constrain|> json",
    " to=functions.tide <|constrain|>json<|channel|>commentary",
    " to=functions.tide",
]
OBJECTS = [
    f'{{"name":"tide","arguments":{PORT}}}',
    f'{{"name": "tide", "parameters": {PORT}}}',
    f'{{"arguments": {PORT}, "name": "tide"}}',
    f'{{"type": "function", "name": "tide", "arguments": {PORT}}}',
    f'{{"id": "call_1", "name": "tide", "arguments": {PORT}}}',
    f'{{"name": "tide", "id": "call_1", "arguments": {PORT}}}',
    f'{{"name": "tide", "arguments": {PORT}, "id": "a1b2c3d4e"}}',
]
FRAMES = {
    "harmony": [f"{header}<|message|>{PORT}<|call|>" for header in HEADERS],
    "hermes": [f"<tool_call>{gap}{each}{gap}</tool_call>" for each in OBJECTS for gap in ("\n", "", " ")],
    "llama3_json": [f"{opener}{each}" for each in OBJECTS for opener in ("", "<|python_tag|>")],
    "mistral": [f"[TOOL_CALLS]{gap}[{each}]" for each in OBJECTS for gap in ("", " ")],
    "kimi_k2": [
        f"<|tool_calls_section_begin|><|tool_call_begin|>{head}<|tool_call_argument_begin|>{PORT}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
        for head in ("functions.tide:12", "tide:0", "functions.tide")
    ],
}


@each_engine
@pytest.mark.parametrize("name", FRAMES)
def test_frames_as_models_vary_them(engine, name):
    world = World([FORMATS[name]], True)
    turns = [(text, [TIDE]) for text in FRAMES[name]]
    assert refusals([engine(world)], world, world.model(FORMATS[name]), TOOLS, turns) == ([], len(turns))


def test_keys_with_brackets_stay_bare_between_braces():
    format, arguments = FORMATS["gemma4"], {"page[size]": "9", "ids[]": "a"}
    world, calls = World([format], True), [("find", arguments)]
    tools, turns = [tool("find", dict.fromkeys(arguments, TEXT))], [(write_turn(format, calls=calls), calls)]
    assert refusals([Llguidance(world)], world, world.model(format), tools, turns) == ([], 1)
