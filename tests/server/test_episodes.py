"""`--episodes`, through the real SDKs, on an engine that says what it is told to."""

import asyncio
import json
import urllib.request
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress

import anthropic
import openai
import pytest

import unspool
from tests.server.test_store import valkey
from tests.support.chat_model import END_ID, WEATHER, decode, encode, write_chat_model
from tests.support.cli import run
from tests.support.episodes import check_export
from tests.support.gguf_models import SMOLLM, checkpoint_folder
from tests.support.needs import need
from tests.support.scripted_engines import ABORT, LOGPROB
from tests.support.serving import fetch, free_port, serving, wait_for
from unspool.openai import BackendError, BackendOutput
from unspool.server import Limits, create_app, open_engine

ASK = {"role": "user", "content": "Weather?"}
# The template would write neither this spacing nor this escape.
CALL = '<think>Hm.</think>One moment.<tool_call>{"name":"weather","arguments":{"city":"Troms\\u00f8"}}</tool_call>'
FUNCTION = WEATHER["function"] | {"strict": True}


class Engine:
    """Each of `script` is one generation: a text, or a text and its finish reason. "hang" never finishes."""

    dialect = "lark"

    def __init__(self):
        self.play()

    def play(self, *script):
        self.script, self.generations, self.samplings = list(script), [], []

    async def generate(self, prompt, sampling, index):
        step = self.script.pop(0)
        text, reason = (step, "stop") if isinstance(step, str) else step
        ids = (encode(text) + [END_ID] * (reason == "stop"))[: sampling.max_tokens]
        if len(ids) == sampling.max_tokens:
            reason = "length"
        number = len(self.samplings)
        logprobs = [-number - (place + 1) / 1000 for place in range(len(ids))]
        self.generations.append((list(prompt), ids, logprobs))
        self.samplings.append(sampling)
        for start in range(0, len(ids), 2):
            scores = None if sampling.logprobs is None else logprobs[start : start + 2]
            yield BackendOutput(index, ids[start : start + 2], scores, weight_version=f"v{number}")
        if reason == "hang":
            await asyncio.Event().wait()
        if reason == "fail":
            raise BackendError("It broke.")
        yield BackendOutput(index, finish_reason=reason)

    async def context_length(self):
        return 4096

    async def check_health(self):
        pass

    async def aclose(self):
        pass


class Server:
    def __init__(self, url, engine):
        self.url, self.engine = url, engine

    def trainer(self, method, name="a", body=None, key=None):
        """The status and the JSON of a request for an episode itself."""
        headers = {"authorization": f"Bearer {key}"} if key else {}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/episodes/{name}", data, headers, method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def export(self, name="a"):
        status, export = self.trainer("GET", name)
        assert status == 200, export
        return export

    def post(self, route="chat/completions", name="a", key="-", **fields):
        if route == "chat/completions":
            fields.setdefault("messages", [ASK])
        status, text = fetch(f"{self.url}/episodes/{name}/v1/{route}", fields, {"x-api-key": key})
        return status, json.loads(text) if text.startswith("{") else text

    def say(self, messages=(ASK,), name="a", **fields):
        """The history after one more turn, and another question."""
        status, body = self.post(name=name, messages=list(messages), **fields)
        assert status == 200, body
        return [*messages, body["choices"][0]["message"], ASK]


@pytest.fixture(scope="module")
def begin(chat_model):
    @contextmanager
    def begin(model=chat_model, engine=None, episodes=True, **options):
        engine = engine or Engine()
        with serving(create_app(model, engine, name=["tiny", "*"], episodes=episodes, **options)) as url:
            yield Server(url, engine)

    return begin


@pytest.fixture(scope="module")
def running(begin):
    with begin() as server:
        yield server


@pytest.fixture
def server(running):
    running.trainer("DELETE")
    return running


@pytest.fixture(scope="module")
def valkey_url():
    with valkey(free_port()) as process:
        yield process.url


@pytest.fixture
def redis(valkey_url):
    with need("redis").from_url(valkey_url.replace("valkey", "redis")) as client:
        client.flushall()
        yield client


@pytest.fixture(params=["memory", pytest.param("valkey", marks=pytest.mark.slow)])
def store_url(request):
    if request.param == "memory":
        return None
    request.getfixturevalue("redis")
    return request.getfixturevalue("valkey_url")


