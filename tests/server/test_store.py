"""Stored responses, in memory and in a real Valkey."""

import asyncio
import json
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

from tests.support.chat_model import decode
from tests.support.needs import lacking, need
from tests.support.serving import fetch, free_port, metric, wait_for
from unspool import InputError
from unspool.server import Limits, create_app, open_engine


@contextmanager
def valkey(port, *flags):
    need("redis")
    program = shutil.which("valkey-server") or shutil.which("redis-server") or lacking("valkey-server is not on PATH")
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--appendonly", "no", *flags]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(is_up)
            process.url = f"valkey://127.0.0.1:{port}"
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def shared_url():
    with valkey(free_port()) as process:
        yield process.url


@pytest.fixture
def redis(shared_url):
    with need("redis").from_url(shared_url.replace("valkey", "redis")) as client:
        client.flushall()
        yield client


@pytest.fixture(params=["memory", "valkey"])
def store_url(request):
    return request.getfixturevalue("shared_url") if request.param == "valkey" else None


def ask(server, text, answer="Fine.", **fields):
    server.say(answer)
    return server.client.responses.create(model="tiny", input=text, **fields)


def turns(server):
    return [turn.partition("\n")[2] for turn in decode(server.engine.prompts[-1]).split("<|im_end|>\n")[:-1]]


def is_stored(server, id):
    try:
        return server.client.responses.retrieve(id).id == id
    except openai.NotFoundError as error:
        assert "store: false" in error.message and "--store-url" in error.message
        return False


def test_a_conversation_by_id_and_by_reference(start, store_url):
    with start(store_url=store_url) as server:
        first = ask(server, "One", "Uno", instructions="Only once.")
        second = list(ask(server, "Two", "Dos", previous_response_id=first.id, stream=True))[-1].response
        assert server.client.responses.retrieve(second.id) == second
        ask(server, "Three", previous_response_id=second.id)
        assert turns(server) == ["One", "Uno", "Two", "Dos", "Three"]
        server.client.responses.delete(first.id)

        reference = {"type": "item_reference", "id": second.output[0].id}
        ask(server, [{"role": "user", "content": "Two"}, reference, {"role": "user", "content": "More"}])
        assert turns(server) == ["Two", "Dos", "More"]

        wrong = server.post("responses", input=[{"role": "other"}], previous_response_id=second.id)[1]
        assert wrong["error"]["param"] == "input[0].role"

        assert not is_stored(server, first.id) and not is_stored(server, ask(server, "Hi", store=False).id)
        for fields in (
            {"previous_response_id": first.id},
            {"input": [{"id": first.output[0].id}]},
            {"input": [{**reference, "id": reference["id"] + "7"}]},
            {"input": [{**reference, "id": "msg_1"}]},
        ):
            assert server.post("responses", **{"input": "Hi", **fields})[0] == 404
        with pytest.raises(openai.NotFoundError):
            server.client.responses.delete(first.id)


def chain(server, texts, previous=None, **fields):
    """A response for each text, each after the one before."""
    made = []
    for text in texts:
        server.say("Fine.")
        status, response = server.post("responses", input=text, previous_response_id=previous, **fields)
        assert status == 200, response
        made.append(response)
        previous = response["id"]
    return made


def test_a_stored_response_is_not_passed_off_as_an_empty_stream(server):
    stored = ask(server, "One")
    assert server.client.responses.retrieve(stored.id, stream=False) == stored
    with pytest.raises(openai.BadRequestError, match="Leave stream out"):
        server.client.responses.retrieve(stored.id, stream=True)


def test_a_long_chain_comes_back_in_order_and_takes_linear_space(start, shared_url, redis):
    texts = [f"Question {number}" for number in range(70)]
    with start(store_url=shared_url) as server:
        made = chain(server, texts)
        assert turns(server)[::2] == texts
    sizes = [sum(map(len, redis.hvals(f"unspool:{response['id']}"))) for response in made]
    assert max(sizes) < sizes[35] * 1.05


