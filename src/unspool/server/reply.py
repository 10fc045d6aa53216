"""One reply: its choices are generated side by side, and their frames go to the client.

Theory of operation
-------------------
The engine calls `receive` with each output, from the callback that read it. Its frames go straight to the connection
if they can, and no task wakes. If they cannot, they join a backlog, which the task in `run` sends. When the backlog
is large, or the choices have kept the event loop for long, the engine is paused until that task has caught up.

All of that is one state, changed only by `_on`, by the table `_NEXT`:

    DIRECT      The task sleeps, and nothing waits.
    BUFFERING   The task is sending, or about to. Frames join the backlog, to keep their order.
    PAUSED      The same, and the engine's flows are paused.
    ENDED       Every choice has ended. The last frames wait until the reply has been kept.
    FAILED      The backlog still goes out, and then the error.

Each choice is a request of its own to the engine, so `n` means the same on every engine. A choice can be restarted: its
flow is closed, and the engine is asked to go on from the prompt and the output so far.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import partial
from typing import Any, Final

from unspool.backend import BackendOutput
from unspool.chat.sampling import Sampling
from unspool.engines.interface import EngineClient, Flow, Receiver
from unspool.errors import BackendError, InputError
from unspool.message import Message
from unspool.model import Model, renderer_of
from unspool.plan import Plan, plan_rest
from unspool.protocols.choices import Choice, Choices
from unspool.server.episodes.capture import Capture
from unspool.server.exchange import Exchange
from unspool.server.pieces import response_pieces
from unspool.server.recorder import Recorder
from unspool.server.scheduler import Scheduler

# It gets the whole response before the client has the end, since the next request may refer to it.
# It says whether the response was stored.
Keep = Callable[[dict[str, Any]], Awaitable[bool]]


# These are keys of `_NEXT`, and a plain enum's members are slow to hash.
class State(IntEnum):
    DIRECT = auto()
    BUFFERING = auto()
    PAUSED = auto()
    ENDED = auto()
    FAILED = auto()


class Event(IntEnum):
    BUFFERED = auto()  # frames have joined the backlog
    OVERLOADED = auto()  # the backlog is full, or the time slice is used up
    DRAINED = auto()  # the task has sent the backlog
    LAST_CHOICE_ENDED = auto()
    ERROR = auto()


_ENDINGS: Final = {Event.LAST_CHOICE_ENDED: State.ENDED, Event.ERROR: State.FAILED}
# An event that a state does not list leaves it as it is.
_NEXT: Final[dict[State, dict[Event, State]]] = {
    State.DIRECT: {Event.BUFFERED: State.BUFFERING, Event.OVERLOADED: State.PAUSED, **_ENDINGS},
    State.BUFFERING: {Event.DRAINED: State.DIRECT, Event.OVERLOADED: State.PAUSED, **_ENDINGS},
    State.PAUSED: {Event.DRAINED: State.DIRECT, **_ENDINGS},
    State.ENDED: {},
    State.FAILED: {},
}
_DIRECT: Final = State.DIRECT  # every token tests for it, and an enum's members are slow to look up

_BACKLOG_BYTES: Final = 2**16
# Once a request's choices have taken this long together, they wait a turn, so that the other streams get theirs.
_SLICE_SECONDS: Final = 0.002
# How often in each of its timeouts an engine's silence is looked at.
_CHECKS_PER_TIMEOUT: Final = 4
# Odd and large, so that the choices of one seed are not those of the next.
_SEED_STRIDE: Final = 0x9E3779B97F4A7C15


@dataclass(frozen=True, slots=True, kw_only=True)
class Resources:
    """What all the replies of a server share. A stream that is silent for `keep_alive` seconds gets a sign of life."""

    model: Model
    engine: EngineClient
    scheduler: Scheduler
    recorder: Recorder | None
    keep_alive: float


@dataclass(slots=True)
class _Job:
    """A choice's work at the engine. `silence` is for how many seconds it has had just so many `tokens`."""

    choice: Choice
    plan: Plan
    sample: int  # its place among the choices of its prompt
    flow: Flow | None = None
    first_token_at: float | None = None
    tokens: int = 0
    silence: float = 0.0


