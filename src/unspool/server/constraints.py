"""Which requests get a grammar."""

from typing import Literal

from unspool.model import Model
from unspool.server.engines.protocol import Dialect
from unspool.signatures import Json

Constrain = Literal["auto", "all", "none"]


class Constrainer:
    """`chat` is a Chat Completions request. `dialect` is None if the engine takes no grammar of ours."""

    def __init__(self, model: Model, dialect: Dialect | None, mode: Constrain) -> None:
        self._model = model
        self._dialect = dialect
        self._mode = mode

    def applies(self, chat: Json) -> bool:
        return False

    def constraint(self, chat: Json, prompt: list[int]) -> str:
        raise NotImplementedError

    def check_own(self, grammar: str) -> None:
        """Refuses a client's own grammar if it would abort the engine."""
