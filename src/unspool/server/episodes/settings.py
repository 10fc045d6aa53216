"""What a trainer may set for an episode, and the policy that follows from it."""

from dataclasses import replace
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from unspool.chat.fields import PositiveCount, read, refuse
from unspool.chat.sampling import SamplingFields
from unspool.episodes.prompts import HistoryKind
from unspool.policy import Constrain, Policy

_SAMPLING_FIELDS: Final = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("seed", "max_tokens", "cache_salt"),
)


class TrainersSampling(SamplingFields, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: PositiveCount | None = None


class Settings(Struct, frozen=True, kw_only=True):
    """`sampling` and `thinking_budget` override a request's. A sequence ends at `max_sequence_tokens`."""

    history: HistoryKind = "sampled"
    sampling: TrainersSampling = TrainersSampling()
    constrain: Constrain = "none"
    thinking_budget: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    max_sequence_tokens: PositiveCount | None = None
    metadata: Any = None


def read_settings(body: dict[str, Any]) -> Settings:
    """Check the body of a PUT. A misspelt setting would spoil a run in silence, so each must be known."""
    given = {name: value for name, value in body.items() if value is not None}
    for name in given:
        if name not in Settings.__struct_fields__:
            refuse(name[:80], f"an episode's settings are {', '.join(Settings.__struct_fields__)}")
    settings = read(given, Settings)
    for name in given.get("sampling", ()):
        if name not in _SAMPLING_FIELDS:
            refuse(f"sampling.{name[:80]}", f"sampling can set {', '.join(_SAMPLING_FIELDS)}")
    return settings


def policy_for(settings: Settings, operators: Policy) -> Policy:
    """The operator's policy, less all that would make the model's output another than it would sample by itself."""
    return replace(
        operators,
        constrain=settings.constrain,
        steers_answers=settings.constrain != "none",
        enforces=False,
        rescues_answers=False,
    )
