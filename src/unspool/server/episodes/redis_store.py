"""Episodes in Redis or Valkey, so that any replica can serve any turn.

An episode is one hash, `unspool:episode:NAME`. It has the fields `version`, `id`, `vocabulary`, `settings` (JSON) and
`count`, and each turn's saved form under its number. Beside all of them are their sizes, the sum of those, and when
each was last used. None of these keys has a time to live, so `volatile-lru` never evicts one.
"""

from typing import Any, Final, Protocol, runtime_checkable

import msgspec
from cachetools import LRUCache

from unspool.episodes.turns import VERSION, StoredTurn, load_turn, save_turn
from unspool.errors import BackendError, InputError
from unspool.server.episodes.settings import Settings
from unspool.server.episodes.store import EPISODE_OVERHEAD, Snapshot, full_error, gone_error, new_id, unknown_error
from unspool.server.errors import HttpError
from unspool.server.limits import Limits

# Of the turns that a replica has fetched, so that it asks only for the new ones.
_CACHE_BYTES: Final = 256 * 2**20

# Every script starts with this. It removes some idle episodes, and then looks for the one that is named.
_PRELUDE: Final = f"""
local name, idle, room, reserve = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local used, sizes, total = 'unspool:episodes:used', 'unspool:episodes:sizes', 'unspool:episodes:total'
local key, gone = 'unspool:episode:' .. name, 'unspool:episode-gone:' .. name
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function remove(name)
  redis.call('UNLINK', 'unspool:episode:' .. name)
  redis.call('DECRBY', total, redis.call('HGET', sizes, name) or 0)
  redis.call('HDEL', sizes, name)
  redis.call('ZREM', used, name)
end
local function expire(name)
  remove(name)
  redis.call('SET', 'unspool:episode-gone:' .. name, '', 'PX', math.max(idle, 86400000))
end
local function grow(size)
  redis.call('HINCRBY', sizes, name, size)
  redis.call('INCRBY', total, size)
end
local function is_over(limit)
  return tonumber(redis.call('GET', total) or 0) >= limit
end
local function create(id, vocabulary)
  redis.call('HSET', key, 'version', {VERSION}, 'id', id, 'vocabulary', vocabulary, 'settings', '{{}}', 'count', 0)
  redis.call('DEL', gone)
  redis.call('ZADD', used, now, name)
  grow({EPISODE_OVERHEAD})
end
-- The episode's fields, and its turns from the first that the caller lacks.
local function snapshot(known_id, known)
  local found = redis.call('HMGET', key, 'version', 'id', 'vocabulary', 'settings', 'count')
  local reply = {{'ok', found[1], found[2], found[3], found[4]}}
  for number = (found[2] == known_id and tonumber(known) or 0), tonumber(found[5]) - 1 do
    reply[#reply + 1] = redis.call('HGET', key, number)
  end
  return reply
end

local last = redis.call('ZSCORE', used, name)
if last and (tonumber(last) <= now - idle or redis.call('EXISTS', key) == 0) then expire(name) end
for _, other in ipairs(redis.call('ZRANGEBYSCORE', used, '-inf', now - idle, 'LIMIT', 0, 64)) do expire(other) end
local exists = redis.call('EXISTS', key) == 1
local is_gone = not exists and redis.call('EXISTS', gone) == 1
if exists then redis.call('ZADD', used, now, name) end
"""
_JOIN: Final = """
if is_gone then return {'gone'} end
if is_over(exists and room + reserve or room) then return {'full'} end
if not exists then create(ARGV[7], ARGV[8]) end
return snapshot(ARGV[5], ARGV[6])
"""
_READ: Final = """
if not exists then return {is_gone and 'gone' or 'unknown'} end
return snapshot(ARGV[5], ARGV[6])
"""
_CONFIGURE: Final = """
if is_over(exists and room + reserve or room) then return {'full'} end
if not exists then create(ARGV[6], ARGV[7]) end
grow(#ARGV[5] - redis.call('HSTRLEN', key, 'settings'))
redis.call('HSET', key, 'settings', ARGV[5])
return {'ok'}
"""
# A command is sent again if its connection breaks, so each has a token that is taken only once.
_APPEND: Final = """
if not exists or redis.call('HGET', key, 'id') ~= ARGV[5] then return {'gone'} end
if redis.call('HSETNX', key, 'token:' .. ARGV[6], '') == 1 then
  for index = 7, #ARGV do
    redis.call('HSET', key, redis.call('HINCRBY', key, 'count', 1) - 1, ARGV[index])
    grow(#ARGV[index])
  end
end
return {'ok'}
"""
_DELETE: Final = """
if not (exists or is_gone) then return {'unknown'} end
remove(name)
redis.call('DEL', gone)
return {'ok'}
"""
_ERRORS: Final = {b"gone": gone_error, b"full": full_error, b"unknown": unknown_error}


