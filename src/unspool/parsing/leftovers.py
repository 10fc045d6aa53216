"""Rule 21: signs in the content that the output broke its format, though no reader failed.

They are looked for in the finished text, which spares the answer from being held at every `<`.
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
    """What remains of a call that lost its first marker: one of its other `markers`, or its name and arguments."""

    def __init__(self, markers: list[Marker]) -> None:
        self.words: Final = {word.text: word for marker in markers for word in marker.words() if word.is_tag}
        # Such as `to=`, which is only a word unless a tool's name follows.
        self._leads: Final = [each.lead.text for each in markers if each.lead and each.lead.text.endswith("=")]
        self._signs: Final = list({text[0] for text in self.words}) + self._leads
        names = [re.escape(lead) + r"(?P<name>[\w.-]+)" for lead in self._leads[:1]]
        self._pattern = "|".join([_QUOTED, f"(?P<arguments>{_ARGUMENTS})", *map(re.escape, self.words), *names])

    def find(self, output: str, start: int, end: int, tools: Tools) -> list[re.Match[str]]:
        text = output[start:end]
        if not (any([sign in text for sign in self._signs]) or (("{" in text or "(" in text) and tools.named_in(text))):
            return []
        return [
            each
            for each in re.compile(self._pattern).finditer(output, start, end)
            if each[0] in self.words
            or (each.lastgroup == "name" and tools.offers(each["name"]))
            or (each.lastgroup == "arguments" and _follows_name(output, each, tools))
        ]


def _follows_name(output: str, arguments: re.Match[str], tools: Tools) -> bool:
    before = output[max(arguments.start() - _LOOK_BACK, 0) : arguments.start()]
    return tools.named_in(before) and tools.named_at_end(_AFTER_NAME.sub("", before))
