"""Where responses are kept, for `previous_response_id` and `item_reference`."""

import asyncio
from collections.abc import Awaitable
from typing import Any, Protocol, TypeVar

from cachetools import TTLCache

from unspool.errors import BackendError, InputError
from unspool.server.errors import logger
from unspool.server.limits import Limits

T = TypeVar("T")
Entry = dict[str, bytes]

# About what Python needs for an entry, besides its bytes.
_OVERHEAD = 1024
_REDIS_SECONDS = 5


class Store(Protocol):
    """An entry has several fields, so that one can be read without the others. A failure is a `BackendError`."""

    async def put(self, key: str, entry: Entry) -> None: ...

    async def get(self, key: str, field: str) -> bytes | None: ...

    async def delete(self, key: str) -> bool: ...

    async def aclose(self) -> None: ...


def open_store(url: str | None, limits: Limits) -> Store:
    return MemoryStore(limits) if url is None else RedisStore(url, limits)


class MemoryStore:
    """When it is full, what was used least recently goes first."""

    def __init__(self, limits: Limits) -> None:
        self._entries: TTLCache[str, Entry] = TTLCache(limits.store_bytes, limits.store_seconds, getsizeof=_size)

    async def put(self, key: str, entry: Entry) -> None:
        if _size(entry) > self._entries.maxsize:
            raise BackendError(f"It has {_size(entry)} bytes, which is more than --store-bytes.")
        self._entries[key] = entry

    async def get(self, key: str, field: str) -> bytes | None:
        return self._entries.get(key, {}).get(field)

    async def delete(self, key: str) -> bool:
        return self._entries.pop(key, None) is not None

    async def aclose(self) -> None:
        self._entries.clear()


class RedisStore:
    """Redis or Valkey, with a hash for each entry. Its own `maxmemory` bounds the bytes."""

    def __init__(self, url: str, limits: Limits) -> None:
        try:
            from redis.asyncio import BlockingConnectionPool, Redis
        except ModuleNotFoundError as error:
            raise InputError("--store-url needs the extra `redis`: pip install '.[redis]' in a clone.") from error
        try:
            address = "redis" + url.removeprefix("valkey") if url.startswith("valkey") else url
            pool = BlockingConnectionPool.from_url(address, retry_on_error=_stale_connection())
        except ValueError:
            # The URL may hold a password.
            raise InputError("--store-url must be like redis://127.0.0.1:6379/0, or valkey://, rediss://.") from None
        self._redis: Any = Redis.from_pool(pool)
        self._milliseconds = max(int(limits.store_seconds * 1000), 1)

    async def put(self, key: str, entry: Entry) -> None:
        steps = self._redis.pipeline().hset(_named(key), mapping=entry).pexpire(_named(key), self._milliseconds)
        await _answer(steps.execute())

    async def get(self, key: str, field: str) -> bytes | None:
        value: bytes | None = await _answer(self._redis.hget(_named(key), field))
        return value

    async def delete(self, key: str) -> bool:
        return bool(await _answer(self._redis.delete(_named(key))))

    async def aclose(self) -> None:
        await self._redis.aclose()


def _size(entry: Entry) -> int:
    return _OVERHEAD + sum(map(len, entry.values()))


def _named(key: str) -> str:
    return f"unspool:{key}"


def _stale_connection() -> list[type[Exception]]:
    """After the store has restarted, each pooled connection fails once."""
    from redis import ConnectionError

    return [ConnectionError]


async def _answer(command: Awaitable[T]) -> T:
    from redis import RedisError

    try:
        return await asyncio.wait_for(command, _REDIS_SECONDS)
    except (RedisError, OSError) as error:
        logger.warning("The store of responses failed: %r", error)  # its address goes to the log only
        raise BackendError("The store of responses cannot be reached.", 503) from error
