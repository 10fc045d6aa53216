"""What the notations share: naming rules, and the operators."""

from collections import deque
from collections.abc import Callable

from unspool.grammars.nodes import Chars, Choice, Node, Repeat
from unspool.interrupts import pause

Show = Callable[[Node], str]


class Printer:
    """Prints rules, each once. Their names never hold a caller's text."""

    def __init__(self, assignment: str) -> None:
        self._assignment = assignment
        self._names: dict[object, str] = {}
        self._pending: deque[tuple[str, Callable[[], str]]] = deque()

    def print(self, name: str, body: Callable[[], str]) -> str:
        """The first rule, and all that are named while it and they are printed."""
        self._pending.append((name, body))
        lines = []
        while self._pending:
            pause()
            name, body = self._pending.popleft()
            lines.append(f"{name}{self._assignment}{body()}\n")
        return "".join(lines)

    def name(self, key: object, stem: str, body: Callable[[], str]) -> str:
        """The name of the rule for a key. If the rule is new, it is printed later."""
        if key not in self._names:
            self._names[key] = f"{stem}{len(self._names)}"
            self._pending.append((self._names[key], body))
        return self._names[key]


def alternatives(node: Node, show: Show) -> str:
    """A rule's body, which needs no parentheses."""
    if isinstance(node, Choice):
        return " | ".join(map(show, node.items))
    return show(node)


def suffix(node: Repeat) -> str:
    """The operator after a repeated item."""
    match node.least, node.most:
        case 0, 1:
            return "?"
        case 0, None:
            return "*"
        case 1, None:
            return "+"
        case least, None:
            return f"{{{least},}}"
    return f"{{{node.least},{node.most}}}"


def ranges(node: Chars, escape: Callable[[int], str]) -> str:
    """What stands between the brackets of a character class."""

    def end(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else escape(code)

    return "".join(end(low) if low == high else f"{end(low)}-{end(high)}" for low, high in node.ranges)
