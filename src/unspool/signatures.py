"""The types of the public API's arguments."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, SupportsIndex, TypeAlias, TypeVar

T = TypeVar("T")

# To a caller this is just T. Compiled code would answer a wrong type with a bare TypeError, so the build has mypyc
# read it as Any, which lets the value through to our own check.
Checked: TypeAlias = Annotated[T, "checked"]

# Arrays and tensors are among these.
Ids: TypeAlias = Checked[SupportsIndex | Iterable[SupportsIndex]]
Prompt: TypeAlias = Checked[Ids | str | None]
Json: TypeAlias = Mapping[str, Any]
ToolDefinitions: TypeAlias = Checked[Sequence[Json] | None]
Stop: TypeAlias = Checked[str | Sequence[str] | set[str] | None]
