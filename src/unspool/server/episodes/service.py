"""Which episode a request names, and the trainer's routes."""

from functools import partial
from hashlib import blake2b
from typing import Final
from urllib.parse import parse_qs

import msgspec

from unspool.chat.engine_info import EngineInfo
from unspool.decoding.vocabulary import Vocabulary
from unspool.episodes.export import export
from unspool.errors import InputError, RequestError
from unspool.model import Model
from unspool.policy import Policy
from unspool.protocols.sse import compact
from unspool.server.body import BodyReader
from unspool.server.episodes.planner import EpisodePlanner
from unspool.server.episodes.redis_store import RedisEpisodes, RunsScripts
from unspool.server.episodes.settings import Settings, read_settings
from unspool.server.episodes.store import EpisodeStore, MemoryEpisodes, Snapshot
from unspool.server.exchange import Exchange, Responder
from unspool.server.limits import Limits
from unspool.server.scheduler import Scheduler
from unspool.server.store import Store

_LONGEST_NAME: Final = 256
_NEEDS_IDS: Final = "Episodes need every id that is sampled, and this engine gives text in place of some."


class Episodes:
    """`policy` is the operator's, without the checkpoint's sampling. Episodes are in Redis if the `responses` are."""

    def __init__(self, model: Model, policy: Policy, limits: Limits, scheduler: Scheduler, responses: Store) -> None:
        self._model = model
        self._policy = policy
        self._scheduler = scheduler
        self._bodies = BodyReader(limits)
        self.store: EpisodeStore = MemoryEpisodes(limits)
        if isinstance(responses, RunsScripts):
            self.store = RedisEpisodes(responses, limits, _digest(model.vocabulary))

    async def planner(self, name: str, engine: EngineInfo) -> EpisodePlanner:
        """What plans a request in this episode, which is made if it is new."""
        if engine.drops_ids:
            raise RequestError(_NEEDS_IDS)
        return EpisodePlanner(self._model, engine, self._policy, await self.store.join(name))

    # Each of these is the `Handler` of a route.

    async def get_episode(self, body: bytes, exchange: Exchange) -> Responder:
        shape = parse_qs(exchange.query.decode("latin-1")).get("shape", [None])[-1]
        episode = await self.store.read(_checked(exchange.path_params["episode"]))
        return partial(exchange.send_json, [await self._scheduler.on_thread(partial(_exported, episode, shape))])

    async def put_episode(self, body: bytes, exchange: Exchange) -> Responder:
        name = _checked(exchange.path_params["episode"])
        settings = await self._scheduler.run(len(body), partial(self._read_settings, body or b"{}"))
        await self.store.configure(name, settings)
        return exchange.json({"name": name, "settings": msgspec.to_builtins(settings)})

    async def delete_episode(self, body: bytes, exchange: Exchange) -> Responder:
        name = _checked(exchange.path_params["episode"])
        await self.store.delete(name)
        return exchange.json({"name": name, "deleted": True})

    def _read_settings(self, body: bytes) -> Settings:
        return read_settings(self._bodies.decode(body))


def episode_named_by(exchange: Exchange) -> str | None:
    """The name in the request's URL or its header `X-Episode`."""
    name = exchange.path_params.get("episode")
    for key, value in exchange.headers:
        if key == b"x-episode":
            in_header = value.decode(errors="replace").strip()
            if name not in (None, in_header):
                raise RequestError("The request names two episodes. Give one, in its URL or in X-Episode.")
            name = in_header
    return name if name is None else _checked(name)


def check_options(episodes: bool, engine: object, api_key: str | None, episodes_key: str | None) -> None:
    """Refuse an engine with which episodes cannot be exact, and a key that would guard nothing."""
    # An engine's `info` needs it to be up, and the server may start first.
    if episodes and getattr(engine, "drops_ids", False):
        raise InputError(f"{_NEEDS_IDS} Use vLLM, SGLang, Dynamo or transformers, or leave --episodes out.")
    if episodes_key is None:
        return
    if not episodes:
        raise InputError("--episodes-key needs --episodes.")
    if not episodes_key.strip():
        raise InputError("The episodes key is empty. Give a key, or leave it out.")
    if episodes_key.strip() == (api_key or "").strip():
        raise InputError("--episodes-key must differ from --api-key, which the policy can read in its sandbox.")


def _checked(name: str) -> str:
    if not 0 < len(name) <= _LONGEST_NAME or "/" in name or not name.isprintable():
        raise RequestError(f"An episode's name must have 1 to {_LONGEST_NAME} printable characters, and no slash.")
    return name


def _exported(episode: Snapshot, shape: str | None) -> bytes:
    settings = msgspec.to_builtins(episode.settings)
    return compact({"name": episode.name, "settings": settings, **export(episode.turns, shape)})


def _digest(vocabulary: Vocabulary) -> str:
    """A digest of what each id spells. Unlike `checksum`, it is the same in every release."""
    tokens = msgspec.msgpack.encode([vocabulary.token_bytes(token) for token in range(len(vocabulary))])
    return blake2b(tokens, digest_size=16).hexdigest()
