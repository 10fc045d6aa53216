"""The endpoints. Each that generates takes the same steps: decode the body, read it, plan it, and make its reply."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar
from urllib.parse import parse_qs, quote

from unspool.chat.engine_fields import ENGINE_FIELDS
from unspool.chat.engine_info import EngineInfo
from unspool.chat.image_files import Image
from unspool.chat.request import ChatRequest, GenerationRequest
from unspool.chat.sampling import routing_headers
from unspool.errors import BackendError, RequestError, UnspoolError
from unspool.formats import Format
from unspool.model import Model, renderer_of
from unspool.parsing.options import Options
from unspool.plan import Plan, Planner
from unspool.policy import Policy
from unspool.prompts.images import ImagePrompt
from unspool.protocols import embeddings
from unspool.protocols.chat_completions import reader as chat_completions
from unspool.protocols.chat_completions.writer import ChatChoices, reasoning_fields
from unspool.protocols.choices import Choices
from unspool.protocols.completions import reader as completions
from unspool.protocols.completions.writer import CompletionChoices
from unspool.protocols.embeddings import EmbeddingOutput, EmbeddingRequest, Embeddings
from unspool.protocols.envelope import fingerprint_of
from unspool.protocols.fields import as_batch
from unspool.protocols.messages import reader as messages
from unspool.protocols.messages.writer import MessageChoices
from unspool.protocols.responses import reader as responses
from unspool.protocols.responses.writer import ResponseChoices
from unspool.protocols.sse import compact
from unspool.server.archive import Archive, Draft, Resolved
from unspool.server.attachments import Attachments
from unspool.server.body import SMALL_BYTES, BodyReader
from unspool.server.episodes.capture import Capture
from unspool.server.episodes.planner import EpisodePlanner
from unspool.server.episodes.service import Episodes, episode_named_by
from unspool.server.exchange import Exchange, Responder
from unspool.server.image_trials import prompt_length
from unspool.server.images import BLIND, Images, Sight
from unspool.server.limits import Limits
from unspool.server.names import Names
from unspool.server.observation import Observation
from unspool.server.pieces import GAP, pieces
from unspool.server.reply import Keep, Reply, Resources
from unspool.server.scheduler import Steps
from unspool.server.tokenization import DETOKENIZE_FIELDS, TOKENIZE_FIELDS, TOKENIZE_REFUSED, Tokenization
from unspool.signatures import Checked

R = TypeVar("R", bound=ChatRequest)

# The vectors of more inputs than this would take too long to read at once.
_EMBEDDING_BATCH: Final = 64
_MOST_TOP_LOGPROBS: Final = 20


class _Schema(NamedTuple):
    """A protocol's top-level fields: those that are read, and the refused with their remedies."""

    known: Collection[str]
    refused: Mapping[str, str]
    takes_ids: bool = False


_CHAT: Final = _Schema(chat_completions.FIELDS | ENGINE_FIELDS, chat_completions.REFUSED)
_RESPONSES: Final = _Schema(responses.FIELDS | ENGINE_FIELDS, responses.REFUSED)
_MESSAGES: Final = _Schema(messages.FIELDS | ENGINE_FIELDS, messages.REFUSED)
_COMPLETIONS: Final = _Schema(completions.FIELDS | ENGINE_FIELDS, completions.REFUSED, takes_ids=True)
_EMBEDDINGS: Final = _Schema(embeddings.FIELDS, embeddings.REFUSED, takes_ids=True)
_TOKENIZE: Final = _Schema(TOKENIZE_FIELDS | ENGINE_FIELDS, TOKENIZE_REFUSED)
_DETOKENIZE: Final = _Schema(DETOKENIZE_FIELDS, {}, takes_ids=True)


class _Prepared(NamedTuple):
    """All that stays of a request while the engine works on it."""

    plans: list[Plan]
    choices: Choices
    streams: bool


