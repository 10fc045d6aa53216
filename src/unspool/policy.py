"""What an operator decides once for all requests, checked and joined with the model's own defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal, NamedTuple, get_args

from msgspec import structs

from unspool.chat.fields import PositiveCount, read
from unspool.chat.sampling import SamplingFields
from unspool.errors import InputError, RequestError
from unspool.formats.patterns import fill
from unspool.formats.writing import text_header
from unspool.model import Model, renderer_of
from unspool.parsing.options import as_count
from unspool.signatures import Json
from unspool.stream.thinking import NO_BUDGET

Constrain = Literal["auto", "all", "none"]

_SAMPLING_DEFAULTS: Final = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("seed", "max_tokens"),
)


class Closers(NamedTuple):
    """The ids that close the model's reasoning, and those after which it can only answer."""

    closer: list[int]
    answer_opener: list[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """Get one from `make_policy`. `sampling`, `max_tokens`, `variables` and `thinking_budget` are defaults.

    `enforces` is rule 28, and `rescues_answers` the second half of rule 29. A model without reasoning has no `closers`.
    Without `steers_answers`, a demand for JSON is only shown in the prompt.
    """

    constrain: Constrain = "auto"
    enforces: bool = True
    steers_answers: bool = True
    hold: int | None = 512
    sampling: SamplingFields = field(default_factory=SamplingFields)
    max_tokens: int | None = None
    variables: Json = field(default_factory=dict)
    thinking_budget: int = NO_BUDGET
    rescues_answers: bool = True
    closers: Closers | None = None


def make_policy(
    model: Model,
    *,
    constrain: Constrain = "auto",
    hold: int | None = 512,
    sampling: Json | None = None,
    chat_template_kwargs: Json | None = None,
    thinking_budget: int | None = None,
    uses_checkpoint: bool = True,
) -> Policy:
    """Check an operator's settings. `sampling` goes over the defaults in the model's own files, if it uses those."""
    if constrain not in get_args(Constrain):
        raise InputError(f"constrain must be auto, all or none, not {constrain!r}")
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise InputError(f"chat_template_kwargs must be a JSON object, not {chat_template_kwargs!r:.80}")
    if hold is not None:
        hold = as_count(hold, "hold", "characters, or None to hold every call")
    budget = NO_BUDGET
    if thinking_budget is not None and thinking_budget != NO_BUDGET:
        budget = as_count(thinking_budget, "thinking_budget", "tokens, or -1 for no limit")

    own = model.vocabulary.checkpoint.sampling if uses_checkpoint else {}
    defaults: dict[str, Any] = {**own, **_checked_sampling(sampling)}
    return Policy(
        constrain=constrain,
        enforces=constrain != "none",
        hold=hold,
        max_tokens=defaults.pop("max_tokens", None),
        sampling=SamplingFields(**defaults),
        variables=dict(chat_template_kwargs or {}),
        thinking_budget=budget,
        closers=_closers(model),
    )


def _checked_sampling(sampling: object) -> dict[str, object]:
    if sampling is None:
        return {}
    if not isinstance(sampling, Mapping):
        raise InputError(f"sampling must be a JSON object, not {sampling!r:.80}")
    for name in sampling:
        if name not in _SAMPLING_DEFAULTS:
            raise InputError(f"sampling can set {', '.join(_SAMPLING_DEFAULTS)}, but not {name!r:.80}")
    try:
        fields = structs.asdict(read(dict(sampling), SamplingFields, "sampling"))
        checked = {name: fields[name] for name in sampling if name != "max_tokens"}  # null lifts the checkpoint's
        if "max_tokens" in sampling:
            limit: Any = PositiveCount | None
            checked["max_tokens"] = read(sampling["max_tokens"], limit, "sampling.max_tokens")
    except RequestError as error:
        raise InputError(str(error)) from None
    return checked


def _closers(model: Model) -> Closers | None:
    encode, channels = renderer_of(model).ids, model.format.channels
    if channels and channels.reasoning:
        closer = fill(channels.ends[0]) + fill(channels.start)
        return Closers(encode(closer), encode(text_header(channels, channels.content)))
    if model.format.reasoning:
        return Closers(encode(fill(model.format.reasoning.close)), [])
    return None
