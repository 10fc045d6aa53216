"""What an engine supports, as far as that bears on how a request is planned."""

from dataclasses import dataclass
from typing import Literal

Dialect = Literal["gbnf", "structural_tag", "lark"]


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineInfo:
    """An engine's abilities.

    - `context_length`: how many tokens a prompt and its output can have together, if the engine tells.
    - `dialect`: the form in which it takes our grammars, or None if it takes none.
    - `drops_ids`: it gives text in place of some ids, such as those that end inside a character.
    """

    context_length: int | None = None
    dialect: Dialect | None = None
    drops_ids: bool = False
