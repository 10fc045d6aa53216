"""What conversations and episodes need of a `Model`, which lies above them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from unspool.parsing.options import Options
from unspool.parsing.sink import Sink
from unspool.stream.generation import Generation

if TYPE_CHECKING:
    from unspool.prompts.renderer import Renderer


class ModelParts(NamedTuple):
    """The two functions are bound to the model, so a pickle holds the model and none of its caches."""

    renderer: Callable[[], "Renderer"]
    open_generation: Callable[[Sink, Options], Generation]
    stop_ids: frozenset[int]
    pad_id: int | None
