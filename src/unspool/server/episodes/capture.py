"""A reply's ids, logprobs and weight versions, on their way to the store."""

import asyncio
from array import array
from collections.abc import Callable
from typing import Final

from unspool.backend import BackendOutput
from unspool.chat.sampling import Sampling
from unspool.decoding.ids import as_ids
from unspool.engines.interface import Receiver
from unspool.episodes.prompts import NextPrompt
from unspool.episodes.turns import Provenance, StoredTurn
from unspool.errors import BackendError, InputError, UnspoolError
from unspool.logprobs import as_logprobs
from unspool.plan import Plan
from unspool.protocols.choices import Choice
from unspool.server.episodes.planner import EpisodePlanner
from unspool.server.episodes.store import EpisodeStore
from unspool.server.errors import reason_for
from unspool.server.log import logger

# An engine that aborts is about to load new weights. It is asked again this soon, and then ever more slowly.
_FIRST_WAIT_SECONDS: Final = 0.05
_LONGEST_WAIT_SECONDS: Final = 2.0

# The loop keeps only weak references to its tasks.
_appending: Final[set[asyncio.Task[None]]] = set()


class Capture:
    """Sees all that the engine gives for one reply, and stores a turn for each of its choices."""

    def __init__(self, store: EpisodeStore, planner: EpisodePlanner, plans: list[Plan], choices: list[Choice]) -> None:
        self._store = store
        self._episode = planner.episode
        n = len(choices) // len(plans)
        self._choices = [
            _ChoiceCapture(choice, plans[choice.index // n], planner.prompts[choice.index // n]) for choice in choices
        ]

    def receiver(self, index: int, reply: Receiver, resume: Callable[[float], None]) -> Receiver:
        """What passes a choice's outputs on to the `reply`. After an abort it has that `resume`, in so many seconds."""
        return _Tap(self._choices[index], reply, resume)

    async def store(self) -> None:
        """Store the turns of a reply that has ended. Its client may not have the end until this has returned."""
        task = self._append([choice.turn(delivered=True) for choice in self._choices])
        await asyncio.shield(task)

    def store_undelivered(self) -> None:
        """Store what a reply had when it failed, or its client left."""
        if turns := [each.turn(delivered=False) for each in self._choices if each.choice.generation.tokens]:
            self._append(turns)

    def _append(self, turns: list[StoredTurn]) -> asyncio.Task[None]:
        task = asyncio.create_task(self._store.append(self._episode, turns))
        _appending.add(task)
        task.add_done_callback(_appended)
        return task


class _ChoiceCapture:
    """A choice's logprobs and weight versions, by position in its output."""

    def __init__(self, choice: Choice, plan: Plan, prompt: NextPrompt) -> None:
        self.choice = choice
        self.wait_seconds = _FIRST_WAIT_SECONDS
        self._sampling = plan.sampling
        self._prompt = prompt
        self._logprobs = array("d")
        self._versions: list[tuple[int, str]] = []

    @property
    def can_resume(self) -> bool:
        """Whether the engine can go on from the ids so far. It would start a grammar that is not ours all over."""
        has_foreign_grammar = self._sampling.grammar is not None or self._sampling.json_schema is not None
        return not (has_foreign_grammar and self.choice.generation.tokens)

    def note(self, output: BackendOutput) -> None:
        """Take the logprobs and the version of an output that the choice is about to read."""
        if output.text:
            raise InputError("it has text in place of ids, which an episode needs")
        count = len(as_ids(output.token_ids))
        if not count:
            return
        if output.logprobs is None:
            raise InputError("it has no logprobs, which an episode needs")
        position = self.choice.generation.tokens
        if position != len(self._logprobs):
            self._fit(position)
        for each in as_logprobs(output.logprobs, count):
            self._logprobs.append(each.logprob)
        version = output.weight_version
        if version is not None and not (self._versions and self._versions[-1][1] == str(version)):
            self._versions.append((position, str(version)))
        self.wait_seconds = _FIRST_WAIT_SECONDS

    def turn(self, delivered: bool) -> StoredTurn:
        output, sampling = self.choice.output, self._sampling
        assert output is not None
        ids = output.to_list(lambda text: [])
        self._fit(len(ids))
        for start, end in output.inserted:
            self._logprobs[start:end] = array("d", [0.0]) * (end - start)
        provenance = Provenance(
            sampling=_as_recorded(sampling),
            constrained=any(each is not None for each in (sampling.constraint, sampling.grammar, sampling.json_schema)),
            inserted=output.inserted,
            weight_versions=[(start, version) for start, version in self._versions if start < len(ids)],
        )
        return self._prompt.turn(ids, self._logprobs, self.choice.generation.message(), provenance, delivered)

    def _fit(self, size: int) -> None:
        """Drop the logprobs of ids that came too late to be read, or make room for ids that were inserted."""
        del self._logprobs[size:]
        self._logprobs.extend([0.0] * (size - len(self._logprobs)))


class _Tap:
    """The `Receiver` of one of a choice's requests to the engine."""

    def __init__(self, capture: _ChoiceCapture, reply: Receiver, resume: Callable[[float], None]) -> None:
        self._capture = capture
        self._reply = reply
        self._resume = resume

    def receive(self, output: BackendOutput) -> None:
        capture = self._capture
        if isinstance(output, BackendOutput) and not capture.choice.generation.finished:
            try:
                capture.note(output)
            except InputError as error:
                self.fail(BackendError(f"The engine's output cannot be used: {error}"))
                return
            if output.finish_reason == "abort":
                self._take_abort(output)
                return
        self._reply.receive(output)

    def fail(self, error: Exception) -> None:
        self._reply.fail(error)

    def _take_abort(self, output: BackendOutput) -> None:
        capture = self._capture
        self._reply.receive(
            BackendOutput(output.index, output.token_ids, output.logprobs, cached_tokens=output.cached_tokens)
        )
        if capture.can_resume:
            self._resume(capture.wait_seconds)
            capture.wait_seconds = min(2 * capture.wait_seconds, _LONGEST_WAIT_SECONDS)
        else:
            self._reply.receive(BackendOutput(output.index, finish_reason="abort"))


_NEUTRAL: Final = Sampling()
_RECORDED: Final = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("seed", "min_tokens", "max_tokens"),
)


def _as_recorded(sampling: Sampling) -> dict[str, object]:
    """The fields in which a sampling differs from the model's own distribution."""
    fields = {name: value for name in _RECORDED if (value := getattr(sampling, name)) != getattr(_NEUTRAL, name)}
    if sampling.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    return fields


def _appended(task: asyncio.Task[None]) -> None:
    _appending.discard(task)
    if not task.cancelled() and isinstance(error := task.exception(), UnspoolError):
        logger.warning("A turn of an episode was not stored. %s", reason_for(error))
