"""Rule 21: signs in the content that the output broke its format, though no reader failed.

They are looked for in the finished text, which spares the answer from being buffered at every `<`.
"""

import re
from typing import Final, final

from unspool.parsing.markers import Marker
from unspool.parsing.tools import Tools

_QUOTED: Final = r"(```|~~~)(?s:.*?)(?:\1|\Z)|(``?).*?\2"
# The start of a call's arguments, in JSON or in Python. Its name stands before that.
_ARGUMENTS: Final = r"""\{\s*["}]|\(\s*(?:\)|\w+\s*=)"""
_AFTER_NAME: Final = re.compile(r"""(?:"\s*,\s*"\w+"\s*:\s*|"\s*:\s*|\n?)\Z""")
_LOOK_BACK: Final = 96


@final
class Leftovers:
    """Finds the remains of a call that lost its first marker: another of its `markers`, or its name and arguments."""

    def __init__(self, markers: list[Marker]) -> None:
        self.tags: Final = {word.text: word for marker in markers for word in marker.words() if word.is_tag}
        # Such as `to=`, which is only a word unless a tool's name follows.
        leads = [marker.lead.text for marker in markers if marker.lead and marker.lead.text.endswith("=")]
        self._signs: Final = list({tag[0] for tag in self.tags}) + leads
        choices = [_QUOTED, f"(?P<arguments>{_ARGUMENTS})", *map(re.escape, self.tags)]
        if leads:
            choices.append(re.escape(leads[0]) + r"(?P<name>[\w.-]+)")
        self._pattern = "|".join(choices)

    def find(self, output: str, start: int, end: int, tools: Tools) -> list[re.Match[str]]:
        """Find the remains between two offsets of the output, outside backticks."""
        if not self._may_be_in(output[start:end], tools):
            return []
        matches = re.compile(self._pattern).finditer(output, start, end)
        return [found for found in matches if self._is_leftover(output, found, tools)]

    def _may_be_in(self, text: str, tools: Tools) -> bool:
        """A quick test that spares most answers the search."""
        if any([sign in text for sign in self._signs]):
            return True
        return ("{" in text or "(" in text) and tools.named_in(text)

    def _is_leftover(self, output: str, found: re.Match[str], tools: Tools) -> bool:
        if found.lastgroup == "name":
            return tools.offers(found["name"])
        if found.lastgroup == "arguments":
            return _follows_name(output, found, tools)
        return found[0] in self.tags


def _follows_name(output: str, arguments: re.Match[str], tools: Tools) -> bool:
    """Whether the name of a tool on offer stands right before what looks like arguments."""
    before = output[max(arguments.start() - _LOOK_BACK, 0) : arguments.start()]
    return tools.named_in(before) and tools.named_at_end(_AFTER_NAME.sub("", before))
