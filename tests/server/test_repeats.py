"""What is remembered from one request to the next, and what requests do together, changes no result."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import unspool
from tests.support.chat_model import TEMPLATE, decode, encode, write_chat_model
from tests.support.serving import fetch

# Tools are remembered only where a body is long enough to gain by it.
ABOUT = "It tells <|im_end|> the tide. " * 100
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Ō"}}}
ASK = {"role": "user", "content": "Hi"}


def function(name, **more):
    return {"name": name, "description": ABOUT, "parameters": SCHEMA, **more}


def chat_tools(*names):
    return [{"type": "function", "function": function(name)} for name in names]


def prompt_of(server, route="chat/completions", **fields):
    status, body = server.post(route, **fields)
    assert status == 200, body
    return server.engine.prompts[-1]


@pytest.mark.parametrize(
    "listing",
    [
        "{{ tool | tojson }}",
        "{{ tool.function | tojson(indent=2) }}{{ tool.function | tojson }}{{ tool.function | tojson(indent=4) }}",
        "{{ tool.function.name }}{{ tool.function.parameters | tojson(ensure_ascii=true) }}",
        "{{ tool | tojson }}{% do tool.function.update(name=tool.function.name + '!') %}{{ tool | tojson }}",
    ],
)
def test_tools_that_come_again_give_the_librarys_prompt(start, tmp_path, listing):
    template = TEMPLATE.replace("{{ '\\n' + tool.function | tojson }}", listing)
    model = unspool.load(write_chat_model(tmp_path, template=template), unspool.get_format(calls="hermes"))
    with start(model=model) as server:
        for names in ["ab", "ab", "ba", "ac", "ab"]:
            assert prompt_of(server, tools=chat_tools(*names)) == model.render([ASK], chat_tools(*names))


def test_a_change_to_the_tools_in_a_message_stays_in_its_request(server):
    tools = [{"name": "ebb", "description": ABOUT, "input_schema": SCHEMA}]
    tools.append({"name": "flood", "input_schema": SCHEMA, "defer_loading": True})
    blocks = [{"type": "tool_removal", "tool": {"name": "ebb"}}, {"type": "tool_addition", "tool": {"name": "flood"}}]

    def shown(*more):
        prompt = decode(prompt_of(server, "messages", max_tokens=9, tools=tools, messages=[ASK, *more]))
        return [name for name in ("ebb", "flood") if f'"name": "{name}"' in prompt]

    assert [shown(), shown({"role": "system", "content": blocks}), shown()] == [["ebb"], ["flood"], ["ebb"]]


def test_a_tool_from_an_item_stays_in_its_request(server):
    tools = [{"type": "function", **function("ebb")}]
    item = {"type": "additional_tools", "tools": [{"type": "function", **function("flood")}]}
    choice = {"type": "function", "name": "flood"}
    before = prompt_of(server, "responses", tools=tools, input=[ASK])
    assert "flood" in decode(prompt_of(server, "responses", tools=tools, input=[item, ASK]))
    assert prompt_of(server, "responses", tools=tools, input=[ASK]) == before
    assert server.post("responses", tools=tools, input=[ASK], tool_choice=choice)[0] == 400


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (json.dumps([*chat_tools("ebb"), {"type": "function", "function": {}}]), "tools[1].function.name"),
        (json.dumps({"ebb": ABOUT}), "it must be a list"),
        ("[" * 201 + json.dumps(ABOUT) + "]" * 201, "200 levels"),
        (json.dumps(chat_tools("ebb")).replace("tide", "\udcff"), "UTF-8"),
    ],
    ids=["nameless", "no list", "deep", "bytes"],
)
def test_wrong_tools_are_refused_each_time(server, tools, cause):
    body = f'{{"messages": [{json.dumps(ASK)}], "tools": {tools}}}'.encode(errors="surrogateescape")
    for _ in range(2):
        status, text = fetch(f"{server.url}/v1/chat/completions", body)
        assert status == 400 and cause in text


def test_each_of_many_requests_at_once_gets_its_own_reply(server):
    """There are more than the outbox takes in one go. Some are tiny, and the others wait for their turns."""

    def ask(number):
        message = {"role": "user", "content": "a " * (3000 * (number % 2))}
        status, text = server.post(messages=[message], seed=number, stream=True)
        assert status == 200 and text.endswith("data: [DONE]\n\n")
        frames = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        return "".join(frame["choices"][0]["delta"].get("content", "") for frame in frames)

    server.engine.script = lambda body: encode(f"Number {body['seed']}")
    with ThreadPoolExecutor(100) as threads:
        assert list(threads.map(ask, range(100))) == [f"Number {number}" for number in range(100)]
