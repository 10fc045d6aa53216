"""WordPiece as llama.cpp does it, for embedding models."""

import string
import unicodedata
from collections.abc import Mapping
from functools import lru_cache

from unspool.decoding.loaders.spelling import SPACE_MARK
from unspool.prompts.encoders.fragments import Plain
from unspool.prompts.encoders.merging import by_word

_CHINESE = (
    *((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF)),
    *((0x2A700, 0x2B81F), (0x2B920, 0x2CEAF), (0x2F800, 0x2FA1F)),
)


def word_piece(ids: Mapping[str, int], unknown: int, lowercase: bool, strip_accents: bool) -> Plain:
    longest = max(map(len, ids))

    @lru_cache(maxsize=2**14)
    def normalized(character: str) -> str:
        """With spaces around it if it is a word of its own."""
        if strip_accents:
            character = unicodedata.normalize("NFD", character)[0]
        category = unicodedata.category(character)
        if category[0] == "Z" or character in "\t\n\v\f\r\x85":
            return " "
        if category in ("Cc", "Cf", "Co") or character == "\ufffd" or (strip_accents and category[0] == "M"):
            return ""
        is_chinese = any(first <= ord(character) <= last for first, last in _CHINESE)
        if is_chinese or category[0] == "P" or character in string.punctuation:
            return f" {character} "
        return character.lower()[0] if lowercase else character

    def encode_word(word: str) -> list[int]:
        word, start, found = SPACE_MARK + word, 0, []
        while start < len(word):
            ends = range(min(len(word), start + longest), start, -1)
            end = next((end for end in ends if word[start:end] in ids), None)
            if end is None:
                return [unknown]
            found.append(ids[word[start:end]])
            start = end
        return found

    return lambda text: by_word("".join(map(normalized, text)).split(), encode_word)
