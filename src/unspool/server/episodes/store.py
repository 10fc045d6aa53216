"""Where episodes are kept.

No part of an episode is ever dropped to make room. Once the store is full it refuses new episodes, and those under
way go on into a reserve. Only an episode that has been idle for long is removed, and its name then says so.
"""

import os
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Protocol

import msgspec
from cachetools import LRUCache

from unspool.episodes.turns import StoredTurn
from unspool.server.episodes.settings import Settings
from unspool.server.errors import HttpError
from unspool.server.limits import Limits

# About what an episode takes, besides its turns and its settings.
EPISODE_OVERHEAD: Final = 1024
_MOST_EXPIRED_NAMES: Final = 2**16


class Snapshot(NamedTuple):
    """An episode as it was at one time. Its `id` tells it from a later one of the same name."""

    name: str
    id: str
    settings: Settings
    turns: list[StoredTurn]


class EpisodeStore(Protocol):
    """Each method raises one of this module's errors, or a `BackendError` if the store cannot be reached."""

    async def join(self, name: str) -> Snapshot:
        """The episode, for a request that is to add to it. The first makes it."""

    async def read(self, name: str) -> Snapshot:
        """The episode, for its trainer."""

    async def configure(self, name: str, settings: Settings) -> None:
        """Replace its settings, or make it with these."""

    async def append(self, episode: Snapshot, turns: list[StoredTurn]) -> None:
        """Add all of these turns, or none."""

    async def delete(self, name: str) -> None: ...


def unknown_error() -> HttpError:
    return HttpError("There is no such episode.", status=404, code="episode_not_found")


def gone_error() -> HttpError:
    message = "This episode has expired or was deleted. To use its name again, PUT or DELETE it."
    return HttpError(message, status=410, code="episode_gone")


def full_error() -> HttpError:
    message = "The store of episodes is full. Delete those that have been fetched, or raise --episodes-bytes."
    return HttpError(message, status=429, code="episodes_full")


def new_id() -> str:
    return os.urandom(8).hex()


@dataclass(slots=True)
class _Episode:
    id: str = field(default_factory=new_id)
    settings: Settings = field(default_factory=Settings)
    turns: list[StoredTurn] = field(default_factory=list)
    size: int = 0
    used_at: float = 0.0


class MemoryEpisodes:
    """An `EpisodeStore` in this process."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._episodes: OrderedDict[str, _Episode] = OrderedDict()  # the longest idle first
        self._expired: LRUCache[str, None] = LRUCache(_MOST_EXPIRED_NAMES)
        self._size = 0

    async def join(self, name: str) -> Snapshot:
        episode = self._find(name)
        if episode is None and name in self._expired:
            raise gone_error()
        episode = episode or self._create(name)
        self._check_reserve()
        return Snapshot(name, episode.id, episode.settings, episode.turns.copy())

    async def read(self, name: str) -> Snapshot:
        episode = self._find(name)
        if episode is None:
            raise gone_error() if name in self._expired else unknown_error()
        return Snapshot(name, episode.id, episode.settings, episode.turns.copy())

    async def configure(self, name: str, settings: Settings) -> None:
        is_new = self._find(name) is None
        episode = self._create(name) if is_new else self._episodes[name]
        self._check_reserve()
        before = 0 if episode.settings == Settings() else len(msgspec.json.encode(episode.settings))
        after = 0 if settings == Settings() else len(msgspec.json.encode(settings))
        self._grow(episode, after - before)
        episode.settings = settings

    async def append(self, episode: Snapshot, turns: list[StoredTurn]) -> None:
        stored = self._find(episode.name)
        if stored is None or stored.id != episode.id:
            raise gone_error()
        stored.turns += turns
        self._grow(stored, sum(turn.size for turn in turns))

    async def delete(self, name: str) -> None:
        if self._find(name):
            self._size -= self._episodes.pop(name).size
        elif name in self._expired:
            del self._expired[name]
        else:
            raise unknown_error()

    def _find(self, name: str) -> _Episode | None:
        """The episode, which counts as used. Those that have been idle for too long are removed first."""
        now = time.monotonic()
        while self._episodes:
            oldest, episode = next(iter(self._episodes.items()))
            if now - episode.used_at < self._limits.episode_seconds:
                break
            self._size -= self._episodes.pop(oldest).size
            self._expired[oldest] = None
        if found := self._episodes.get(name):
            found.used_at = now
            self._episodes.move_to_end(name)
        return found

    def _create(self, name: str) -> _Episode:
        if self._size >= self._limits.episodes_bytes:
            raise full_error()
        self._expired.pop(name, None)
        episode = self._episodes[name] = _Episode(used_at=time.monotonic())
        self._grow(episode, EPISODE_OVERHEAD)
        return episode

    def _check_reserve(self) -> None:
        if self._size >= self._limits.episodes_bytes + self._limits.episodes_reserve_bytes:
            raise full_error()

    def _grow(self, episode: _Episode, size: int) -> None:
        episode.size += size
        self._size += size