def test_deleting_removes_a_text_from_all_that_came_after(start, store_url, redis):
    with start(store_url=store_url) as server:
        [first] = chain(server, ["One"])
        secret = ask(server, "My secret", "Your secret", previous_response_id=first["id"])
        [third] = chain(server, ["Three"], secret.id)
        [quoting] = chain(server, [[{"id": secret.output[0].id}, {"role": "user", "content": "Quote"}]])
        assert turns(server) == ["Your secret", "Quote"]

        server.client.responses.delete(secret.id)
        chain(server, ["Four"], third["id"])
        assert turns(server) == ["One", "Fine.", "Three", "Fine.", "Four"]
        chain(server, ["More"], quoting["id"])
        assert turns(server) == ["Quote", "Fine.", "More"]
    assert not any(b"secret" in field for key in redis.scan_iter() for field in redis.hvals(key))


def test_an_entry_expires_once_nothing_uses_it(start, store_url):
    with start(store_url=store_url, limits=Limits(store_seconds=1)) as server:
        [idle], [last] = chain(server, ["Idle"]), chain(server, ["Root"])
        deadline = time.monotonic() + 1.2
        while time.monotonic() < deadline:
            [last] = chain(server, ["More"], last["id"])
            time.sleep(0.1)
        assert turns(server)[0] == "Root" and not is_stored(server, idle["id"])


def test_a_chain_that_has_lost_an_entry_is_never_continued_without_it(start, shared_url, redis):
    with start(store_url=shared_url) as server:
        first, _, third = chain(server, ["One", "Two", "Three"])
        redis.delete(f"unspool:{first['id']}")
        status, reply = server.post("responses", input="Four", previous_response_id=third["id"])
        assert (status, reply["error"]["code"]) == (404, "previous_response_not_found")


def test_memory_is_bounded_and_so_is_what_a_request_refers_to(start):
    with start(limits=Limits(store_bytes=12_000, body_bytes=20_000)) as server:
        made = [ask(server, "word " * 400, "word " * 100) for _ in range(5)]
        assert [is_stored(server, each.id) for each in made] == [False, False, False, True, True]
        assert server.post("responses", input=[{"id": made[-1].output[0].id}] * 40)[0] == 413


def test_one_conversation_cannot_push_out_the_others(start):
    with start(limits=Limits(store_bytes=40_000)) as server:
        [other], [root] = chain(server, ["Mine"]), chain(server, ["Root"])
        branches = [chain(server, ["word " * 400], root["id"])[0] for _ in range(15)]
        assert all(branch["store"] for branch in branches) and is_stored(server, branches[-1]["id"])
        last = root
        while last["store"]:
            [last] = chain(server, ["word " * 400], last["id"])
        assert not is_stored(server, last["id"]) and is_stored(server, last["previous_response_id"])
        assert is_stored(server, other["id"])


