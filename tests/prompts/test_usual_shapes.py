"""A plain dict of the usual shape is read by a short way, and any other mapping by the long one. They must agree."""

import random
from types import MappingProxyType

import pytest

import unspool
from tests.support.chat_model import decode, write_chat_model
from unspool.errors import RequestError

ABSENT = object()
FUNCTION = {"name": ["f", "f", "f", "", "n" * 256, "n" * 257, 1], "arguments": ['{"a": 1}', "{", "", {"a": 1}, ABSENT]}
CALL = {"id": ["1", "2", "1", "", None, 1, ABSENT], "type": ["function", "function", ABSENT, "custom", "other"]}
TOOL = {"type": [*["function"] * 9, ABSENT, "custom"]}
DEFINITION = {
    "name": [*["f"] * 9, "", "n" * 256, "n" * 257, 1],
    "description": [*["Does."] * 9, ABSENT, None, 1],
    "parameters": [*[{"type": "object"}] * 9, ABSENT, None, {1: 2}, []],
    "strict": [*[ABSENT] * 9, True, None, 1],
}
MESSAGE = {
    "role": ["user", "assistant", "assistant", "assistant", "tool", "tool", "system", "function", "nobody"],
    "content": ["Hi", "Hi", "Hi", "", None, ABSENT, [{"type": "text", "text": "Hi"}]],
    "tool_call_id": [ABSENT, ABSENT, "1", "2", "", None],
    "reasoning": [ABSENT, ABSENT, "Hm.", ""],
    "reasoning_content": [ABSENT, ABSENT, "So.", ""],
    "name": [*[ABSENT] * 12, "Ann", 1],
    "refusal": [*[ABSENT] * 12, "No.", None],
}


def drawn(chance, options, **more):
    members = [*((key, chance.choice(values)) for key, values in options.items()), *more.items()]
    chance.shuffle(members)
    return {key: value for key, value in members if value is not ABSENT}


def drawn_message(chance):
    calls = [drawn(chance, CALL, function=drawn(chance, FUNCTION)) for _ in range(chance.randrange(3))]
    return drawn(chance, MESSAGE, tool_calls=chance.choice([calls, None, ABSENT, ABSENT]))


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """From messages and tools to their prompt, or to the error's field and text."""
    template = "{{ tools | tojson }}{% for message in messages %}{{ message | tojson }}{% endfor %}"
    folder = write_chat_model(tmp_path_factory.mktemp("printing"), template=template)
    model = unspool.load(folder, unspool.Format())

    def outcome(messages, tools=None):
        try:
            return decode(model.render(messages, tools))
        except RequestError as error:
            return error.param, str(error)

    return outcome


def test_messages(outcome):
    chance, prompts = random.Random(3), 0
    for _ in range(1500):
        messages = [drawn_message(chance) for _ in range(chance.randint(1, 3))]
        found = outcome(messages)
        assert found == outcome([MappingProxyType(message) for message in messages]), messages
        prompts += isinstance(found, str)
    assert 400 < prompts < 1100


def test_tools(outcome):
    chance, prompts, messages = random.Random(3), 0, [{"role": "user", "content": "Hi"}]
    for _ in range(600):
        tools = [drawn(chance, TOOL, function=drawn(chance, DEFINITION)) for _ in range(chance.randint(1, 2))]
        found = outcome(messages, tools)
        assert found == outcome(messages, [MappingProxyType(tool) for tool in tools]), tools
        prompts += isinstance(found, str)
    assert 150 < prompts < 450