@runtime_checkable
class RunsScripts(Protocol):
    """A `RedisStore`, whose own module needs the extra."""

    async def evaluate(self, script: str, *arguments: object) -> Any: ...


class RedisEpisodes:
    """An `EpisodeStore` beside the stored responses. `vocabulary` is a digest of what the model's ids mean."""

    def __init__(self, store: RunsScripts, limits: Limits, vocabulary: str) -> None:
        self._store = store
        self._vocabulary = vocabulary
        idle = max(int(limits.episode_seconds * 1000), 1)
        self._limits = idle, limits.episodes_bytes, limits.episodes_reserve_bytes
        self._cache: LRUCache[str, tuple[Snapshot, int]] = LRUCache(_CACHE_BYTES, getsizeof=lambda entry: entry[1])

    async def join(self, name: str) -> Snapshot:
        snapshot, vocabulary = await self._fetch(_JOIN, name, new_id(), self._vocabulary)
        if vocabulary != self._vocabulary:
            message = "This episode was begun by a replica with another vocabulary, so its ids mean other text here."
            raise HttpError(message, status=409, code="episode_of_another_model")
        return snapshot

    async def read(self, name: str) -> Snapshot:
        return (await self._fetch(_READ, name))[0]

    async def configure(self, name: str, settings: Settings) -> None:
        await self._run(_CONFIGURE, name, msgspec.json.encode(settings), new_id(), self._vocabulary)

    async def append(self, episode: Snapshot, turns: list[StoredTurn]) -> None:
        await self._run(_APPEND, episode.name, episode.id, new_id(), *map(save_turn, turns))

    async def delete(self, name: str) -> None:
        self._cache.pop(name, None)
        await self._run(_DELETE, name)

    async def _fetch(self, script: str, name: str, *arguments: str) -> tuple[Snapshot, str]:
        """The episode, and the vocabulary with which it was begun."""
        known, size = self._cache.get(name) or (Snapshot(name, "", Settings(), []), 0)
        version, id, vocabulary, settings, *saved = await self._run(
            script, name, known.id, len(known.turns), *arguments
        )
        if version != b"%d" % VERSION:
            raise BackendError("This episode was stored in a later version of the format. Upgrade this server.")
        try:
            turns = [load_turn(each) for each in saved]
            snapshot = Snapshot(name, id.decode(), msgspec.json.decode(settings, type=Settings), turns)
        except (InputError, msgspec.DecodeError) as error:
            raise BackendError(f"This episode cannot be read. {error}") from None

        new_size = sum(turn.size for turn in turns)
        if snapshot.id == known.id:
            snapshot = snapshot._replace(turns=known.turns + turns)
            size += new_size
        else:
            size = EPISODE_OVERHEAD + new_size
        if size <= _CACHE_BYTES:
            self._cache[name] = snapshot._replace(settings=Settings()), size
        return snapshot, vocabulary.decode()

    async def _run(self, script: str, name: str, *arguments: object) -> list[Any]:
        reply: list[Any] = await self._store.evaluate(_PRELUDE + script, name, *self._limits, *arguments)
        if reply[0] in _ERRORS:
            raise _ERRORS[reply[0]]()
        return reply[1:]
