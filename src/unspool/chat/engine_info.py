"""What an engine supports, as far as that bears on how a request is planned."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from unspool.chat.image_files import MEDIA_TYPES

Dialect = Literal["gbnf", "structural_tag", "lark"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Vision:
    """How an engine takes images.

    - `needs_placeholder`: it expands the ids that the template writes for an image. Otherwise it writes all its own.
    - `is_certain`: it has said that its model can see. Otherwise only a trial tells.
    """

    needs_placeholder: bool = True
    is_certain: bool = True
    media_types: tuple[str, ...] = MEDIA_TYPES


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineInfo:
    """An engine's abilities.

    - `context_length`: how many tokens a prompt and its output can have together, if the engine tells.
    - `dialect`: the form in which it takes our grammars, or None if it takes none.
    - `drops_ids`: it gives text in place of some ids, such as those that end inside a character.
    - `takes_text`: it is sent text and gives text, so it can honour nothing that names an id.
    - `lacks`: the fields of `Sampling` that it cannot honour, each with the reason.
    - `vision`: how it takes images, or None if it takes none. `image_remedy` says what may make it take them.
    """

    context_length: int | None = None
    dialect: Dialect | None = None
    drops_ids: bool = False
    takes_text: bool = False
    lacks: Mapping[str, str] = field(default_factory=dict)
    vision: Vision | None = None
    image_remedy: str = ""
