"""What a store of responses must do, and the one in memory."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from unspool.errors import BackendError
from unspool.server.limits import Limits

T = TypeVar("T")
Entry = dict[str, bytes]

# About what Python needs for an entry, besides its bytes.
_OVERHEAD = 1024


class Store(Protocol):
    """Entries by key. Each has several fields, so that one can be read without the others.

    An entry is kept for `Limits.store_seconds` after it was last put or renewed. A failure is a `BackendError`.
    """

    async def open(self) -> None:
        """Raise `InputError` unless the store can be used."""

    async def put(self, key: str, entry: Entry, conversation: str, needs: Sequence[str]) -> None:
        """Keep an entry in place of any other, and renew those that it `needs`. It fails if one of them is gone."""

    async def get(self, keys: Sequence[str], field: str) -> list[bytes | None]:
        """Read one field of each entry."""

    async def renew(self, keys: Sequence[str]) -> None:
        """Count the entries as used, in this order."""

    async def delete(self, key: str) -> None: ...

    async def is_up(self) -> bool: ...

    async def aclose(self) -> None: ...


def gone_error() -> BackendError:
    return BackendError("A response that it builds on is no longer stored.")


@dataclass(slots=True)
class _Conversation:
    """The entries that follow from one first response, least recently used first."""

    name: str
    keys: OrderedDict[str, None] = field(default_factory=OrderedDict)
    size: int = 0


@dataclass(slots=True)
class _Slot:
    entry: Entry
    size: int
    conversation: _Conversation
    expires: float


class Memory:
    """Entries within a budget of bytes, for any number of threads.

    The least recently used make room. What an entry needs is renewed after it, and so goes after it. A conversation
    gets half of the budget at most, and past that only its own entries make room.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._slots: OrderedDict[str, _Slot] = OrderedDict()
        self._conversations: dict[str, _Conversation] = {}
        self._size = 0

    def put(self, key: str, entry: Entry, conversation: str, needs: Sequence[str]) -> None:
        size = _OVERHEAD + sum(map(len, entry.values()))
        with self._lock:
            self._expire()
            if not all(each in self._slots for each in needs):
                raise gone_error()
            self._check_room(size, conversation, needs)
            self._remove(key)
            own = self._conversations.setdefault(conversation, _Conversation(conversation))
            self._slots[key] = _Slot(entry, size, own, expires=0.0)
            own.keys[key] = None
            own.size += size
            self._size += size
            self._renew([key, *needs])
            while own.size > self._limits.store_bytes // 2:
                self._remove(next(iter(own.keys)))
            while self._size > self._limits.store_bytes:
                self._remove(next(iter(self._slots)))

    def get(self, keys: Sequence[str], field: str) -> list[bytes | None]:
        with self._lock:
            self._expire()
            return [self._slots[key].entry.get(field) if key in self._slots else None for key in keys]

    def renew(self, keys: Sequence[str]) -> None:
        with self._lock:
            self._renew([key for key in keys if key in self._slots])

    def delete(self, key: str) -> None:
        with self._lock:
            self._remove(key)

    def _check_room(self, size: int, conversation: str, needs: Sequence[str]) -> None:
        """Refuse an entry that would not fit even if all that it does not need made room."""
        needed = [self._slots[key] for key in needs]
        own_size = size + sum(slot.size for slot in needed if slot.conversation.name == conversation)
        whole_size = size + sum(slot.size for slot in needed)
        if own_size > self._limits.store_bytes // 2 or whole_size > self._limits.store_bytes:
            raise BackendError(f"Its conversation has {whole_size} bytes, which is over half of --store-bytes.")

    def _renew(self, keys: Sequence[str]) -> None:
        expires = time.monotonic() + self._limits.store_seconds
        for key in keys:
            slot = self._slots[key]
            slot.expires = expires
            slot.conversation.keys.move_to_end(key)
            self._slots.move_to_end(key)

    def _expire(self) -> None:
        now = time.monotonic()
        while self._slots and self._slots[oldest := next(iter(self._slots))].expires <= now:
            self._remove(oldest)

    def _remove(self, key: str) -> None:
        slot = self._slots.pop(key, None)
        if slot is None:
            return
        self._size -= slot.size
        slot.conversation.size -= slot.size
        del slot.conversation.keys[key]
        if not slot.conversation.keys:
            del self._conversations[slot.conversation.name]


class MemoryStore:
    """A `Memory` as a `Store`."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    async def open(self) -> None:
        pass

    async def put(self, key: str, entry: Entry, conversation: str, needs: Sequence[str]) -> None:
        await self._call(self._memory.put, key, entry, conversation, needs)

    async def get(self, keys: Sequence[str], field: str) -> list[bytes | None]:
        return await self._call(self._memory.get, keys, field)

    async def renew(self, keys: Sequence[str]) -> None:
        await self._call(self._memory.renew, keys)

    async def delete(self, key: str) -> None:
        await self._call(self._memory.delete, key)

    async def is_up(self) -> bool:
        return True

    async def aclose(self) -> None:
        pass

    async def _call(self, method: Callable[..., T], *arguments: object) -> T:
        return method(*arguments)
