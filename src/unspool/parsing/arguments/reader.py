"""What the argument readers have in common."""

from unspool.parsing.draft import Draft
from unspool.parsing.markers import Word
from unspool.parsing.scanner import Reading, Scanner


class Reader:
    """Reads one call's arguments. It keeps no state, so all streams share it. This one reads none."""

    def __init__(self, openers: list[Word], quotes_strings: bool = True) -> None:
        self.openers = openers  # one of these must follow the call's head; empty if anything may
        self.quotes_strings = quotes_strings

    def read(self, scanner: Scanner, draft: Draft) -> Reading[None]:
        """Append a JSON object to `draft.arguments`, piece by piece, or raise Broken."""
        draft.arguments.append("{}")
        yield from ()
