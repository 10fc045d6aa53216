"""The tokenizer.json of Hugging Face's `tokenizers`."""

from dataclasses import replace
from typing import Any

from unspool.decoding.edits import TEXT_CLEAN_UP
from unspool.decoding.files.configs import added_token
from unspool.decoding.files.decoder_chain import chain_rules
from unspool.decoding.files.normalizers import normalize
from unspool.decoding.files.reading import Unreadable, by_id, optional, required
from unspool.decoding.rules import Rules
from unspool.decoding.settings import AddedToken, Settings


def read_tokenizer_json(document: dict[str, Any], settings: Settings) -> Rules:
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
    cleans_up = settings.clean_up_spaces and (not is_bpe or settings.clean_up_bpe_spaces)
    return replace(rules, unused_ids=unused_ids, edits=rules.edits + (TEXT_CLEAN_UP if cleans_up else ()))


def _model_tokens(model: dict[str, Any]) -> dict[int, str]:
    vocab = model.get("vocab")
    if isinstance(vocab, dict) and set(map(type, vocab.values())) <= {int}:
        return dict(zip(vocab.values(), vocab, strict=True))
    if isinstance(vocab, list) and all(type(entry) is list and entry and type(entry[0]) is str for entry in vocab):
        return {id: entry[0] for id, entry in enumerate(vocab)}
    raise Unreadable('its "vocab" should be ids by token, or a list of tokens with their scores')


def _merge_added_tokens(own: dict[int, AddedToken], tokens: dict[int, str], settings: Settings) -> None:
    """As in transformers, the config files may add tokens and make them special, but cannot give an id a new text."""
    added = {id: token for id, token in settings.added_tokens.items() if tokens.get(id, token.text) == token.text}
    for id, token in own.items():
        made_special = id in added and added[id].text == token.text and added[id].special
        added[id] = token._replace(special=token.special or made_special)
    missing = {*settings.named_tokens.values(), *settings.unnamed_tokens} - {token.text for token in added.values()}
    if missing:
        added |= {id: AddedToken(text, special=True) for id, text in tokens.items() if text in missing}
    settings.added_tokens = added
