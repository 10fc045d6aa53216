"""A quicker way to the ids of a byte-level BPE tokenizer: splintr, if it is installed and agrees with `tokenizers`."""

import os
import random
import unicodedata
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from unspool.decoding.packed import pack
from unspool.interrupts import before_long_call, pause
from unspool.prompts.encoders.spellings import WINDOW

if TYPE_CHECKING:
    from splintr import AnyTokenizer

# A forked process inherits splintr's pool without its threads, and would wait on it for ever.
_PROCESS = os.getpid()
_SHORT = 2**13  # characters that are quick enough to encode with the GIL held
_LONG = 2**16  # and on the event loop
_FORGET_AFTER = 2**23  # characters; splintr bounds how many words it remembers, and not how long they are
_ASCII = bytes(range(128))
_EMOJI = (
    *((0x23E9, 0x23FA), (0x2600, 0x2767), (0x2795, 0x27BF), (0x2B00, 0x2B55), (0x1F1E6, 0x1F1FF)),
    *((0x1F300, 0x1F64F), (0x1F680, 0x1F6C5), (0x1F7E0, 0x1F7EB), (0x1F90C, 0x1F9FF)),
)
_WORDS = (
    *("a", " the", "The", "HTTP", "camelCase", "snake_case", "'s", "'LL", "’", "1", "23", "4567890", "½", "٣"),
    *(
        "É",
        "e\u0301",
        "ſ",
        "Привет",
        "مرحبا",
        "नमस्ते",
        "世界",
        "こん",
        "안녕",
        "🎉",
        "👩‍👧",
        "。",
        "€",
        "▁",
        "Ġ",
        "\x01",
    ),
    *(" ", " ", "  ", " " * 19, "\n", "\n\n", "\r\n", "\t", "\x85", "\xa0", "\u3000", *'.,;/\\"{}<|>_-'),
)


class Shortcut:
    """Encodes with splintr the texts on which it agrees with `tokenizers`."""

    def __init__(self, tokenizer: "AnyTokenizer") -> None:
        self._tokenizer = tokenizer
        self._settled: set[str] = set()  # the characters beyond ASCII that were found to be so
        self._seen = 0

    def encode(self, text: str) -> bytes | None:
        """The ids, unframed and packed; None for a text that is left to `tokenizers`, such as one with a guard."""
        if os.getpid() != _PROCESS or not (text.isascii() or self._is_settled(text)):
            return None
        self._seen += len(text)
        if self._seen > _FORGET_AFTER:
            self._seen = 0
            self._tokenizer.clear_cache()
        if len(text) <= _SHORT:
            return self._tokenizer.encode_flat(text)
        if len(text) > _LONG:
            before_long_call()
        # Only the batch methods let other threads run.
        return self._tokenizer.encode_batch_flat([text])[0]

    def _is_settled(self, text: str) -> bool:
        for start in range(0, len(text), WINDOW):
            pause()
            rare = text[start : start + WINDOW].encode().translate(None, _ASCII).decode()
            if not self._settled.issuperset(rare):
                new = set(rare) - self._settled
                if not all(map(_is_settled, new)):
                    return False
                self._settled |= new
        return True


def shortcut_for(
    document: Callable[[], bytes], added: Sequence[str], exact: Callable[[str], list[int]]
) -> Shortcut | None:
    """`document` gives a tokenizer.json that frames nothing, and `exact` its ids."""
    try:
        import splintr

        shortcut = Shortcut(splintr.from_json_bytes(document()))
    except (ImportError, OSError, ValueError):
        return None
    chance = random.Random(0)
    texts = ["".join(chance.choices([*_WORDS, *added[:8]], k=8)) for _ in range(200)]
    # Each added token with every neighbour that could change how it is read. The last text takes the batch method.
    texts += [f"{token} {token}a{token}\n{token}{token} a" for token in added]
    texts.append("".join(texts[:200]).ljust(_SHORT + 1))
    return shortcut if all(shortcut.encode(text) in (None, pack(exact(text))) for text in texts) else None


def _is_settled(character: str) -> bool:
    """Whether the two libraries, with their different versions of Unicode, are sure to agree about it."""
    code, category = ord(character), unicodedata.category(character)
    if code < 0x10000 and category == unicodedata.ucd_3_2_0.category(character) != "Cn":
        return True
    return any(first <= code <= last for first, last in _EMOJI)
