"""A prompt with images: ids with one unexpanded placeholder for each, and the images in order. The engine expands them.

`placeholders` tells how an image gets through the template.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from unspool.chat.fields import refuse
from unspool.chat.image_files import Image
from unspool.chat.request import ChatMessage, ChatRequest, Media, Part, Text
from unspool.decoding.packed import PackedIds
from unspool.errors import RequestError
from unspool.prompts.adapter import TemplateAdapter
from unspool.prompts.encoder import Encoder
from unspool.prompts.placeholders import MARK, MarkedTemplate, Placeholder, find_placeholder, mark
from unspool.prompts.renderer import Opening, Renderer, fitting

_MOVED = "[The image is in the next message.]"


class ImagePrompt(NamedTuple):
    ids: Sequence[int]
    images: tuple[Image, ...]


class ImageRenderer(Renderer):
    """Renders messages whose images have been read. Get one from `image_renderer`.

    With no `placeholder` the engine writes the model's tokens for an image itself, so its place has no ids.
    """

    def __init__(self, base: Renderer, placeholder: Placeholder | None) -> None:
        super().__init__(base.vocabulary, base.format)
        self.placeholder = placeholder
        self._encoder = base.encoder
        self._marked_adapters: dict[bool, TemplateAdapter] = {}
        if placeholder:
            self._special |= placeholder.tokens  # so that no system prompt can spell one either

    @cached_property
    def encoder(self) -> Encoder:
        return self._encoder

    def adapter(self, has_tools: bool) -> TemplateAdapter:
        if has_tools not in self._marked_adapters:
            adapter, template = super().adapter(has_tools), self.template(has_tools)
            assert template is not None
            self._marked_adapters[has_tools] = adapter.through(
                MarkedTemplate(**vars(template), placeholder=self.placeholder)
            )
        return self._marked_adapters[has_tools]

    def image_prompt(self, request: ChatRequest, opening: Opening = "turn", context: int | None = None) -> ImagePrompt:
        """The ids for a request, and its images. The engine's prompt is longer, so it may yet overflow the context."""
        self.check_size(request, context)
        messages, images = self.marked(request.messages)
        text = self.prompt_text(replace(request, messages=messages), opening)
        param = request.names.messages
        if self.placeholder:
            text, images = self.unmarked(text, images)
            packed = fitting(self.encoder.encode_prompt(text, context), param, context)
            ids = fitting(self.encoder.started(packed), param, context).tolist()
            return ImagePrompt(ids, self.placed(ids, images))

        first, *rest = MARK.split(text)[::2]
        ids = self.encoder.started(self._encode_piece(first, param, context)).tolist()
        placed = []
        for image, following in zip(_in_order(text, images), rest, strict=True):
            placed.append(replace(image, offset=len(ids)))
            ids = fitting(ids + self._encode_piece(following, param, context).tolist(), param, context)
        return ImagePrompt(ids, tuple(placed))

    def marked(self, messages: Sequence[ChatMessage]) -> tuple[list[ChatMessage], list[Image]]:
        """The messages with a mark for each image, and the images by their marks' numbers.

        Where the template shows no image, as in some tools' results, it moves to a user's message after the last.
        """
        images: list[Image] = []
        marked: list[ChatMessage] = []
        for role, run in groupby(messages, lambda each: "system" if each.role == "developer" else each.role):
            moved: list[Part] = []
            for message in run:
                content: list[Part] = []
                for part in message.content:
                    if isinstance(part, Media) and part.image:
                        images.append(part.image)
                        part = Text(mark(len(images) - 1))
                        if self.placeholder and role not in self.placeholder.roles:
                            moved.append(part)
                            part = Text(_MOVED)
                    content.append(part)
                marked.append(replace(message, content=tuple(content)))
            if moved:
                marked.append(ChatMessage("user", tuple(moved)))
        return marked, images

    def unmarked(self, text: str, images: list[Image]) -> tuple[str, list[Image]]:
        """A rendering with the placeholder for each mark, and the images in its order."""
        assert self.placeholder
        return self.placeholder.text.join(MARK.split(text)[::2]), _in_order(text, images)

    def placed(self, ids: list[int], images: list[Image]) -> tuple[Image, ...]:
        """The images, each with the place of its placeholder among the ids."""
        assert self.placeholder
        tokens = {self.vocabulary.added_tokens[token] for token in self.placeholder.tokens}
        each = sum(token in tokens for token in self.ids(self.placeholder.text))
        places = [place for place, token in enumerate(ids) if token in tokens]
        if len(places) != each * len(images):
            raise RequestError(f"The prompt's placeholders do not match its {len(images)} images.", "messages")
        return tuple(
            replace(image, offset=first, placeholder=tuple(ids[first : last + 1]))
            for image, first, last in zip(images, places[::each], places[each - 1 :: each], strict=True)
        )

    def _encode_piece(self, text: str, param: str, context: int | None) -> PackedIds:
        """Encode the text before, between or after images. Unlike a prompt, it may be empty."""
        if not text:
            return PackedIds([], len(self.vocabulary))
        return fitting(self.encoder.encode_prompt(text, context), param, context)


_renderers: WeakKeyDictionary[Renderer, dict[bool | None, ImageRenderer | None]] = WeakKeyDictionary()


def image_renderer(base: Renderer, has_tools: bool, *, needs_placeholder: bool = True) -> ImageRenderer | None:
    """The renderer for a model's requests with images. None if it needs a placeholder, and the template has none."""
    known, key = _renderers.setdefault(base, {}), has_tools if needs_placeholder else None
    if key not in known:
        if not needs_placeholder:
            known[key] = ImageRenderer(base, None)
        else:
            template = base.template(has_tools)
            placeholder = template and find_placeholder(template, base.vocabulary.added_tokens, has_tools)
            known[key] = ImageRenderer(base, placeholder) if placeholder else None
    return known[key]


def _in_order(text: str, images: list[Image]) -> list[Image]:
    """The images in the order of their marks. A remedy may have changed it, and a template may have dropped one."""
    numbers = [int(number) for number in MARK.findall(text)]
    for number in set(range(len(images))).difference(numbers):
        refuse(images[number].param, "the chat template leaves this image out")
    return [images[number] for number in numbers]
