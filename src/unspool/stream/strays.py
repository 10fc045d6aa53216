"""What a stream passes over and the parser never sees: other special tokens, and all that follows the turn."""

from itertools import groupby
from typing import Any, Final, final

from unspool.message import Problem
from unspool.stream.roles import SKIPPED, TokenRoles

_SPECIAL: Final = "a special token is no part of the format"


@final
class Strays:
    def __init__(self, roles: TokenRoles) -> None:
        self.skipped: Final[list[tuple[int, int, int]]] = []  # each token's index, its offset in the text, and its id
        self.texts: Final[list[tuple[int, int]]] = []  # where the output came as text, in which they may be spelled
        self.after: Final[list[int | str]] = []  # ids and text that came after the end of the turn
        self._roles: Final = roles

    def add_text(self, start: int, end: int) -> None:
        if self.texts and self.texts[-1][1] == start:
            start = self.texts.pop()[0]
        self.texts.append((start, end))

    def problems(self, output: str, end: int, tokens: int) -> list[Problem]:
        """The turn is `output[:end]`, and `tokens` were read. Problems in text are left without their tokens."""
        roles, problems = self._roles, self._skipped_runs(tokens)
        for start, stop in self.texts:
            for found in roles.skipped_spellings().finditer(output, start, min(stop, end)):
                problems.append(Problem("stray", found[0], _SPECIAL, found.start()))
        rest = output[end:]
        for is_text, items in groupby(self.after, lambda item: isinstance(item, str)):
            run: list[Any] = list(items)
            rest += "".join(map(str, run)) if is_text else roles.vocabulary.decode(run, False)
        if roles.padding.sub("", rest).strip():
            ids = range(tokens, tokens + len([item for item in self.after if isinstance(item, int)]))
            problems.append(Problem("stray", rest, "text follows the end of the turn", end, ids or None))
        return problems

    def _skipped_runs(self, tokens: int) -> list[Problem]:
        roles, count = self._roles, len(self.skipped)
        while count and self.skipped[count - 1][0] == tokens - 1 and self.skipped[count - 1][2] == roles.pad_id:
            count, tokens = count - 1, tokens - 1  # padding, after an output that has no end token
        problems: list[Problem] = []
        for (_, role), items in groupby(
            range(count), lambda i: (self.skipped[i][0] - i, roles.role(self.skipped[i][2]))
        ):
            run = [self.skipped[i] for i in items]
            index, offset, token = run[0]
            raw = b"".join([roles.vocabulary.token_bytes(each[2]) for each in run]).decode(errors="replace")
            detail = _SPECIAL if role == SKIPPED else f"an id is past the vocabulary: {token}"
            problems.append(Problem("stray", raw, detail, offset, range(index, index + len(run))))
        return problems
