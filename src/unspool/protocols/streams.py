"""The library's way in to each protocol: a request's body and token ids in, server-sent events out."""

from typing import Any, Final, SupportsIndex, final

from unspool.errors import InputError, RequestError
from unspool.logprobs import Logprobs
from unspool.message import Message
from unspool.model import Model
from unspool.parsing.options import as_count, not_copyable
from unspool.plan import turn_options
from unspool.protocols.chat_completions import reader as chat_completions
from unspool.protocols.chat_completions.writer import ChatChoices, reasoning_fields
from unspool.protocols.choices import Choices
from unspool.protocols.fields import as_body
from unspool.protocols.messages import reader as messages
from unspool.protocols.messages.writer import MessageChoices
from unspool.protocols.responses import reader as responses
from unspool.protocols.responses.writer import ResponseChoices
from unspool.protocols.to_chat import to_chat
from unspool.signatures import Checked, Ids, Json, Prompt

Index = Checked[SupportsIndex]


class ProtocolStream:
    """The reply to one request. Each method that takes output gives zero or more whole frames."""

    def __init__(self, choices: Choices) -> None:
        self._choices: Final = choices

    def feed(self, ids: Ids, index: Index = 0, logprobs: Logprobs = None) -> bytes:
        """Take a choice's next ids.

        `logprobs` has a float or a `TokenLogprobs` for each id; they go out if the request asks for them.
        """
        return self._choices.feed(self._choices.choice(index), ids, logprobs)

    def feed_text(
        self, text: Checked[str], tokens: Checked[int] = 0, index: Index = 0, logprobs: Logprobs = None
    ) -> bytes:
        """Take text that stands for a number of tokens. In it, markers count by their spelling."""
        return self._choices.feed_text(self._choices.choice(index), text, tokens, logprobs)

    def finish(self, finish_reason: Checked[str | None] = "stop", index: Index = 0) -> bytes:
        """End a choice, with "stop" or "length". After the last one comes the end of the response."""
        return self._choices.finish(self._choices.choice(index), finish_reason)

    @property
    def done(self) -> bool:
        """Whether every choice has ended, so that generation can stop. Each still needs its `finish`."""
        return all([choice.generation.done for choice in self._choices.choices])

    def choice_done(self, index: Index = 0) -> bool:
        return self._choices.choice(index).generation.done

    def message(self, index: Index = 0) -> Message:
        """A choice's message, with its problems and spans."""
        return self._choices.choice(index).generation.message()

    def response(self) -> dict[str, Any]:
        """The same generation as one response."""
        return self._choices.response()

    def __reduce__(self) -> Any:
        raise not_copyable()


@final
class ChatStream(ProtocolStream):
    """The reply to one Chat Completions `request`, as server-sent events and as a whole.

    `reasoning_field` is "reasoning_content", "reasoning" or "both": clients differ in which they read. Without
    `keep_logprobs` they are forgotten once sent, and `response()` lacks them.
    """

    def __init__(
        self,
        model: Checked[Model],
        request: Checked[Json],
        prompt: Prompt = (),
        *,
        reasoning_field: Checked[str] = "reasoning_content",
        hold: Checked[int | None] = 512,
        system_fingerprint: Checked[str | None] = None,
        max_choices: Checked[int] = 128,
        keep_logprobs: Checked[bool] = True,
    ) -> None:
        choices = open_chat(
            model,
            request,
            prompt,
            reasoning_field=reasoning_field,
            hold=hold,
            fingerprint=system_fingerprint,
            max_choices=max_choices,
            keep_logprobs=bool(keep_logprobs),
        )
        super().__init__(choices)


@final
class ResponseStream(ProtocolStream):
    """The reply to one Responses `request`, as server-sent events and as a whole."""

    def __init__(
        self, model: Checked[Model], request: Checked[Json], prompt: Prompt = (), *, hold: Checked[int | None] = 512
    ) -> None:
        super().__init__(open_response(model, request, prompt, hold))

    @staticmethod
    def to_chat(request: Checked[Json]) -> dict[str, Any]:
        """The same request for Chat Completions, whose `messages` and `tools` make the prompt."""
        return to_chat(responses.read_request(as_body(request)), request)


@final
class MessageStream(ProtocolStream):
    """The reply to one Messages `request`, as server-sent events and as a whole."""

    def __init__(
        self, model: Checked[Model], request: Checked[Json], prompt: Prompt = (), *, hold: Checked[int | None] = 512
    ) -> None:
        super().__init__(open_message(model, request, prompt, hold))

    @staticmethod
    def to_chat(request: Checked[Json]) -> dict[str, Any]:
        """The same request for Chat Completions, whose `messages` and `tools` make the prompt."""
        return to_chat(messages.read_request(as_body(request)), request)


# The Postprocessor shares what follows. Each function checks all its arguments, which are the caller's own.


def open_chat(
    model: object,
    body: object,
    prompt: object,
    *,
    reasoning_field: object,
    hold: object,
    fingerprint: object,
    max_choices: object,
    keep_logprobs: bool,
) -> Choices:
    checked, fields = _as_model(model), reasoning_fields(reasoning_field)
    if fingerprint is not None and not isinstance(fingerprint, str):
        raise InputError(f"system_fingerprint must be a string or None, not {fingerprint!r}")
    # The history matters only where a call's id counts the calls before it.
    request = chat_completions.read_for_output(as_body(body), with_history="{index}" in checked.format.call_id)
    check_choice_count(request.n, as_count(max_choices, "max_choices", "choices"))
    options = turn_options(checked, request, prompt, hold=hold, enforces=False)
    return ChatChoices(checked, request, options, fields=fields, fingerprint=fingerprint, keep_logprobs=keep_logprobs)


def open_response(model: object, body: object, prompt: object, hold: object) -> Choices:
    checked, request = _as_model(model), responses.read_for_output(as_body(body))
    return ResponseChoices(checked, request, turn_options(checked, request, prompt, hold=hold, enforces=False))


def open_message(model: object, body: object, prompt: object, hold: object) -> Choices:
    checked, request = _as_model(model), messages.read_for_output(as_body(body))
    return MessageChoices(checked, request, turn_options(checked, request, prompt, hold=hold, enforces=False))


def check_choice_count(count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise RequestError(f"n must be from 1 to {most}, not {count}.", "n")


def _as_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"model must be what unspool.load returns, not {type(model).__name__}")
    return model
