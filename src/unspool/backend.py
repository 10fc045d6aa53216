"""What an engine gives the server, and a backend the Postprocessor."""

from functools import partial
from typing import Any, Final, SupportsFloat, SupportsIndex, final

from unspool.logprobs import Logprobs
from unspool.signatures import Checked, Ids

_FIELDS: Final = (
    *("index", "token_ids", "logprobs", "cumulative_logprob", "finish_reason"),
    *("text", "text_tokens", "cached_tokens", "weight_version", "prompt_tokens"),
)


@final
class BackendOutput:
    """One step of one choice. It is a plain class for the reason that events are: one is made per token.

    - `token_ids` are the new ids, and `logprobs` has a float or a `TokenLogprobs` for each.
    - An engine that cannot give some ids gives their `text` in their place, and their number as `text_tokens`.
    - `finish_reason` is "stop" or "length" on a choice's last step. Any other, such as "abort", is an error.
    - `cached_tokens` is how many of the prompt's tokens the engine had cached. Any one step may give it.
    - `weight_version` names the weights that sampled these ids, if the engine tells.
    - `prompt_tokens` is the length of a prompt with images, once the engine has expanded them. The first step gives it.
    """

    def __init__(
        self,
        index: Checked[SupportsIndex] = 0,
        token_ids: Ids = (),
        logprobs: Logprobs = None,
        cumulative_logprob: Checked[SupportsFloat | None] = None,
        finish_reason: Checked[str | None] = None,
        *,
        text: Checked[str | None] = None,
        text_tokens: Checked[int] = 0,
        cached_tokens: Checked[int | None] = None,
        weight_version: Checked[str | None] = None,
        prompt_tokens: Checked[int | None] = None,
    ) -> None:
        self.index: Final[Any] = index
        self.token_ids: Final[Any] = token_ids
        self.logprobs: Final = logprobs
        self.cumulative_logprob: Final = cumulative_logprob
        self.finish_reason: Final = finish_reason
        self.text: Final = text
        self.text_tokens: Final = text_tokens
        self.cached_tokens: Final = cached_tokens
        self.weight_version: Final = weight_version
        self.prompt_tokens: Final = prompt_tokens

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(BackendOutput, **self._fields()), ()

    def __repr__(self) -> str:
        return f"BackendOutput({', '.join([f'{name}={value!r}' for name, value in self._fields().items()])})"

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}
