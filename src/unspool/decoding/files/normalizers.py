"""The "normalizer" of a tokenizer.json. It is meant for input, but `tokenizers` also decodes some added tokens as it
would write them. Steps that change only unusual characters, such as a precompiled character map, are left out."""

import unicodedata

from unspool.decoding.files.reading import expect, optional, required


def normalize(text: str, normalizer: object) -> str:
    if normalizer is None:
        return text
    step = expect(normalizer, dict, "a normalizer")
    match kind := step.get("type"):
        case "Sequence":
            for member in required(step, "normalizers", list):
                text = normalize(text, member)
        case "Prepend" if text:
            text = required(step, "prepend", str) + text
        case "Replace" if old := optional(required(step, "pattern", dict), "String", ""):
            text = text.replace(old, required(step, "content", str))
        case "NFC" | "NFD" | "NFKC" | "NFKD":
            text = unicodedata.normalize(kind, text)
        case "Lowercase":
            text = text.lower()
        case "StripAccents":
            text = _without_accents(text)
        case "Strip":
            text = text.lstrip() if step.get("strip_left") else text
            text = text.rstrip() if step.get("strip_right") else text
        case "BertNormalizer":
            lowercase = optional(step, "lowercase", True)
            if optional(step, "strip_accents", lowercase):
                text = _without_accents(unicodedata.normalize("NFD", text))
            text = text.lower() if lowercase else text
    return text


def _without_accents(text: str) -> str:
    return "".join(character for character in text if unicodedata.category(character) != "Mn")
