"""From the frames of a vLLM server to outputs. Every token passes through here, so it stands apart to be compiled."""

from typing import Any, final

from msgspec import json

from unspool.backend import BackendOutput
from unspool.chat.sampling import Sampling
from unspool.engines.errors import engine_error
from unspool.logprobs import TokenLogprobs


@final
class VllmReader:
    """Reads the frames of either route, as the `decoder` gives them."""

    def __init__(self, decoder: json.Decoder[Any], sampling: Sampling, index: int) -> None:
        self.decoder = decoder
        self._index = index
        self._ids: list[int] = []
        self._logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
        self._reason: str | None = None
        self._has_images = bool(sampling.images)
        self._prompt_tokens: int | None = None

    def read(self, frames: list[Any], is_over: bool) -> list[BackendOutput]:
        ids, logprobs, cached = self._ids, self._logprobs, None
        for frame in frames:
            for choice in frame.choices:
                if choice.token_ids is not None:
                    ids += choice.token_ids
                elif not choice.finish_reason:
                    raise engine_error(None, "It sent no ids. It needs a vLLM that has return_token_ids.")
                if reason := choice.finish_reason:
                    # Its repetition detector cuts an output short, as the length limit does.
                    self._reason = "length" if reason == "repetition" else reason
                if logprobs is not None and choice.logprobs:
                    logprobs += choice.logprobs.read()
            if usage := frame.usage:
                if usage.prompt_tokens_details:
                    cached = usage.prompt_tokens_details.cached_tokens
                if self._has_images:
                    self._prompt_tokens = usage.prompt_tokens

        if self._reason is None:
            if not ids:
                return []
        elif cached is None and not is_over:
            return []  # the last ids wait for the usage, which follows at once: nothing is read past an end token
        self._ids = []
        if logprobs is not None:
            self._logprobs = []
        return [
            BackendOutput(
                self._index, ids, logprobs, None, self._reason, cached_tokens=cached, prompt_tokens=self._prompt_tokens
            )
        ]
