"""Rule 29: reasoning does not swallow the answer. The engines are scripted."""

import json

import pytest

import unspool
from tests.support.chat_model import END_ID, WEATHER, WEATHER_CALL, decode, encode
from tests.support.marked_models import marked_model
from tests.support.needs import need
from tests.support.serving import fetch, serving
from unspool.formats.writing import write_turn
from unspool.openai import BackendOutput

ASK = {"role": "user", "content": "Hi"}
CLOSER = encode("\n</think>")
LONG = "<think>" + " wait" * 200 + "</think>Too late."


def script(server, first, then="It is 391."):
    """The model writes `first`, and `then` if the prompt has closed its reasoning."""
    prompt_field = server.engine.prompt_field
    server.engine.script = lambda body: encode(then if "</think>" in decode(body[prompt_field]) else first)


def message_of(reply):
    message = reply["choices"][0]["message"]
    return message.get("reasoning_content"), message["content"], reply["choices"][0]["finish_reason"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"thinking_token_budget": 10}),
        ("chat/completions", {"thinking_budget_tokens": 10}),
        ("chat/completions", {"reasoning": {"max_tokens": 10}}),
        ("chat/completions", {"thinking": {"type": "enabled", "budget_tokens": 10}}),
        ("responses", {"input": "Hi", "thinking_token_budget": 10}),
        ("messages", {"messages": [ASK], "thinking": {"type": "enabled", "budget_tokens": 10}}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_every_protocols_budget_closes_the_reasoning(server, route, fields, stream):
    script(server, LONG, "Yes")
    status, reply = server.post(route, stream=stream, **fields)
    first, second = server.engine.prompts
    assert second == first + encode(LONG)[: len(second) - len(first) - len(CLOSER)] + CLOSER
    # The opener's last token counts, and all of it does where the prompt has opened the reasoning.
    assert len(second) - len(first) - len(CLOSER) in (10, 10 + len(encode("<think>")) - 1)
    assert status == 200 and "Yes" in str(reply) and "problems" not in str(reply)


def test_usage_ids_and_logprobs_are_those_of_one_generation(each_server):
    server = each_server
    script(server, LONG)
    reply = server.post(thinking_token_budget=10, max_tokens=100, logprobs=True)[1]
    first, second = server.engine.prompts
    assert message_of(reply) == (("wait " * 9).strip(), "It is 391.", "stop")
    sampled = "".join(entry["token"] for entry in reply["choices"][0]["logprobs"]["content"])
    assert sampled.removesuffix("<|im_end|>") == "<think>" + " wait" * 9 + "It is 391."
    assert server.engine.limit(server.engine.bodies[1]) == 100 - (len(second) - len(first))
    assert reply["usage"]["prompt_tokens"] == len(first)
    assert reply["usage"]["completion_tokens"] - len(second) + len(first) - len(encode("It is 391.")) in (0, 1)


def test_the_returned_ids_are_the_context_that_the_engine_had(server):
    script(server, LONG)
    reply = server.post(thinking_token_budget=10, return_token_ids=True)[1]
    ids, second = reply["prompt_token_ids"] + reply["choices"][0]["token_ids"], server.engine.prompts[1]
    assert ids[: len(second)] == second and reply["usage"]["total_tokens"] == len(ids)


@pytest.mark.parametrize("budget", range(1, 9))
def test_the_cut_is_between_characters_and_outside_markers(each_server, budget):
    script(each_server, "<think>🦀🦀</thi🦀" + " wait" * 50 + "</think>Too late.")
    reasoning, content, _ = message_of(each_server.post(thinking_token_budget=budget)[1])
    assert "\ufffd" not in decode(each_server.engine.prompts[1]) + (reasoning or "") and content == "It is 391."
    assert not (reasoning or "").endswith(("<", "</", "</th", "</thi"))


def test_a_budget_of_none_closes_what_the_prompt_has_opened(server):
    script(server, LONG)
    reply = server.post(thinking_token_budget=0, chat_template_kwargs={"always_think": True})[1]
    assert message_of(reply) == (None, "It is 391.", "stop") and len(server.engine.prompts) == 1


def test_the_cached_count_is_of_the_clients_prompt_at_a_budget_of_none(server):
    for cached in (3, 1000):
        usage = {"prompt_tokens_details": {"cached_tokens": cached}}
        last = {"choices": [{"token_ids": [], "finish_reason": "stop"}], "usage": usage}
        server.engine.script = [*encode("Hi"), json.dumps(last).encode(), "end"]
        usage = server.post(thinking_token_budget=0, chat_template_kwargs={"always_think": True})[1]["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == min(cached, usage["prompt_tokens"])


def test_thinking_can_be_turned_off_on_a_template_with_no_switch(start, chat_model):
    template = "{{ messages[0].content }}<|im_end|>{% if add_generation_prompt %}<|im_start|><think>\n{% endif %}"
    with start(model=unspool.load(chat_model, chat_model.format, chat_template=template)) as server:
        script(server, "Hm.</think>Thought.")
        assert message_of(server.post()[1])[:2] == ("Hm.", "Thought.")
        for fields in ({"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}):
            assert message_of(server.post(**fields)[1])[:2] == (None, "It is 391.")


def test_the_servers_budget_is_a_default(start):
    with start(thinking_budget=5) as server:
        script(server, LONG)
        assert message_of(server.post()[1])[1] == "It is 391."
        assert message_of(server.post(thinking_token_budget=-1)[1])[1] == "Too late."
        assert message_of(server.post(thinking_token_budget=500)[1])[1] == "Too late."


def test_stop_strings_and_choices_hold_after_the_cut(server):
    script(server, LONG)
    reply = server.post(thinking_token_budget=5, stop=[" wait", " 3"], n=3)[1]
    assert [(each["message"]["content"], each["stop_reason"]) for each in reply["choices"]] == [("It is", " 3")] * 3


def test_a_budget_with_no_room_for_an_answer_ends_at_the_length_limit(server):
    script(server, LONG)
    reply = server.post(thinking_token_budget=17, max_tokens=20)[1]
    assert message_of(reply)[2] == "length" and reply["usage"]["completion_tokens"] == 20


def test_the_grammar_goes_on_from_the_closed_reasoning(shared, chat_model):
    server = shared("LlamaCpp")
    script(server, LONG, WEATHER_CALL)
    reply = server.post(thinking_token_budget=5, tools=[WEATHER], tool_choice="required")[1]
    first, second = server.engine.bodies
    assert message_of(reply)[2] == "tool_calls"
    assert (
        first["grammar"]
        != second["grammar"]
        == chat_model.grammar([WEATHER], "required", prompt=second["prompt"]).gbnf()
    )


@pytest.mark.parametrize(
    ("name", "value"), [("grammar", 'root ::= "a"'), ("ebnf", 'root ::= "a"'), ("guided_choice", ["a"]), ("regex", "a")]
)
def test_a_clients_own_grammar_cannot_be_restarted(server, name, value):
    status, body = server.post(thinking_token_budget=5, **{name: value})
    assert (status, body["error"]["param"]) == (400, name)


@pytest.mark.parametrize("fields", [{"guided_choice": ["yes", "no"]}, {"structured_outputs": {"regex": "yes|no"}}])
def test_choices_and_a_regex_make_the_answer_where_the_template_opens_reasoning(server, fields):
    server.say("yes")
    reply = server.post(chat_template_kwargs={"always_think": True}, **fields)[1]
    assert message_of(reply) == (None, "yes", "stop") and len(server.engine.prompts) == 1


@pytest.mark.parametrize("thought", ["<think>I have it.", "<think>I have it.</think>\n"])
def test_a_turn_of_only_reasoning_goes_on(each_server, thought):
    script(each_server, thought)
    reply = each_server.post()[1]
    assert message_of(reply) == ("I have it.", "It is 391.", "stop") and "problems" not in reply["choices"][0]
    assert "".join(decode(each_server.engine.prompts[1]).split()).endswith("assistant<think>Ihaveit.</think>")


def test_it_goes_on_only_once(server):
    script(server, "<think>I have it.", "")
    assert message_of(server.post()[1])[2] == "stop" and len(server.engine.prompts) == 2


@pytest.mark.parametrize(
    ("output", "fields"),
    [
        ("<think>Hm.</think>Yes.", {}),
        ("<think>Hm.</think><", {}),
        ("<think>Hm." + WEATHER_CALL, {"tools": [WEATHER]}),
        ("<think>Hm, hm, hm, hm, hm.", {"max_tokens": 6}),
        ("<think>Hm. Stop here", {"stop_token_ids": encode(" here")}),
        ("", {}),
    ],
)
def test_any_other_turn_ends_where_it_ends(server, output, fields):
    server.say(output)
    assert server.post(**fields)[0] == 200 and len(server.engine.prompts) == 1


class Thinker:
    """Gives `first`, and to any later request `then`, so many ids at a time."""

    def __init__(self, first, then, step):
        self.outputs, self.step, self.prompts = [first, then], step, []

    async def generate(self, prompt, sampling, index):
        ids = [*self.outputs[bool(self.prompts)], END_ID]
        self.prompts.append(prompt)
        for start in range(0, len(ids), self.step):
            yield BackendOutput(index, ids[start : start + self.step])
        yield BackendOutput(index, finish_reason="stop")

    async def context_length(self):
        return None

    async def aclose(self):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("name", ["think", "harmony", "gemma4", "mistral", "cohere_command3"])
@pytest.mark.parametrize("markers", ["ordinary", "special"])
def test_in_each_kind_of_format_the_cut_is_the_same_however_ids_are_batched(name, markers, chat_model):
    create_app = need("unspool.server").create_app
    marked, encode_marked = marked_model(unspool.get_format(reasoning=name), markers)
    model = unspool.load(marked, marked.format, chat_template="{{ messages[0].content }}<|im_start|>")
    first = encode_marked(write_turn(model.format, "So" + " wait" * 90, "Too late."))
    results = []
    for step in (1, 7, 1000):
        engine = Thinker(first, encode_marked(write_turn(model.format, content="Yes.")), step)
        with serving(create_app(model, engine, name="m")) as url:
            reply = json.loads(fetch(f"{url}/v1/chat/completions", {"messages": [ASK], "thinking_token_budget": 9})[1])
        results.append((message_of(reply), reply["choices"][0].get("problems"), engine.prompts))
    (reasoning, content, _), problems, _ = results[0]
    assert 5 <= reasoning.count("wait") <= 8 and (content, problems) == ("Yes.", None)
    assert results[0] == results[1] == results[2]