class Service:
    """Each public method is the `Handler` of a route."""

    def __init__(
        self,
        resources: Resources,
        *,
        policy: Policy,
        names: Names,
        archive: Archive,
        limits: Limits,
        reasoning_field: Checked[str],
        episodes: Episodes | None = None,
    ) -> None:
        self._resources = resources
        self._model = model = resources.model
        self._engine = resources.engine
        self._scheduler = resources.scheduler
        self._policy = policy
        self._names = names
        self._archive = archive
        self._episodes = episodes
        self._limits = limits
        self._reasoning_fields = reasoning_fields(reasoning_field)
        self._fingerprint = fingerprint_of(model)
        self._plain_model = Model(model.vocabulary, Format(), "default")
        self._bodies = BodyReader(limits)
        self._images = Images(model, resources.engine, resources.scheduler, limits)
        self._tokenization = Tokenization(model, policy, limits)
        _ = renderer_of(model).encoder  # a model that cannot encode should fail here, and not at the first request

    async def chat(self, body: bytes, exchange: Exchange) -> Responder:
        fields, attachments = await self._decode_turn(body, _CHAT)
        sight = await self._sight(fields, attachments, exchange)
        read = partial(chat_completions.read_request, fields)
        return await self._reply(exchange, len(body), partial(self._prepare_turn, read, sight, self._chat_choices))

    async def responses(self, body: bytes, exchange: Exchange) -> Responder:
        fields, attachments = await self._decode_turn(body, _RESPONSES)
        resolved = await self._archive.resolve(fields, len(body), attachments)
        sight = await self._sight(fields, attachments, exchange)
        keep = partial(self._keep, resolved.draft, exchange.observation) if resolved.draft else None
        prepare = partial(self._prepare_response, fields, resolved, sight)
        return await self._reply(exchange, resolved.size, prepare, keep)

    async def stored_response(self, body: bytes, exchange: Exchange) -> Responder:
        # An SDK would read the JSON as a stream with no events.
        if parse_qs(exchange.query.decode("latin-1").lower()).get("stream") == ["true"]:
            raise RequestError("A stored response cannot be streamed again. Leave stream out.", "stream")
        return exchange.json(await self._archive.response(exchange.path_params["id"]))

    async def delete_response(self, body: bytes, exchange: Exchange) -> Responder:
        return exchange.json(await self._archive.delete(exchange.path_params["id"]))

    async def messages(self, body: bytes, exchange: Exchange) -> Responder:
        fields, attachments = await self._decode_turn(body, _MESSAGES)
        sight = await self._sight(fields, attachments, exchange)
        prepare = partial(self._prepare_turn, partial(messages.read_request, fields), sight, MessageChoices)
        return await self._reply(exchange, len(body), prepare)

    async def count_tokens(self, body: bytes, exchange: Exchange) -> Responder:
        fields, attachments = await self._decode_turn(body, _MESSAGES)
        sight = await self._sight(fields, attachments, exchange)
        render = partial(self._prompt_to_count, fields, await self._engine.info(), sight)
        length = None
        while length is None:
            length = await self._length(await self._scheduler.run(len(body), render))
        return exchange.json({"input_tokens": length})

    async def tokenize(self, body: bytes, exchange: Exchange) -> Responder:
        fields, attachments = await self._decode_turn(body, _TOKENIZE)
        sight = await self._sight(fields, attachments, exchange)
        tokenize = partial(self._tokenization.tokenize, fields, await self._engine.info(), sight)
        length = None
        while length is None:
            prompt, answer = await self._scheduler.run(len(body), tokenize)
            length = await self._length(prompt)
        return exchange.json({"count": length, **answer})

    async def detokenize(self, body: bytes, exchange: Exchange) -> Responder:
        detokenize = partial(self._tokenization.detokenize, await self._decode(body, _DETOKENIZE))
        return exchange.json(await self._scheduler.run(len(body), detokenize))

    async def completions(self, body: bytes, exchange: Exchange) -> Responder:
        fields = await self._decode(body, _COMPLETIONS)
        return await self._reply(exchange, len(body), partial(self._prepare_completions, fields))

    async def embeddings(self, body: bytes, exchange: Exchange) -> Responder:
        request = embeddings.read_request(await self._decode(body, _EMBEDDINGS))
        encode = partial(self._encode_inputs, request, await self._engine.info())
        inputs = await self._scheduler.run(len(body), encode)
        answer = Embeddings(request, inputs)
        items: list[bytes] = []
        for start in range(0, len(inputs), _EMBEDDING_BATCH):
            batch = inputs[start : start + _EMBEDDING_BATCH]
            vectors = await self._engine.embed(batch)
            if len(vectors) != len(batch):
                raise BackendError(f"The engine sent {len(vectors)} vectors for {len(batch)} inputs.")
            exchange.observation.count_prompt(sum(map(len, batch)))
            self._check_dimensions(request.dimensions, len(vectors[0]))
            for index, vector in enumerate(vectors, start):
                items.append(compact(answer.item(EmbeddingOutput(index, vector))))
        return partial(exchange.send_json, pieces(answer.around([GAP]), zip(items)))

    async def _decode_turn(self, body: bytes, schema: _Schema) -> tuple[dict[str, Any], Attachments]:
        """The fields of a body that may have images, and those."""
        attachments = Attachments(self._limits)
        return await self._decode(body, schema, attachments), attachments

    async def _sight(self, fields: dict[str, Any], attachments: Attachments, exchange: Exchange) -> Sight:
        """How the request's images are to be taken."""
        if not attachments.has_images:
            return BLIND
        if episode_named_by(exchange) is not None:
            return Sight(remedy="An episode keeps no images")
        return await self._images.sight(attachments, has_tools=bool(fields.get("tools")))

    async def _length(self, prompt: ImagePrompt) -> int | None:
        """Only the engine knows how many tokens an image takes. None if it cannot read one, so the prompt changes."""
        if not prompt.images:
            return len(prompt.ids)
        try:
            return await prompt_length(self._engine, prompt.ids, prompt.images)
        except UnspoolError as error:
            if await self._images.set_aside(prompt.images, error):
                return None
            raise

    async def _decode(self, body: bytes, schema: _Schema, attachments: Attachments | None = None) -> dict[str, Any]:
        """A body's fields, with `model` set to the name that the reply is to have."""
        decode = partial(self._bodies.decode, body, takes_ids=schema.takes_ids)
        if attachments:
            decode = partial(attachments.decode, body, self._bodies.decode)
        if len(body) <= SMALL_BYTES:
            await self._scheduler.wait_for_turn(len(body))
            fields = decode()
        else:
            fields = await self._scheduler.on_thread(decode)
        self._bodies.check_fields(fields, schema.known, schema.refused)
        fields["model"] = self._names.answer_to(fields.get("model"))
        return fields

    async def _reply(
        self, exchange: Exchange, size: int, prepare: Callable[[Planner], Steps[_Prepared]], keep: Keep | None = None
    ) -> Responder:
        """Prepare a request of `size` bytes where that holds up no stream, and make its reply."""
        planner = await self._planner(exchange)
        plans, choices, streams = await self._scheduler.run_steps(size, partial(prepare, planner))
        headers = routing_headers(exchange.headers)
        capture = None
        if self._episodes and isinstance(planner, EpisodePlanner) and not plans[0].fills_cache:
            capture = Capture(self._episodes.store, planner, plans, choices.choices)
            headers.setdefault("x-session-id", quote(planner.episode.name))  # a router keeps it with its cache
        reply = Reply(
            self._resources, exchange, plans, choices, streams=streams, headers=headers, keep=keep, capture=capture
        )
        if images := plans[0].sampling.images:
            again = partial(self._reply, exchange, size, prepare, keep)
            return partial(self._run_with_images, reply, images, exchange, again)
        return reply.run

    async def _run_with_images(
        self, reply: Reply, images: Sequence[Image], exchange: Exchange, again: Callable[[], Awaitable[Responder]]
    ) -> None:
        """Run a reply. If the engine cannot read some of its images, the request is prepared `again` without those."""
        try:
            await reply.run()
        except UnspoolError as error:
            if reply.has_output or not await self._images.set_aside(images, error) or exchange.has_started:
                raise
        else:
            return
        respond = await again()
        await respond()

    async def _planner(self, exchange: Exchange) -> Planner:
        """What plans a request: the episode that it names, if any."""
        engine, name = await self._engine.info(), episode_named_by(exchange)
        if name is None:
            return Planner(self._model, engine, self._policy)
        if self._episodes is None:
            raise RequestError("This server keeps no episodes. Start it with --episodes, or leave X-Episode out.")
        return await self._episodes.planner(name, engine)

    async def _keep(self, draft: Draft, observation: Observation, response: dict[str, Any]) -> bool:
        """Store a response. A store that fails must not cost the client its answer."""
        try:
            await self._archive.keep(draft, response)
        except BackendError as error:
            observation.not_stored(error)
            return False
        return True

    # The scheduler calls what follows, on the event loop or on a thread.

    def _prepare_turn(
        self,
        read: Callable[[], R],
        sight: Sight,
        open_choices: Callable[[Model, R, Options], Choices],
        planner: Planner,
    ) -> Steps[_Prepared]:
        """An assistant's turn. A protocol is how its request is `read`, and how its choices are written."""
        request = sight.read(read())
        self._check_limits(request, prompts=1)
        yield
        plan = planner.turn(request)
        yield
        return _Prepared([plan], open_choices(self._model, request, plan.options), request.stream)

    def _prepare_response(
        self, fields: dict[str, Any], resolved: Resolved, sight: Sight, planner: Planner
    ) -> Steps[_Prepared]:
        if resolved.has_stored_items:  # the limits on a body hold for them too
            self._bodies.check_size(compact([*resolved.earlier, *resolved.own]))
        read = partial(responses.read_request, fields | {"input": resolved.own}, resolved.earlier)
        prepared = yield from self._prepare_turn(read, sight, ResponseChoices, planner)
        assert isinstance(prepared.choices, ResponseChoices)
        prepared.choices.report_sampling(prepared.plans[0].sampling)
        return prepared

    def _chat_choices(self, model: Model, request: chat_completions.ChatCompletionRequest, options: Options) -> Choices:
        return ChatChoices(
            model,
            request,
            options,
            fields=self._reasoning_fields,
            fingerprint=self._fingerprint,
            keep_logprobs=not request.stream,
        )

    def _prepare_completions(self, fields: dict[str, Any], planner: Planner) -> Steps[_Prepared]:
        request = completions.read_request(fields)
        self._check_limits(request, prompts=len(request.prompts))
        yield
        plans = planner.completions(request)
        yield
        choices = CompletionChoices(self._plain_model, request, [plan.options for plan in plans], self._fingerprint)
        return _Prepared(plans, choices, request.stream)

    def _prompt_to_count(self, fields: dict[str, Any], engine: EngineInfo, sight: Sight) -> ImagePrompt:
        return self._tokenization.prompt(sight.read(messages.read_request(fields)), engine)

    def _encode_inputs(self, request: EmbeddingRequest, engine: EngineInfo) -> list[list[int]]:
        renderer, inputs = renderer_of(self._model), as_batch(request.input, "input")
        if len(inputs) > self._limits.embedding_inputs:
            raise RequestError(f"This server takes at most {self._limits.embedding_inputs} inputs at once.", "input")
        if "" in inputs:
            raise RequestError("An input cannot be empty.", "input")
        encoded = []
        for given in inputs:
            item = renderer.guard(given) if isinstance(given, str) else given
            encoded.append(renderer.encode(item, "input", engine.context_length, 0, request.add_special_tokens))
        return encoded

    def _check_dimensions(self, dimensions: int | None, length: int) -> None:
        """The start of a vector means what the whole does only if the model was trained for that."""
        if dimensions is not None and dimensions < length and not self._model.vocabulary.checkpoint.is_matryoshka:
            remedy = 'Leave dimensions out or, if it was, put "is_matryoshka": true in its config.json.'
            raise RequestError(
                f"The model does not say that it was trained for shorter vectors. {remedy}", "dimensions"
            )

    def _check_limits(self, request: GenerationRequest, prompts: int) -> None:
        limits = self._limits
        if prompts * request.n > limits.choices:
            message = f"This server makes at most {limits.choices} choices a request, counting n for each prompt."
            raise RequestError(message, "n" if request.n > 1 else "prompt")
        if len(request.stop) > limits.stop_strings or any(len(stop) > limits.stop_length for stop in request.stop):
            param = request.names.stop
            message = f"{param} can have at most {limits.stop_strings} strings of {limits.stop_length} characters."
            raise RequestError(message, param)
        if request.logprobs is not None and request.logprobs > _MOST_TOP_LOGPROBS:
            param = "top_logprobs" if isinstance(request, ChatRequest) else "logprobs"
            raise RequestError(f"{param} can be at most {_MOST_TOP_LOGPROBS}.", param)
