"""One template with all that it needs: its remedies, its guard, and its variables for reasoning."""

import hashlib
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec import structs

from unspool.chat.request import ChatMessage, Text, Tool
from unspool.chat.shared import Shared, once
from unspool.formats import Format
from unspool.interrupts import pause
from unspool.prompts.diagnosis import Diagnosis
from unspool.prompts.discovery import ASK, attempt, conventions_of
from unspool.prompts.encoders.spellings import GUARD
from unspool.prompts.errors import RenderError
from unspool.prompts.guards import ESCAPED_GUARD, RequestGuard
from unspool.prompts.recasts import INSTRUCTIONS, recast, with_paragraph
from unspool.prompts.remedies import Remedies
from unspool.prompts.source import Template
from unspool.prompts.thinking import ThinkingControls
from unspool.prompts.tools import ToolFitter, tool_list
from unspool.prompts.values import JsonMemo, copied, json_guard, json_memo
from unspool.signatures import Json

_REMEMBERED_TOOL_BYTES = 4 * 2**20  # as JSON


class _Offer(NamedTuple):
    """Tools as a template is given them. Those that requests share have a memo of their JSON."""

    definitions: list[Json]
    memo: JsonMemo | None


_NO_TOOLS = _Offer([], None)


class TemplateAdapter:
    """Renders typed messages through one template, for requests with tools or for those without.

    `special` and `markers` are the spellings that `RequestGuard` hides.
    """

    def __init__(
        self, template: Template, format: Format, has_tools: bool, special: Collection[str], markers: Collection[str]
    ) -> None:
        from unspool.prompts.sandbox import compiled

        self._template = template
        self._format = format
        self.thinking = _thinking_controls(template, format)
        diagnosis = _diagnosis(template, format, has_tools)
        self._user_turn = diagnosis.user_turn
        self.cutting_markers = diagnosis.cutting_markers
        source = compiled(template.source)
        self.guard = RequestGuard(special, markers, self.cutting_markers, source.strings + source.texts, format)

        self._conventions = conventions_of(template)
        if diagnosis.remedies.unquote_results:
            self._conventions = replace(self._conventions, results="verbatim")
        self._fitter = ToolFitter(self._prompt_with, source.strings)
        checks_tools = has_tools and not diagnosis.remedies.list_tools and not self._fitter.shows_everything()
        self.remedies = replace(diagnosis.remedies, check_tools=checks_tools)
        self._fitted: LRUCache[bytes, tuple[Json, int]] = LRUCache(_REMEMBERED_TOOL_BYTES, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    def through(self, template: Template) -> "TemplateAdapter":
        """This adapter, for another way to render the same source."""
        other = copy(self)
        vars(other).update(_template=template)
        return other

    def render(
        self, messages: Sequence[ChatMessage], tools: Sequence[Tool], variables: Json, add_generation_prompt: bool
    ) -> str:
        """The guarded text of the prompt."""
        variables = self.thinking.translated(variables)
        remedies = self.remedies
        if remedies.reasoning_as_text and self.thinking.is_off(variables):
            remedies = replace(remedies, reasoning_as_text=False)  # the template then writes an empty block itself
        history = self.guard.messages(messages, keeps_argument_text=self._conventions.arguments == "text")
        variables = self.guard.variables(variables)

        if tools and not remedies.check_tools:
            # A template that prints all of a schema may still break on one.
            with suppress(RenderError):
                offer = once(tools, self._offer_as_given)
                return self._rendered(history, offer, variables, add_generation_prompt, remedies)
        offer = once(tools, self._offer_fitted) if tools else _NO_TOOLS
        try:
            return self._rendered(history, offer, variables, add_generation_prompt, remedies)
        except RenderError:
            # It may also refuse reasoning in a place that no probe tried.
            if not any(message.reasoning for message in history):
                raise
        history = [structs.replace(message, reasoning="") for message in history]
        return self._rendered(history, offer, variables, add_generation_prompt, remedies)

    def _rendered(
        self, history: list[ChatMessage], offer: _Offer, variables: Json, prompt: bool, remedies: Remedies
    ) -> str:
        if remedies.list_tools:
            history = _with_system_paragraph(history, tool_list(offer.definitions, self._format))

        def render(hides_notes: bool) -> str:
            messages = recast(history, remedies, self._format, hides_notes)
            return self._conventions.render(self._template, messages, offer.definitions, prompt, variables)

        outer_guard, outer_memo = json_guard.set(self.guard.again), json_memo.set(offer.memo)
        try:
            text = self._user_turn.restore(render(hides_notes=True)) if self._user_turn else None
            if text is None:
                text = render(hides_notes=False)
        finally:
            json_memo.reset(outer_memo)
            json_guard.reset(outer_guard)
        return text.replace(ESCAPED_GUARD, GUARD)

    def _offer_as_given(self, tools: Sequence[Tool]) -> _Offer:
        return _offer(tools, [self.guard.outside(tool.definition) for tool in tools])

    def _offer_fitted(self, tools: Sequence[Tool]) -> _Offer:
        return _offer(tools, [self._fitted_tool(tool.definition) for tool in tools])

    def _fitted_tool(self, tool: Json) -> Json:
        """The tool, fitted and guarded. An agent sends the same ones with each request, so they are remembered."""
        pause()
        try:
            written = msgspec.json.encode(tool)
        except (TypeError, ValueError):  # only a library's caller can give what is not JSON
            written = ascii(tool).encode()
        key = hashlib.blake2b(written).digest()
        with self._lock:
            known = self._fitted.get(key)
        if known is not None:
            return known[0]
        fitted: Json = self.guard.outside(self._fitter.fitted(copied(tool)))
        size = len(written) + len(repr(fitted))
        if size < _REMEMBERED_TOOL_BYTES:
            with self._lock:
                self._fitted[key] = fitted, size
        return fitted

    def _prompt_with(self, tool: Json) -> str:
        return attempt(self._template, self._conventions, [ASK], [tool], prompt=True)


@lru_cache(maxsize=32)
def _thinking_controls(template: Template, format: Format) -> ThinkingControls:
    return ThinkingControls(template, format)


@lru_cache(maxsize=64)
def _diagnosis(template: Template, format: Format, has_tools: bool) -> Diagnosis:
    return Diagnosis(template, format, _thinking_controls(template, format), has_tools)


def _offer(tools: Sequence[Tool], definitions: list[Json]) -> _Offer:
    return _Offer(definitions, JsonMemo(definitions) if isinstance(tools, Shared) else None)


def _with_system_paragraph(history: list[ChatMessage], text: str) -> list[ChatMessage]:
    if history[0].role in INSTRUCTIONS:
        return [with_paragraph(history[0], text), *history[1:]]
    return [ChatMessage("system", (Text(text),)), *history]
