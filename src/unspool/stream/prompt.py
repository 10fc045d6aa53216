"""What a stream needs from a prompt of ids, which is nearly always in the last few."""

from typing import Any, Final

from unspool.decoding.ids import as_ids, last_ids
from unspool.stream.roles import END, MARKER, SKIPPED, TokenRoles

_FIRST_LOOK: Final = 16
# Where no token parts turns, a prompt is read from this far before its first marker token, or before its end.
_WITHOUT_TURNS: Final = 256
_LONGEST_HEAD: Final = 64


def last_turn(roles: TokenRoles, prompt: Any) -> tuple[str, str]:
    """Decode what follows the last token that parts turns: as it is, and with the markers' look-alikes masked."""
    ids = _last_turn_ids(roles, prompt)
    if not ids:
        return "", ""
    decoder = roles.vocabulary.decoder(keep=roles.kept)
    pieces: list[str] = []
    masked: list[str] = []
    first = 0  # of the pieces since the last marker token
    for token in ids:
        pieces.append(decoder.step(token))
        if roles.role(token) == MARKER:
            masked += [_mask(roles, "".join(pieces[first:-1])), pieces[-1]]
            first = len(pieces)
    return "".join(pieces), "".join(masked) + _mask(roles, "".join(pieces[first:]))


def call_heads(roles: TokenRoles, prompt: Any, marker: str) -> str:
    """Make text that has each of the prompt's calls from its `marker` through its id, and that marker nowhere else."""
    vocabulary, ids = roles.vocabulary, as_ids(prompt)
    token = vocabulary.added_tokens.get(marker)
    if token is None:
        return vocabulary.decode(ids, False)
    heads = [ids[index + 1 : index + _LONGEST_HEAD] for index, each in enumerate(ids) if each == token]
    return "".join([marker + vocabulary.decode(head, False).partition(marker)[0] for head in heads])


def _mask(roles: TokenRoles, text: str) -> str:
    """Blank out the first character of each marker token's spelling, in text that ordinary tokens made."""
    for spelling in roles.spellings.values():
        text = text.replace(spelling, "\0" + spelling[1:])
    return text


def _last_turn_ids(roles: TokenRoles, prompt: Any) -> list[int]:
    """Find the ids of the prompt's last turn, looking at no more of a long prompt than that takes."""
    count = _FIRST_LOOK
    while True:
        ids = last_ids(prompt, count)
        start = len(ids)
        for index in range(len(ids) - 1, -1, -1):
            role = roles.role(ids[index])
            if role == SKIPPED or role == END:
                return ids[index + 1 :]
            if ids[index] == roles.message_start:
                return ids[index:]
            if role == MARKER:
                start = index
        if len(ids) < count:
            return ids[max(start - _WITHOUT_TURNS, 0) :]
        count *= 16
