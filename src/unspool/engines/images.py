"""Sending images to an engine over HTTP, and keeping text as text where it encodes such a prompt again."""

import asyncio
from collections.abc import Sequence
from functools import cached_property
from typing import Final

import msgspec

from unspool.chat.image_files import Base64, Image
from unspool.engines.spelling import ZERO_WIDTH_SPACE, Speller
from unspool.model import Model, renderer_of

# These stand in a request's body for each image in turn, as bare base64 or as a data URL. No other JSON holds the byte.
_GAP: Final = b"\1"
BASE64: Final = msgspec.Raw(b'"\1"')


def data_url(image: Image) -> msgspec.Raw:
    return msgspec.Raw(b'"data:%b;base64,\1"' % image.media_type.encode())


def with_images(body: Sequence[bytes], images: Sequence[Image]) -> list[Base64]:
    """The parts of a body, with each image in its gap. None is copied, however many choices a request has."""
    parts: list[Base64] = []
    pending = iter(images)
    for part in body:
        first, *rest = part.split(_GAP)
        parts.append(first)
        for following in rest:
            parts += next(pending).base64, following
    return parts


class Respeller:
    """Prepares a prompt for an engine that makes text of it, and would find a token wherever a user has spelled one."""

    def __init__(self, model: Model) -> None:
        self._model = model

    async def ids(self, prompt: list[int]) -> list[int]:
        """The prompt, with a zero-width space in each such spelling."""
        return await asyncio.to_thread(self._ids, prompt)

    async def texts(self, prompt: list[int], images: Sequence[Image]) -> list[str]:
        """The same as text: what comes before the first image, and what follows each."""
        offsets = [image.offset for image in images]
        pieces = [prompt[start:end] for start, end in zip([0, *offsets], [*offsets, len(prompt)], strict=True)]
        return await asyncio.to_thread(lambda: list(map(self._speller.prompt, pieces)))

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._model)

    def _ids(self, prompt: list[int]) -> list[int]:
        text = self._speller.prompt(prompt)
        return renderer_of(self._model).ids(text) if ZERO_WIDTH_SPACE in text else prompt
