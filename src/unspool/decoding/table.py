"""The work that is done once per vocabulary, so that the usual token costs one look-up."""

from typing import Final, final

from unspool.decoding.rules import Rules
from unspool.decoding.utf8 import REPLACEMENT


@final
class Table:
    """What decoders share. In mid-text, a token is one of three kinds:

    - whole characters: `texts` has them;
    - bytes that are not whole characters: `fragments` has them;
    - neither, because some rule applies to it.
    """

    def __init__(self, rules: Rules) -> None:
        self.rules: Final = rules
        self.texts: Final[list[str | None]] = []
        self.fragments: Final[list[bytes | None]] = []
        for piece in rules.pieces:
            text = piece.decode("utf-8", "replace")
            whole = REPLACEMENT not in text
            self.texts.append(text if whole and text else None)
            self.fragments.append(None if whole else piece)
        for token_id in rules.special_ids | rules.barrier_ids:
            self.texts[token_id] = None
            self.fragments[token_id] = None
        # Whether a token's text can depend on its neighbours, however far into the text it is.
        self.contextual: Final = bool(rules.repeat_groups or rules.last_pieces or rules.byte_ids)
