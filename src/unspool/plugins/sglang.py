"""The hook in SGLang: `--tool-call-parser unspool`.

SGLang gives a detector only text, from which its reasoning parser has taken the reasoning. It does not say why an
output ended, and it tells a client to run any call that has begun to go out. So calls go out only once they are whole.

SGLang wants the class itself in its registry, so the rest of unspool is imported only when a detector is made.
"""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from sglang.srt.function_call.base_format_detector import BaseFormatDetector, StructuralTag
from sglang.srt.function_call.core_types import StreamingParseResult, ToolCallItem

import unspool
from unspool.plugins.hosts import require_parameters

if TYPE_CHECKING:
    from unspool import Event, MessageParser, Model


class UnspoolDetector(BaseFormatDetector):
    """Reads content and calls from the text of one choice, and makes the grammar for strict and forced calls."""

    def __init__(self, tokenizer: Any = None) -> None:
        from unspool.plugins.models import model_for

        super().__init__()
        self._whole_model = model_for(tokenizer)
        self._model = _without_reasoning(self._whole_model)
        self._parser: MessageParser | None = None

    def has_tool_call(self, text: str) -> bool:
        """Whether the text is more than plain content. SGLang does not give the tools here."""
        message = unspool.parse(text, self._model.format, finish_reason="length")
        return bool(message.tool_calls or message.problems) or message.content != text

    def detect_and_parse(self, text: str, tools: list[Any]) -> StreamingParseResult:
        self._parser = None
        segments = self.parse_streaming_segments(text, tools) + self.finish_streaming_segments(tools)
        return _joined(segments)

    def parse_streaming_segments(self, new_text: str, tools: list[Any]) -> list[StreamingParseResult]:
        return _segments(self._parser_for(tools).feed(new_text))

    def finish_streaming_segments(self, tools: list[Any]) -> list[StreamingParseResult]:
        # The output may have been cut, so a call that is still open is not repaired.
        return _segments(self._parser_for(tools).finish("length"))

    def finish(self, tools: list[Any]) -> StreamingParseResult:
        return _joined(self.finish_streaming_segments(tools))

    def get_structural_tag(
        self,
        tools: list[Any] | None = None,
        tool_choice: Any = "auto",
        thinking_mode: bool = False,
        parallel_tool_calls: bool = True,
    ) -> StructuralTag:
        """With `thinking_mode` the output starts in reasoning. Otherwise SGLang holds the grammar back through it."""
        model, prompt = self._model, ""
        if thinking_mode and (reasoning := self._whole_model.format.reasoning):
            model, prompt = self._whole_model, reasoning.open
        choice = tool_choice if isinstance(tool_choice, str) else tool_choice.model_dump()
        grammar = model.grammar(_definitions(tools or []), choice, parallel_tool_calls is not False, prompt=prompt)
        return StructuralTag.model_validate_json(grammar.structural_tag())

    def parses_required_natively(self) -> bool:
        return True

    def supports_structural_tag(self) -> bool:
        """This asks about the older kind of tag, which `structure_info` would describe."""
        return False

    def structure_info(self) -> Any:
        raise NotImplementedError

    def _parser_for(self, tools: list[Any]) -> "MessageParser":
        if self._parser is None:
            self._parser = unspool.MessageParser(self._model.format, _definitions(tools), hold=None)
        return self._parser


def _definitions(tools: list[Any]) -> list[dict[str, Any]]:
    return [tool.model_dump() for tool in tools]


def _segments(events: list["Event"]) -> list[StreamingParseResult]:
    """Text and whole calls, in the order in which they were written."""
    segments: list[StreamingParseResult] = []
    for event in events:
        if isinstance(event, unspool.Content):
            segments.append(StreamingParseResult(normal_text=event.text))
        elif isinstance(event, unspool.CallStart):
            call = ToolCallItem(tool_index=event.index, name=event.name, parameters="")
            segments.append(StreamingParseResult(calls=[call]))
        elif isinstance(event, unspool.CallArguments):
            segments[-1].calls[0].parameters += event.text
    return segments


def _joined(segments: list[StreamingParseResult]) -> StreamingParseResult:
    text = "".join(segment.normal_text for segment in segments)
    return StreamingParseResult(normal_text=text, calls=[call for segment in segments for call in segment.calls])


@cache
def _without_reasoning(model: "Model") -> "Model":
    """The model, reading the tags of reasoning as plain text."""
    return unspool.Model(model.vocabulary, replace(model.format, reasoning=None), model.format_source)


def check_hooks() -> None:
    """Raise if SGLang lacks something that this module relies on, and that importing it has not shown."""
    methods = ["has_tool_call", "detect_and_parse", "parse_streaming_segments", "finish_streaming_segments", "finish"]
    methods += ["get_structural_tag", "parses_required_natively", "supports_structural_tag"]
    require_parameters(BaseFormatDetector, UnspoolDetector, *methods)
    if missing := UnspoolDetector.__abstractmethods__:
        raise TypeError(f"a detector must now have {', '.join(sorted(missing))}")
