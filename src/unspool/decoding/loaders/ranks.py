"""tiktoken's ranks, each a token's bytes in base64 and its id: as lines, or in Mistral's tekken.json."""

import re
from binascii import a2b_base64
from dataclasses import replace
from typing import Any

from unspool.decoding.loaders.reading import Unreadable, by_id, expect, optional, required
from unspool.decoding.loaders.settings import AddedToken, TokenizerSettings
from unspool.decoding.rules import DecodingRules


def read_ranks(text: str, settings: TokenizerSettings) -> DecodingRules:
    """Read a rank file. It has no special tokens; they come from the config files, if there are any."""
    pieces: dict[int, bytes] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token_id, piece = int(rank), a2b_base64(encoded, strict_mode=True)
            if token_id in pieces:
                raise ValueError
        except ValueError:
            raise Unreadable(f"line {number} is not a token in base64 and a rank of its own") from None
        pieces[token_id] = piece
    return byte_rules(pieces, settings)


def byte_rules(pieces: dict[int, bytes], settings: TokenizerSettings) -> DecodingRules:
    """Make the rules for tokens that are plain bytes."""
    listed = by_id(pieces | {id: token.text.encode() for id, token in settings.added_tokens.items()})
    unused_ids = frozenset(id for id, piece in enumerate(listed) if piece is None)
    return DecodingRules([piece or b"" for piece in listed], unused_ids=unused_ids)


# Files before version 11 do not name their control tokens. They are these, from id 0.
_EARLY_CONTROL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
UNNAMED_CONTROL_TOKEN = re.compile(r"<SPECIAL_\d+>")
_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


def read_tekken(document: dict[str, Any], settings: TokenizerSettings) -> DecodingRules:
    """Read a tekken.json. Its first ids are reserved for control tokens, and the ranks follow them."""
    config = required(document, "config", dict)
    size, reserved = required(config, "default_vocab_size", int), required(config, "default_num_special_tokens", int)
    entries = required(document, "vocab", list)
    if not (0 <= reserved <= min(size, 2**16) and size - reserved <= len(entries)):
        raise Unreadable(f'its "config" asks for {size:,} tokens, {reserved:,} of them special, which it does not have')
    pieces = dict(_token(entry, reserved) for entry in entries[: size - reserved])

    names = control_tokens(document)
    settings.added_tokens = {id: AddedToken(names.get(id, f"<SPECIAL_{id}>"), special=True) for id in range(reserved)}
    settings.suggested_tokens = {role: text for role, text in _ROLES.items() if text in names.values()}
    return replace(byte_rules(pieces, settings), barrier_ids=frozenset(range(reserved)))


def control_tokens(document: dict[str, Any]) -> dict[int, str]:
    """Read the spellings of a tekken.json's control tokens, by id."""
    listed = [expect(entry, dict, "a special token") for entry in optional(document, "special_tokens", list[Any]())]
    if not listed:
        return dict(enumerate(_EARLY_CONTROL_TOKENS))
    return {required(entry, "rank", int): required(entry, "token_str", str) for entry in listed}


def _token(entry: object, reserved: int) -> tuple[int, bytes]:
    fields = expect(entry, dict, "a token")
    rank = required(fields, "rank", int)
    try:
        return reserved + rank, a2b_base64(required(fields, "token_bytes", str), strict_mode=True)
    except ValueError:
        raise Unreadable(f"the token of rank {rank} is not in base64") from None
