"""A conversation's images: reading them, giving them back, and expanding their placeholders for a trainer."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from unspool.chat.images import ImageReader, has_read_images, images_of
from unspool.chat.request import ChatMessage, Media, Text
from unspool.prompts.images import ImageRenderer, image_renderer
from unspool.prompts.renderer import Renderer


class Expanded(NamedTuple):
    """A conversation as the model takes it. The three lists have one length."""

    ids: list[int]
    mask: list[bool]
    logprobs: list[float]


def read_images(
    renderer: Renderer, messages: list[ChatMessage], has_tools: bool
) -> tuple[list[ChatMessage], ImageRenderer | None]:
    """The messages with their images read, and the renderer for those. None if the model is given no image."""
    seeing = image_renderer(renderer, has_tools) if any(map(images_of, messages)) else None
    if seeing is None:
        return messages, None
    messages = ImageReader().read_all(messages)
    return messages, seeing if has_read_images(messages) else None


def as_text(messages: list[ChatMessage]) -> list[ChatMessage]:
    """The messages with a line of text for each image, for renderings that only look at what is around them."""
    return [replace(each, content=(Text(each.text),)) if images_of(each) else each for each in messages]


def to_dict(message: ChatMessage) -> dict[str, Any]:
    """The message in OpenAI's shape, with a part for each image that the model was given."""
    written = message.to_dict()
    if has_read_images([message]):
        written["content"] = [
            {"type": "image_url", "image_url": {"url": part.image.url}}
            if isinstance(part, Media) and part.image
            else {"type": "text", "text": replace(message, content=(part,)).text}
            for part in message.content
        ]
    return written
