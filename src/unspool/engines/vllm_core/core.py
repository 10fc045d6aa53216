"""The link to one engine core. Each has sockets of its own, so that a lost connection tells which core is gone."""

import asyncio
from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Final, final

import msgspec
import zmq

from unspool.engines.errors import logger
from unspool.engines.interface import Receiver
from unspool.engines.vllm_core import outputs, requests
from unspool.engines.vllm_core.flow import CoreFlow
from unspool.engines.vllm_core.sockets import PeerWatch, Reader, Socket, bound, each_message, receive
from unspool.errors import BackendError
from unspool.outbox import current_outbox

# What one turn of the loop may read, in outputs, and hand on, in tokens. Either takes a few milliseconds.
_READ_LIMIT: Final = 2048
_HAND_ON_LIMIT: Final = 256
# ZeroMQ's own threads exchange heartbeats, so only a lost host or a frozen process misses them, and not a busy one.
# The linger lets the last aborts out.
_INPUT_OPTIONS = {"sndhwm": 0, "heartbeat_ivl": 2000, "heartbeat_timeout": 10_000, "linger": 1000}
_MORE, _LAST = int(zmq.NOBLOCK | zmq.SNDMORE), int(zmq.NOBLOCK)
_GONE = "The engine's core is gone."


@final
class Core:
    """One data-parallel rank: its sockets, its state, and the generations that it works on."""

    def __init__(self, context: zmq.Context[Socket], host: str, rank: int) -> None:
        self.context_length = 0
        # Why it takes no requests.
        self.fault: str | None = "The engine's core is starting."
        # Those that it still works on.
        self.flows: dict[str, CoreFlow] = {}
        self._rank = rank
        self._decode_step = outputs.DECODERS[max(outputs.DECODERS)].decode  # until it tells its version
        self._loop = asyncio.get_running_loop()
        self._outbox = current_outbox()
        self._due: deque[CoreFlow] = deque()
        self._unsent_aborts: list[str] = []
        with ExitStack() as stack:
            self._input: Socket = stack.enter_context(bound(context, zmq.DEALER, host, **_INPUT_OPTIONS))
            self._output: Socket = stack.enter_context(bound(context, zmq.PULL, host))
            stack.callback(each_message(self._input, self._on_ready).close)
            self._reader = Reader(self._output, self._work)
            stack.callback(self._reader.close)
            stack.callback(PeerWatch(self._input, self._on_input_change).close)
            stack.callback(PeerWatch(self._output, self._on_output_change).close)
            self._sockets = stack.pop_all()

    @property
    def addresses(self) -> dict[str, list[str]]:
        """Where the core is told to connect."""
        return {
            "inputs": [self._input.get_string(zmq.LAST_ENDPOINT)],
            "outputs": [self._output.get_string(zmq.LAST_ENDPOINT)],
        }

    def start(self, name: str, request: requests.Message, index: int, logprobs: int | None, to: Receiver) -> CoreFlow:
        flow = self.flows[name] = CoreFlow(self, name, index, logprobs, to)
        self._outbox.add(partial(self._send_request, name, request))
        return flow

    def schedule(self, flow: CoreFlow) -> None:
        if not flow.is_due:
            flow.is_due = True
            if self._output.closed:  # a paused flow may outlive its core
                self._loop.call_soon(flow.hand_on)
            else:
                self._due.append(flow)
                self._reader.wake()

    def abort(self, name: str) -> None:
        """Tell the core to drop a generation, now or once it is back."""
        if self.flows.pop(name, None) is None:
            return
        if self.fault == _GONE or not self._send(requests.abort([name])):
            self._unsent_aborts.append(name)

    def close(self) -> None:
        self._fail_all("The connection to the engine was closed.")
        self._sockets.close()
        while self._due:
            self._loop.call_soon(self._due.popleft().hand_on)

    def _send_request(self, name: str, request: requests.Message) -> None:
        flow = self.flows.get(name)
        if flow is not None and not self._send(request):
            del self.flows[name]  # there is nothing to abort
            flow.fail(BackendError(_GONE, 503))

    def _send(self, message: requests.Message) -> bool:
        try:
            self._input.send(message[0], _MORE)
            self._input.send(message[1], _LAST)
        except zmq.Again:
            return False
        return True

    def _work(self) -> bool:
        """Read and hand on as much as one turn of the loop may. Return whether more is left."""
        due = self._due
        # Steps that have piled up are read together, so that a client gets their tokens in one write.
        has_more = bool(due) or self._read()
        budget = _HAND_ON_LIMIT
        while due and budget > 0:
            budget -= due.popleft().hand_on() or 1
        return has_more or bool(due)

    def _read(self) -> bool:
        """Give the flows their outputs from the steps that have arrived. Return whether any are left unread."""
        flows, due, budget = self.flows, self._due, _READ_LIMIT
        while budget > 0:
            if (frames := receive(self._output)) is None:
                return False
            try:
                step = self._decode_step(frames[0])
            except msgspec.DecodeError as error:
                if frames[0] == outputs.DEAD:
                    self._refuse("The engine's core has failed. Its log has the cause.")
                else:
                    self._fail_all(f"The engine's answer cannot be read ({error}).", 502)
                return True
            budget -= len(step.outputs) + 8
            for position, output in enumerate(step.outputs):
                if (flow := flows.get(output.request_id)) is None:
                    continue
                if output.finish_reason is not None:
                    del flows[output.request_id]
                flow.take(output, step, position, frames)
                if not (flow.is_due or flow.is_paused):
                    flow.is_due = True
                    due.append(flow)
            if (answer := step.utility_output) and answer.result and "generate" not in answer.result[1]:
                self._refuse("The engine's model does not generate text. For embeddings, use --engine vllm.")
        return True

    def _on_ready(self, frames: list[bytes]) -> None:
        """Take the core on, or refuse it, by the settings that it sends once its model is loaded."""
        try:
            ready = msgspec.msgpack.decode(frames[0], type=outputs.Ready)
        except msgspec.DecodeError:
            ready = outputs.Ready(1)
        remedy = "Run vLLM with its own frontend, behind --engine vllm."
        # After a plus comes the kind of build, such as cpu.
        decoder = outputs.DECODERS.get(ready.vllm_version.partition("+")[0])
        if decoder is None:
            tested = " and ".join(outputs.DECODERS)
            self._refuse(f"The engine's vLLM version is {ready.vllm_version}, and only {tested} are tested. {remedy}")
        elif ready.data_parallel_size > 1:  # a dense model's ranks are independent, and each says 1
            self._refuse(f"The data-parallel ranks of a mixture of experts need vLLM's coordinator. {remedy}")
        else:
            logger.info("vLLM's core of rank %d is ready, with a context of %d.", self._rank, ready.max_model_len)
            self._decode_step = decoder.decode
            self.context_length = ready.max_model_len
            self.fault = None if self._send(requests.ASK_FOR_TASKS) else _GONE

    def _on_input_change(self, is_connected: bool) -> None:
        """Note that the core is gone or back. Nothing else shows a killed one, or one that reads no requests."""
        if not is_connected and self.fault is None:
            logger.error("vLLM's core of rank %d is gone.", self._rank)
            self.fault = _GONE
            self._on_output_change(False)
        elif is_connected and self.fault == _GONE:
            # It has kept running, or it would not know this port.
            logger.info("vLLM's core of rank %d is back.", self._rank)
            self.fault = None
            if self._send(requests.abort(self._unsent_aborts)):
                self._unsent_aborts = []

    def _on_output_change(self, is_connected: bool) -> None:
        """End every generation after what has arrived, since tokens may be lost with a connection."""
        if not is_connected:
            self._read()
            self._reader.wake()
            self._fail_all(_GONE)

    def _refuse(self, reason: str) -> None:
        logger.error("vLLM's core of rank %d cannot be used. %s", self._rank, reason)
        self._fail_all(reason)
        self.fault = reason

    def _fail_all(self, reason: str, status: int = 503) -> None:
        for flow in list(self.flows.values()):
            flow.fail(BackendError(reason, status))
