"""Fleets that route, grow, shrink and fail, behind real `unspool serve` processes."""

import os
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import openai
import psutil
import pytest

from tests.engines.dynamo.fleet import ENDPOINT, text_of
from tests.support.chat_model import encode
from tests.support.serving import fetch, wait_for

pytestmark = pytest.mark.slow

STORY = " ".join(f"wörd{number}" for number in range(20))


def cached_tokens(replica, prompt):
    usage = replica.client.completions.create(model="tiny", prompt=prompt, max_tokens=2).usage
    return usage.prompt_tokens_details.cached_tokens


def test_two_replicas_find_each_others_prompts_in_the_caches_of_three_workers(fleet):
    for _ in range(3):
        fleet.add_mocker()
    fleet.wait_for_workers(3)
    first, second = (replica.ready() for replica in [fleet.add_replica(), fleet.add_replica()])
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 40_000), k=200) for _ in range(16)]
    # At once, so that load spreads them over the workers.
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(cached_tokens, [first, second] * 8, prompts)) == {0}
    # Nothing tells when the workers' cache events have reached a router.
    time.sleep(2)
    # Twelve whole blocks each. A router that knew nothing would find a third of them.
    assert list(map(cached_tokens, [second, first] * 8, prompts)) == [192] * 16
    status, error = first.post(logprobs=True)
    assert (status, error["param"]) == (400, "logprobs")


def test_prefill_and_decode_workers_share_a_request(fleet):
    fleet.add_mocker("--disaggregation-mode", "prefill", DYN_SYSTEM_HOST="127.0.0.1", DYN_SYSTEM_PORT="9090")
    fleet.add_mocker("--disaggregation-mode", "decode")
    fleet.wait_for_workers(2)
    replica = fleet.add_replica()
    # No health check comes first, so that the first request meets a router that has only just started.
    wait_for(lambda: any(each.status == "LISTEN" for each in psutil.Process(replica.process.pid).net_connections()))

    def prefills():
        assert replica.chat(max_tokens=5).usage.completion_tokens > 0
        metrics = fetch("http://127.0.0.1:9090/metrics")[1]
        return int(re.search(r'^dynamo_component_requests_total\{.*endpoint="generate".*} (\d+)', metrics, re.M)[1])

    # The router finds the two kinds of worker one after the other.
    assert wait_for(prefills) + 1 == prefills()


def test_an_added_worker_gets_requests(fleet):
    workers = [fleet.add_scripted()]
    replica = fleet.add_replica().ready()
    workers.append(fleet.add_scripted())

    def have_served():
        assert [choice.message.content for choice in replica.chat(n=4).choices] == ["Hello there"] * 4
        return {event["pid"] for event in fleet.events("request")}

    wait_for(lambda: have_served() == {worker.pid for worker in workers})


