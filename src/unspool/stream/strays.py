"""What a stream passes over and the parser never sees: other special tokens, and all that follows the turn."""

from itertools import groupby
from typing import Any, Final, final

from unspool.message import Problem
from unspool.stream.roles import SKIPPED, TokenRoles

_SPECIAL: Final = "a special token is no part of the format"


@final
class SkippedToken:
    """A token that has no text, with its index among the ids and its offset in the output."""

    def __init__(self, token: int, index: int, offset: int) -> None:
        self.token: Final = token
        self.index: Final = index
        self.offset: Final = offset


@final
class Strays:
    """Records what was passed over, and turns it into problems when the message is asked for."""

    def __init__(self, roles: TokenRoles) -> None:
        self.skipped: Final[list[SkippedToken]] = []
        self.texts: Final[list[tuple[int, int]]] = []  # where the output came as text, in which they may be spelled
        self.after: Final[list[int | str]] = []  # ids and text that came after the end of the turn
        self._roles: Final = roles

    def add_text(self, start: int, end: int) -> None:
        """Record that the output between two offsets came as text."""
        if self.texts and self.texts[-1][1] == start:
            start = self.texts.pop()[0]
        self.texts.append((start, end))

    def problems(self, output: str, end: int, tokens: int) -> list[Problem]:
        """List the problems. The turn is `output[:end]`, and `tokens` were read. Those in text get no tokens here."""
        roles = self._roles
        problems = self._skipped_runs(tokens)
        for start, stop in self.texts:
            for found in roles.skipped_spellings().finditer(output, start, min(stop, end)):
                problems.append(Problem("stray", found[0], _SPECIAL, found.start()))
        rest = output[end:]
        for is_text, items in groupby(self.after, lambda item: isinstance(item, str)):
            run: list[Any] = list(items)
            if is_text:
                rest += "".join(run)
            else:
                rest += roles.vocabulary.decode(run, skip_special_tokens=False)
        if roles.padding.sub("", rest).strip():
            ids = range(tokens, tokens + len([item for item in self.after if isinstance(item, int)]))
            problems.append(Problem("stray", rest, "text follows the end of the turn", end, ids or None))
        return problems

    def _skipped_runs(self, tokens: int) -> list[Problem]:
        """Make one problem of each run of skipped tokens that have the same role."""
        roles = self._roles
        skipped = list(self.skipped)
        # Padding, after an output that has no end token, is no problem.
        while skipped and skipped[-1].index == tokens - 1 and skipped[-1].token == roles.pad_id:
            skipped.pop()
            tokens -= 1
        runs: list[list[SkippedToken]] = []
        for each in skipped:
            if runs and self._continues(runs[-1][-1], each):
                runs[-1].append(each)
            else:
                runs.append([each])
        return [self._run_problem(run) for run in runs]

    def _continues(self, earlier: SkippedToken, later: SkippedToken) -> bool:
        return later.index == earlier.index + 1 and self._roles.role(later.token) == self._roles.role(earlier.token)

    def _run_problem(self, run: list[SkippedToken]) -> Problem:
        first = run[0]
        raw = b"".join([self._roles.vocabulary.token_bytes(each.token) for each in run]).decode(errors="replace")
        detail = _SPECIAL
        if self._roles.role(first.token) != SKIPPED:
            detail = f"an id is past the vocabulary: {first.token}"
        return Problem("stray", raw, detail, first.offset, range(first.index, first.index + len(run)))
