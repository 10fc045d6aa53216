"""One stream of token ids, turned into text."""

from typing import Any, Final, SupportsIndex, final

from unspool.decoding.filters import EchoFilter, Filter, feed_filters, finish_filters, open_filters
from unspool.decoding.ids import as_id, as_ids, last_ids, negative_id
from unspool.decoding.rules import DecodingRules
from unspool.signatures import Checked, Ids

REPLACEMENT: Final = "\ufffd"


@final
class Utf8Reader:
    """An incremental UTF-8 decoder. Unlike the one in `codecs`, it keeps a few ints where that joins and slices bytes.

    A character that breaks off becomes one U+FFFD, as in Python and Rust, or with `per_byte` one for each of its
    bytes, as in SentencePiece.
    """

    def __init__(self, per_byte: bool) -> None:
        self._per_byte = per_byte
        self.pending = 0  # bytes read of the open character
        self._length = 0
        self._code = 0
        # The bounds of its next byte, which rule out overlong forms, surrogates and anything past U+10FFFF.
        self._low = 0
        self._high = 0

    def feed(self, data: bytes) -> str:
        """Take bytes, and return the characters that they complete."""
        text = ""
        for position in range(len(data)):
            byte = data[position]
            if self.pending:
                if self._low <= byte <= self._high:
                    self._code = self._code << 6 | byte & 0x3F
                    self._low = 0x80
                    self._high = 0xBF
                    self.pending += 1
                    if self.pending == self._length:
                        self.pending = 0
                        text += chr(self._code)
                    continue
                text += self.finish()
            if byte < 0x80:
                text += chr(byte)
            elif 0xC2 <= byte <= 0xF4:
                self._open(byte)
            else:
                text += REPLACEMENT
        return text

    def finish(self) -> str:
        """Give up on the open character, if there is one, and return its replacement."""
        pending = self.pending
        if not pending:
            return ""
        self.pending = 0
        if self._per_byte:
            return REPLACEMENT * pending
        return REPLACEMENT

    def _open(self, lead: int) -> None:
        """Start a character of several bytes."""
        self.pending = 1
        if lead < 0xE0:
            self._length = 2
        elif lead < 0xF0:
            self._length = 3
        else:
            self._length = 4
        self._code = lead & (0x7F >> self._length)
        self._low = 0x80
        self._high = 0xBF
        if lead == 0xE0:
            self._low = 0xA0
        elif lead == 0xF0:
            self._low = 0x90
        elif lead == 0xED:
            self._high = 0x9F
        elif lead == 0xF4:
            self._high = 0x8F


@final
class TokenTable:
    """Each token's text, which all decoders of a vocabulary share. In mid-text, a token is one of three kinds:

    - whole characters: `texts` has them;
    - bytes that are not whole characters: `fragments` has them;
    - neither, because some rule applies to it.
    """

    def __init__(self, rules: DecodingRules) -> None:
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


# How many visible tokens of a prompt are read. No character or clean-up rule reaches back that far.
_CONTEXT: Final = 16


