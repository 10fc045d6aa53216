"""One template with all that it needs: its remedies, its guard, and its variables for reasoning."""

import hashlib
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter

import msgspec
from cachetools import LRUCache
from msgspec import structs

from unspool.chat.request import ChatMessage, Text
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
from unspool.prompts.values import copied, json_guard
from unspool.signatures import Json

_REMEMBERED_TOOL_BYTES = 4 * 2**20  # as JSON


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
        self, messages: Sequence[ChatMessage], tools: Sequence[Json], variables: Json, add_generation_prompt: bool
    ) -> str:
        """The guarded text of the prompt."""
        variables = self.thinking.translated(variables)
        remedies = self.remedies
        if remedies.reasoning_as_text and self.thinking.is_off(variables):
            remedies = replace(remedies, reasoning_as_text=False)  # the template then writes an empty block itself
        history, variables = self.guard.messages(messages), self.guard.variables(variables)

        def rendered(offered: list[Json], history: list[ChatMessage]) -> str:
            if remedies.list_tools:
                history = _with_system_paragraph(history, tool_list(offered, self._format))
            return self._rendered(history, offered, variables, add_generation_prompt, remedies)

        if tools and not remedies.check_tools:
            # A template that prints all of a schema may still break on one.
            with suppress(RenderError):
                return rendered([self.guard.outside(tool) for tool in tools], history)
        fitted = [self._fitted_tool(tool) for tool in tools]
        if any(message.reasoning for message in history):
            # It may also refuse reasoning in a place that no probe tried.
            with suppress(RenderError):
                return rendered(fitted, history)
            history = [structs.replace(message, reasoning="") for message in history]
        return rendered(fitted, history)

    def _rendered(
        self, history: list[ChatMessage], tools: list[Json], variables: Json, prompt: bool, remedies: Remedies
    ) -> str:
        def render(hides_notes: bool) -> str:
            messages = [each.to_dict() for each in recast(history, remedies, self._format, hides_notes)]
            return self._conventions.render(self._template, messages, tools, prompt, variables)

        outer = json_guard.set(self.guard.again)
        try:
            text = self._user_turn.restore(render(hides_notes=True)) if self._user_turn else None
            if text is None:
                text = render(hides_notes=False)
        finally:
            json_guard.reset(outer)
        return text.replace(ESCAPED_GUARD, GUARD)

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


def _with_system_paragraph(history: list[ChatMessage], text: str) -> list[ChatMessage]:
    if history[0].role in INSTRUCTIONS:
        return [with_paragraph(history[0], text), *history[1:]]
    return [ChatMessage("system", (Text(text),)), *history]
