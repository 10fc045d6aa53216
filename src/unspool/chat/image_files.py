"""An image file, whose type and size are read without unpacking it: a small file can unpack to gigabytes."""

import binascii
import re
import struct
import zlib
from typing import Final, NamedTuple

from msgspec import Struct

from unspool.interrupts import pause

# A view is of the request's body, which saves a copy.
Base64 = bytes | memoryview

MEDIA_TYPES: Final = ("image/png", "image/jpeg", "image/gif", "image/webp")

# JPEG's markers that start a frame, and so hold its size.
_FRAME_STARTS: Final = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN_START: Final = 0xDA
_IMAGE_END: Final = 0xD9
_SEGMENT_STARTS: Final = frozenset(range(0xC0, 0xFF)) - {0xD8}
# Any other byte after 0xFF is a scan's data, a restart in it, or padding.
_JPEG_MARKER: Final = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_WINDOW: Final = 2**18  # bytes that are searched between two pauses


class Image(Struct, frozen=True):
    """An image that has been checked, and its place in a prompt.

    `placeholder` is the ids that stand for it, from `offset` on. `param` is where the request has it.
    """

    media_type: str
    base64: Base64
    param: str
    offset: int = 0
    placeholder: tuple[int, ...] = ()

    @property
    def data(self) -> bytes:
        """The file's bytes."""
        return binascii.a2b_base64(self.base64)

    @property
    def url(self) -> str:
        """The file as a data URL."""
        return f"data:{self.media_type};base64,{str(self.base64, 'ascii')}"

    def __repr__(self) -> str:
        return f"<Image {self.media_type} at offset {self.offset}>"


class UnusableImage(Exception):
    """The model cannot be given an image. The text is the reason, as a clause about "it"."""


class ImageHeader(NamedTuple):
    media_type: str
    width: int
    height: int


def read_header(data: bytes) -> ImageHeader:
    """What the file says of itself, if it is whole. Its first bytes tell its type, whatever the client called it."""
    try:
        if data.startswith(b"\x89PNG\r\n\x1a\n"):
            header = ImageHeader("image/png", *_png_size(data))
        elif data.startswith(b"\xff\xd8\xff"):
            header = ImageHeader("image/jpeg", *_jpeg_size(data))
        elif data.startswith((b"GIF87a", b"GIF89a")):
            header = ImageHeader("image/gif", *_gif_size(data))
        elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
            header = ImageHeader("image/webp", *_webp_size(data))
        else:
            raise UnusableImage("it is not a PNG, JPEG, GIF or WebP file")
    except (struct.error, IndexError):
        raise _damaged() from None
    if not header.width or not header.height:
        raise _damaged()
    return header


def _png_size(data: bytes) -> tuple[int, int]:
    """Each chunk has a checksum, so any damage shows."""
    view, start, kind = memoryview(data), 8, b""
    while kind != b"IEND":
        pause()
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length
        if struct.unpack_from(">I", data, end)[0] != zlib.crc32(view[start + 4 : end]):
            raise _damaged()
        start = end + 4
    first, width, height = struct.unpack_from(">4sII", data, 12)
    if first != b"IHDR":
        raise _damaged()
    return width, height


def _jpeg_size(data: bytes) -> tuple[int, int]:
    """Go from marker to marker, since a thumbnail has an end of its own. Cameras put more data after the last."""
    width = height = 0
    has_scan = False
    start = _next_marker(data, 2)
    while (marker := data[start + 1]) != _IMAGE_END:
        if marker not in _SEGMENT_STARTS:
            raise _damaged()
        if marker in _FRAME_STARTS and not has_scan:
            height, width = struct.unpack_from(">HH", data, start + 5)
        has_scan = has_scan or marker == _SCAN_START
        [length] = struct.unpack_from(">H", data, start + 2)
        start = _next_marker(data, start + 2 + length)
    if not has_scan:
        raise _damaged()
    return width, height


def _next_marker(data: bytes, start: int) -> int:
    for position in range(start, len(data), _WINDOW):
        pause()
        if found := _JPEG_MARKER.search(data, position, position + _WINDOW + 1):
            return found.start()
    raise _damaged()


def _gif_size(data: bytes) -> tuple[int, int]:
    """Go from block to block. A frame may reach past the size in the header, and some programs write no trailer."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    start = 13 + _palette_bytes(flags)
    has_frame = False
    while (kind := data[start : start + 1]) not in (b";", b""):
        if kind == b",":
            left, top, frame_width, frame_height, flags = struct.unpack_from("<4HB", data, start + 1)
            width, height = max(width, left + frame_width), max(height, top + frame_height)
            start = _after_sub_blocks(data, start + 11 + _palette_bytes(flags))
            has_frame = True
        elif kind == b"!":
            start = _after_sub_blocks(data, start + 2)
        elif kind == b"\0":  # padding
            pause()
            start += 1
        else:
            raise _damaged()
    if not has_frame:
        raise _damaged()
    return width, height


def _palette_bytes(flags: int) -> int:
    return 3 * 2 ** ((flags & 7) + 1) if flags & 0x80 else 0


def _after_sub_blocks(data: bytes, start: int) -> int:
    """Each starts with its length, and the last is empty."""
    while True:
        pause()
        length = data[start]
        start += 1 + length
        if not length:
            return start


def _webp_size(data: bytes) -> tuple[int, int]:
    length, kind = struct.unpack_from("<I4x4s", data, 4)
    if len(data) < 8 + length:
        raise _damaged()
    if kind == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return width & 0x3FFF, height & 0x3FFF
    if kind == b"VP8L":
        [bits] = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if kind == b"VP8X":
        width, height = (int.from_bytes(each, "little") for each in struct.unpack_from("3s3s", data, 24))
        return width + 1, height + 1
    raise _damaged()


def _damaged() -> UnusableImage:
    return UnusableImage("it is damaged or cut short")