@final
class Decoder:
    """Gives the text of each token as soon as it is certain. Get one from `Vocabulary.decoder`.

    The pieces add up to the tokenizer's own decode of all the ids, and none splits a character.
    A decoder belongs to one stream, and so to one thread at a time.
    """

    def __init__(self, table: TokenTable, skip_special_tokens: bool, keep: frozenset[int]) -> None:
        self._table: Final = table
        self._texts: Final = table.texts
        self._fragments: Final = table.fragments
        self._skip_special_tokens: Final = skip_special_tokens
        self._keep: Final = keep
        self._utf8: Final = Utf8Reader(table.rules.replace_each_byte)
        self._filters = open_filters(table.rules.edits)
        self._first = True
        self._plain = False  # past the start, and no rule but UTF-8 applies to ordinary tokens
        self._group = -1  # the last token's, among `repeat_groups`
        self._run: list[Filter] | None = None  # the filters of an open run of byte tokens
        # How the latest token ends if another one follows, and if none does.
        self._if_more = b""
        self._if_last = b""

    @property
    def pending(self) -> bool:
        """Whether the ids so far end in the middle of a character."""
        return self._utf8.pending > 0

    @property
    def holding(self) -> bool:
        """Whether anything is buffered: part of a character, or text that the tokenizer may still clean up."""
        if self._utf8.pending or self._if_last:
            return True
        return any(stage.buffer for stage in self._filters) or any(stage.buffer for stage in self._run or [])

    def step(self, token_id: Checked[SupportsIndex]) -> str:
        """Take one token, and return the text that is ready: "" if there is none yet."""
        return self._advance(token_id if type(token_id) is int else as_id(token_id))

    def feed(self, ids: Ids) -> str:
        """Take tokens, and return the text that is ready. If one is not an id, none is taken."""
        return "".join([self._advance(token_id) for token_id in as_ids(ids)])

    def finish(self) -> str:
        """End the text, and return what was buffered. The next token starts a new one."""
        text = self._utf8.feed(self._if_last)
        text = finish_filters(self._filters, text + self._end_run())
        self._filters = open_filters(self._table.rules.edits)
        self._first = True
        self._plain = False
        self._group = -1
        self._if_more = b""
        self._if_last = b""
        return text

    def reset(self, prompt: Ids = ()) -> None:
        """Drop what is buffered and start a new text, which goes on from `prompt`."""
        context = self._context(prompt)
        self.finish()
        self.feed(context)
        if self.holding:
            echo = self.finish()
            self.feed(context)
            self._filters.append(EchoFilter(echo))
            self._plain = False

    def _advance(self, token_id: int) -> str:
        """Take one token whose id is a plain int."""
        if self._plain and 0 <= token_id < len(self._texts):
            text = self._texts[token_id]
            if text is not None:
                if self._utf8.pending:
                    return self._utf8.finish() + text
                return text
            fragment = self._fragments[token_id]
            if fragment is not None:
                return self._utf8.feed(fragment)
        if token_id < 0:
            raise negative_id(token_id)
        text = feed_filters(self._filters, self._read(token_id))
        self._plain = not (self._first or self._filters or self._table.contextual)
        return text

    def _read(self, token_id: int) -> str:
        """Return the characters that a token completes, by all the rules but the edits to the whole text."""
        rules = self._table.rules
        text = self._end_run() if token_id in rules.barrier_ids else ""
        if self._is_absent(token_id):
            return text
        if rules.repeat_groups is not None:
            previous, self._group = self._group, rules.repeat_groups[token_id]
            if self._group == previous or token_id in rules.blank_ids:
                return text
        if token_id in rules.byte_ids:
            if self._run is None:
                self._run = open_filters(rules.first_run_edits if self._first else rules.run_edits)
            return feed_filters(self._run, self._utf8.feed(self._take_bytes(token_id)))
        if self._run is not None:
            text += self._end_run()
        return text + self._utf8.feed(self._take_bytes(token_id))

    def _take_bytes(self, token_id: int) -> bytes:
        """Return the bytes that become certain with this token, given its place in the text."""
        rules = self._table.rules
        pieces, last_pieces = rules.pieces, rules.last_pieces
        if self._first and rules.first_pieces is not None:
            pieces, last_pieces = rules.first_pieces, rules.only_pieces
        piece = pieces[token_id]
        if piece or not rules.first_until_text:
            self._first = False
        if last_pieces is None:
            return piece
        as_last = last_pieces[token_id]
        shared = 0
        while shared < min(len(piece), len(as_last)) and piece[shared] == as_last[shared]:
            shared += 1
        certain = self._if_more + piece[:shared]
        self._if_more = piece[shared:]
        self._if_last = as_last[shared:]
        return certain

    def _end_run(self) -> str:
        """End the open character and any run of byte tokens, and return their text."""
        run, self._run = self._run, None
        text = self._utf8.finish()
        if run is None:
            return text
        return finish_filters(run, text)

    def _is_absent(self, token_id: int) -> bool:
        """Whether a token is passed over: it is unknown, unused, or special and skipped."""
        rules = self._table.rules
        if token_id >= len(self._texts) or token_id in rules.unused_ids:
            return True
        return self._skip_special_tokens and token_id in rules.special_ids and token_id not in self._keep

    def _context(self, prompt: Any) -> list[int]:
        """Find as much of the prompt's end as leaves the decoder in the state that all of it would."""
        pieces = self._table.rules.pieces
        # Where no rule looks at a token's neighbours, nothing before a whole word matters.
        forgets = not (self._table.contextual or self._table.rules.edits)
        count = 4
        while True:
            ids = last_ids(prompt, count)
            visible = 0
            for start in range(len(ids) - 1, -1, -1):
                if not self._is_absent(ids[start]) and pieces[ids[start]].strip():
                    visible += 1
                    if visible == _CONTEXT or (forgets and self._texts[ids[start]] is not None):
                        return ids[start:]
            if len(ids) != count:
                return ids
            count *= 8
