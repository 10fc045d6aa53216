"""Text on which tokenizers tend to differ."""

import random

BITS = [
    *("a", "the", "The", "HTTP", "camelCase", "É", "é", "ß", "ǅ", "ſ", "İ", "Привет", "مرحبا", "नमस्ते", "สวัสดี", "ʰ"),
    *(
        "世界",
        "こん",
        "カナ",
        "ｶ",
        "안녕",
        "𠀀",
        "𐐀",
        "🎉",
        "👩‍👧",
        "\u0301",
        "\u200c",
        "\ufeff",
        "\ue000",
        "\x01",
        "\x1c",
    ),
    *("'s", "'S", "'re", "'LL", "'", "’", "1", "23", "4567", "½", "٣", "Ⅳ", "▁", "Ġ", "。", "，", "！", "€", "…"),
    *(" ", " ", " ", "  ", " " * 19, "\n", "\n", "\n\n", "\r\n", "\r", "\t", "\v", "\x85", "\xa0", "\u2003", "\u3000"),
    *'!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~',
]


def awkward(size, extra=(), without=""):
    bits = [bit for bit in BITS if not set(bit) & set(without)]
    return "".join(random.Random(size).choices([*bits, *extra], k=size))
