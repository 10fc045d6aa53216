"""Mistral's tekken.json: a block of ids for control tokens, and after it tiktoken ranks."""

from binascii import a2b_base64
from dataclasses import replace
from typing import Any

from unspool.decoding.files.ranks import byte_rules
from unspool.decoding.files.reading import Unreadable, expect, optional, required
from unspool.decoding.rules import Rules
from unspool.decoding.settings import AddedToken, Settings

# Files before version 11 do not name their control tokens. They are these, from id 0.
_EARLY_CONTROL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


def read_tekken(document: dict[str, Any], settings: Settings) -> Rules:
    config = required(document, "config", dict)
    size, reserved = required(config, "default_vocab_size", int), required(config, "default_num_special_tokens", int)
    entries = required(document, "vocab", list)
    if not (0 <= reserved <= min(size, 2**16) and size - reserved <= len(entries)):
        raise Unreadable(f'its "config" asks for {size:,} tokens, {reserved:,} of them special, which it does not have')
    pieces = dict(_token(entry, reserved) for entry in entries[: size - reserved])

    listed = [expect(entry, dict, "a special token") for entry in optional(document, "special_tokens", list[Any]())]
    names = {required(entry, "rank", int): required(entry, "token_str", str) for entry in listed}
    names = names or dict(enumerate(_EARLY_CONTROL_TOKENS))
    settings.added_tokens = {id: AddedToken(names.get(id, f"<SPECIAL_{id}>"), special=True) for id in range(reserved)}
    settings.suggested_tokens = {role: text for role, text in _ROLES.items() if text in names.values()}
    return replace(byte_rules(pieces, settings), barrier_ids=frozenset(range(reserved)))


def _token(entry: object, reserved: int) -> tuple[int, bytes]:
    fields = expect(entry, dict, "a token")
    rank = required(fields, "rank", int)
    try:
        return reserved + rank, a2b_base64(required(fields, "token_bytes", str), strict_mode=True)
    except ValueError:
        raise Unreadable(f"the token of rank {rank} is not in base64") from None
