"""The Tokenizer of OpenVINO GenAI.

It lists its tokens, but its rules are a compiled graph. So we ask it to decode a few telling sequences, and check the
rules that we conclude against a sample of its vocabulary.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

from unspool.decoding.decoder import Decoder
from unspool.decoding.edits import TEXT_CLEAN_UP, StreamEdit, Strip
from unspool.decoding.files.configs import named_templates
from unspool.decoding.files.reading import Unreadable, by_id
from unspool.decoding.files.spelling import BYTE_TOKENS, SPACE_MARK
from unspool.decoding.rules import Rules
from unspool.decoding.settings import AddedToken, Settings
from unspool.decoding.table import Table

_SAMPLE_SIZE = 500


def open_converted(folder: Path) -> Any:
    try:
        return import_module("openvino_genai").Tokenizer(folder)
    except ImportError:
        raise Unreadable(
            "it has only OpenVINO's tokenizer. Add its tokenizer.json, or install openvino-genai"
        ) from None
    except RuntimeError as error:
        raise Unreadable(f"OpenVINO GenAI cannot open its tokenizer ({' '.join(str(error).split())})") from error


def read_openvino(tokenizer: Any, settings: Settings) -> Rules:
    try:
        listed = by_id({id: token for token, id in tokenizer.get_vocab().items()})
    except RuntimeError as error:
        raise _unreadable() from error
    has_byte_tokens = b"<0x0A>" in listed
    pieces = [_from_marked(token or b"") if has_byte_tokens else token or b"" for token in listed]
    word = next((id for id, piece in enumerate(pieces) if piece.startswith(b" ") and piece[1:].isalpha()), None)
    if word is None:
        raise _unreadable()
    word_text = tokenizer.decode([word])
    for id, token in enumerate(listed):
        if token is None:  # the list has each spelling once
            pieces[id] = tokenizer.decode([word, id], False).removeprefix(word_text).encode()

    edits: tuple[StreamEdit, ...] = () if word_text.startswith(" ") else (Strip(" ", 1, 0),)
    if b" " in pieces and b"." in pieces:
        cleans_up = tokenizer.decode([word, pieces.index(b" "), pieces.index(b".")]) == word_text + "."
    else:
        cleans_up = b" ." in pieces and tokenizer.decode([word, pieces.index(b" .")]) == word_text + "."
    rules = Rules(pieces, edits=edits + (TEXT_CLEAN_UP if cleans_up else ()), replace_each_byte=has_byte_tokens)
    _check(tokenizer, rules, word)
    _note_tokens(tokenizer, pieces, settings)
    return rules


def _from_marked(token: bytes) -> bytes:
    return BYTE_TOKENS.get(token.decode(errors="replace")) or token.replace(SPACE_MARK.encode(), b" ")


def _check(tokenizer: Any, rules: Rules, word: int) -> None:
    decoder = Decoder(Table(rules), False, frozenset())
    sample = [[word, id, word] for id in range(0, len(rules.pieces), len(rules.pieces) // _SAMPLE_SIZE + 1)]
    for ids, theirs in zip(sample, tokenizer.decode(sample, False), strict=True):
        ours = decoder.feed(ids) + decoder.finish()
        # What becomes of invalid bytes is an option of the conversion.
        if ours != theirs and "\ufffd" not in ours:
            raise _unreadable()


def _note_tokens(tokenizer: Any, pieces: list[bytes], settings: Settings) -> None:
    settings.added_tokens = {id: token for id, token in settings.added_tokens.items() if 0 <= id < len(pieces)}
    alone = tokenizer.decode([[id] for id in range(len(pieces))], True)
    for id, (piece, text) in enumerate(zip(pieces, alone, strict=True)):
        if not text and piece.decode(errors="ignore").strip() and tokenizer.decode([id], False):
            settings.added_tokens[id] = AddedToken(piece.decode(errors="replace").strip(), special=True)
    names = {role: getattr(tokenizer, f"get_{role}")() for role in ("bos_token", "eos_token", "pad_token")}
    settings.suggested_tokens = {role: text for role, text in names.items() if text}
    if (end_id := tokenizer.get_eos_token_id()) >= 0:
        settings.end_ids.add(end_id)
    template = tokenizer.get_original_chat_template() or tokenizer.chat_template
    settings.chat_templates = settings.chat_templates or named_templates(template)


def _unreadable() -> Unreadable:
    return Unreadable("its decoding rules cannot be told from outside. Pass the folder with its tokenizer.json instead")
