"""How a chat template writes an image, found by probing, and rendering with that.

From a request to its template, an image travels as a mark: a word that no user can guess, with the image's number. So
guards and remedies need to know nothing of images. Only the template is given the part `{"type": "image"}`, and what
it writes for that part becomes the mark again.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from unspool.errors import TemplateError
from unspool.prompts.discovery import ASK, attempt, conventions_of
from unspool.prompts.probes import CALL, CONTENT, FOLLOW_UP, IDS, Turn
from unspool.prompts.source import Template
from unspool.signatures import Json

_WORD: Final = f"Qz{os.urandom(8).hex()}"
MARK: Final = re.compile(rf"{_WORD}x(\d+)x")
# A message's parts are joined with line breaks, which an image's neighbours did not have.
_MARK_AS_PART: Final = re.compile(rf"\n?({_WORD}x\d+x)\n?")
_IMAGE: Final = {"type": "image"}


class Placeholder(NamedTuple):
    """The `text` that a template writes for an image, its added `tokens`, and the `roles` whose images it writes."""

    text: str
    tokens: frozenset[str]
    roles: frozenset[str]


def mark(number: int) -> str:
    return f"{_WORD}x{number}x"


def find_placeholder(template: Template, added_tokens: Collection[str], has_tools: bool) -> Placeholder | None:
    """It runs from the first to the last added token that only an image brings, and two images give it twice."""
    conventions, tools = conventions_of(template), Turn().tools() if has_tools else None

    def rendered(*messages: Json) -> str:
        return attempt(template, conventions, messages, tools, prompt=True)

    def message(role: str, images: int) -> dict[str, Any]:
        return {"role": role, "content": [_text(CONTENT), *[_IMAGE] * images, _text(FOLLOW_UP)]}

    plain, one, two = (rendered(message("user", images)) for images in range(3))
    tokens = [token for token in added_tokens if token.strip() and token in one and token not in plain]
    if not tokens:
        return None
    text = one[min(map(one.index, tokens)) : max(one.rindex(token) + len(token) for token in tokens)]

    def shows(rendering: str, images: int) -> bool:
        return rendering.count(text) == images and CONTENT in rendering and FOLLOW_UP in rendering

    if not shows(one, 1) or not shows(two, 2):
        return None
    renderings = {
        "user": two,
        "system": rendered(message("system", 2), ASK),
        "tool": rendered(ASK, Turn(calls=(CALL,)).message(), message("tool", 2) | {"tool_call_id": IDS[0]}),
    }
    roles = [role for role, rendering in renderings.items() if shows(rendering, 2)]
    return Placeholder(text, frozenset(tokens), frozenset(roles))


@dataclass(frozen=True, kw_only=True)
class MarkedTemplate(Template):
    """A template for messages with marks. With no `placeholder`, or in a role that it lacks, a mark stays text."""

    placeholder: Placeholder | None

    def render_json(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, add_generation_prompt: bool, variables: Json
    ) -> str:
        marks: list[str] = []
        messages = [self._message(message, marks) for message in messages]
        text = super().render_json(messages, tools, add_generation_prompt, variables)
        if self.placeholder is None:
            return text
        first, *rest = text.split(self.placeholder.text)
        if len(rest) != len(marks):
            raise TemplateError(f"The chat template writes {len(rest)} placeholders for {len(marks)} images.")
        return first + "".join([each + following for each, following in zip(marks, rest, strict=True)])

    def _message(self, message: Json, marks: list[str]) -> Json:
        """The message with a part for each mark, which is added to `marks`."""
        content = message["content"]
        is_parts = isinstance(content, list) and len(content) == 1
        text = content[0].get("text") if is_parts else content
        if not isinstance(text, str) or _WORD not in text:
            return message
        if self.placeholder is None or message["role"] not in self.placeholder.roles:
            text = type(text)(_MARK_AS_PART.sub(r"\1", text))  # a result may be `Verbatim`
            return {**message, "content": [_text(text)] if is_parts else text}
        parts: list[Json] = []
        for piece in _MARK_AS_PART.split(text):
            if MARK.fullmatch(piece):
                marks.append(piece)
                parts.append(_IMAGE)
            elif piece:
                parts.append(_text(piece))
        return {**message, "content": parts}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
