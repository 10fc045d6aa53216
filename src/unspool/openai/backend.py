"""What a backend gives the Postprocessor."""

from typing import Any, Final, final


@final
class BackendOutput:
    """One step of one choice. It is a plain class for the reason that events are: one is made per token.

    - `token_ids` are the new ids, and `logprobs` has a float or a `TokenLogprobs` for each.
    - An engine that cannot give some ids gives their `text` in their place, and their number as `text_tokens`.
    - `finish_reason` is "stop" or "length" on a choice's last step. Any other, such as "abort", is an error.
    """

    # Arguments are `Any` because compiled code would answer a NumPy number with a bare TypeError.
    def __init__(
        self,
        index: Any = 0,
        token_ids: Any = (),
        logprobs: Any = None,
        cumulative_logprob: Any = None,
        finish_reason: Any = None,
        *,
        text: Any = None,
        text_tokens: Any = 0,
    ) -> None:
        self.index: Final = index
        self.token_ids: Final = token_ids
        self.logprobs: Final = logprobs
        self.cumulative_logprob: Final = cumulative_logprob
        self.finish_reason: Final = finish_reason
        self.text: Final = text
        self.text_tokens: Final = text_tokens

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._fields(),)

    def __repr__(self) -> str:
        return f"BackendOutput({', '.join([f'{name}={value!r}' for name, value in self._fields().items()])})"

    def _fields(self) -> dict[str, Any]:
        names = ["index", "token_ids", "logprobs", "cumulative_logprob", "finish_reason", "text", "text_tokens"]
        return {name: getattr(self, name) for name in names}


def _rebuild(fields: dict[str, Any]) -> BackendOutput:
    return BackendOutput(**fields)
