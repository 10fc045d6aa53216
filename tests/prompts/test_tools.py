"""Rule 25: the model sees every tool, and all of each schema."""

import json
import re

import pytest

from tests.prompts.small_models import ASK, said, text
from tests.support.chat_model import TEMPLATE, WEATHER

WHOLE_TOOL = "{{ '\\n' + tool.function | tojson }}"
# A notation of its own, which has only a parameter's type, description and choices, and breaks on a number's default.
SIGNATURES = TEMPLATE.replace(
    WHOLE_TOOL,
    "{{ tool.function.name }}: {{ tool.function.description + '' }} ("
    "{%- for name, each in tool.function.parameters.properties.items() if name != 'type' %}"
    "{{ name }} {{ each.type }} {{ each.description }} {{ (each.enum or []) | join('|') }}"
    "{{ ' = ' + each.default if each.default is defined }};{% endfor %})",
)


def tool(more=None, **properties):
    schema = {"type": "object", "properties": properties, **(more or {})}
    return {"name": "ship", "description": "Sends.", "parameters": schema}


def listed(*arguments, **properties):
    """What the template shows of a tool's parameters, and the JSON that was added to its description."""
    prompt = text([ASK], [tool(*arguments, **properties)], template=SIGNATURES)
    added, signature = re.search(r"ship: Sends\.(?: More .*?: (\{.*\}))? \((.*)\)\]", prompt).groups()
    return " ".join(signature.split()), added and json.loads(added)


def test_a_tool_of_which_nothing_is_left_out_stays_as_it_is():
    port = {"type": "string", "title": "Port", "description": "Where.", "enum": ["Oban", "Mull"]}
    assert listed({"additionalProperties": False}, port=port) == ("port string Where. Oban|Mull;", None)


def test_only_what_is_left_out_is_added_to_the_description():
    shown = listed(crates={"type": "integer", "description": "How many.", "minimum": 0}, type={"type": "string"})
    assert shown == (
        "crates integer How many. ;",
        {"properties": {"crates": {"minimum": 0}, "type": {"type": "string"}}},
    )


def test_references_and_nullable_choices_are_shown_in_the_templates_own_notation():
    definitions = {"$defs": {"Mode": {"type": "string", "enum": ["sea", "air"]}}}
    mode = {"anyOf": [{"$ref": "#/$defs/Mode"}, {"type": "null"}], "description": "How."}
    assert listed(definitions, mode=mode) == ("mode string How. sea|air;", None)


def test_a_choice_of_types_is_shown():
    choice = {"anyOf": [{"type": "string"}, {"type": "integer"}]}
    assert listed(size=choice)[1] == {"properties": {"size": choice}}


def test_a_keyword_on_which_the_template_breaks_moves_to_the_description():
    assert listed(crates={"type": "integer", "default": 3}) == (
        "crates integer ;",
        {"properties": {"crates": {"default": 3}}},
    )


def test_references_that_loop_or_multiply_stay_small():
    levels = {}
    for level in range(30):
        levels[f"L{level}"] = {"properties": {key: {"$ref": f"#/$defs/L{(level + 1) % 30}"} for key in "abcdef"}}
    prompt = text([ASK], [tool({"$defs": levels}, top={"$ref": "#/$defs/L0"})], template=SIGNATURES)
    assert all(f'"{name}"' in prompt for name in levels) and len(prompt) < 200_000


def test_a_tool_that_the_caller_changes_is_not_remembered():
    port = {"type": "string", "pattern": "^O"}
    assert listed(port=port)[1] == {"properties": {"port": {"pattern": "^O"}}}
    port["pattern"] = "^M"
    assert listed(port=port)[1] == {"properties": {"port": {"pattern": "^M"}}}


@pytest.mark.parametrize("system", [[], [said("system", "Be brief.")]])
def test_tools_are_listed_where_the_template_never_does(system):
    prompt = text([*system, ASK], [WEATHER], template=TEMPLATE.replace("{%- if tools %}", "{%- if false %}"))
    first = prompt.partition("][user")[0]
    assert first.startswith("[system\nBe brief.\n\nYou can" if system else "[system\nYou can")
    assert json.dumps(WEATHER["function"]) in first and '<tool_call>\n{"name": "tool_name"' in first


def test_a_template_that_wants_the_time_gets_only_the_day():
    prompt = text([ASK], [WEATHER], template="{{ functions }} {{ datetime }} {{ messages[0].content }}")
    assert re.search(r"\] \w{3} \d\d \d{4} Weather", prompt)
