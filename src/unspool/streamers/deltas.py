"""The sum of a stream's delta messages."""

from typing import Any


class _Pieces(list[str]):
    """A string that is still growing. It is joined when it is asked for, so that adding to it stays cheap."""


class MessageSum:
    """Strings and lists are appended to, dicts are merged, and any other value replaces the one before."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}

    def add(self, delta: dict[str, Any]) -> None:
        for key, value in delta.items():
            field = self._fields.get(key)
            if isinstance(value, str):
                if type(field) is not _Pieces:
                    field = _Pieces()
                field.append(value)
            elif isinstance(value, list):
                field = field if type(field) is list else []
                field.extend(value)
            elif isinstance(value, dict):
                field = field if type(field) is MessageSum else MessageSum()
                field.add(value)
            else:
                field = value
            self._fields[key] = field

    def total(self) -> dict[str, Any]:
        return {key: _total(field) for key, field in self._fields.items()}


def _total(field: object) -> object:
    if isinstance(field, _Pieces):
        return "".join(field)
    if isinstance(field, MessageSum):
        return field.total()
    return list(field) if isinstance(field, list) else field
