"""The output that a finished assistant's message stands for: what the model should have sampled after its prompt."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from unspool.chat.request import ChatMessage, ChatRequest, Text
from unspool.conversation.bridge import Bridge
from unspool.conversation.output import ParseSettings, TurnStart, open_turn, packed
from unspool.conversation.parts import ModelParts
from unspool.derivation.markup import shared_start, squeeze
from unspool.derivation.seams import Seams
from unspool.errors import RequestError
from unspool.formats.patterns import fill
from unspool.formats.syntax import ReasoningSyntax
from unspool.formats.writing import write_turn
from unspool.signatures import Json

_BEFORE = f"Qz{os.urandom(8).hex()}"


def in_turns(messages: list[ChatMessage]) -> list[tuple[list[ChatMessage], ChatMessage | None]]:
    """Each turn of the assistant's, after the messages that lead to it. Only the last may be None.

    Assistant's messages in a row are one turn. Those that nothing precedes have no prompt, and so are no turn.
    """
    steps: list[tuple[list[ChatMessage], ChatMessage | None]] = [([], None)]
    for message in messages:
        leading, turn = steps[-1]
        if message.role == "assistant" and any(each.role != "assistant" for each in leading):
            steps[-1] = leading, joined([turn, message]) if turn else message
        elif turn:
            steps.append(([message], None))
        else:
            leading.append(message)
    return steps


def joined(messages: Sequence[ChatMessage]) -> ChatMessage:
    """An assistant's messages in a row, as one."""
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[0],
        content=tuple(part for message in messages for part in message.content if part != Text("")),
        reasoning="\n".join(message.reasoning for message in messages if message.reasoning),
        calls=tuple(call for message in messages for call in message.calls),
        given=next((message for message in messages if not is_trained_on(message)), messages[0]).given,
    )


def with_reasoning_apart(message: ChatMessage, syntax: ReasoningSyntax | None) -> ChatMessage:
    """The message with the reasoning that starts its content, as in many data sets, moved to its own field."""
    if syntax is None or message.role != "assistant" or message.reasoning:
        return message
    opener, text = fill(syntax.open).strip(), message.text.lstrip()
    reasoning, closer, content = text.removeprefix(opener).partition(fill(syntax.close).strip())
    if not (text.startswith(opener) and closer):
        return message
    return replace(message, reasoning=reasoning.strip(), content=(Text(content.lstrip()),))


def is_trained_on(turn: ChatMessage) -> bool:
    """OpenAI's files for fine-tuning leave a turn out of the loss with a `weight` of 0."""
    return bool(turn.given.get("weight") != 0)


class TurnWriter:
    """Writes the assistant's message that ends the request's messages, as an output after `start`."""

    def __init__(self, parts: ModelParts, request: ChatRequest, start: TurnStart) -> None:
        self._parts = parts
        self._renderer = parts.renderer()
        self._request = request
        self._start = start
        self._turn = request.messages[-1]

    def ids(self, following: list[ChatMessage]) -> list[int]:
        """The turn through the token that ends it, which in some templates depends on the `following` messages.

        The template's own spelling is used, unless the format's loses less: some templates never write reasoning.
        """
        candidates = [self._through_stop(self._renderer.ids(text.rstrip())) for text in self._spellings()]
        ids = max(candidates, key=self._faithfulness)
        if ids and ids[-1] in self._parts.stop_ids:
            return ids

        bridge = Bridge(self._parts, self._request.messages, self._start, packed(ids))
        seam = bridge.seam(replace(self._request, messages=following or self._likely_next()))
        # Where the template ends the turn with nothing, the model must still learn to stop.
        end = self._renderer.ids(seam.end or "".join(self._renderer.format.end[:1]))
        return ids if ids[-len(end) :] == end else ids + end

    def _spellings(self) -> Iterator[str]:
        renderer, turn, format = self._renderer, self._turn, self._renderer.format
        reasoning, content = renderer.guard(turn.reasoning), renderer.guard(turn.text)
        opened = ""
        if format.reasoning and open_turn(self._parts, self._start, ParseSettings()).phase() == "reasoning":
            opened, reasoning = reasoning + fill(format.reasoning.close), ""

        with suppress(RequestError):
            text = self._by_template()
            yield text
            if opened:
                yield opened + text
            elif reasoning and format.reasoning:
                yield write_turn(format, reasoning) + text
        calls = [(call.name, renderer.guard(_as_object(call.arguments))) for call in turn.calls if format.reads_calls]
        yield opened + write_turn(format, reasoning, content, calls)

    def _by_template(self) -> str:
        """What the template writes after the prompt, where the turn is the last message."""
        *earlier, turn = self._request.messages
        # A result needs its call, so the history is shortened before that.
        last_turn = max((index for index, each in enumerate(earlier) if each.role == "assistant"), default=0)
        earlier[: last_turn + 1] = Seams(self._renderer, self._request).needed(earlier[: last_turn + 1])
        # Templates move and rewrite what is earlier, so the two renderings are compared only from here on.
        earlier[-1] = replace(earlier[-1], content=(Text(_BEFORE),))

        prompt = self._renderer.prompt_text(replace(self._request, messages=earlier))
        whole = self._renderer.prompt_text(
            replace(self._request, messages=[*earlier, turn], add_generation_prompt=False)
        )
        prompt, whole = prompt.rpartition(_BEFORE)[2], whole.rpartition(_BEFORE)[2]
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        return whole.removeprefix(shared_start(whole, prompt)).lstrip()

    def _through_stop(self, ids: list[int]) -> list[int]:
        for index, token in enumerate(ids):
            if token in self._parts.stop_ids:
                return ids[: index + 1]
        return ids

    def _faithfulness(self, ids: list[int]) -> tuple[bool, bool, bool, bool]:
        """Whether the parser finds the turn's calls, its content and its reasoning in these ids, and no problem."""
        generation = open_turn(self._parts, self._start, ParseSettings())
        generation.feed(ids)
        generation.finish(False)
        message, turn = generation.message(), self._turn
        # Data sets also have calls in the content, just as the model writes them.
        has_inline_calls = bool(message.tool_calls) and not turn.calls and not message.problems
        return (
            has_inline_calls or [call.name for call in message.tool_calls] == [call.name for call in turn.calls],
            has_inline_calls or squeeze(message.content) == squeeze(turn.text),
            squeeze(message.reasoning) == squeeze(turn.reasoning),
            not message.problems,
        )

    def _likely_next(self) -> list[ChatMessage]:
        results = [ChatMessage("tool", (Text(_BEFORE),), call_id=call.id) for call in self._turn.calls]
        return results or [ChatMessage("user", (Text(_BEFORE),))]


def _as_object(arguments: object) -> Json:
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return arguments if isinstance(arguments, dict) else {}
