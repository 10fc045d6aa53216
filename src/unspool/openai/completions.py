"""Token ids in, plain Completions out."""

import os
import time
from collections.abc import Mapping
from typing import Any, final

from unspool.decoding.ids import as_ids
from unspool.errors import InputError, RequestError
from unspool.events import Content
from unspool.message import Message
from unspool.model import Model
from unspool.openai.chunks import DONE, compact, encode
from unspool.openai.completion_logprobs import CompletionLogprobs
from unspool.openai.logprobs import as_logprobs
from unspool.openai.options import choice_count, field, includes_usage, stop_strings
from unspool.parsing.characters import escape
from unspool.parsing.settings import is_cut
from unspool.parsing.sink import EventSink
from unspool.parsing.tools import Tools
from unspool.stream.pipeline import Pipeline
from unspool.stream.prompt import Prompt


@final
class _Choice:
    def __init__(self, model: Model, prompt: list[int], echo: str, stops: list[str], head: bytes) -> None:
        self.echo = echo
        self.head = head
        self.unsent = echo
        self.sink = EventSink()
        self.pipeline = Pipeline(model._plan, self.sink, Tools([]), Prompt(model._plan, prompt), stops, None)
        self.logprobs: CompletionLogprobs | None = None

    def drain(self) -> str:
        text, self.unsent = self.unsent, ""
        for event in self.sink.drain():
            if isinstance(event, Content):
                text += event.text
        return text


@final
class CompletionStream:
    """`ChatStream`'s counterpart. `model` has the plain format, and choice `p * n + k` is sample k of prompt p."""

    def __init__(self, model: Model, request: Any, prompts: Any, system_fingerprint: str) -> None:
        if not isinstance(request, Mapping):
            raise RequestError(f"The request must be a dict, not {type(request).__name__}.")
        n, stops, echoes = choice_count(request), stop_strings(request), field(request, "echo", bool, False)
        top = field(request, "logprobs", int, None)
        if top is not None and top < 0:
            raise RequestError("logprobs cannot be negative.", "logprobs")
        self._include_usage = includes_usage(request)
        self._envelope = {
            "id": "cmpl-" + os.urandom(12).hex(),
            "object": "text_completion",
            "created": int(time.time()),
            "model": field(request, "model", str, ""),
            "system_fingerprint": system_fingerprint,
        }
        self._head = b"data: " + compact(self._envelope)[:-1] + b',"choices":['
        self._foot = b'],"usage":null}\n\n' if self._include_usage else b"]}\n\n"
        self._prompt_tokens = 0
        self._choices: list[_Choice] = []
        for position, prompt in enumerate(as_batch(prompts, "prompts")):
            self._prompt_tokens += len(prompt)
            echo = (_prompt_text(request, position) or model.vocabulary.decode(prompt, False)) if echoes else ""
            for _ in range(n):
                head = self._head + f'{{"index":{len(self._choices)},"text":"'.encode()
                choice = _Choice(model, prompt, echo, stops, head)
                if top is not None:
                    choice.logprobs = CompletionLogprobs(model.vocabulary, prompt, top)
                    choice.logprobs.add_prompt(prompt if echoes else [], len(echo))
                self._choices.append(choice)
        self.count = len(self._choices)

    def feed(self, ids: Any, index: int, logprobs: Any) -> bytes:
        choice, tokens = self._choices[index], as_ids(ids)
        before = choice.pipeline.tokens
        choice.pipeline.feed(tokens)
        if choice.logprobs is not None and logprobs is not None:
            choice.logprobs.add_ids(tokens[: choice.pipeline.tokens - before], as_logprobs(logprobs, len(tokens)))
        return self._frame(choice, b"null")

    def feed_text(self, text: Any, tokens: Any, index: int, logprobs: Any) -> bytes:
        choice = self._choices[index]
        choice.pipeline.feed_text(text, tokens)
        if choice.logprobs is not None:
            choice.logprobs.add_text(text, [] if logprobs is None else logprobs)
        return self._frame(choice, b"null")

    def finish(self, finish_reason: Any, index: int) -> bytes:
        choice = self._choices[index]
        choice.pipeline.finish(is_cut(finish_reason))
        frames = self._frame(choice, compact(choice.pipeline.wire_finish_reason()))
        if not all([other.pipeline.finished for other in self._choices]):
            return frames
        if self._include_usage:
            frames += self._head + b'],"usage":' + compact(self._usage()) + b"}\n\n"
        return frames + DONE

    def choice_done(self, index: int) -> bool:
        return self._choices[index].pipeline.done

    def message(self, index: int) -> Message:
        return self._choices[index].pipeline.message()

    def response(self) -> dict[str, Any]:
        choices = [
            {
                "index": index,
                "text": choice.echo + choice.pipeline.message().content,
                "logprobs": None if choice.logprobs is None else choice.logprobs.whole(),
                "finish_reason": choice.pipeline.wire_finish_reason(),
            }
            for index, choice in enumerate(self._choices)
        ]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def _frame(self, choice: _Choice, reason: bytes) -> bytes:
        text = encode(escape(choice.drain()))
        if not text and reason == b"null":
            return b""
        logprobs = b"null" if choice.logprobs is None else compact(choice.logprobs.unsent())
        return b"".join([choice.head, text, b'","logprobs":', logprobs, b',"finish_reason":', reason, b"}", self._foot])

    def _usage(self) -> dict[str, int]:
        prompt, generated = self._prompt_tokens, sum([choice.pipeline.tokens for choice in self._choices])
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


def as_batch(batch: Any, name: str) -> list[list[int]]:
    if not hasattr(batch, "__len__") or not len(batch) or any([isinstance(ids, int | str) for ids in batch]):
        raise InputError(f"{name} must be a list with one sequence of token ids for each of the request's {name}.")
    return [as_ids(ids) for ids in batch]


def _prompt_text(request: Any, position: int) -> str:
    """A prompt as the client wrote it, which its ids may not decode to. Empty if it came as ids."""
    given = request.get("prompt")
    texts = given if isinstance(given, list) else [given]
    text = texts[position] if position < len(texts) else None
    return text if isinstance(text, str) else ""
