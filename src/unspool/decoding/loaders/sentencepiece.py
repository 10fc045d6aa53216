"""SentencePiece models. The field numbers are those of sentencepiece_model.proto."""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum

from unspool.decoding.loaders.ranks import byte_rules
from unspool.decoding.loaders.reading import Unreadable, cut_short
from unspool.decoding.loaders.settings import AddedToken, TokenizerSettings
from unspool.decoding.loaders.spelling import BYTE_TOKENS, SPACE_MARK
from unspool.decoding.rules import TEXT_CLEAN_UP, DecodingRules

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Fields:
    """The fields of one protobuf message, by number."""

    def __init__(self, data: bytes) -> None:
        self.numbers: dict[int, int] = {}
        self.strings: dict[int, list[bytes]] = {}
        for field, value in _fields(data):
            if isinstance(value, int):
                self.numbers[field] = value
            else:
                self.strings.setdefault(field, []).append(value)

    def text(self, field: int, default: str) -> str:
        return self.strings[field][-1].decode() if field in self.strings else default

    def message(self, field: int) -> "Fields":
        return Fields(b"".join(self.strings.get(field, ())))


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Go through a message's varints and delimited fields. Those of fixed size are skipped."""
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        field, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            number, position = _varint(data, position)
            yield field, number
            continue
        if wire_type == _DELIMITED:
            size, position = _varint(data, position)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise _damaged()
        position += size
        if position > len(data):
            raise cut_short()
        if wire_type == _DELIMITED:
            yield field, data[position - size : position]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Read a varint, and return it with the position after it."""
    number = shift = 0
    while shift < 70:
        if position == len(data):
            raise cut_short()
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
        shift += 7
    raise _damaged()


def _damaged() -> Unreadable:
    return Unreadable("it is damaged. Download or copy it again, as a binary file")


class Kind(IntEnum):
    """The kinds of piece. GGUF has the same ones."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_PIECES, _TRAINER, _NORMALIZER, _DENORMALIZER = 1, 2, 3, 5  # of the model
_TEXT, _KIND = 1, 3  # of a piece
_UNKNOWN_SURFACE = 44  # of the trainer
_ROLES = {"unk_token": (45, "<unk>"), "bos_token": (46, "<s>"), "eos_token": (47, "</s>"), "pad_token": (48, "<pad>")}
_CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_SPACES = 2, 3, 4  # of a normalizer


def read_sentencepiece(data: bytes, settings: TokenizerSettings) -> DecodingRules:
    """Read a serialized SentencePiece model."""
    model = Fields(data)
    # The normalizer is written last, so a file that was cut between two fields lacks it.
    if _PIECES not in model.strings or _NORMALIZER not in model.strings:
        raise cut_short()
    if any(model.message(_DENORMALIZER).strings.get(_CHARACTER_MAP, ())):
        raise Unreadable("it has a denormalizer, which unspool cannot stream")
    trainer, normalizer = model.message(_TRAINER), model.message(_NORMALIZER)
    entries = map(Fields, model.strings[_PIECES])
    tokens = [(entry.text(_TEXT, ""), entry.numbers.get(_KIND, Kind.NORMAL)) for entry in entries]
    _note_added_tokens(tokens, trainer, settings)

    unknown = trainer.text(_UNKNOWN_SURFACE, " ⁇ ")
    rules = byte_rules({id: _piece(text, kind, unknown) for id, (text, kind) in enumerate(tokens)}, settings)
    for id, token in settings.added_tokens.items():
        if not token.special:
            rules.pieces[id] = _piece(token.text, Kind.NORMAL, unknown)
    removes_extra_spaces = bool(normalizer.numbers.get(_REMOVE_EXTRA_SPACES, True))
    starts_with_mark = removes_extra_spaces or normalizer.numbers.get(_ADD_DUMMY_PREFIX, True)
    return replace(
        rules,
        first_pieces=without_first_mark(rules.pieces, [text for text, _ in tokens]) if starts_with_mark else None,
        first_until_text=removes_extra_spaces,
        barrier_ids=frozenset(id for id, (_, kind) in enumerate(tokens) if kind == Kind.CONTROL),
        replace_each_byte=True,
        edits=TEXT_CLEAN_UP if settings.clean_up_spaces else (),
    )


def without_first_mark(pieces: list[bytes], texts: list[str]) -> list[bytes]:
    """Make the pieces as they start a text. A space that is not written as a mark, such as a byte token's, stays."""
    first_pieces = pieces.copy()
    for id, text in enumerate(texts):
        if text.startswith(SPACE_MARK):
            first_pieces[id] = pieces[id].removeprefix(b" ")
    return first_pieces


def _piece(text: str, kind: int, unknown: str) -> bytes:
    if kind == Kind.BYTE and text in BYTE_TOKENS:
        return BYTE_TOKENS[text]
    if kind == Kind.UNKNOWN:
        return unknown.encode()
    return text.replace(SPACE_MARK, " ").encode()


def _note_added_tokens(tokens: list[tuple[str, int]], trainer: Fields, settings: TokenizerSettings) -> None:
    """Add the model's own added tokens to the settings. As in transformers, the config files may rename them."""
    for id, (text, kind) in enumerate(tokens):
        if kind in (Kind.CONTROL, Kind.USER_DEFINED):
            settings.added_tokens.setdefault(id, AddedToken(text, special=kind == Kind.CONTROL))
    reserved = {text for text, kind in tokens if kind in (Kind.CONTROL, Kind.UNKNOWN)}
    names = {role: trainer.text(field, default) for role, (field, default) in _ROLES.items()}
    settings.suggested_tokens = {role: text for role, text in names.items() if text in reserved}
