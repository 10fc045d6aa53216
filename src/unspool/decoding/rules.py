"""Everything that decoding depends on, as plain data. Every kind of tokenizer is loaded into this one form."""

from dataclasses import dataclass

from unspool.decoding.edits import StreamEdit


@dataclass(frozen=True, slots=True, repr=False)
class Rules:
    """A text is the bytes of its tokens, joined, read as UTF-8 and then edited. The rest is exceptions to that."""

    # The bytes of each token in mid-text, by id.
    pieces: list[bytes]
    special_ids: frozenset[int] = frozenset()
    # Edits to the whole text.
    edits: tuple[StreamEdit, ...] = ()

    # The bytes of each token as a text's first, last and only one, for tokenizers where that differs.
    first_pieces: list[bytes] | None = None
    last_pieces: list[bytes] | None = None
    only_pieces: list[bytes] | None = None
    # Tokens count as the first for as long as they leave the text empty.
    first_until_text: bool = False

    # Ids that have no token. They are passed over as skipped special tokens are.
    unused_ids: frozenset[int] = frozenset()
    # Tokens that no character may straddle, although they add no bytes or are skipped.
    barrier_ids: frozenset[int] = frozenset()
    # A character that breaks off becomes a U+FFFD for each byte, not one in all.
    replace_each_byte: bool = False

    # For CTC: a token in the same group as the one before is passed over, and then so are the blanks.
    repeat_groups: list[int] | None = None
    blank_ids: frozenset[int] = frozenset()

    # Edits to each run of byte tokens, for tokenizers that treat a run as one token, and to a run that starts the text.
    byte_ids: frozenset[int] = frozenset()
    run_edits: tuple[StreamEdit, ...] = ()
    first_run_edits: tuple[StreamEdit, ...] = ()