def chat_loop(url, stream):
    client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), [ASK]
    for _ in range(4):
        request = {"model": "tiny", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if stream:
            with client.chat.completions.stream(**request) as events:
                choice = events.get_final_completion().choices[0]
        else:
            choice = client.chat.completions.create(**request).choices[0]
        assert choice.logprobs is None
        messages.append(choice.message.model_dump(exclude={"reasoning_content"}))
        messages += [
            {"role": "tool", "tool_call_id": call.id, "content": "Snow"} for call in choice.message.tool_calls or ()
        ] or [ASK]


def responses_loop(url, stream):
    """Streamed, it sends all the items again. Otherwise it names the response before."""
    client, items, previous = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), [ASK], {}
    for _ in range(4):
        request = {"model": "tiny", "input": items, "tools": [{"type": "function", **FUNCTION}], **previous}
        if stream:
            *_, last = client.responses.create(**request, stream=True, store=False)
            response = last.response
            items += [item.model_dump(exclude_none=True) for item in response.output]
        else:
            response = client.responses.create(**request)
            items, previous = [], {"previous_response_id": response.id}
        calls = [item for item in response.output if item.type == "function_call"]
        items += [{"type": "function_call_output", "call_id": call.call_id, "output": "Snow"} for call in calls] or [
            ASK
        ]


def messages_loop(url, stream):
    client, messages = anthropic.Anthropic(base_url=url, api_key="-"), [ASK]
    tools = [{"name": "weather", "input_schema": FUNCTION["parameters"]}]
    for _ in range(4):
        request = {"model": "tiny", "messages": messages, "tools": tools, "max_tokens": 99}
        if stream:
            with client.messages.stream(**request) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.messages.create(**request).content
        uses = [block for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Snow"} for use in uses]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results or "Weather?"}]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("loop", [chat_loop, responses_loop, messages_loop])
def test_a_tool_loop_is_one_sequence_of_the_ids_that_were_sampled(server, loop, stream):
    server.engine.play(CALL, CALL + "And then:" + CALL[18:], "<think>So.</think>\n Cold. ", CALL)
    loop(f"{server.url}/episodes/a", stream)
    export = server.export()
    check_export(export, server.engine.generations)
    assert [len(sequence["turns"]) for sequence in export["sequences"]] == [4]
    assert all(sampling.constraint is None for sampling in server.engine.samplings)
    assert server.engine.samplings[0].headers["x-session-id"] == "a"
    assert server.export() == export


def test_the_header_names_an_episode_too_and_other_requests_are_as_before(server, chat_model):
    server.engine.play(CALL, "Hi", "Hi")
    url, body = f"{server.url}/v1/chat/completions", {"messages": [ASK], "tools": [{"function": FUNCTION}]}
    reply = json.loads(fetch(url, body, {"X-Episode": "a"})[1])["choices"][0]["message"]
    body["messages"] += [reply, {"role": "tool", "content": "Snow"}]
    assert fetch(url, body)[0] == 200
    outside = server.engine.samplings[1]
    assert server.engine.generations[1][0] == chat_model.render(body["messages"], body["tools"])
    assert outside.logprobs is None and outside.constraint
    assert len(server.export()["turns"]) == 1
    assert fetch(f"{server.url}/episodes/b/v1/chat/completions", body, {"X-Episode": "a"})[0] == 400


def test_episodes_are_off_by_default(begin):
    with begin(episodes=False) as server:
        assert server.post()[0] == server.trainer("GET")[0] == 404
        status, text = fetch(f"{server.url}/v1/chat/completions", {"messages": [ASK]}, {"X-Episode": "a"})
        assert status == 400 and "--episodes" in text


def test_choices_are_siblings_and_a_stop_string_cuts_the_ids_where_it_does_the_text(server):
    server.engine.play("One two three four five six", "Red two green")
    server.post(n=2, stop=[" three"], logprobs=True)
    turns = sorted(server.export()["turns"], key=lambda turn: turn["message"]["content"])
    assert [decode(turn["token_ids"]) for turn in turns] == ["One two three", "Red two green<|im_end|>"]
    assert turns[0]["logprobs"] == server.engine.generations[0][2][:3]
    assert [sequence["replaced"] for sequence in server.export()["sequences"]] == [False, False]


def test_nothing_alters_the_policy_unless_the_trainer_asks(begin, tmp_path):
    folder = write_chat_model(tmp_path)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 20, "eos_token_id": 2}')
    with begin(unspool.load(folder, unspool.get_format("hermes", "think")), constrain="all") as server:
        answer = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}, "strict": True}}
        server.engine.play("<think>Hm.", "No JSON.", "{}")
        assert server.post(tools=[WEATHER])[0] == 200  # which outside an episode would be restarted
        assert server.post(tools=[WEATHER], response_format=answer)[0] == 200
        assert "constrain" in server.post(grammar='root ::= "a"')[1]["error"]["message"]
        assert server.post(regex="a+")[1]["error"]["param"] == "regex"
        assert server.post(return_routed_experts=True)[0] == 400
        turns = server.export()["turns"]
        assert [(turn["sampling"], turn["constrained"]) for turn in turns] == [({}, False)] * 2
        assert [problem["kind"] for problem in turns[1]["problems"]] == ["invalid"]

        settings = {"constrain": "auto", "sampling": {"temperature": 0.7, "max_tokens": 50}, "metadata": {"task": 3}}
        assert server.trainer("PUT", "b", settings)[0] == 200
        server.post(name="b", response_format=answer, temperature=0, top_p=0.5)
        export = server.export("b")
        assert export["turns"][0]["sampling"] == {"temperature": 0.7, "top_p": 0.5, "max_tokens": 50}
        assert export["turns"][0]["constrained"] and settings.items() <= export["settings"].items()


