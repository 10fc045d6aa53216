"""A quicker way to the ids of a byte-level BPE tokenizer: splintr, if it is installed and agrees with `tokenizers`."""

import os
import random
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING

from unspool.prompts.encoders.spellings import search

if TYPE_CHECKING:
    from splintr import AnyTokenizer

# A forked process inherits splintr's pool without its threads, and would wait on it for ever.
_PROCESS = os.getpid()
_SHORT = 2**13  # characters that are quick enough to encode with the GIL held
_FORGET_AFTER = 2**23  # characters; splintr bounds how many words it remembers, and not how long they are
_EMOJI = "\U0001f300-\U0001f64f\U0001f680-\U0001f6c5\U0001f90c-\U0001f9ff"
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
        self._unsettled = _unsettled()
        self._seen = 0

    def encode(self, text: str) -> list[int] | None:
        """The ids, unframed; None for a text that must be left to `tokenizers`, such as one with a guard."""
        if os.getpid() != _PROCESS or not (text.isascii() or search(self._unsettled, text, 0, 1) == len(text)):
            return None
        self._seen += len(text)
        if self._seen > _FORGET_AFTER:
            self._seen = 0
            self._tokenizer.clear_cache()
        if len(text) <= _SHORT:
            return self._tokenizer.encode_raw(text)
        # Only the batch methods let other threads run.
        flat, ids = memoryview(self._tokenizer.encode_batch_flat([text])[0]).cast("I"), []
        for start in range(0, len(flat), _SHORT):
            ids += flat[start : start + _SHORT].tolist()
        return ids


def shortcut_for(
    document: Callable[[], str], added: Sequence[str], exact: Callable[[str], list[int]]
) -> Shortcut | None:
    """`document` gives a tokenizer.json that frames nothing, and `exact` its ids."""
    try:
        import splintr

        shortcut = Shortcut(splintr.from_json_bytes(document().encode()))
    except (ImportError, OSError, ValueError):
        return None
    chance = random.Random(0)
    texts = ["".join(chance.choices([*_WORDS, *added[:8]], k=8)) for _ in range(200)]
    # Each added token with every neighbour that could change how it is read. The last text takes the batch method.
    texts += [f"{token} {token}a{token}\n{token}{token} a" for token in added]
    texts.append("".join(texts[:200]).ljust(_SHORT + 1))
    return shortcut if all(shortcut.encode(text) in (None, exact(text)) for text in texts) else None


@cache
def _unsettled() -> re.Pattern[str]:
    """Finds a character about which the two libraries, with their different versions of Unicode, could disagree."""

    def is_settled(code: int) -> bool:
        return unicodedata.ucd_3_2_0.category(chr(code)) == unicodedata.category(chr(code)) not in ("Cn", "Cs")

    runs = [list(codes) for settled, codes in groupby(range(0x10000), is_settled) if settled]
    return re.compile("[^" + "".join(f"\\u{run[0]:04x}-\\u{run[-1]:04x}" for run in runs) + _EMOJI + "]")
