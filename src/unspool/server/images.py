"""Whether the model and its engine can see, and what becomes of a request's images."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Final, TypeVar

from msgspec.structs import replace

from unspool.chat.fields import refuse
from unspool.chat.image_files import Image
from unspool.chat.images import ImageReader, cannot_take, digest, has_read_images, new_media
from unspool.chat.request import ChatRequest
from unspool.engines.interface import EngineClient
from unspool.errors import UnspoolError
from unspool.model import Model, renderer_of
from unspool.prompts.images import image_renderer
from unspool.server.attachments import Attachments
from unspool.server.image_trials import may_be_for_an_image, refused_images, sees
from unspool.server.limits import Limits
from unspool.server.log import logger
from unspool.server.scheduler import Scheduler

R = TypeVar("R", bound=ChatRequest)

# For how long a trial's result holds. The engine may restart with other settings.
_TRIAL_SECONDS: Final = 60.0
# For how long an image that the engine has refused is not sent again.
_REFUSED_SECONDS: Final = 3600.0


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
                refuse(part.param, f"{cannot_take(part)}. {self.remedy}" if part.kind == "image" else cannot_take(part))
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
        self._refused: set[bytes] = set()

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
            refused=self._refused,
        )
        return Sight(reader)

    async def set_aside(self, images: Sequence[Image], error: UnspoolError) -> bool:
        """Find the images for which the engine has failed a request. If there are any, it is to be read again.

        Only the engine unpacks an image, and its processor may take only some shapes. The client would send such an
        image with every later turn (rule 26), so from now on each `Sight` finds it unusable.
        """
        refused = await refused_images(self._engine, images) if may_be_for_an_image(error, images) else []
        for image in refused:
            logger.warning("The engine cannot read the image at %s. %s", image.param, error)
            key = await self._scheduler.on_thread(partial(digest, image.base64))
            self._refused.add(key)
            asyncio.get_running_loop().call_later(_REFUSED_SECONDS, self._refused.discard, key)
        return bool(refused)

    def _placeholder(self, has_tools: bool) -> list[int]:
        """The ids that the template writes for an image, if any."""
        renderer = image_renderer(self._renderer, has_tools)
        return renderer.ids(renderer.placeholder.text) if renderer and renderer.placeholder else []

    async def _passes_trial(self, placeholder: list[int]) -> bool:
        async with self._trying:
            if monotonic() >= self._trial_expires:
                self._has_passed = await sees(self._engine, placeholder, self._renderer.ids("Hi"))
                self._trial_expires = monotonic() + _TRIAL_SECONDS
            return self._has_passed
