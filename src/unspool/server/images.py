"""Whether the model and its engine can see, what becomes of a request's images, and the true length of its prompt."""

import asyncio
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Final, TypeVar

from msgspec.structs import replace

from unspool.backend import BackendOutput
from unspool.chat.fields import refuse
from unspool.chat.image_files import Image
from unspool.chat.images import ImageReader, has_read_images, new_media
from unspool.chat.request import ChatRequest
from unspool.chat.sampling import Sampling
from unspool.engines.interface import EngineClient
from unspool.errors import BackendError, UnspoolError
from unspool.model import Model, renderer_of
from unspool.prompts.images import image_renderer
from unspool.server.attachments import Attachments
from unspool.server.limits import Limits
from unspool.server.log import logger
from unspool.server.scheduler import Scheduler

R = TypeVar("R", bound=ChatRequest)

# A white square of 64 by 64 pixels.
_TRIAL_PNG: Final = (
    b"iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAFElEQVR42mP8zwABTAyjjFEGyQwAzx8Bf7QK4E8AAAAASUVORK5CYII="
)
# For how long a trial's result holds. The engine may restart with other settings.
_TRIAL_SECONDS: Final = 60.0


@dataclass(frozen=True, slots=True)
class Sight:
    """How one request's images are taken: by the `reader`, or with none not at all. `remedy` may then say why."""

    reader: ImageReader | None = None
    remedy: str = ""

    def read(self, request: R) -> R:
        """The request with its images read. Those that stay unread become a line of text (rule 26)."""
        if self.reader:
            messages = self.reader.read_all(request.messages)
            return replace(request, messages=messages, has_images=has_read_images(messages))
        if self.remedy:
            for part in new_media(request.messages):
                refuse(part.param, f"the model takes only text, so it cannot take this {part.kind}. {self.remedy}")
        return request


BLIND: Final = Sight()


class Images:
    """Decides on each request's `Sight`."""

    def __init__(self, model: Model, engine: EngineClient, scheduler: Scheduler, limits: Limits) -> None:
        self._renderer = renderer_of(model)
        self._engine = engine
        self._scheduler = scheduler
        self._limits = limits
        self._trying = asyncio.Lock()
        self._has_passed = False
        self._trial_expires = 0.0

    async def sight(self, attachments: Attachments, *, has_tools: bool) -> Sight:
        engine = await self._engine.info()
        vision = engine.vision
        if vision is None:
            return Sight(remedy=engine.image_remedy)
        if vision.needs_placeholder:
            placeholder = await self._scheduler.on_thread(partial(self._placeholder, has_tools))
            if not placeholder:
                return Sight(remedy="Its chat template writes no image")
            if not vision.is_certain and not await self._passes_trial(placeholder):
                return Sight(remedy=engine.image_remedy)
        reader = ImageReader(
            most_images=self._limits.images,
            most_bytes=self._limits.image_bytes,
            most_pixels=self._limits.image_pixels,
            media_types=vision.media_types,
            attached=attachments.base64,
        )
        return Sight(reader)

    def _placeholder(self, has_tools: bool) -> list[int]:
        """The ids that the template writes for an image, if any."""
        renderer = image_renderer(self._renderer, has_tools)
        return renderer.ids(renderer.placeholder.text) if renderer and renderer.placeholder else []

    async def _passes_trial(self, placeholder: list[int]) -> bool:
        async with self._trying:
            if monotonic() >= self._trial_expires:
                self._has_passed = await self._try(placeholder)
                self._trial_expires = monotonic() + _TRIAL_SECONDS
            return self._has_passed

    async def _try(self, placeholder: list[int]) -> bool:
        """Send an image. An engine that sees makes the prompt longer; another refuses, or drops it with no error."""
        image = Image("image/png", _TRIAL_PNG, "messages", 0, tuple(placeholder))
        try:
            return await prompt_length(self._engine, placeholder, (image,)) > len(placeholder)
        except UnspoolError as error:
            if isinstance(error, BackendError) and error.status in (503, 504):
                raise
            logger.warning("The engine does not take images. %s", error)
            return False


async def prompt_length(engine: EngineClient, prompt: list[int], images: tuple[Image, ...]) -> int:
    """How many tokens the engine makes of a prompt with images. It tells only as it generates, so it writes one."""
    receiver = _LengthReceiver()
    flow = await engine.start(prompt, Sampling(max_tokens=1, images=images), 0, receiver)
    try:
        return await asyncio.wait_for(receiver.length, engine.timeout)
    except TimeoutError:
        raise BackendError(f"The engine made no progress for {engine.timeout:g} seconds.", 504) from None
    finally:
        flow.close()


class _LengthReceiver:
    def __init__(self) -> None:
        self.length: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def receive(self, output: BackendOutput) -> None:
        if output.prompt_tokens is not None and not self.length.done():
            self.length.set_result(output.prompt_tokens)
        elif output.finish_reason is not None:
            self.fail(BackendError("The engine does not tell how many tokens the prompt's images take."))

    def fail(self, error: Exception) -> None:
        if not self.length.done():
            self.length.set_exception(error)
