"""A call while it is being read."""

from typing import final

from mypy_extensions import i64

from unspool.parsing.limits import MAX_NAME_LENGTH
from unspool.parsing.scanner import Broken
from unspool.parsing.schema import Schema
from unspool.parsing.tools import Tools


@final
class Draft:
    def __init__(self, start: i64, tools: Tools, marked: bool) -> None:
        self.start: i64 = start
        self.end = start
        self.tools = tools
        self.marked = marked  # if not, only its name and shape tell it from text
        self.name = ""
        self.written_id = ""
        self.arguments: list[str] = []  # pieces of JSON text
        # Set once the call has been announced.
        self.index: i64 = -1
        self.id = ""
        self.sent: i64 = 0

    def set_name(self, name: str) -> None:
        if not name or len(name) > MAX_NAME_LENGTH:
            raise Broken(f"the name is empty, or longer than {MAX_NAME_LENGTH} characters")
        if not self.marked and not self.tools.allows(name):
            raise Broken("no such tool was offered")
        self.name = name

    def recognised(self) -> bool:
        """Whether this is by now more likely a call than text."""
        return self.marked or bool(self.name and (self.arguments or self.tools.known))

    def schema(self) -> Schema:
        return self.tools.schema(self.name)
