"""Tokenizer objects of other libraries. They are known by their methods, so that none of those is imported."""

import zlib
from importlib import import_module
from pathlib import Path
from typing import Any

from unspool.decoding.decoder import Decoder, TokenTable
from unspool.decoding.loaders.chat_templates import named_templates
from unspool.decoding.loaders.configs import CLEAN_UP_BPE_SPACES
from unspool.decoding.loaders.detect import read_tokenizer
from unspool.decoding.loaders.ranks import byte_rules
from unspool.decoding.loaders.reading import Unreadable, as_json, by_id
from unspool.decoding.loaders.sentencepiece import read_sentencepiece
from unspool.decoding.loaders.settings import AddedToken, TokenizerSettings
from unspool.decoding.loaders.spelling import BYTE_TOKENS, SPACE_MARK
from unspool.decoding.loaders.tokenizer_json import read_tokenizer_json
from unspool.decoding.rules import TEXT_CLEAN_UP, DecodingRules, StreamEdit, Strip
from unspool.errors import InputError


def read_live(tokenizer: Any, settings: TokenizerSettings) -> DecodingRules:
    """Read a tokenizer object of any library that we know."""
    if hasattr(tokenizer, "apply_chat_template") and hasattr(tokenizer, "special_tokens_map"):
        return _read_transformers(tokenizer, settings)
    if hasattr(tokenizer, "to_str"):
        return _read_tokenizers(tokenizer, settings)
    if hasattr(tokenizer, "serialized_model_proto"):
        return _read_sentencepiece(tokenizer, settings)
    if hasattr(tokenizer, "token_byte_values"):
        return _read_tiktoken(tokenizer, settings)
    if hasattr(tokenizer, "get_original_chat_template"):
        return read_openvino(tokenizer, settings)
    raise InputError(
        f"Cannot load a vocabulary from an object of type {type(tokenizer).__name__}. Pass a Hub id, a folder, a "
        "tokenizer file, or a tokenizer of transformers, tokenizers, sentencepiece, tiktoken or OpenVINO GenAI."
    )


def _read_transformers(tokenizer: Any, settings: TokenizerSettings) -> DecodingRules:
    """Read a tokenizer of transformers, through whichever library backs it."""
    settings.named_tokens = {role: text for role, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    settings.chat_templates = named_templates(getattr(tokenizer, "chat_template", None))
    settings.response_template = getattr(tokenizer, "response_template", None)
    settings.clean_up_spaces = bool(tokenizer.clean_up_tokenization_spaces)
    settings.clean_up_bpe_spaces = bool(getattr(tokenizer, CLEAN_UP_BPE_SPACES, False))
    if hasattr(tokenizer, "backend_tokenizer"):
        return _read_tokenizers(tokenizer.backend_tokenizer, settings)
    if hasattr(tokenizer, "sp_model"):
        settings.unnamed_tokens = list(tokenizer.all_special_tokens)
        added = tokenizer.added_tokens_decoder
        settings.added_tokens = {id: AddedToken(token.content, token.special) for id, token in added.items()}
        rules = _read_sentencepiece(tokenizer.sp_model, settings)
        # Some classes shift or reorder the ids of their model, in code that we cannot read.
        sample = [id for id in range(0, len(tokenizer.sp_model), 7) if id not in added]
        if tokenizer.convert_ids_to_tokens(sample) == tokenizer.sp_model.id_to_piece(sample):
            return rules
    if mistral := getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None):
        return read_tokenizer(Path(mistral.tokenizer.file_path), settings)
    raise Unreadable("it decodes in Python code of its own. Pass the model's Hub id or folder instead")


def _read_tokenizers(tokenizer: Any, settings: TokenizerSettings) -> DecodingRules:
    try:
        serialized = tokenizer.to_str()
    except Exception as error:  # the library raises nothing narrower
        raise Unreadable(f"it has a part written in Python, which cannot be read ({error})") from error
    # The object may change or be gone by the time that a prompt is encoded.
    settings.snapshot = zlib.compress(serialized.encode(), 1)
    return read_tokenizer_json(as_json(serialized), settings)


def _read_sentencepiece(processor: Any, settings: TokenizerSettings) -> DecodingRules:
    if not (model := processor.serialized_model_proto()):
        raise Unreadable("it has not loaded a model")
    return read_sentencepiece(model, settings)


def _read_tiktoken(encoding: Any, settings: TokenizerSettings) -> DecodingRules:
    for text in sorted(encoding.special_tokens_set):
        (id,) = encoding.encode(text, allowed_special="all")
        settings.added_tokens[id] = AddedToken(encoding.decode_single_token_bytes(id).decode(), special=True)
    if "<|endoftext|>" in encoding.special_tokens_set:
        settings.named_tokens["eos_token"] = "<|endoftext|>"
    return byte_rules({encoding.encode_single_token(piece): piece for piece in encoding.token_byte_values()}, settings)


_SAMPLE_SIZE = 500


def open_converted(folder: Path) -> Any:
    """Open the tokenizer that was converted for OpenVINO in this folder."""
    try:
        return import_module("openvino_genai").Tokenizer(folder)
    except ImportError:
        raise Unreadable(
            "it has only OpenVINO's tokenizer. Add its tokenizer.json, or install openvino-genai"
        ) from None
    except RuntimeError as error:
        raise Unreadable(f"OpenVINO GenAI cannot open its tokenizer ({' '.join(str(error).split())})") from error


def read_openvino(tokenizer: Any, settings: TokenizerSettings) -> DecodingRules:
    """Read a tokenizer of OpenVINO GenAI.

    Its rules are a compiled graph, so we conclude them from a few telling sequences, and check them on a sample.
    """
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
    spaced_stop = _spaced_full_stop(pieces)
    if spaced_stop and tokenizer.decode([word, *spaced_stop]) == word_text + ".":
        edits += TEXT_CLEAN_UP
    rules = DecodingRules(pieces, edits=edits, replace_each_byte=has_byte_tokens)
    _check(tokenizer, rules, word)
    _note_tokens(tokenizer, pieces, settings)
    return rules


def _spaced_full_stop(pieces: list[bytes]) -> list[int]:
    """Find ids that spell " .", from which a clean-up would take the space."""
    if b" " in pieces and b"." in pieces:
        return [pieces.index(b" "), pieces.index(b".")]
    if b" ." in pieces:
        return [pieces.index(b" .")]
    return []


def _from_marked(token: bytes) -> bytes:
    return BYTE_TOKENS.get(token.decode(errors="replace")) or token.replace(SPACE_MARK.encode(), b" ")


def _check(tokenizer: Any, rules: DecodingRules, word: int) -> None:
    """Raise unless the rules decode a sample of the tokens, each between two words, as the tokenizer does."""
    decoder = Decoder(TokenTable(rules), skip_special_tokens=False, keep=frozenset())
    sample = [[word, id, word] for id in range(0, len(rules.pieces), len(rules.pieces) // _SAMPLE_SIZE + 1)]
    for ids, theirs in zip(sample, tokenizer.decode(sample, False), strict=True):
        ours = decoder.feed(ids) + decoder.finish()
        # What becomes of invalid bytes is an option of the conversion.
        if ours != theirs and "\ufffd" not in ours:
            raise _unreadable()


def _note_tokens(tokenizer: Any, pieces: list[bytes], settings: TokenizerSettings) -> None:
    """Add an OpenVINO tokenizer's special tokens, end token and chat template to the settings."""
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
