"""What a stream needs from its prompt, which is nearly always in the last few tokens."""

from typing import Any, Final, final

from unspool.decoding.ids import as_ids, last_ids
from unspool.stream.plan import END, MARKER, SKIPPED, Plan

_FIRST_LOOK: Final = 16
# Where no token parts turns, a prompt is read from this far before its first marker token, or before its end.
_WITHOUT_TURNS: Final = 256


@final
class Prompt:
    """A prompt given as ids or, by a caller who has none, as text."""

    def __init__(self, plan: Plan, prompt: Any) -> None:
        self._plan = plan
        self._text: str | None = None
        self.ids: Any = ()
        if isinstance(prompt, str):
            self._text = prompt
        elif prompt is not None:
            is_flat = isinstance(prompt, (list, tuple)) or getattr(prompt, "ndim", 0) == 1
            self.ids = prompt if is_flat else as_ids(prompt)

    def context(self) -> Any:
        """Ids from which a decoder can go on. Of text, it needs to know only that there was some."""
        return [self._plan.some_word] if self._text else self.ids

    def last_turn(self) -> tuple[str | None, str | None]:
        """The text after the last token that parts turns, or None if there is no prompt; and that text masked."""
        if self._text is not None or not len(self.ids):
            return self._text or None, None
        plan, ids = self._plan, self._last_turn_ids()
        if not ids:
            return "", None
        decoder = plan.vocabulary.decoder(keep=plan.kept)
        pieces: list[str] = []
        masked: list[str] = []
        first = 0  # of the pieces since the last marker token
        for token in ids:
            pieces.append(decoder.advance(token))
            if plan.role(token) == MARKER:
                masked += [self._mask("".join(pieces[first:-1])), pieces[-1]]
                first = len(pieces)
        return "".join(pieces), "".join(masked) + self._mask("".join(pieces[first:]))

    def _mask(self, text: str) -> str:
        for spelling in self._plan.spellings.values():
            if spelling in text:
                text = text.replace(spelling, "\0" + spelling[1:])
        return text

    def count(self, marker: str) -> int:
        if not marker:
            return 0
        token = self._plan.vocabulary.added_tokens.get(marker)
        if self._text is None and token is not None:
            return as_ids(self.ids).count(token)
        return (self._text or self._plan.vocabulary.decode(self.ids, False)).count(marker)

    def _last_turn_ids(self) -> list[int]:
        plan, count = self._plan, _FIRST_LOOK
        while True:
            ids = last_ids(self.ids, count)
            start = len(ids)
            for index in range(len(ids) - 1, -1, -1):
                role = plan.role(ids[index])
                if role == SKIPPED or role == END:
                    return ids[index + 1 :]
                if ids[index] == plan.message_start:
                    return ids[index:]
                if role == MARKER:
                    start = index
            if len(ids) < count:
                return ids[max(start - _WITHOUT_TURNS, 0) :]
            count *= 16