@pytest.mark.parametrize(
    ("settings", "param"),
    [
        ({"histroy": "served"}, "histroy"),
        ({"history": "kept"}, "history"),
        ({"sampling": {"grammar": "x"}}, "sampling.grammar"),
        ({"sampling": {"temperature": -1}}, "sampling.temperature"),
    ],
)
def test_a_wrong_setting_is_named_and_makes_no_episode(server, settings, param):
    status, body = server.trainer("PUT", body=settings)
    assert (status, body["error"]["param"], server.trainer("GET")[0]) == (400, param, 404)


def test_served_history_is_what_a_plain_server_would_send(server, chat_model):
    server.trainer("PUT", body={"history": "served"})
    server.engine.play("Snow", "<think>Hm.</think>Rain", "Sun")
    messages = server.say(server.say())
    server.say(messages)
    assert server.engine.generations[-1][0] == chat_model.render(messages)
    check_export(server.export(), server.engine.generations)
    assert [turn["branch"] for turn in server.export()["turns"]] == [None, None, "rendering"]


def test_a_sequence_ends_at_the_trainers_limit(server, chat_model):
    limit = len(chat_model.render([ASK])) + 5
    server.trainer("PUT", body={"max_sequence_tokens": limit})
    server.engine.play("word " * 50)
    status, body = server.post(messages=server.say())
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    assert len(server.export()["sequences"][0]["token_ids"]) == limit


@pytest.mark.parametrize("stream", [True, False])
def test_an_abort_is_resumed_in_the_same_reply(server, stream):
    server.engine.play(("It is", "abort"), ("", "abort"), (" very", "abort"), " cold today in Oslo")
    status, body = server.post(stream=stream, max_tokens=6)
    export = server.export()
    (turn,) = export["turns"]
    assert status == 200 and "error" not in str(body) and " in" in str(body)
    assert (turn["message"]["content"], turn["finish_reason"]) == ("It is very cold today in", "length")
    check_export(export, server.engine.generations)
    assert [tuple(each.values()) for each in turn["weight_versions"]] == [("v0", 0, 2), ("v2", 2, 3), ("v3", 3, 6)]


@pytest.mark.parametrize("kind", ["Vllm", "Sglang", "IncrementalSglang"])
def test_each_engines_own_abort_is_resumed_and_its_logprobs_are_kept(start, kind):
    with start(kind, episodes=True) as remote:
        steps = [[*encode("It is"), ABORT], [*encode(" cold."), END_ID]]
        remote.engine.script = lambda body: steps.pop(0)
        server = Server(remote.url, remote.engine)
        assert server.say()[1]["content"] == "It is cold."
        outputs = encode("It is"), [*encode(" cold."), END_ID]
        generations = zip(remote.engine.prompts, outputs, strict=True)
        check_export(server.export(), [(prompt, ids, [LOGPROB] * len(ids)) for prompt, ids in generations])


def test_kept_ids_that_do_not_fit_give_way_to_a_rendering_that_does(server):
    server.engine.play("<think>" + "word " * 3000 + "</think>Snow", "Rain")
    _, reply, _ = server.say()
    messages = [ASK, {"role": "assistant", "content": reply["content"]}, {"role": "user", "content": "word " * 2000}]
    server.say(messages)
    assert [turn["branch"] for turn in server.export()["turns"]] == [None, "context"]
    status, body = server.post(messages=[*messages[:2], {"role": "user", "content": "word " * 100_000}])
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")


