"""What the engines of text share: examining the engine once, spelling a prompt for it, and reading its output."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, NamedTuple

from unspool.backend import BackendOutput
from unspool.chat.engine_info import EngineInfo
from unspool.engines.errors import logger
from unspool.engines.identity import ModelCheck
from unspool.engines.remote import Card, NoRoute, RemoteEngine, Target
from unspool.engines.spelling import Speller
from unspool.engines.text.probes import Answer, Probe, examine
from unspool.errors import BackendError, RequestError, UnspoolError
from unspool.logprobs import TokenLogprobs
from unspool.model import Model

# What no engine of text can honour, and why.
LACKS = {
    "grammar": "it takes no grammars",
    "min_tokens": "it has no such setting",
    "cache_salt": "all requests share its cache",
}


class Findings(NamedTuple):
    """What examining an engine has shown. `lacks` is as in an `EngineInfo`."""

    adds_start_token: bool = False
    lacks: Mapping[str, str] = LACKS


@dataclass(slots=True, kw_only=True)
class TextTarget(Target):
    """`build` changes whenever the engine has to be examined again."""

    build: object
    findings: Findings = field(default_factory=Findings)
    # The most tokens that it has been seen to take without cutting them.
    longest_prompt: int = 0
    has_image_tags: bool = False


class TextEngine(RemoteEngine[TextTarget]):
    """An engine that is sent the text of the `served` model's prompts. The arguments are those of `open_engine`."""

    dialects = ()
    drops_ids = True
    native_fields = frozenset[str]()
    lacks: ClassVar[Mapping[str, str]]

    def __init__(self, url: str, served: Model, *, api_key: str | None, timeout: float, model: str | None) -> None:
        check = ModelCheck(None, None)  # it would ask in ids, so the probes take its place
        super().__init__(url, api_key=api_key, timeout=timeout, model=model, dialect=None, check=check)
        self._served = served
        self._speller = Speller(served)
        self._examined: TextTarget | None = None
        self._warm_up: asyncio.Task[None] | None = None

    @abstractmethod
    async def _ask(self, target: TextTarget, probe: Probe) -> Answer:
        """Generate for a probe, and wait for the whole answer."""

    async def open(self) -> None:
        self._warm_up = asyncio.create_task(self._look_up_early())

    async def info(self) -> EngineInfo:
        target = await self._target()
        lacks = target.findings.lacks
        return EngineInfo(
            context_length=target.context_length,
            drops_ids=True,
            takes_text=True,
            lacks=lacks,
            image_remedy="This --engine is sent only text",
        )

    async def check_health(self) -> None:
        """Ask only for its models, once it has been examined. A lookup would keep an idle model in its memory."""
        try:
            async with asyncio.timeout(self.health_seconds):
                self._choose(await self._cards())
                if self._examined is None:
                    await self._target()
        except TimeoutError:
            raise BackendError("The engine does not answer its health check, or is still loading.", 503) from None

    async def aclose(self) -> None:
        if self._warm_up:
            self._warm_up.cancel()
        await super().aclose()

    async def _look_up_early(self) -> None:
        """Have the model loaded and any fault in the log before the first request."""
        try:
            await self._target()
        except UnspoolError as error:
            logger.error("%s", error)

    async def _look_up(self) -> TextTarget:
        """Describe the engine, and examine it if it is new. Probes may push a conversation out of its cache."""
        known, self._examined = self._examined, None
        target = await self._describe(self._choose(await self._cards()))
        if known and known.build == target.build:
            target.findings = known.findings
        else:
            try:
                target.findings = await self._examine(target)
            except RequestError as error:  # it is no fault of the client's
                raise BackendError(f"The engine cannot continue a plain prompt. {error}", 503) from None
        self._examined = target
        return target

    async def _examine(self, target: TextTarget) -> Findings:
        return Findings(await examine(self._served, partial(self._ask, target)), self.lacks)

    async def _detokenize(self, card: Card, ids: list[int]) -> str:
        raise NoRoute("The engine takes no ids.")

    async def _embed(self, target: TextTarget, inputs: list[list[int]]) -> list[list[float]]:
        raise RequestError("Embeddings need an engine that takes ids. Ask this one's own /v1/embeddings.", "model")

    def _spell(self, target: TextTarget, prompt: Sequence[int]) -> str:
        """The text to send. It leaves out a start token that the engine is going to add."""
        text = self._speller.prompt(list(prompt))
        if target.findings.adds_start_token:
            return text.removeprefix(self._served.vocabulary.checkpoint.bos_token) or text
        return text


class TextOutputs:
    """Makes one generation's outputs from its pieces of text.

    An added token that comes in one piece is handed on as its id. So it is read as on any engine, and is still that
    token in the prompt with which a choice is restarted.
    """

    def __init__(self, speller: Speller, index: int) -> None:
        self._speller = speller
        self._index = index
        self._tokens = 0

    def piece(self, text: str) -> list[BackendOutput]:
        outputs = []
        for part in self._speller.split(text):
            if isinstance(part, int):
                self._tokens += 1
                outputs.append(BackendOutput(self._index, [part]))
            elif part:
                outputs.append(self._text(part, self._speller.count(part), None))
        return outputs

    def scored_piece(self, text: str, logprobs: list[TokenLogprobs]) -> BackendOutput:
        """A piece that has a logprob for each of its tokens."""
        part, *others = self._speller.split(text)
        if isinstance(part, int) and not others and len(logprobs) == 1:
            self._tokens += 1
            return BackendOutput(self._index, [part], logprobs)
        return self._text(text, len(logprobs), logprobs)

    def end(self, reason: str, total_tokens: int | None, cached_tokens: int | None = None) -> BackendOutput:
        """The last output. It makes up for the tokens that the engine counted and we did not, such as the end token."""
        missed = max((total_tokens or 0) - self._tokens, 0)
        return BackendOutput(
            self._index, finish_reason=reason, text="", text_tokens=missed, cached_tokens=cached_tokens
        )

    def _text(self, text: str, tokens: int, logprobs: list[TokenLogprobs] | None) -> BackendOutput:
        self._tokens += tokens
        return BackendOutput(self._index, logprobs=logprobs, text=text, text_tokens=tokens)
