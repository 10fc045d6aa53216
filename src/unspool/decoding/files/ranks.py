"""tiktoken's rank files: a line for each token, with its bytes in base64 and its id."""

from binascii import a2b_base64

from unspool.decoding.files.reading import Unreadable, by_id, cut_short
from unspool.decoding.rules import Rules
from unspool.decoding.settings import Settings


def read_ranks(text: str, settings: Settings) -> Rules:
    """The file has no special tokens. They come from the config files, if there are any."""
    pieces: dict[int, bytes] = {}
    lines = text.splitlines()
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token_id, piece = int(rank), a2b_base64(encoded, strict_mode=True)
            if token_id in pieces:
                raise ValueError
        except ValueError:
            if number == len(lines) and text.endswith(line):
                raise cut_short() from None
            raise Unreadable(f"line {number} is not a token in base64 and a rank of its own") from None
        pieces[token_id] = piece
    return byte_rules(pieces, settings)


def byte_rules(pieces: dict[int, bytes], settings: Settings) -> Rules:
    """The rules for tokens that are plain bytes."""
    listed = by_id(pieces | {id: token.text.encode() for id, token in settings.added_tokens.items()})
    unused_ids = frozenset(id for id, piece in enumerate(listed) if piece is None)
    return Rules([piece or b"" for piece in listed], unused_ids=unused_ids)
