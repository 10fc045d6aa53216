"""A request's wishes about reasoning reach the template's own variables, whatever those are called."""

import pytest

from tests.prompts.small_models import ASK, FORGETFUL, refusing, said, shown, small_model, text
from tests.support.chat_model import TEMPLATE
from unspool.chat.history import read_messages
from unspool.chat.request import ChatRequest, Thinking
from unspool.model import renderer_of

BARE = TEMPLATE.replace("always_think is defined and always_think", "false")
ON, OFF = "<think>", "<think></think>"


def switched_by(condition):
    return BARE + f"{{{{ {ON!r} if {condition} else {OFF!r} }}}}"


def prompt(template, thinking, variables=None, defaults=None, messages=(ASK,)):
    model = small_model(template)
    request = ChatRequest(messages=read_messages(messages), thinking=thinking, variables=variables or {})
    merged = renderer_of(model).variables(request, defaults or {})
    return shown(model, renderer_of(model).prompt(ChatRequest(messages=request.messages, variables=merged)))


@pytest.mark.parametrize(
    "condition",
    ["enable_thinking", "ponder", "not be_quick", "mode != 'disabled'", "mode == 'on'", "thinking_budget != 0"],
)
def test_the_switch_is_found_by_what_it_does(condition):
    template = switched_by(condition)
    assert prompt(template, Thinking(enabled=True)).endswith(ON)
    assert prompt(template, Thinking(enabled=False)).endswith(OFF)
    assert text([ASK], template=template, reasoning_effort="none").endswith(OFF)


@pytest.mark.parametrize(("name", "is_set"), [("thinking", True), ("no_think", False)])
def test_a_switch_that_only_changes_the_system_prompt_is_found_by_its_name(name, is_set):
    template = f"{{{{ 'Set.' if {name} }}}}{{{{ 'Other.' if verbose }}}}" + BARE
    assert prompt(template, Thinking(enabled=True)).startswith("Set.[" if is_set else "[")
    assert prompt(template, Thinking(enabled=False)).startswith("[" if is_set else "Set.[")


def test_a_variable_wins_over_the_request_and_that_over_the_servers_default():
    template = switched_by("ponder")
    assert prompt(template, Thinking(enabled=False), {"ponder": True}).endswith(ON)
    assert prompt(template, Thinking(enabled=True), {"reasoning_effort": "none"}).endswith(OFF)
    assert prompt(template, Thinking(enabled=True), defaults={"ponder": False}).endswith(ON)
    assert prompt(template, Thinking(effort="high"), defaults={"enable_thinking": False}).endswith(ON)
    assert prompt(template, Thinking(), defaults={"enable_thinking": True}).endswith(ON)


@pytest.mark.parametrize(
    ("variables", "seen"),
    [
        ({}, "/"),
        ({"reasoning_effort": None}, "/"),
        ({"reasoning_effort": "none"}, "False/low"),
        ({"reasoning_effort": "high"}, "True/high"),
        ({"reasoning_effort": "max"}, "True/high"),
        ({"reasoning_effort": "low", "enable_thinking": False}, "False/low"),
    ],
)
def test_the_effort_switches_thinking_and_is_one_that_the_template_takes(variables, seen):
    check = refusing("reasoning_effort is defined and reasoning_effort not in ('low', 'high')")
    assert text([ASK], before=check + "{{ enable_thinking }}/{{ reasoning_effort }}", **variables).startswith(
        f"{seen}["
    )


@pytest.mark.parametrize(
    ("source", "thinking", "seen"),
    [
        ("thinking_strength | default('high')", Thinking(effort="minimal"), "low"),
        ("thinking_strength | default('high')", Thinking(effort="max"), "high"),
        ("thinking_strength | default('high')", Thinking(enabled=False, effort="high"), "low"),
        ("effort if effort in ('low', 'high') else 'max'", Thinking(effort="minimal"), "low"),
        ("'Try hard.' if effort == 'high' else 'Plain.'", Thinking(effort="low"), "Plain."),
        ("'high' if effort == 'high' else 'none'", Thinking(enabled=True), "high"),
        ("effort if effort in ('low', 'high') else 'no_think'", Thinking(enabled=False), "no_think"),
    ],
)
def test_the_effort_is_a_level_that_the_model_knows(source, thinking, seen):
    assert prompt(f"{{{{ {source} }}}}{BARE}", thinking).startswith(f"{seen}[")


def test_earlier_reasoning_can_be_kept():
    messages = [ASK, said("assistant", "Cold.", reasoning_content="Hm."), ASK]
    assert "Hm." not in prompt(FORGETFUL, Thinking(), messages=messages)
    assert "Hm." in prompt(FORGETFUL, Thinking(keeps_earlier=True), messages=messages)
