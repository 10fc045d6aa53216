"""Stored responses, in memory and in a real Valkey."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import openai
import pytest

from tests.support.chat_model import decode
from tests.support.needs import lacking, need
from tests.support.serving import free_port, wait_for
from unspool.server import Limits


@contextmanager
def valkey(port):
    need("redis")
    program = shutil.which("valkey-server") or shutil.which("redis-server") or lacking("valkey-server is not on PATH")
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--appendonly", "no"]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(is_up)
            yield f"valkey://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def shared_url():
    with valkey(free_port()) as url:
        yield url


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
        server.client.responses.delete(first.id)
        ask(server, "Three", previous_response_id=second.id)
        assert turns(server) == ["One", "Uno", "Two", "Dos", "Three"]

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


def test_an_entry_expires(start, store_url):
    with start(store_url=store_url, limits=Limits(store_seconds=0.05)) as server:
        id = ask(server, "Hi").id
        time.sleep(0.1)
        assert not is_stored(server, id)


def test_memory_is_bounded_and_so_is_what_a_request_refers_to(start, caplog):
    with start(limits=Limits(store_bytes=12_000, body_bytes=20_000)) as server:
        made = [ask(server, "word " * 400, "word " * 100) for _ in range(5)]
        assert [is_stored(server, each.id) for each in made] == [False, False, False, True, True]
        assert server.post("responses", input=[{"id": made[-1].output[0].id}] * 40)[0] == 413
        assert not is_stored(server, ask(server, "word " * 3000).id) and "--store-bytes" in caplog.text


def test_the_limit_on_bodies_holds_for_an_earlier_response_alone(start):
    with start(limits=Limits(body_bytes=1000)) as server:
        id = ask(server, "Hi", "word " * 300).id
        assert server.post("responses", previous_response_id=id)[0] == 413


def test_replicas_share_a_store_that_may_restart(start):
    need("redis")
    port = free_port()
    url = f"redis://127.0.0.1:{port}/0"
    with start(store_url=url) as one, start(store_url=url) as other:
        for _ in range(2):
            with valkey(port):
                ask(other, "Two", previous_response_id=(id := ask(one, "One").id))
                assert turns(other) == ["One", "Fine.", "Two"]
        assert ask(one, "Still?").output_text == "Fine."
        assert other.post("responses", input="Hi", previous_response_id=id)[0] == 503


def test_a_store_that_never_answers_does_not_cost_the_answer(start, monkeypatch, caplog):
    need("redis")
    monkeypatch.setattr("unspool.server.store._REDIS_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"redis://127.0.0.1:{mute.getsockname()[1]}"
        with start(store_url=url) as server:
            assert ask(server, "Hi").output_text == "Fine." and "was not stored" in caplog.text


@pytest.mark.parametrize(("version", "status"), [(1, 200), (2, 502)])
def test_an_entry_of_version_1_keeps_opening(start, shared_url, version, status):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Uno"}]}
    values = {"input": [{"role": "user", "content": "One"}], "response": {"output": [said]}}
    entry = {name: json.dumps({"version": version, "value": value}) for name, value in values.items()}
    with need("redis").from_url(shared_url.replace("valkey", "redis")) as client, start(store_url=shared_url) as server:
        client.hset(f"unspool:resp_{'0' * 32}", mapping=entry)
        reply = server.post("responses", input="Two", previous_response_id=f"resp_{'0' * 32}")
        assert reply[0] == status
        assert turns(server) == ["One", "Uno", "Two"] if version == 1 else "Upgrade" in reply[1]["error"]["message"]
