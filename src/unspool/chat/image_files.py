"""An image file, whose type and size are read without unpacking it: a small file can unpack to gigabytes."""

import binascii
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
    except struct.error:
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
    start = 2
    while True:
        pause()
        sign, marker, length = struct.unpack_from(">BBH", data, start)
        if sign != 0xFF:
            raise _damaged()
        if marker in _FRAME_STARTS:
            break
        start += 1 if marker == 0xFF else 2 + length  # 0xFF pads
    if data.rfind(b"\xff\xd9", start) < 0:  # the end marker, after which cameras put data of their own
        raise _damaged()
    height, width = struct.unpack_from(">HH", data, start + 5)
    return width, height


def _gif_size(data: bytes) -> tuple[int, int]:
    if data.rfind(b"\0;", 13) < 0:  # the last block's end, and the trailer
        raise _damaged()
    width, height = struct.unpack_from("<HH", data, 6)
    return width, height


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
