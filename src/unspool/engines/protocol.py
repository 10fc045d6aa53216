"""What the server asks of an engine: ids in, ids out."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from unspool.openai import BackendOutput

Dialect = Literal["gbnf", "structural_tag", "lark"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How to generate one choice. An engine applies every field, and none of its own defaults.

    Bias and penalties come first, then `temperature`, then the cut-offs.

    - `max_tokens`: None runs to the end of the context.
    - `top_k`: 0 keeps every token.
    - `presence_penalty` and `frequency_penalty` count the output alone; `repetition_penalty` counts the prompt too.
    - `logprobs`: how many alternatives to report with each token's logprob, or None for no logprobs at all.
    - `json_schema`, `grammar` (a client's GBNF) or `constraint` constrains the whole output. The last is a `Grammar`
      of ours in the engine's `dialect`, and is sent only to an engine that has that attribute.
    - `stop_token_ids` end the output, besides the engine's own end tokens. The server ends it there in any case.
    - `min_tokens` are generated before any such token can be.
    """

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    constraint: str | None = None
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0


class Engine(Protocol):
    """Each method raises `RequestError` for what the engine cannot honour, and `BackendError` if it fails."""

    def generate(self, prompt: list[int], sampling: Sampling, index: int) -> AsyncGenerator[BackendOutput, None]:
        """One choice's outputs, marked with `index`. The last has a finish reason. Closing it cancels the work."""

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        """A vector of unit length for each input, in order."""

    async def context_length(self) -> int | None:
        """How many tokens a prompt and its output can have together, if the engine tells."""

    async def check_health(self) -> None:
        """Returns if the engine is ready for work."""

    async def aclose(self) -> None:
        """Releases what the engine holds, when the server shuts down."""
