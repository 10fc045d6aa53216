"""The markers around unquoted arguments, which are all that shows where those end."""

from typing import final

from unspool.parsing.draft import Draft
from unspool.parsing.markers import Marker, Word
from unspool.parsing.scanner import Broken, Reading, Scanner


@final
class Surroundings:
    """A call's `head` and `tail`, and the `open` and `close` of the run that it stands in."""

    def __init__(self, open: Marker, head: Marker, tail: Marker, close: Marker) -> None:
        self.ender = close if tail.empty else tail
        self._close = close
        self._sequels = [marker for marker in (close, head, open) if marker.lead is not None]
        self._head = head

    def openers(self, argument: Marker) -> list[Word]:
        """The words that can follow the head, if there is no telling otherwise: an argument's or the tail's."""
        if argument.lead is None:
            return []
        return [marker.lead for marker in (argument, self.ender, self._head) if marker.lead is not None]

    def arguments_end(self, scanner: Scanner) -> Reading[bool]:
        """Whether the call's tail is next, or what comes after it if the model left it out. Takes nothing."""
        mark = scanner.mark()
        found = (
            (yield from scanner.match(self.ender))
            or (not self._close.empty and (yield from scanner.match(self._close)))
            or (yield from scanner.turn_ends(self.ender))
        )
        scanner.restore(mark)
        return found

    def call_ends(self, scanner: Scanner) -> Reading[bool]:
        """Whether the tail is next and what must follow it does: proof enough to end a value that has no closer."""
        mark = scanner.mark()
        found = (yield from scanner.match(self.ender)) and (
            (yield from scanner.match_any(self._sequels))
            or (yield from scanner.turn_ends(self.ender if self._close.empty else self._close))
        )
        scanner.restore(mark)
        return found

    def close_object(self, scanner: Scanner, draft: Draft) -> Reading[None]:
        """End the arguments, where no further one opens."""
        if not (yield from scanner.follows(self.ender)):
            # With no argument and no tail there is only a name, and the model may have broken off there.
            whole = bool(draft.arguments) or (draft.tools.offers(draft.name) and not draft.schema().has_properties())
            if not (whole and ((yield from self.arguments_end(scanner)) or (yield from scanner.follows(self._head)))):
                raise Broken("an argument or the end of the call was expected")
        draft.arguments.append("}" if draft.arguments else "{}")
