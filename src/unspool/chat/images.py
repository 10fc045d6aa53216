"""A request's images: checking each, and rule 26 for one that cannot be used.

Only data URLs are taken. Nothing is fetched, and an engine gets base64 that has been checked, under a type that we
have read off the file, so no string of the client's reaches it as a URL or a path.
"""

import binascii
import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, TypeVar
from urllib.parse import unquote_to_bytes

from msgspec.structs import replace

from unspool.chat.fields import refuse
from unspool.chat.image_files import MEDIA_TYPES, Base64, Image, UnusableImage, read_header
from unspool.chat.request import ChatMessage, Media, Part, Text
from unspool.interrupts import pause

T = TypeVar("T")

_DATA_URL: Final = re.compile(r"\s{0,8}data:[^,]{0,200}; ?base64,", re.IGNORECASE)
_LONGEST_REFERENCE: Final = 128
_PIECE: Final = 2**18  # characters that are decoded between two pauses
_FROM_URL_SAFE: Final = bytes.maketrans(b"-_", b"+/")
# No piece may end inside an escape, such as `%2B` or JSON's `\u002B`.
_ESCAPE_START: Final = re.compile(rb"[%\\]")
_LONGEST_ESCAPE: Final = 6


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageReader:
    """Reads images within these limits.

    `attached` has the base64 for references that stand in a URL's place. `refused` has the `digest` of each image that
    the engine cannot read.
    """

    most_images: int | None = None
    most_bytes: int | None = None
    most_pixels: int | None = None
    media_types: Sequence[str] = MEDIA_TYPES
    attached: Mapping[str, Base64] = field(default_factory=dict)
    refused: Collection[bytes] = ()

    def read_all(self, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
        """The messages, with each image read. One that cannot be used is refused if new, and else a line of text."""
        found = [part for message in messages for part in images_of(message)]
        if self.most_images and len(found) > self.most_images:
            refuse(found[self.most_images].param, f"a request can have at most {self.most_images} images")
        new = new_media(messages)
        return [self._message(message, new) if images_of(message) else message for message in messages]

    def _message(self, message: ChatMessage, new: list[Media]) -> ChatMessage:
        content: list[Part] = []
        for part in message.content:
            if isinstance(part, Media) and part.kind == "image":
                try:
                    part = replace(part, image=self._image(part.url or "", part.param))
                except UnusableImage as reason:
                    assert isinstance(part, Media)
                    if part in new:
                        refuse(part.param, f"this image cannot be used, since {reason}")
                    part = Text(f"[The {message.role}'s image is left out, since {reason}.]")
            content.append(part)
        return replace(message, content=tuple(content))

    def _image(self, url: str, param: str) -> Image:
        start = _DATA_URL.match(url)
        if start is None:
            raise UnusableImage("it has no data URL or source of base64, and nothing is ever fetched")
        text = url[start.end() :]
        base64 = self.attached.get(text[:_LONGEST_REFERENCE]) or text.encode(errors="replace")
        # This leaves room for line breaks.
        self._check_bytes(len(base64) // 2)
        try:
            data = _decoded(base64)
        except binascii.Error:
            base64 = tidied(base64)
            try:
                data = _decoded(base64)
            except binascii.Error:
                raise UnusableImage("its base64 is not valid") from None
        self._check_bytes(len(data))

        media_type, width, height = read_header(data)
        if self.most_pixels and width * height > self.most_pixels:
            raise UnusableImage(f"it has {width} by {height} pixels, and the limit is {self.most_pixels} in all")
        if media_type not in self.media_types:
            raise UnusableImage(f"it is {media_type}, and the engine takes only {', '.join(self.media_types)}")
        if self.refused and digest(base64) in self.refused:
            raise UnusableImage("the engine cannot read it")
        return Image(media_type, base64, param)

    def _check_bytes(self, size: int) -> None:
        if self.most_bytes and size > self.most_bytes:
            raise UnusableImage(f"it is over the limit of {self.most_bytes} bytes")


def images_of(message: ChatMessage) -> list[Media]:
    """The message's images. An assistant has none: no model that writes text has been trained on its own."""
    if message.role == "assistant":
        return []
    return [part for part in message.content if isinstance(part, Media) and part.kind == "image"]


def has_read_images(messages: Sequence[ChatMessage]) -> bool:
    return any(part.image for message in messages for part in images_of(message))


def new_media(messages: Sequence[ChatMessage]) -> list[Media]:
    """Rule 26: what a user has just sent, which can be refused without ending the conversation for good."""
    if not messages or messages[-1].role != "user":
        return []
    # A client may put reminders between a result and the picture that belongs to it.
    before = next((each.role for each in reversed(messages) if each.role in ("assistant", "tool")), None)
    if before == "tool":
        return []
    return [part for part in messages[-1].content if isinstance(part, Media)]


def cannot_take(part: Media) -> str:
    """Why a new part that has not been read is refused."""
    if part.kind == "image":
        return "the model takes only text, so it cannot take this image"
    return f"only text and images can be given to a model, and not this {part.kind}"


def spliced(values: list[T], images: Sequence[Image], runs: Sequence[list[T]]) -> list[T]:
    """The values that go with a prompt's ids, with a run in place of each image's placeholder."""
    result: list[T] = []
    end = 0
    for image, run in zip(images, runs, strict=True):
        result += values[end : image.offset] + run
        end = image.offset + len(image.placeholder)
    return result + values[end:]


def digest(base64: Base64) -> bytes:
    """What an image is known by, in stored responses and among those that the engine has refused."""
    return hashlib.sha256(base64).digest()


def tidied(base64: Base64, unescape: Callable[[bytes], bytes] = bytes) -> bytes:
    """Standard base64, of the kinds that tools write: in lines, without padding, or spelled or escaped for URLs.

    It goes piece by piece, and gives each to `unescape` first.
    """
    pieces: list[bytes] = []
    start = 0
    while start < len(base64):
        pause()
        escape = _ESCAPE_START.search(base64, start + _PIECE - _LONGEST_ESCAPE, start + _PIECE)
        end = escape.start() if escape else start + _PIECE
        piece = unescape(bytes(base64[start:end]))
        if b"%" in piece:
            piece = unquote_to_bytes(piece)
        pieces.append(piece.translate(_FROM_URL_SAFE, b" \t\r\n"))
        start = end
    while pieces and not pieces[-1].rstrip(b"="):
        pieces.pop()
    if pieces:
        pieces[-1] = pieces[-1].rstrip(b"=")
    return b"".join([*pieces, b"=" * (-sum(map(len, pieces)) % 4)])


def _decoded(base64: Base64) -> bytes:
    """Only standard base64 passes, since some engines take no other."""
    pieces: list[bytes] = []
    for start in range(0, len(base64), _PIECE):
        pause()
        if pieces and len(pieces[-1]) < _PIECE // 4 * 3:
            raise binascii.Error("padding before the end")
        pieces.append(binascii.a2b_base64(base64[start : start + _PIECE], strict_mode=True))
    data = b"".join(pieces)
    if len(base64) != (len(data) + 2) // 3 * 4:
        raise binascii.Error("too much padding")
    return data
