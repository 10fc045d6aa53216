"""Rule 27: the engines admit every valid call that the parser reads with no problem, however it is spelled."""

import json
import random
from contextlib import suppress
from dataclasses import replace
from functools import cache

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


def refusals(matcher, world, model, tools, turns, prompt=""):
    """Where the matcher stops turns, each a text and its calls, that the parser reads as meant; and their number."""
    encoded = [(world.encode(text), calls) for text, calls in turns]
    clean = []
    for ids, calls in encoded:
        message = model.parse(ids, tools, prompt)
        if not message.problems and reply(message)[2] == calls:
            clean.append(ids)
    matcher.load(model.grammar(tools, prompt=prompt))
    return [found[-160:] for ids in clean if (found := refusal(matcher, world, ids))], len(clean)


def after_reasoning(format):
    """A prompt from which the model can go straight on to a call."""
    return format.reasoning.close if format.reasoning else ""


@cache
def shared_matcher(engine):
    world = World(FORMATS.values(), True)
    return world, engine(world)


def check_drawn_calls(engine, name, calls):
    format = FORMATS[name]
    world, matcher = shared_matcher(engine)
    turns = [(ended(format, write_turn(format, calls=[call])), [call]) for call in calls]
    found, checked = refusals(matcher, world, world.model(format), drawn.TOOLS, turns, after_reasoning(format))
    assert found == [] and checked > len(calls) // 3


@pytest.mark.parametrize("name", VARIED[:3])
def test_a_few_drawn_calls(name):
    check_drawn_calls(Llguidance, name, drawn.calls(5))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", FORMATS)
def test_drawn_calls_in_every_format(engine, name):
    calls = drawn.calls(DRAWS)
    check_drawn_calls(engine, name, calls if name in VARIED else random.Random(name).sample(calls, len(calls) // 6))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_drawn_answers_with_and_without_escapes(engine):
    world, matcher = shared_matcher(engine)
    model = world.model(FORMATS["hermes"])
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
@pytest.mark.parametrize("engine", ENGINES)
def test_drawn_calls_as_real_templates_write_them(engine):
    world = World(real_templates(), True)
    matcher, rng, calls, total = engine(world), random.Random(5), drawn.calls(DRAWS), 0
    for format, template in real_templates().items():
        prompt, turns = rendered(template, format, rng.sample(calls, len(calls) // 10))
        found, checked = refusals(matcher, world, world.model(format), drawn.TOOLS, turns, prompt)
        assert found == []
        total += checked
    assert total > len(real_templates()) * len(calls) // 25


TOOLS = [tool("tide", {"port": TEXT}), tool("bell", additionalProperties=False)]
TIDE, BELL = ("tide", {"port": "Oban"}), ("bell", {})


@each_engine
def test_every_syntax_of_a_format(engine):
    world, matcher = shared_matcher(engine)
    for name, format in FORMATS.items():
        if format.calls and not format.channels:
            forms = [spelling(replace(format, calls=(syntax,))) for syntax in format.calls]
            turns = [
                (write_calls(form, format.call_id, calls), calls)
                for form in forms
                for calls in ([TIDE], [BELL], [BELL, TIDE])
            ]
            found, checked = refusals(matcher, world, world.model(format), TOOLS, turns, after_reasoning(format))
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
    world, matcher = shared_matcher(engine)
    turns = [(text, [TIDE]) for text in FRAMES[name]]
    assert refusals(matcher, world, world.model(FORMATS[name]), TOOLS, turns) == ([], len(turns))