def test_a_reply_is_whole_though_its_worker_is_killed_unless_it_is_constrained(fleet):
    workers = {worker.pid: worker for worker in [fleet.add_scripted() for _ in range(3)]}
    fleet.wait_for_workers(3)
    first, second = (replica.ready() for replica in [fleet.add_replica(), fleet.add_replica()])

    fleet.say(STORY, "hang", at=30)
    stream = first.chat(stream=True, stream_options={"include_usage": True})
    chunks = []
    while len(encode(text_of(chunks))) < 30:
        chunks.append(next(stream))
    workers[fleet.events("request")[0]["pid"]].kill()
    chunks += stream
    assert text_of(chunks) == STORY and chunks[-2].choices[0].finish_reason == "stop"
    usage = chunks[-1].usage
    assert (usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (len(encode(STORY)) + 1, 4)
    before, after = fleet.events("request")
    assert after["request"]["token_ids"] == before["request"]["token_ids"] + encode(STORY)[:30]

    # The other replica still has the dead worker on its list.
    fleet.say(STORY)
    assert [choice.message.content for choice in second.chat(n=6).choices] == [STORY] * 6

    # Another worker would start the grammar again from its beginning.
    fleet.say(STORY, "hang", at=30)
    stream = second.chat(stream=True, extra_body={"grammar": "root ::= .*"})
    workers[fleet.events("request")[0]["pid"]].kill()
    with pytest.raises(openai.APIError, match="unavailable"):
        text_of(stream)
    assert len(fleet.events("request")) == 1


def test_an_empty_fleet_is_a_503_until_a_worker_comes(fleet):
    replica = fleet.add_replica()
    assert wait_for(replica.health) == 503
    assert replica.post()[0] == 503
    worker = fleet.add_scripted()
    assert replica.ready().post()[0] == 200

    worker.kill()
    worker.wait()
    assert replica.post()[0] == 503
    wait_for(lambda: replica.health() == 503)
    assert replica.post(stream=True)[0] == 503

    # What the new workers say of themselves holds from now on.
    fleet.add_scripted(kind="sglang")
    wait_for(lambda: replica.post()[0] == 200)
    request = fleet.last_request()
    assert len(request["token_ids"]) + request["stop_conditions"]["max_tokens"] == 500


def test_a_frozen_worker_is_a_504(fleet):
    worker = fleet.add_scripted()
    replica = fleet.add_replica("--engine-timeout", 2).ready()
    # The limit is on silence, not on the whole reply.
    fleet.say("one two three four five six seven", delay=0.35)
    assert replica.post()[0] == 200
    stream = replica.chat(stream=True)
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(openai.APIError, match="no progress for 2 seconds"):
        text_of(stream)
    assert replica.post()[0] == 504
    worker.send_signal(signal.SIGCONT)
    fleet.say("Hello there")
    wait_for(lambda: replica.post()[0] == 200)


def test_only_the_chosen_models_workers_get_requests(fleet):
    chosen = fleet.add_scripted("chosen")
    fleet.add_scripted("other")
    fleet.add_scripted("elsewhere", "dyn://dynamo.elsewhere.generate")
    fleet.wait_for_workers(3)
    named, unnamed = fleet.add_replica(model="chosen"), fleet.add_replica(model=None)
    named.ready().chat(n=16)
    assert {(event["pid"], event["request"]["model"]) for event in fleet.events("request")} == {(chosen.pid, "chosen")}
    wait_for(unnamed.health)
    status, error = unnamed.post()
    assert status == 503 and "--engine-model" in error["message"]
    assert [name in error["message"] for name in ("chosen", "other", "elsewhere")] == [True, True, False]


def post_without_key(port, path, body):
    """The status, or None if the port does not speak HTTP."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=1)) as connection:
        try:
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            return connection.getresponse().status
        except (OSError, HTTPException):
            return None


def test_no_port_generates_without_the_key_and_sigterm_drains(fleet):
    fleet.add_scripted()
    replica = fleet.add_replica("--workers", 2, DYN_SYSTEM_PORT="9090", DYN_ENABLE_RL="1").ready()
    parent = psutil.Process(replica.process.pid)

    def other_ports():
        # A process opens its ports as it serves its first request.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: replica.post(), range(8)))
        sockets = [each for process in [parent, *parent.children(True)] for each in process.net_connections("inet")]
        found = {each.laddr for each in sockets if not each.raddr and each.laddr.port != replica.port}
        return found if len(found) >= 4 else None

    # In each process, one for Dynamo's HTTP API and one for the workers' replies.
    addresses = wait_for(other_ports)
    assert [address.ip for address in addresses] == ["127.0.0.1"] * 4
    fleet.say("one two three four five six seven", delay=0.2)
    # Until Dynamo has loaded the model, its API refuses requests for another reason.
    wait_for(lambda: 404 not in {post_without_key(address.port, "/v1/completions", b"{}") for address in addresses})
    text, chat = (
        b'{"model": "tiny", "prompt": "Hi"}',
        b'{"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}',
    )
    # A list is sent in chunks, with no length.
    for path, body in [("/v1/completions", text), ("/v1/completions", [text]), ("/v1/chat/completions", chat)]:
        assert post_without_key(replica.port, path, body) == 401
        assert {post_without_key(address.port, path, body) for address in addresses} == {413, None}
    assert fleet.events("request") == []

    stream = replica.chat(stream=True)
    replica.process.terminate()
    assert text_of(stream) == "one two three four five six seven"
    assert replica.process.wait(20) == 0


@pytest.mark.parametrize(
    ("url", "discovery", "mention"),
    [("http://127.0.0.1:1", "file", "dyn://namespace."), (ENDPOINT, "rumour", "DYN_DISCOVERY_BACKEND=rumour")],
)
def test_a_wrong_setting_is_one_clear_error(fleet, url, discovery, mention):
    command = [sys.executable, "-m", "unspool", "serve", fleet.model, "--engine", "dynamo", "--engine-url", url]
    variables = os.environ | fleet.variables | {"DYN_DISCOVERY_BACKEND": discovery}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0 and mention in result.stderr and "Traceback" not in result.stderr
