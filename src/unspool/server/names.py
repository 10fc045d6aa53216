"""The names to which the server answers."""

from collections.abc import Sequence

from unspool.errors import InputError
from unspool.server.errors import HttpError

ANY = "*"
_LONGEST = 256


class Names:
    """`listed` are those that /v1/models shows. With "*" among the given ones, any other is taken too."""

    def __init__(self, names: str | Sequence[str]) -> None:
        given = [names] if isinstance(names, str) else list(names)
        if not given or not all(isinstance(name, str) for name in given):
            raise InputError(f"name must be a string or a list of at least one, not {names!r}")
        self._takes_any = ANY in given
        self.listed = [name for name in dict.fromkeys(given) if name != ANY] or [ANY]

    def answer_to(self, name: object) -> str:
        """The name for the reply to a request for this one."""
        if name is None:
            return self.listed[0]
        if not isinstance(name, str):
            raise HttpError("model must be a string.", "model")
        if name in self.listed or (self._takes_any and len(name) <= _LONGEST):
            return name
        message = (
            f"There is no model {name!r:.200} here. This server has {', '.join(map(repr, self.listed))}. "
            "With --served-model-name '*' it takes any name."
        )
        raise HttpError(message, "model", status=404, code="model_not_found")