class Reply:
    """`choices` has `n` for each of the `plans`. This is the engine's `Receiver` for them all."""

    def __init__(
        self,
        resources: Resources,
        exchange: Exchange,
        plans: list[Plan],
        choices: Choices,
        *,
        streams: bool,
        headers: dict[str, str],
        keep: Keep | None = None,
        capture: Capture | None = None,
    ) -> None:
        self._resources = resources
        self._exchange = exchange
        self._observation = exchange.observation
        self._choices = choices
        self._streams = streams
        self._headers = headers
        self._keep = keep
        self._capture = capture
        n = len(choices.choices) // len(plans)
        self._jobs = [_Job(choice, plans[choice.index // n], choice.index % n) for choice in choices.choices]
        self._prompt_tokens = sum([len(plan.prompt) for plan in plans])

        self._state = State.DIRECT
        self._backlog = bytearray()
        self._error: Exception | None = None
        self._wake: asyncio.Future[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._unheard = len(self._jobs)  # how many have had no output
        self._shares_time = len(self._jobs) > 1
        self._busy_seconds = 0.0
        self._has_written = False  # since the last tick
        self._quiet_seconds = 0.0

    @property
    def has_output(self) -> bool:
        """Whether the engine has written anything, and so has read the prompt."""
        return self._unheard < len(self._jobs)

    async def run(self) -> None:
        """Generate the reply and send it. A failure is raised once the frames before it are out."""
        try:
            self._begin()
            # An engine may be slow to connect. This task can wait for it only if no frame or error needs it meanwhile.
            if len(self._jobs) == 1 and self._exchange.is_linked:
                await self._start(self._jobs[0], starts_next=False)
            else:
                self._spawn(self._jobs[0], starts_next=True)
            await self._send_until_over()
        except BaseException:
            if self._capture:
                self._capture.store_undelivered()
            raise
        finally:
            self._close()
        if self._capture:
            await self._capture.store()
        if self._keep and not await self._keep(self._choices.response()):
            self._backlog = bytearray(self._choices.mark_not_stored(bytes(self._backlog)))
        if self._streams:
            await self._exchange.send_frames(bytes(self._backlog), last=True)
        else:
            await self._exchange.send_json(response_pieces(self._choices))

    def receive(self, output: BackendOutput) -> None:
        """Take the engine's next output for any choice."""
        if self._shares_time:
            self._take_in_time_slice(output)
        else:
            self._take(output)

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._on(Event.ERROR)

    def _on(self, event: Event) -> None:
        """Go to the next state, and do what entering it takes."""
        before = self._state
        self._state = state = _NEXT[before].get(event, before)
        if state is before:
            return
        if before is State.DIRECT and self._wake and not self._wake.done():
            self._wake.set_result(None)
        if state is State.PAUSED:
            for flow in self._flows():
                flow.pause()
        elif state is State.DIRECT and before is State.PAUSED:
            for flow in self._flows():
                if self._state is not State.PAUSED:  # one that resumes may fill the backlog at once
                    flow.resume()

    # The task's side.

    def _begin(self) -> None:
        self._observation.count_prompt(self._prompt_tokens)
        if self._streams:
            self._exchange.error_frame = self._choices.error
        if self._resources.recorder or self._capture:
            self._choices.keep_output()
        if limit := self._jobs[0].plan.thinking:
            self._deliver(self._choices.limit_thinking(limit, self._restart))
        self._start_timer()

    async def _send_until_over(self) -> None:
        while self._state is not State.ENDED:
            if self._backlog:
                frames, self._backlog = bytes(self._backlog), bytearray()
                await self._exchange.send_frames(frames)
            elif self._error:
                raise self._error
            elif self._state is State.DIRECT:
                self._wake = asyncio.get_running_loop().create_future()
                await self._wake
            else:
                if self._state is State.PAUSED:
                    await asyncio.sleep(0)  # the other streams have a turn
                if not self._backlog:
                    self._on(Event.DRAINED)

    def _close(self) -> None:
        """Cancel whatever is still under way."""
        self._on(Event.ERROR)
        self._choices.on_restart = None  # with no cycle, the request's memory is free at once for the next
        if self._choices.expanded_tokens > self._prompt_tokens:
            self._observation.count_prompt(self._choices.expanded_tokens - self._prompt_tokens)
        if self._timer:
            self._timer.cancel()
        for task in self._tasks:
            task.cancel()
        for job in self._jobs:
            _close_flow(job)
            if not job.choice.generation.finished:
                self._report(job, None)

    def _spawn(self, job: _Job, *, starts_next: bool) -> None:
        self._tasks.append(asyncio.create_task(self._start(job, starts_next=starts_next)))

    async def _start(self, job: _Job, *, starts_next: bool) -> None:
        """Send a choice's request. The next goes in the loop's next turn, since a long prompt takes milliseconds."""
        index = job.choice.index
        if starts_next and index + 1 < len(self._jobs):
            self._spawn(self._jobs[index + 1], starts_next=True)
        try:
            plan = job.plan
            if job.choice.is_restarted:
                plan = await self._resources.scheduler.on_thread(partial(_rest_of, job, self._resources.model))
            sampling = _for_sample(plan.sampling, job.sample, self._headers)
            receiver: Receiver = self
            if plan.fills_cache:
                sampling, receiver = replace(sampling, max_tokens=1), _PromptOnly(self)
            elif sampling.max_tokens == 0:
                self.receive(BackendOutput(index, finish_reason="length"))
                return
            elif self._capture:
                receiver = self._capture.receiver(index, self, partial(self._resume, job))
            job.flow = await self._resources.engine.start(plan.prompt, sampling, index, receiver)
        except Exception as error:
            self.fail(error)
            return
        if self._state is State.PAUSED:
            job.flow.pause()

    # The engine's side.

    def _take(self, output: BackendOutput) -> None:
        if self._error:
            return
        try:
            frames = self._choices.take(output, self._end_choice)
        except InputError as error:
            self.fail(BackendError(f"The engine's output cannot be used: {error}"))
            return
        except Exception as error:
            self.fail(error)
            return
        if self._unheard and (job := self._jobs[output.index]).first_token_at is None:
            self._unheard -= 1
            job.first_token_at = self._observation.first_token()
        self._deliver(frames)

    def _take_in_time_slice(self, output: BackendOutput) -> None:
        began = time.monotonic()
        self._take(output)
        self._busy_seconds += time.monotonic() - began
        if self._busy_seconds > _SLICE_SECONDS:
            self._busy_seconds = 0.0
            self._on(Event.OVERLOADED)

    def _deliver(self, frames: bytes) -> None:
        """Write frames to the connection, or else leave them to the task."""
        if not self._streams or not frames:
            return
        self._has_written = True
        if self._state is _DIRECT and self._exchange.write_directly(frames):
            return
        self._backlog += frames
        self._on(Event.OVERLOADED if len(self._backlog) > _BACKLOG_BYTES else Event.BUFFERED)

    def _end_choice(self, index: int, message: Message) -> None:
        """Close the choice's flow and count its tokens. The engine does not know of stop strings, and would go on."""
        job = self._jobs[index]
        _close_flow(job)
        self._report(job, message)
        if breach := job.choice.generation.breach():
            self.fail(BackendError(f"The model's output does not meet the request's demand: {breach}."))
        elif not self._choices.left:
            self._on(Event.LAST_CHOICE_ENDED)

    def _report(self, job: _Job, message: Message | None) -> None:
        """Tell the operator of a choice that is over. One that was cut off has no message."""
        choice = job.choice
        if job.sample == 0 and choice.writer.cached_tokens is not None:  # a prompt counts once, whatever n is
            self._observation.count_cached(choice.writer.cached_tokens)
        self._observation.end_choice(choice.index, message, int(choice.generation.tokens), job.first_token_at)
        if recorder := self._resources.recorder:
            recorder.write(self._observation, job.plan, choice, message)

    def _restart(self, index: int) -> None:
        """Stop a choice, and have the engine go on from its ids so far."""
        job = self._jobs[index]
        _close_flow(job)
        self._spawn(job, starts_next=False)

    def _resume(self, job: _Job, seconds: float) -> None:
        """Restart a choice that the engine has aborted, after a wait. Its last ids may have ended or restarted it."""
        if job.flow is None or self._error:
            return
        _close_flow(job)
        job.choice.is_restarted, job.choice.prefilled = True, None

        async def start_later() -> None:
            await asyncio.sleep(seconds)
            await self._start(job, starts_next=False)

        self._tasks = [task for task in self._tasks if not task.done()]
        self._tasks.append(asyncio.create_task(start_later()))

    def _flows(self) -> list[Flow]:
        return [job.flow for job in self._jobs if job.flow]

    # The clock's side. It costs a token nothing: each tick looks at how far the choices have come.

    def _start_timer(self) -> None:
        seconds = self._resources.keep_alive
        if timeout := self._resources.engine.timeout:
            seconds = min(seconds, timeout / _CHECKS_PER_TIMEOUT)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick, seconds)

    def _tick(self, seconds: float) -> None:
        if self._state is State.DIRECT or self._state is State.BUFFERING:
            self._check_silence(seconds)
        self._quiet_seconds = 0.0 if self._has_written else self._quiet_seconds + seconds
        if self._streams and self._state is State.DIRECT and self._quiet_seconds >= self._resources.keep_alive:
            self._quiet_seconds = 0.0
            self._deliver(self._choices.keep_alive())
        self._has_written = False
        self._start_timer()

    def _check_silence(self, seconds: float) -> None:
        timeout = self._resources.engine.timeout
        for job in self._jobs:
            generation = job.choice.generation
            if generation.finished or generation.tokens != job.tokens:
                job.tokens, job.silence = generation.tokens, 0.0
                continue
            job.silence += seconds
            if timeout and job.silence >= timeout:
                self.fail(BackendError(f"The engine made no progress for {timeout:g} seconds.", 504))


class _PromptOnly:
    """Receives for a request of no tokens, which fills the engine's cache. Engines want one token, which is dropped."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._cached_tokens: int | None = None
        self._prompt_tokens: int | None = None

    def receive(self, output: BackendOutput) -> None:
        if output.cached_tokens is not None:
            self._cached_tokens = output.cached_tokens
        if output.prompt_tokens is not None:
            self._prompt_tokens = output.prompt_tokens
        if output.finish_reason is not None:
            reason = "length" if output.finish_reason == "stop" else output.finish_reason
            last = BackendOutput(
                output.index, finish_reason=reason, cached_tokens=self._cached_tokens, prompt_tokens=self._prompt_tokens
            )
            self._receiver.receive(last)

    def fail(self, error: Exception) -> None:
        self._receiver.fail(error)


def _close_flow(job: _Job) -> None:
    if flow := job.flow:
        job.flow = None
        flow.close()


def _rest_of(job: _Job, model: Model) -> Plan:
    """The plan for what a restarted choice has still to write."""
    renderer, output = renderer_of(model), job.choice.output
    assert output is not None
    ids = output.to_list(lambda text: renderer.ids(renderer.guard(text)))
    return plan_rest(model, job.plan, ids, job.choice.generation.tokens)


def _for_sample(sampling: Sampling, sample: int, headers: dict[str, str]) -> Sampling:
    """The sampling for one of a prompt's choices, each of which needs a seed of its own."""
    if sample and sampling.seed is not None:
        sampling = replace(sampling, seed=(sampling.seed + sample * _SEED_STRIDE) % 2**63)
    if headers:
        sampling = replace(sampling, headers=headers)
    return sampling
