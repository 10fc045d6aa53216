"""Reading the fields that several protocols have."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, TypeVar

from msgspec import Meta, Struct, field

from unspool.chat.engine_fields import read_sampling
from unspool.chat.fields import as_list, read, refuse
from unspool.chat.sampling import SamplingFields
from unspool.errors import RequestError
from unspool.signatures import Json

T = TypeVar("T")

# A limit on reasoning, in tokens. As at vLLM and llama.cpp, -1 lifts it.
Budget = Annotated[int, Meta(ge=-1, le=2**31 - 1)]

LEAVE_IT_OUT: Final = "Leave it out."


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class GenerationFields(Struct, kw_only=True):
    """What every protocol takes, whether or not its own specification has it."""

    model: str | None = None
    stream: bool = False
    stop: Any = None
    return_token_ids: bool = False


class TurnFields(GenerationFields, kw_only=True):
    """The same for the protocols that ask for an assistant's turn. The budgets have vLLM's name and llama.cpp's."""

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    thinking_token_budget: Budget | None = None
    thinking_budget_tokens: Budget | None = None

    def budget(self, own: int | None = None) -> int | None:
        """The limit on reasoning. `own` is that in the protocol's own field."""
        return first_given(own, self.thinking_token_budget, self.thinking_budget_tokens)


def as_body(body: object) -> Json:
    """Check that what a library's caller gives as a request is one."""
    if type(body) is dict or isinstance(body, Mapping):
        return body
    raise RequestError(f"The request must be a dict, not {type(body).__name__}.")


def read_fields(body: Json, kind: type[T]) -> T:
    """Check a body's top-level fields. Null means a field's default."""
    return read({name: value for name, value in body.items() if value is not None}, kind)


def read_stop(value: object, param: str) -> tuple[str, ...]:
    """Check one stop string, or a list of them."""
    if value is None:
        return ()
    if isinstance(value, str):
        value = [value]
    stops = read(value, tuple[str, ...], param)
    if "" in stops:
        refuse(param, "a stop string cannot be empty")
    return stops


def read_sampling_for(body: Json, *, output_only: bool) -> SamplingFields:
    """Check the sampling. To whoever only reads an output that was sampled already, just the stop ids matter."""
    if not output_only:
        return read_sampling(body)
    return SamplingFields(stop_token_ids=read(body.get("stop_token_ids") or [], list[int], "stop_token_ids"))


def as_batch(value: object, param: str) -> list[object]:
    """The prompts or inputs of a request. A text, or a list of ids, is a batch of one."""
    if isinstance(value, str):
        return [value]
    items = list(as_list(value, param))
    if not items:
        refuse(param, "it must have at least one text or token id")
    if type(items[0]) is int:
        return [items]
    return items


def first_given(*values: T | None) -> T | None:
    for value in values:
        if value is not None:
            return value
    return None


def paragraphs(*texts: str | None) -> str:
    """Those of the texts that are not empty, a blank line apart."""
    return "\n\n".join([text for text in texts if text])
