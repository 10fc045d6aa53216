"""`vllm-core` against a core of our own, for what the real one in `vllm_sglang/` does not do on demand."""

import asyncio
import socket
import subprocess
import sys
import tracemalloc
from array import array
from contextlib import aclosing, asynccontextmanager

import psutil
import pytest
from msgspec import msgpack

from tests.engines.receiving import Inbox
from tests.support.needs import need
from tests.support.serving import free_port
from unspool.errors import BackendError, InputError

zmq = need("zmq")
engines = need("unspool.engines")


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


class Core:
    """Both ends: the adapter, and the sockets of its core."""

    def __init__(self, adapter, context):
        self.adapter, self._context, self.sockets = adapter, context, []

    def connect(self, kind, address):
        self.sockets.append(link := self._context.socket(kind))
        link.identity, link.linger, link.hwm = b"\0\0", 0, 0
        link.connect(address)
        return link

    async def join(self, url, settings):
        handshake = self.connect(zmq.DEALER, url)
        handshake.send(b"\xc1 is not msgpack")
        handshake.send(msgpack.encode({"status": "HELLO"}))
        await until(lambda: handshake.poll(0))
        self.addresses = msgpack.decode(handshake.recv())["addresses"]
        self.output = self.connect(zmq.PUSH, self.addresses["outputs"][0])
        self.input = self.connect(zmq.DEALER, self.addresses["inputs"][0])
        self.input.send(msgpack.encode({"max_model_len": 100_000, "vllm_version": "0.35.0+cpu"} | settings))
        await self.health_until(lambda fault: "starting" not in fault)

    async def health_until(self, is_expected):
        async with asyncio.timeout(20):
            while True:
                try:
                    fault = await self.adapter.check_health() or ""
                except BackendError as error:
                    fault = str(error)
                if is_expected(fault):
                    return
                await asyncio.sleep(0.002)

    async def next(self, kind):
        while True:
            await until(lambda: self.input.poll(0))
            if (frames := self.input.recv_multipart())[0] == kind:
                return msgpack.decode(frames[1])

    async def start(self, **sampling):
        """The request's id, its flow and what it has received."""
        flow = await self.adapter.start([5], engines.Sampling(**sampling), 0, inbox := Inbox())
        return (await self.next(b"\0"))[0], flow, inbox

    def send(self, *outputs, frames=(), version=None, logprobs=None):
        step = [0, outputs, None, 0, None, None, None, None, version, logprobs]
        self.output.send_multipart([msgpack.encode(step), *frames])

    async def settle(self):
        """Returns once the adapter has read all that was sent."""
        name, _, inbox = await self.start()
        self.send(last(name))
        await until(inbox.has_ended)


def last(name, *ids, reason=0, logprobs=None):
    return [name, ids, logprobs, None, None, reason]


@asynccontextmanager
async def linked(**settings):
    url = f"tcp://127.0.0.1:{free_port()}"
    async with aclosing(engines.open_engine("vllm-core", url)) as adapter:
        await adapter.open()
        core = Core(adapter, context := zmq.Context())
        try:
            await core.join(url, settings)
            yield core
        finally:
            context.destroy()


def on_a_core(**options):
    def decorate(test):
        async def run():
            async with linked(**options) as core:
                await test(core)

        return lambda: asyncio.run(run())

    return decorate