@pytest.mark.parametrize("answer", ["", "Fine."])
def test_a_reply_that_was_not_stored_says_so(start, caplog, answer):
    with start(limits=Limits(store_bytes=100)) as server:
        whole = ask(server, "Hi", answer)
        assert whole.store is False and whole.output_text == answer
        assert f"request={whole._request_id} The response was not stored" in caplog.text
        events = list(ask(server, "Hi", answer, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.type for event in events].count("response.completed") == 1
        assert events[-1].response.store is False and events[-1].response.output_text == answer
        assert metric(server.url, "responses_not_stored_total") == 2


def test_the_limit_on_bodies_holds_for_an_earlier_response_alone(start):
    with start(limits=Limits(body_bytes=1000)) as server:
        id = ask(server, "Hi", "word " * 300).id
        assert server.post("responses", previous_response_id=id)[0] == 413


def test_replicas_share_a_store_that_may_restart(start):
    port = free_port()
    with valkey(port) as store, start(store_url=store.url) as one, start(store_url=store.url) as other:
        ask(other, "Two", previous_response_id=(id := ask(one, "One").id))
        assert turns(other) == ["One", "Fine.", "Two"]
        store.kill()
        store.wait()
        assert ask(one, "Still?").store is False
        assert other.post("responses", input="Hi", previous_response_id=id)[0] == 503
        assert fetch(f"{one.url}/health") == (200, '{"status":"degraded","store":"down"}')
        assert metric(one.url, "store_up") == 0
        with valkey(port):
            assert ask(other, "Two", previous_response_id=ask(one, "One").id).store
            assert metric(one.url, "store_up") == 1


def test_only_one_reply_waits_for_a_store_that_has_frozen(start, monkeypatch, caplog):
    with valkey(free_port()) as store, start(store_url=store.url) as server:
        monkeypatch.setattr("unspool.server.redis_store._WAIT_SECONDS", 0.2)
        store.send_signal(signal.SIGSTOP)
        assert [ask(server, "Hi").store for _ in range(3)] == [False] * 3
        assert caplog.text.count("did not answer within") == 1
        store.send_signal(signal.SIGCONT)
        wait_for(lambda: ask(server, "Hi").store)


def test_a_full_store_still_deletes_and_its_error_quotes_nothing(start, shared_url, redis, caplog):
    with start(store_url=shared_url) as server:
        id = ask(server, "My secret").id
        redis.config_set("maxmemory", 1)
        try:
            assert ask(server, "My secret").store is False
            server.client.responses.delete(id)
        finally:
            redis.config_set("maxmemory", 0)
    assert redis.keys() == [] and "maxmemory" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--requirepass", "sesame"], "password is missing"),
        (["--replicaof", "127.0.0.1", "0"], "read only"),
        (["--cluster-enabled", "yes"], "cluster"),
        (None, "connecting to 127.0.0.1"),
    ],
)
def test_a_store_that_cannot_be_used_is_found_at_start_up(chat_model, tmp_path, flags, cause):
    async def start_up(url):
        app = create_app(chat_model, open_engine("vllm", "http://127.0.0.1:1"), name="tiny", store_url=url)
        async with app.router.lifespan_context(app):
            pass

    # A cluster's own port would be 10,000 above the first, which may be past the last.
    with valkey(free_port(), "--dir", tmp_path, "--cluster-port", str(free_port()), *flags or ()) as store:
        if flags is None:
            store.kill()
            store.wait()
        with pytest.raises(InputError, match=cause):
            asyncio.run(start_up(store.url))


def test_entries_of_version_1_keep_opening(start, shared_url, redis):
    """The file has what commit 3970676 wrote for a call, for its result, and for a reference to that answer."""
    entries = json.loads(Path(__file__).with_name("stored-version-1.json").read_text("utf-8"))
    for key, entry in entries.items():
        redis.hset(key, mapping=entry)
    called, answered, referring = stored = [json.loads(entry["response"])["value"] for entry in entries.values()]
    with start(store_url=shared_url) as server:
        for response in stored:
            assert json.loads(fetch(f"{server.url}/v1/responses/{response['id']}")[1]) == response

        newer, _ = chain(server, ["And Oslo?", "And Rome?"], answered["id"])
        question, call, *rest = turns(server)
        assert question == "Weather in Tromsø?" and "Ask the tool." in call and '{"city": "Tromsø"}' in call
        assert rest == ["snow", "It snows.", "And Oslo?", "Fine.", "And Rome?"]
        chain(server, [[{"role": "user", "content": "Hm"}, {"id": referring["output"][0]["id"]}]], referring["id"])
        assert turns(server) == ["Again", "It snows.", "Thanks", "You are welcome.", "Hm", "You are welcome."]

        server.client.responses.delete(answered["id"])
        chain(server, ["And?"], newer["id"])
        assert "It snows." not in turns(server) and turns(server)[0] == question and is_stored(server, called["id"])


@pytest.mark.parametrize(
    ("field", "cause"),
    [('{"version": 4, "value": {}}', "Upgrade"), ('{"version": 2, "value": 7}', "damaged"), ('{"vers', "damaged")],
)
def test_an_entry_that_cannot_be_read_names_the_cause(start, shared_url, redis, field, cause):
    redis.hset(f"unspool:resp_{'0' * 32}", mapping={"input": field, "response": field})
    with start(store_url=shared_url) as server:
        status, reply = server.post("responses", input="Two", previous_response_id=f"resp_{'0' * 32}")
        assert status == 502 and cause in reply["error"]["message"]