def test_a_forced_call_is_begun_in_the_prompt_and_outside_the_mask(server):
    server.engine.play("Snow", ' {"city": "Oslo"}}\n</tool_call>', "Cold.")
    messages = server.say(server.say(tools=[WEATHER]), tools=[WEATHER], tool_choice="required")
    assert messages[-2]["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo"}'
    server.say([*messages[:-1], {"role": "tool", "content": "Snow"}], tools=[WEATHER])
    check_export(export := server.export(), server.engine.generations)
    assert len(export["sequences"]) == 1


def test_outside_an_episode_an_abort_is_still_an_error(server):
    server.engine.play(("It is", "abort"))
    assert fetch(f"{server.url}/v1/chat/completions", {"messages": [ASK]})[0] in (502, 503)


def test_the_closer_at_a_thinking_budget_is_in_the_ids_and_not_in_the_mask(server):
    server.trainer("PUT", body={"thinking_budget": 3})
    server.engine.play("<think>" + "a b c " * 9, "Cold.", "Yes.")
    server.say(server.say())
    export = server.export()
    (sequence,), ((start, end),) = export["sequences"], export["turns"][0]["inserted"]
    assert "</think>" in decode(export["turns"][0]["token_ids"][start:end])
    assert "</think>" not in decode(list(compress(sequence["token_ids"], sequence["loss_mask"])))
    (prompt, ids, logprobs), *later = server.engine.generations
    check_export(export, [(prompt, ids[:start], logprobs[:start]), *later])


@pytest.mark.parametrize("ending", ["hang", "fail"])
def test_a_turn_that_the_client_did_not_get_is_kept_outside_the_mask(server, ending):
    server.engine.play("Snow", ("It is very", ending), "Cold.")
    messages = server.say()
    if ending == "fail":
        assert server.post(messages=messages)[0] == 502
    else:
        client = openai.OpenAI(base_url=f"{server.url}/episodes/a/v1", api_key="-")
        with client.chat.completions.create(model="tiny", messages=messages, stream=True) as chunks:
            next(chunk for chunk in chunks if "very" in (chunk.choices[0].delta.content or ""))
    wait_for(lambda: len(server.export()["turns"]) == 2)
    check_export(server.export(), server.engine.generations[:1])
    server.say(messages)
    export = server.export()
    assert [(turn["delivered"], turn["branch"]) for turn in export["turns"][1:]] == [(False, None), (True, "retry")]
    check_export(export, server.engine.generations[::2])
    assert [sequence["replaced"] for sequence in export["sequences"]] == [False]


def test_raw_prompts_go_on_from_the_turns_with_which_they_start(server):
    server.engine.play(("r", "length"), (" away", "length"), "x", "y")
    server.post("completions", prompt="The ca")
    server.post("completions", prompt="The car")
    assert server.engine.generations[1][0] == encode("The ca") + encode("r") != encode("The car")
    server.post("completions", prompt=encode("The car"))  # ids are taken as they are
    server.post("completions", prompt=[*server.engine.generations[1][0], *encode(" away now")])
    check_export(server.export(), server.engine.generations)
    assert [turn["parent"] for turn in server.export()["turns"]] == [None, 0, None, 1]


def test_the_export_in_a_trainers_shape(server):
    server.engine.play("Snow")
    server.say()
    assert server.export("a?shape=trl")["sequences"][0]["completion_ids"] == server.engine.generations[0][1]
    assert server.trainer("GET", "a?shape=areal")[1]["error"]["param"] == "shape"


def test_an_engine_without_logprobs_fails_the_turn(begin):
    class Silent(Engine):
        def generate(self, prompt, sampling, index):
            return super().generate(prompt, replace(sampling, logprobs=None), index)

    with begin(engine=Silent()) as server:
        server.engine.play("Snow")
        status, body = server.post()
        assert (status, "no logprobs" in body["error"]["message"], server.export()["turns"]) == (502, True, [])


def test_the_policys_key_opens_no_episode(begin):
    with begin(api_key="policy", episodes_key="trainer") as server:
        server.engine.play("Snow")
        assert [server.post(key=key)[0] for key in ("wrong", "policy")] == [401, 200]
        assert "--episodes-key" in server.trainer("GET", key="policy")[1]["error"]["message"]
        for method in ("GET", "PUT", "DELETE"):
            assert [server.trainer(method, key=key)[0] for key in (None, "policy", "trainer")] == [401, 401, 200]
    with begin(api_key="policy") as server:
        assert {server.trainer(method, key="policy")[0] for method in ("GET", "PUT", "DELETE")} == {403}


