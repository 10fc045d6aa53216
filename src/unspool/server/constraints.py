"""Which requests get a grammar, and its text for the engine."""

from typing import Literal

from unspool.engines.protocol import Dialect
from unspool.errors import RequestError
from unspool.model import Model
from unspool.signatures import Json

Constrain = Literal["auto", "all", "none"]


class Constrainer:
    """`chat` is a Chat Completions request. `dialect` is None if the engine takes no grammar of ours."""

    def __init__(self, model: Model, dialect: Dialect | None, mode: Constrain) -> None:
        self._model = model
        self._dialect = dialect
        self._mode = mode

    def applies(self, chat: Json) -> bool:
        if self._dialect is None or self._mode == "none":
            return False
        if (chat.get("response_format") or {}).get("type", "text") != "text":
            return True
        choice, tools = chat.get("tool_choice") or "auto", chat.get("tools") or ()
        if choice != "auto":
            return choice != "none"
        return any(self._mode == "all" or tool["function"].get("strict") is True for tool in tools)

    def constraint(self, chat: Json, prompt: list[int]) -> str:
        choice, parallel = chat.get("tool_choice") or "auto", chat.get("parallel_tool_calls") is not False
        grammar = self._model.grammar(chat.get("tools"), choice, parallel, chat.get("response_format"), prompt)
        if self._dialect == "gbnf":
            return grammar.gbnf()
        return grammar.lark() if self._dialect == "lark" else grammar.structural_tag()

    def check_own(self, grammar: str) -> None:
        """Refuses a client's own grammar if it would abort the engine."""
        # llama.cpp hands such a text to llguidance, and a build without that library aborts.
        if grammar.lstrip().startswith("%llguidance"):
            raise RequestError("grammar must be GBNF, so it cannot start with %llguidance.", "grammar")
