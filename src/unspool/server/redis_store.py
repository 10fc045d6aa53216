"""Stored responses in Redis or Valkey, which replicas can share. It needs the extra `redis`."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from redis import AuthenticationError, ConnectionError, RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import ClusterError, MovedError

from unspool.errors import BackendError, InputError
from unspool.server.limits import Limits
from unspool.server.log import logger
from unspool.server.store import Entry, gone_error

_WAIT_SECONDS = 5.0
# With this many keys, some are sure to belong to another node of a cluster.
_PROBES = 32


class RedisStore:
    """A `Store` with a hash for each entry. The server's own `maxmemory` bounds the bytes.

    Once it has left a command unanswered, all fail at once until it answers again, so that no reply waits for it.
    """

    def __init__(self, url: str, limits: Limits) -> None:
        if url.startswith("valkey"):
            url = "redis" + url.removeprefix("valkey")
        try:
            # After the server has restarted, each pooled connection fails once.
            pool = BlockingConnectionPool.from_url(url, retry_on_error=[ConnectionError])
        except ValueError:
            # The URL may hold a password.
            raise InputError("--store-url must be like redis://127.0.0.1:6379/0, or valkey://, rediss://.") from None
        self._redis: Any = Redis.from_pool(pool)
        self._milliseconds = max(int(limits.store_seconds * 1000), 1)
        self._recovery: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Try every command that the store uses."""
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                keys = [f"probe_{os.urandom(8).hex()}" for _ in range(_PROBES)]
                await self._reading(keys, "response").execute()
                await self._replacing(keys[0], {"response": b""}).delete(_named(keys[0])).execute()
                await self._warn_of_policy()
        except (RedisError, OSError) as error:
            raise InputError(f"The store at --store-url cannot be used. {_diagnosis(error)}") from None

    async def put(self, key: str, entry: Entry, conversation: str, needs: Sequence[str]) -> None:
        if needs and not all(await self._run(self._renewing(needs))):
            raise gone_error()
        await self._run(self._replacing(key, entry))

    async def get(self, keys: Sequence[str], field: str) -> list[bytes | None]:
        return await self._run(self._reading(keys, field))

    async def renew(self, keys: Sequence[str]) -> None:
        await self._run(self._renewing(keys))

    async def delete(self, key: str) -> None:
        await self._run(self._redis.pipeline(transaction=False).delete(_named(key)))

    async def evaluate(self, script: str, *arguments: object) -> Any:
        """Run a Lua script, as the store of episodes does."""
        return (await self._run(self._redis.pipeline(transaction=False).eval(script, 0, *arguments)))[0]

    async def is_up(self) -> bool:
        try:
            await self.get(["probe"], "response")
        except BackendError:
            return False
        return True

    async def aclose(self) -> None:
        if self._recovery:
            self._recovery.cancel()
        await self._redis.aclose()

    def _is_silent(self) -> bool:
        return self._recovery is not None and not self._recovery.done()

    def _reading(self, keys: Sequence[str], field: str) -> Any:
        commands = self._redis.pipeline(transaction=False)
        for key in keys:
            commands.hget(_named(key), field)
        return commands

    def _replacing(self, key: str, entry: Entry) -> Any:
        name = _named(key)
        return self._redis.pipeline().delete(name).hset(name, mapping=entry).pexpire(name, self._milliseconds)

    def _renewing(self, keys: Sequence[str]) -> Any:
        commands = self._redis.pipeline(transaction=False)
        for key in keys:
            commands.pexpire(_named(key), self._milliseconds)
        return commands

    async def _run(self, commands: Any) -> list[Any]:
        if self._is_silent():
            raise BackendError("The store of responses does not answer.", 503)
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                results: list[Any] = await commands.execute()
                return results
        except (RedisError, OSError) as error:
            if isinstance(error, TimeoutError) and not self._is_silent():
                self._recovery = asyncio.create_task(self._await_answer())
            logger.warning("The store of responses failed. %s", _diagnosis(error))  # clients do not get its address
            raise BackendError("The store of responses cannot be used at present.", 503) from None

    async def _await_answer(self) -> None:
        """Return once the server has done anything but stay silent."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    with suppress(RedisError):
                        await self._redis.hget(_named("probe"), "response")
                return

    async def _warn_of_policy(self) -> None:
        with suppress(ResponseError):  # the user may not be allowed INFO
            memory = await self._redis.info("memory")
            if memory.get("maxmemory") and memory.get("maxmemory_policy") == "noeviction":
                logger.warning("When full, the store will refuse responses. Set its maxmemory-policy to volatile-lru.")


def _named(key: str) -> str:
    return f"unspool:{key}"


def _diagnosis(error: Exception) -> str:
    """What is wrong, and what to do."""
    if isinstance(error, TimeoutError):
        return f"It did not answer within {_WAIT_SECONDS:g} seconds."
    if isinstance(error, AuthenticationError):
        return "Its password is missing or wrong. Give it as redis://:PASSWORD@HOST:PORT."
    # The client puts the command that failed, with its text, before the server's words.
    words = str(error).rpartition("of pipeline caused error: ")[2]
    # Older clients have no class for these.
    if isinstance(error, MovedError | ClusterError) or "MOVED " in words or "CLUSTERDOWN " in words:
        return "It is a node of a cluster. Give a single server, or a proxy for the cluster."
    return f"It says: {words}"