@pytest.mark.parametrize(
    ("engine", "options", "cause"),
    [
        ("llamacpp", {"episodes": True}, "every id"),
        ("vllm", {"episodes": True, "api_key": "k", "episodes_key": "k"}, "must differ"),
        ("vllm", {"episodes": True, "episodes_key": " "}, "empty"),
        ("vllm", {"episodes_key": "k"}, "needs --episodes"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(chat_model, engine, options, cause):
    with pytest.raises(unspool.InputError, match=cause):
        create_app(chat_model, open_engine(engine, f"http://127.0.0.1:{free_port()}"), name="tiny", **options)


def test_when_full_new_episodes_wait_and_those_under_way_go_on(begin, store_url):
    with begin(store_url=store_url, limits=Limits(episodes_bytes=3000, episodes_reserve_bytes=9000)) as server:
        server.engine.play(*["word " * 200] * 9)
        messages = server.say()
        assert server.post(name="b")[0] == server.trainer("PUT", "b", {})[0] == 429
        while (status := server.post(messages=messages)[0]) == 200:
            pass
        assert status == 429 and len(server.export()["turns"]) == len(server.engine.generations) > 2
        assert server.trainer("DELETE")[0] == 200
        assert server.trainer("GET")[0] == server.trainer("DELETE")[0] == 404
        server.say(name="b")


def test_an_idle_episode_expires_whole_and_its_name_says_so(begin, store_url):
    with begin(store_url=store_url, limits=Limits(episode_seconds=0.5, episodes_bytes=1000)) as server:
        server.engine.play("Snow")
        server.trainer("PUT")
        wait_for(lambda: server.trainer("PUT", "b")[0] == 200)
        assert server.trainer("GET")[0] == server.post()[0] == 410
        assert server.trainer("DELETE")[0] == 200 and server.trainer("GET")[0] == 404


@pytest.mark.parametrize("stream", [True, False])
def test_a_turn_that_cannot_be_stored_fails_its_request(begin, store_url, stream):
    class Deleting(Engine):
        async def generate(self, *request):
            await asyncio.to_thread(server.trainer, "DELETE")
            await asyncio.to_thread(server.trainer, "PUT")
            async for output in super().generate(*request):
                yield output

    with begin(engine=Deleting(), store_url=store_url) as server:
        server.engine.play("Snow")
        _, body = server.post(stream=stream)
        assert "episode_gone" in str(body) and '"stop"' not in json.dumps(body).replace("\\", "")
        assert server.export()["turns"] == []


@pytest.mark.slow
def test_any_replica_serves_any_turn(begin, redis, valkey_url):
    engine = Engine()
    with begin(engine=engine, store_url=valkey_url) as one, begin(engine=engine, store_url=valkey_url) as other:
        for _ in range(2):  # the second time, what each replica remembers is of an episode that was deleted
            engine.play(*["<think>Hm.</think>Snow"] * 4)
            one.trainer("DELETE")
            other.trainer("PUT", body={"sampling": {"top_k": 5}})
            messages = [ASK]
            for replica in (one, other, other, one):
                messages = replica.say(messages)
            check_export(other.export(), engine.generations)
            assert one.export() == other.export() and len(one.export()["sequences"]) == 1
            assert {sampling.top_k for sampling in engine.samplings} == {5}
        assert {redis.ttl(key) for key in redis.keys("unspool:episode*")} == {-1}

        redis.hset("unspool:episode:a", "vocabulary", "another")
        assert (one.post()[0], one.trainer("GET")[0]) == (409, 200)
        redis.hset("unspool:episode:a", "version", 2)
        assert "Upgrade" in one.trainer("GET")[1]["error"]["message"]


@pytest.mark.slow
def test_a_real_models_logprobs_are_those_of_transformers_for_the_exported_ids(begin):
    torch, transformers = need("torch"), need("transformers")
    folder = checkpoint_folder(SMOLLM)
    with begin(unspool.load(folder), open_engine("transformers", str(folder))) as server:
        messages = [ASK]
        for seed in range(3):
            messages = server.say(messages, seed=seed, temperature=1.5, max_tokens=8)
        (sequence,) = server.export()["sequences"]
    ids, mask = torch.tensor(sequence["token_ids"]), torch.tensor(sequence["loss_mask"][1:]).bool()
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")(ids[None]).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, ids[1:, None])[mask, 0].tolist()
    assert len(expected) > 12
    assert list(compress(sequence["logprobs"], sequence["loss_mask"])) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_store_that_is_down_fails_the_request(begin):
    with valkey(free_port()) as process, begin(store_url=process.url) as server:
        process.kill()
        process.wait()
        assert server.post()[0] == 503 and server.engine.generations == []


def test_several_workers_need_a_store():
    result = run("serve", "any", "--episodes", "--workers", 2)
    assert (result.status, "needs --store-url" in result.err) == (1, True)
