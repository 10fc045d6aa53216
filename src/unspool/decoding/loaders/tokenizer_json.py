"""The tokenizer.json of Hugging Face's `tokenizers`."""

import unicodedata
from dataclasses import replace
from typing import Any, Required, TypedDict

import msgspec

from unspool.decoding.loaders.configs import added_token
from unspool.decoding.loaders.decoder_chain import chain_rules
from unspool.decoding.loaders.reading import Unreadable, by_id, expect, optional, required
from unspool.decoding.loaders.settings import AddedToken, TokenizerSettings
from unspool.decoding.rules import TEXT_CLEAN_UP, DecodingRules


class _Model(TypedDict, total=False):
    type: Any
    vocab: Any
    merges: msgspec.Raw


class _Document(TypedDict, total=False):
    model: Required[_Model]
    added_tokens: Any
    normalizer: Any
    decoder: Any


def without_merges(text: str) -> dict[str, Any] | None:
    """What decoding needs of a tokenizer.json, which is not its merges. None for any other file."""
    try:
        document = msgspec.json.decode(text, type=_Document)
    except ValueError:
        return None
    if "merges" in document["model"]:
        document["model"]["merges"] = msgspec.Raw()  # it would keep the whole text alive
    return dict(document)


def read_tokenizer_json(document: dict[str, Any], settings: TokenizerSettings) -> DecodingRules:
    """Read the tokens and the decoder of a tokenizer.json."""
    model = required(document, "model", dict)
    tokens = _model_tokens(model)
    own = {}
    for entry in optional(document, "added_tokens", list[Any]()):
        token = added_token(entry)
        own[required(entry, "id", int)] = token
    _merge_added_tokens(own, tokens, settings)
    for id, token in settings.added_tokens.items():
        tokens[id] = normalize(token.text, document.get("normalizer")) if token.normalized else token.text

    listed = by_id(tokens)
    rules = chain_rules([token or "" for token in listed], document.get("decoder"))
    unused_ids = frozenset(id for id, token in enumerate(listed) if token is None)
    for id in unused_ids:
        rules.pieces[id] = b""
    is_bpe = model.get("type", "BPE" if "merges" in model else None) == "BPE"
    edits = rules.edits
    if settings.clean_up_spaces and (not is_bpe or settings.clean_up_bpe_spaces):
        edits += TEXT_CLEAN_UP
    return replace(rules, unused_ids=unused_ids, edits=edits)


def _model_tokens(model: dict[str, Any]) -> dict[int, str]:
    vocab = model.get("vocab")
    if isinstance(vocab, dict) and set(map(type, vocab.values())) <= {int}:
        return dict(zip(vocab.values(), vocab, strict=True))
    if isinstance(vocab, list) and all(type(entry) is list and entry and type(entry[0]) is str for entry in vocab):
        return {id: entry[0] for id, entry in enumerate(vocab)}
    raise Unreadable('its "vocab" should be ids by token, or a list of tokens with their scores')


def _merge_added_tokens(own: dict[int, AddedToken], tokens: dict[int, str], settings: TokenizerSettings) -> None:
    """Join the file's `own` added tokens with those in the settings.

    As in transformers, the config files may add tokens and make them special, but cannot give an id a new text.
    """
    added = {id: token for id, token in settings.added_tokens.items() if tokens.get(id, token.text) == token.text}
    for id, token in own.items():
        made_special = id in added and added[id].text == token.text and added[id].special
        added[id] = token._replace(special=token.special or made_special)
    missing = {*settings.named_tokens.values(), *settings.unnamed_tokens} - {token.text for token in added.values()}
    if missing:
        added |= {id: AddedToken(text, special=True) for id, text in tokens.items() if text in missing}
    settings.added_tokens = added


def normalize(text: str, normalizer: object) -> str:
    """Apply a normalizer, as `tokenizers` does to decode some added tokens. Steps for rare characters are left out."""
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
            if step.get("strip_left"):
                text = text.lstrip()
            if step.get("strip_right"):
                text = text.rstrip()
        case "BertNormalizer":
            lowercase = optional(step, "lowercase", True)
            if optional(step, "strip_accents", lowercase):
                text = _without_accents(unicodedata.normalize("NFD", text))
            if lowercase:
                text = text.lower()
    return text


def _without_accents(text: str) -> str:
    return "".join(character for character in text if unicodedata.category(character) != "Mn")
