"""Token ids in, Chat Completions out."""

import json
import os
import time
from typing import Any, Final, final

from unspool.decoding.ids import as_ids
from unspool.errors import InputError
from unspool.message import Message
from unspool.model import Model
from unspool.openai.chunks import DONE, ChunkWriter, compact, encode
from unspool.openai.logprobs import text_entries, token_entries
from unspool.openai.options import ChatOptions
from unspool.parsing.characters import quote
from unspool.parsing.settings import as_hold, as_text, is_cut
from unspool.stream.pipeline import Pipeline
from unspool.stream.prompt import Prompt

_REASONING_FIELDS: Final[dict[str, tuple[str, ...]]] = {
    "reasoning_content": ("reasoning_content",),
    "reasoning": ("reasoning",),
    "both": ("reasoning_content", "reasoning"),
}


@final
class _Choice:
    def __init__(self, pipeline: Pipeline, writer: ChunkWriter) -> None:
        self.pipeline: Final = pipeline
        self.writer: Final = writer
        self.logprobs: list[dict[str, Any]] = []

    def add_logprobs(self, entries: list[dict[str, Any]]) -> None:
        self.logprobs += entries
        self.writer.logprobs += entries


@final
class ChatStream:
    """The response to one Chat Completions `request`, as server-sent events and as a whole.

    `reasoning_field` is "reasoning_content", "reasoning" or "both": clients differ in which they read.
    """

    def __init__(
        self,
        model: Model | Any,
        request: dict[str, Any] | Any,
        prompt: Any = (),
        *,
        reasoning_field: str | Any = "reasoning_content",
        hold: int | Any | None = 512,
        system_fingerprint: str | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"model must be what unspool.load returns, not {type(model).__name__}")
        if not isinstance(reasoning_field, str) or reasoning_field not in _REASONING_FIELDS:
            raise InputError(f"reasoning_field must be one of {', '.join(_REASONING_FIELDS)}; got {reasoning_field!r}")
        self._options = options = ChatOptions(request)
        self._vocabulary = model.vocabulary
        self._reasoning_fields = _REASONING_FIELDS[reasoning_field]
        self._head = _frame_head(options.model, system_fingerprint)
        self._started = False

        plan, tools = model._plan, model._offer(options.tools)
        context = Prompt(plan, prompt)
        self._prompt_tokens = len(context.ids)
        earlier_calls = options.earlier_calls() if "{index}" in model.format.call_id else 0
        foot = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"
        self._choices: Final[list[_Choice]] = []
        for index in range(options.n):
            writer = ChunkWriter(self._head, foot, index, self._reasoning_fields)
            pipeline = Pipeline(
                plan, writer, tools, context, options.stops, as_hold(hold), earlier_calls, options.max_calls
            )
            self._choices.append(_Choice(pipeline, writer))

    def feed(self, ids: Any, index: int | Any = 0, logprobs: Any = None) -> bytes:
        """Take a choice's next ids, and give the frames that are ready.

        `logprobs` has a float or a `TokenLogprobs` for each id; they go out if the request asks for them.
        """
        choice, tokens = self._choice(index), as_ids(ids)
        if logprobs is None or not self._options.logprobs:
            choice.pipeline.feed(tokens)
        else:
            entries = token_entries(self._vocabulary, tokens, logprobs, self._options.top_logprobs)
            before = choice.pipeline.tokens
            choice.pipeline.feed(tokens)
            choice.add_logprobs(entries[: choice.pipeline.tokens - before])
        return self._drain(choice)

    def feed_text(self, text: str | Any, tokens: int | Any = 0, index: int | Any = 0, logprobs: Any = None) -> bytes:
        """Take text that stands for a number of tokens. In it, markers count by their spelling."""
        choice = self._choice(index)
        entries: list[dict[str, Any]] = []
        if logprobs is not None and self._options.logprobs and not choice.pipeline.done:
            entries = text_entries(self._vocabulary, as_text(text, "text"), logprobs, self._options.top_logprobs)
        choice.pipeline.feed_text(text, tokens)
        choice.add_logprobs(entries)
        return self._drain(choice)

    def finish(self, finish_reason: str | Any = "stop", index: int | Any = 0) -> bytes:
        """End a choice, with "stop" or "length". After the last one come the usage and `[DONE]`."""
        choice, cut = self._choice(index), is_cut(finish_reason)
        if choice.pipeline.finished:
            return b""
        choice.pipeline.finish(cut)
        choice.writer.write("", choice.pipeline.wire_finish_reason())
        frames = self._drain(choice)
        if not all([other.pipeline.finished for other in self._choices]):
            return frames
        if self._options.include_usage:
            frames += self._head + b'],"usage":' + compact(self._usage()) + b"}\n\n"
        return frames + DONE

    @property
    def done(self) -> bool:
        """Whether every choice has ended, so that generation can stop. Each still needs its `finish`."""
        for choice in self._choices:
            if not choice.pipeline.done:
                return False
        return True

    def choice_done(self, index: int | Any = 0) -> bool:
        return self._choice(index).pipeline.done

    def message(self, index: int | Any = 0) -> Message:
        """A choice's message, with its problems and spans."""
        return self._choice(index).pipeline.message()

    def response(self) -> dict[str, Any]:
        """The same generation as a `chat.completion`."""
        for index, choice in enumerate(self._choices):
            if not choice.pipeline.done:
                raise InputError(f"choice {index} has not ended; call finish(reason, index={index}) first")
        envelope = json.loads(self._head.removeprefix(b"data: ") + b"]}")
        choices = [self._whole_choice(index) for index in range(len(self._choices))]
        return {**envelope, "object": "chat.completion", "choices": choices, "usage": self._usage()}

    def _choice(self, index: object) -> _Choice:
        if isinstance(index, int) and 0 <= index < len(self._choices):
            return self._choices[index]
        position: Any = index
        if hasattr(position, "__index__") and not isinstance(position, int):
            return self._choice(position.__index__())
        raise InputError(f"index must be from 0 to {len(self._choices) - 1}, as the request's n says; got {index!r}")

    def _drain(self, choice: _Choice) -> bytes:
        if self._started:
            return choice.writer.drain()
        # Clients want the choices to first appear in order, whichever the engine starts with.
        self._started = True
        return b"".join([other.writer.role() for other in self._choices]) + choice.writer.drain()

    def _whole_choice(self, index: int) -> dict[str, Any]:
        choice = self._choices[index]
        message = choice.pipeline.message()
        body = message.to_dict()
        if body.pop("reasoning_content", None):
            body.update(dict.fromkeys(self._reasoning_fields, message.reasoning))
        logprobs = {"content": list(choice.logprobs)} if self._options.logprobs else None
        return {"index": index, "message": body, "logprobs": logprobs, "finish_reason": message.finish_reason}

    def _usage(self) -> dict[str, Any]:
        generated = sum([choice.pipeline.tokens for choice in self._choices])
        spans = [span for choice in self._choices for span in choice.pipeline.message().spans]
        reasoning = sum([span.end - span.start for span in spans if span.field == "reasoning"])
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def _frame_head(model: str, system_fingerprint: str | None) -> bytes:
    """What every frame of a new response has before its choices."""
    fingerprint = "" if system_fingerprint is None else f'"system_fingerprint":{quote(system_fingerprint)},'
    return encode(
        f'data: {{"id":"chatcmpl-{os.urandom(12).hex()}","object":"chat.completion.chunk",'
        f'"created":{int(time.time())},"model":{quote(model)},{fingerprint}"choices":['
    )