@pytest.fixture
def taken():
    """A port that is ours, so that nothing can listen there even if a check lets it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize(
    "url",
    [
        *("http://127.0.0.1:{}", "127.0.0.1:{}", "tcp://127.0.0.1:{}/v1", "tcp://me@127.0.0.1:{}", "tcp://[::1:{}"),
        *("tcp://127.0.0.1", "tcp://127.0.0.1:0", "tcp://127.0.0.1:99999", "tcp://:{}"),
        *("tcp://0.0.0.0:{}", "tcp://*:{}"),
    ],
)
def test_a_bad_url(url, taken):
    with pytest.raises(InputError, match="URL must"):
        engines.open_engine("vllm-core", url.format(taken))


@pytest.mark.parametrize("option", [{"api_key": "k"}, {"model": "sql"}, {"dialect": "lark"}])
def test_an_option_that_a_core_lacks(option, taken):
    with pytest.raises(InputError, match=r"Leave out|not lark"):
        engines.open_engine("vllm-core", f"tcp://127.0.0.1:{taken}", **option)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_port_in_use(host, taken):
    with pytest.raises(InputError, match="already in use"):
        engines.open_engine("vllm-core", f"tcp://{host}:{taken}")


def test_several_workers_are_refused(tmp_path, taken):
    command = [sys.executable, "-m", "unspool", "serve", tmp_path, "--workers", "2", "--engine", "vllm-core"]
    result = subprocess.run([*command, "--engine-url", f"tcp://127.0.0.1:{taken}"], capture_output=True, text=True)
    assert result.returncode == 1 and "needs --workers 1" in result.stderr


def test_it_listens_only_on_the_host_given_and_only_until_it_is_closed():
    def listeners():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    async def run():
        async with linked():
            assert [address.ip for address in listeners() - before] == ["127.0.0.1"] * 3

    before = listeners()
    asyncio.run(run())
    assert listeners() <= before


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"vllm_version": "0.35.1"}, "version is 0.35.1"),
        ({"vllm_version": "0.35.0rc1"}, "version is 0.35.0rc1"),
        ({"max_model_len": None}, "version is unknown"),
        ({"data_parallel_size": 2}, "mixture of experts"),
    ],
)
def test_a_refused_core_is_sent_nothing(settings, reason):
    async def run():
        async with linked(**settings) as core:
            with pytest.raises(BackendError, match=reason) as refusal:
                await core.start()
            assert refusal.value.status == 503 and not core.input.poll(20)

    asyncio.run(run())


@on_a_core()
async def test_a_paused_flow_keeps_its_tokens_packed(core):
    name, flow, inbox = await core.start()
    flow.pause()
    ids = list(range(1000, 21_000))
    tracemalloc.start()
    try:
        for start in range(0, len(ids), 100):
            core.send([name, ids[start : start + 100]])
        await core.settle()
        assert tracemalloc.get_traced_memory()[0] < 8 * len(ids)
    finally:
        tracemalloc.stop()
    assert (inbox.outputs, inbox.error) == ([], None)
    flow.resume()
    core.send(last(name, 7))
    await until(inbox.has_ended)
    assert inbox.ids == [*ids, 7] and max(len(output.token_ids) for output in inbox.outputs) <= 256
    assert [output.finish_reason for output in inbox.outputs if output.finish_reason] == ["stop"]


@on_a_core()
async def test_a_large_step_takes_several_turns_of_the_loop(core):
    inboxes = [Inbox() for _ in range(1000)]
    for inbox in inboxes:
        await core.adapter.start([5], engines.Sampling(), 0, inbox)
    core.send(*[last((await core.next(b"\0"))[0], token) for token in range(len(inboxes))])
    counts = set()
    async with asyncio.timeout(20):
        while len(inboxes) not in counts:
            await asyncio.sleep(0)
            counts.add(sum(len(inbox.outputs) for inbox in inboxes))
    assert len(counts - {0}) >= 3
    assert [inbox.ids for inbox in inboxes] == [[token] for token in range(len(inboxes))]


@on_a_core()
async def test_logprobs_in_frames_of_their_own(core):
    name, _, inbox = await core.start(logprobs=1)
    frames = [array("q", [7, 1, 2, 8, 3, 4]), array("f", [-3, -1, -2, -6, -4, -5])]
    core.send(last(name, 7, 8, logprobs=[["<i8", [2, 3], 1], ["<f4", [2, 3], 2], None]), frames=frames)
    await until(inbox.has_ended)
    assert inbox.outputs[0].logprobs == [(-3, [(1, -1)]), (-6, [(3, -4)])]


@on_a_core(vllm_version="0.36.0")
async def test_a_newer_cores_logprobs_are_the_whole_steps(core):
    (first, _, one), (second, _, plain), (third, _, two) = [await core.start(logprobs=n) for n in (0, None, 1)]
    frames = [array("i", [7, 1, 8, 2, 9, 3]), array("f", [-2, -1, -4, -3, -6, -5])]
    logprobs = [["<i4", [3, 2], 1], ["<f4", [3, 2], 2], None, [0, 1, 1]]
    outputs = [[name, ids, None, None, 0] for name, ids in [(first, [7]), (second, [5]), (third, [8, 9])]]
    core.send(*outputs, frames=frames, logprobs=logprobs)
    assert [(await inbox.result())[0].logprobs for inbox in (one, plain, two)] == [
        [(-2, [])],
        None,
        [(-4, [(2, -3)]), (-6, [(3, -5)])],
    ]


@on_a_core()
async def test_tokens_that_waited_keep_the_version_of_their_weights(core):
    name, flow, inbox = await core.start()
    flow.pause()
    for ids, version in ([7] * 300, "1"), ([8], "2"), ([9], "2"):
        core.send([name, ids], version=version)
    core.send(last(name, 10), version="3")
    await core.settle()
    flow.resume()
    outputs = [(len(each.token_ids), each.weight_version, each.finish_reason) for each in await inbox.result()]
    assert outputs == [(256, "1", None), (44, "1", None), (2, "2", None), (1, "3", "stop")]


@on_a_core()
async def test_a_damaged_output_fails_its_flow_which_is_aborted(core):
    def matrix(dtype="<i4", shape=(1, 1), size=4):
        return [dtype, shape, msgpack.Ext(3, bytes(size))]

    damaged = [matrix("<f2"), matrix(size=3), matrix(size=8), matrix(shape=(1, 0)), ["<i4", (1, 1), 9], "text"]
    for logprobs in [None, *([ids, matrix("<f4")] for ids in damaged)]:
        name, _, inbox = await core.start(logprobs=0)
        core.send([name, [7], logprobs])
        assert await core.next(b"\1") == [name]
        await until(inbox.has_ended)
        assert (inbox.error.status, inbox.outputs) == (502, [])


@on_a_core()
async def test_each_way_to_end(core):
    for reason, expected in enumerate(["stop", "length", "abort", 502, "length", 502]):
        name, _, inbox = await core.start()
        core.send(last(name, 7, reason=reason))
        await until(inbox.has_ended)
        assert (inbox.ids, inbox.error.status if inbox.error else inbox.outputs[-1].finish_reason) == ([7], expected)


@on_a_core()
async def test_a_closed_flow_hears_no_more(core):
    name, flow, inbox = await core.start()
    core.send([name, [7]])
    flow.close()
    flow.close()
    flow.resume()
    assert await core.next(b"\1") == [name]
    await core.settle()
    assert (inbox.outputs, inbox.error) == ([], None)


@on_a_core()
async def test_a_core_that_reconnects_is_told_what_was_given_up(core):
    name, _, inbox = await core.start()
    core.input.close()
    await until(inbox.has_ended)
    assert inbox.error.status == 503
    await core.health_until(lambda fault: "gone" in fault)
    core.input = core.connect(zmq.DEALER, core.addresses["inputs"][0])
    assert await core.next(b"\1") == [name]
    await core.settle()


@on_a_core()
async def test_a_stray_connection_does_no_harm(core):
    name, _, inbox = await core.start()
    for (address,) in core.addresses.values():
        for data in b"", b"GET / HTTP/1.1\r\n" * 50:
            with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as probe:
                probe.sendall(data)
                await core.settle()
                await core.settle()
    await core.settle()
    core.send(last(name, 7))
    await until(inbox.has_ended)
    assert (inbox.ids, inbox.error) == ([7], None)


@on_a_core()
async def test_no_flow_goes_on_past_a_gap_in_the_outputs(core):
    name, _, inbox = await core.start()
    core.output.close()
    assert await core.next(b"\1") == [name]
    await until(inbox.has_ended)
    assert inbox.error.status == 503


@on_a_core()
async def test_a_paused_flow_outlives_its_core(core):
    name, flow, inbox = await core.start()
    flow.pause()
    core.send([name, [7]])
    await core.settle()
    await core.adapter.aclose()
    flow.resume()
    await until(inbox.has_ended)
    assert (inbox.ids, inbox.error.status) == ([7], 503)
