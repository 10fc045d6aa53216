"""Asking an engine about images, which it answers only by generating: so each question costs it one token."""

import asyncio
from collections.abc import Sequence
from typing import Final, NamedTuple

from msgspec.structs import replace

from unspool.backend import BackendOutput
from unspool.chat.image_files import Image
from unspool.chat.sampling import Sampling
from unspool.engines.errors import is_outage
from unspool.engines.interface import EngineClient
from unspool.errors import BackendError, RequestError, UnspoolError
from unspool.prompts.renderer import PromptTooLong
from unspool.server.log import logger

# A white square of 64 by 64 pixels.
_TRIAL_PNG: Final = (
    b"iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAFElEQVR42mP8zwABTAyjjFEGyQwAzx8Bf7QK4E8AAAAASUVORK5CYII="
)


class _Prompt(NamedTuple):
    ids: Sequence[int]
    images: tuple[Image, ...] = ()


async def prompt_length(engine: EngineClient, prompt: Sequence[int], images: tuple[Image, ...]) -> int:
    """How many tokens the engine makes of a prompt with images."""
    length = await _ask(engine, _Prompt(prompt, images))
    if length is None:
        raise BackendError("The engine does not tell how many tokens the prompt's images take.")
    return length


async def sees(engine: EngineClient, placeholder: list[int], text: list[int]) -> bool:
    """Send an image. An engine that sees makes the prompt longer; another refuses, or drops it with no error.

    To fail is not to be blind. So a failure counts only if the engine then takes some `text`, and fails again.
    """
    trial = _prompt_of([_trial_image(tuple(placeholder))])
    answer = await _try(engine, trial)
    if isinstance(answer, UnspoolError):
        await _ask(engine, _Prompt(text))
        answer = await _try(engine, trial)
    if isinstance(answer, UnspoolError):
        logger.warning("The engine does not take images. %s", answer)
        return False
    return (answer or 0) > len(placeholder)


async def refused_images(engine: EngineClient, images: Sequence[Image]) -> list[Image]:
    """Those of the images that the engine refuses, each by itself, while it takes another. Halving finds them."""
    if not await _refuses(engine, images):
        return []
    if await _refuses(engine, [_trial_image(images[0].placeholder)]):
        return []
    if len(images) == 1:
        return list(images) if await _refuses(engine, images) else []
    half = len(images) // 2
    return [*await refused_images(engine, images[:half]), *await refused_images(engine, images[half:])]


def may_be_for_an_image(error: UnspoolError, images: Sequence[Image]) -> bool:
    """Whether an engine may have failed so for what one of the images holds. Some call that a fault of their own."""
    if not isinstance(error, RequestError):
        return not is_outage(error)
    if isinstance(error, PromptTooLong) or error.code == "context_length_exceeded":
        return False
    return error.param in (None, "messages", *(image.param for image in images))


async def _refuses(engine: EngineClient, images: Sequence[Image]) -> bool:
    answer = await _try(engine, _prompt_of(images))
    return isinstance(answer, UnspoolError) and may_be_for_an_image(answer, images)


async def _try(engine: EngineClient, prompt: _Prompt) -> int | UnspoolError | None:
    """As `_ask`, with a failure for an answer. To be down or busy is none."""
    try:
        return await _ask(engine, prompt)
    except UnspoolError as error:
        if is_outage(error):
            raise
        return error


def _trial_image(placeholder: tuple[int, ...]) -> Image:
    return Image("image/png", _TRIAL_PNG, "messages", 0, placeholder)


def _prompt_of(images: Sequence[Image]) -> _Prompt:
    """These images, and no text."""
    ids: list[int] = []
    placed = []
    for image in images:
        placed.append(replace(image, offset=len(ids)))
        ids += image.placeholder
    return _Prompt(ids, tuple(placed))


async def _ask(engine: EngineClient, prompt: _Prompt) -> int | None:
    """Have the engine write one token, and give the prompt's length if it tells that."""
    receiver = _LengthReceiver()
    flow = await engine.start(prompt.ids, Sampling(max_tokens=1, images=prompt.images), 0, receiver)
    try:
        return await asyncio.wait_for(receiver.length, engine.timeout)
    except TimeoutError:
        raise BackendError(f"The engine made no progress for {engine.timeout:g} seconds.", 504) from None
    finally:
        flow.close()


class _LengthReceiver:
    def __init__(self) -> None:
        self.length: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()

    def receive(self, output: BackendOutput) -> None:
        if (output.prompt_tokens is not None or output.finish_reason is not None) and not self.length.done():
            self.length.set_result(output.prompt_tokens)

    def fail(self, error: Exception) -> None:
        if not self.length.done():
            self.length.set_exception(error)
