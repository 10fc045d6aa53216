"""The hooks in vLLM: `--tool-call-parser unspool --reasoning-parser unspool`.

vLLM renders the prompt and writes the reply. In between, it makes one `UnspoolParser` to adjust the request, which is
where a grammar is set, and one for each choice, which reads the ids. Messages come here as Chat Completions.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

from vllm.entrypoints.generate.base.protocol import DeltaFunctionCall, DeltaMessage, DeltaToolCall, FunctionCall
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor, ChatStreamStep
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.parser.abstract_parser import Parser
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParser
from vllm.tool_parsers import ToolParser

from unspool.errors import InputError, RequestError
from unspool.formats.patterns import fill
from unspool.model import Model
from unspool.plan import turn_options
from unspool.plugins.hosts import NAME, VLLM, host_flags, require_names, require_parameters
from unspool.plugins.models import model_for
from unspool.plugins.steps import CallDelta, Delta, StepReader
from unspool.plugins.vllm_requests import check_request_fields, constrain, stopping_of, turn_of
from unspool.policy import Policy

_HOLD = Policy().hold
_CLOSER_TOKENS = 32  # no marker that closes reasoning takes more


class UnspoolParser(Parser):
    """Reads reasoning, content and calls from ids. `get_parser` makes a subclass for each server."""

    always_adjust_request = True
    strict_level: ClassVar[str]
    _end_ids: ClassVar[list[int] | None] = None

    def __init__(self, tokenizer: Any, tools: Any = None, *args: Any, model_config: Any = None, **kwargs: Any) -> None:
        super().__init__(tokenizer, tools, *args, model_config=model_config, **kwargs)
        self._model = _model_for(tokenizer)
        self._prompt: Sequence[int] = ()
        self._reader: StepReader | None = None
        if self._end_ids is None and model_config is not None:
            # vLLM also stops at those in generation_config.json, of which a tokenizer knows nothing.
            ends = model_config.try_get_generation_config().get("eos_token_id")
            listed = [ends] if isinstance(ends, int) else ends or []
            type(self)._end_ids = [token for token in listed if token not in self._model.stop_ids]

    @property
    def broke_off(self) -> bool:
        """Whether a call has gone out that was never completed."""
        return self._reader is not None and self._reader.broke_off

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._prompt = prompt_token_ids

    def adjust_request(self, request: Any) -> Any:
        request.skip_special_tokens = False  # so that a stop string can spell a marker, as with vLLM's own parsers
        try:
            constrain(request, self._model, list(self._prompt), self.strict_level)
        except RequestError as error:
            raise VLLMValidationError(str(error), parameter=error.param) from None
        return request

    def is_reasoning_end(self, input_ids: list[int]) -> bool:
        return self.reasoning_parser is None or bool(self.reasoning_parser.is_reasoning_end(input_ids))

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[FunctionCall]]:
        self._reader = self._open(request, hold=None)
        ids = list(model_output_token_ids) or self.model_tokenizer.encode(model_output, add_special_tokens=False)
        delta = self._read(ids, is_last=True)
        calls = [FunctionCall(id=call.id, name=call.name, arguments=call.arguments) for call in delta.calls]
        return delta.reasoning or None, delta.content or None, calls

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        if self._reader is None:
            self._prompt = prompt_token_ids or self._prompt
            # In Responses, vLLM marks a call as completed whatever became of it. So none goes out until it is.
            self._reader = self._open(request, hold=None if isinstance(request, ResponsesRequest) else _HOLD)
        return _message(self._read(delta_token_ids, is_last=finished), with_reasoning=request.include_reasoning)

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        return self._reader.reasoning_tokens() if self._reader else 0

    def _open(self, request: Any, *, hold: int | None) -> StepReader:
        turn = turn_of(request, self.strict_level, end_ids=self._end_ids or ())
        options = turn_options(self._model, turn, self._prompt, hold=hold, enforces=True)
        return StepReader(self._model, options, stopping_of(request))

    def _read(self, ids: list[int], *, is_last: bool) -> Delta:
        assert self._reader is not None
        delta = self._reader.read(ids, is_last=is_last)
        if is_last and (breach := self._reader.breach()):
            raise GenerationError(f"The model's output does not meet the request's demand: {breach}.")
        return delta


def _message(delta: Delta, *, with_reasoning: bool) -> DeltaMessage | None:
    """Only the fields that are set go on the wire, so no empty one is."""
    fields: dict[str, object] = {}
    if delta.reasoning and with_reasoning:
        fields["reasoning"] = delta.reasoning
    if delta.content:
        fields["content"] = delta.content
    if delta.calls:
        fields["tool_calls"] = [_tool_call(call) for call in delta.calls]
    return DeltaMessage(**fields) if fields else None


def _tool_call(call: CallDelta) -> DeltaToolCall:
    if call.name is None:
        return DeltaToolCall(index=call.index, function=DeltaFunctionCall(arguments=call.arguments))
    function = DeltaFunctionCall(name=call.name, arguments=call.arguments)
    return DeltaToolCall(index=call.index, id=call.id, type="function", function=function)


class UnspoolToolParser(ToolParser):
    """Gives vLLM the name. `UnspoolParser` does the work."""

    def adjust_request(self, request: Any) -> Any:
        raise NotImplementedError(f"vLLM has gone round unspool's parser, which is tested with vLLM {VLLM.tested}.")


class UnspoolReasoningParser(ReasoningParser):
    """Tells the engine where reasoning stands: for a thinking budget, and to hold back a client's own grammar."""

    @cached_property
    def _model(self) -> Model:
        return _model_for(self.model_tokenizer)

    @property
    def reasoning_start_str(self) -> str | None:
        reasoning = self._model.format.reasoning
        return fill(reasoning.open).strip() if reasoning else None

    @property
    def reasoning_end_str(self) -> str | None:
        reasoning = self._model.format.reasoning
        return fill(reasoning.close).strip() if reasoning else None

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """True also before any reasoning: a grammar that waited for some would never apply if the model has none."""
        if self._model.format.reasoning is None:
            return True
        return self._model.stream(prompt=list(input_ids)).phase != "reasoning"

    def is_reasoning_end_streaming(self, input_ids: Sequence[int], delta_ids: Iterable[int]) -> bool:
        """The engine asks this at every token, so the whole turn is read only when a closer has just been written."""
        reasoning = self._model.format.reasoning
        if reasoning is None:
            return True
        decoder = self._model.vocabulary.decoder(skip_special_tokens=False)
        tail = decoder.feed(input_ids[-_CLOSER_TOKENS:])
        closers = (fill(closer).strip() for closer in (reasoning.close, *reasoning.also_close))
        return any(closer in tail for closer in closers) and self.is_reasoning_end(input_ids)

    def extract_content_ids(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("unspool parses only in vLLM's own server.")

    extract_reasoning = extract_reasoning_streaming = extract_content_ids


def get_parser(
    original: Callable[..., Any],
    tool_parser_name: str | None = None,
    reasoning_parser_name: str | None = None,
    enable_auto_tools: bool = False,
    model_name: str | None = None,
    is_harmony: bool = False,
    tool_strict_level: str | None = None,
    tokenizer: Any = None,
    **others: Any,
) -> type[UnspoolParser]:
    """Stands in for the `original` `ParserManager.get_parser`, where either parser is ours."""
    if enable_auto_tools and tool_parser_name != NAME:
        raise InputError(
            f"unspool reads reasoning and calls in one pass, so it cannot go with the tool parser {tool_parser_name}. "
            "Pass --tool-call-parser unspool as well."
        )
    bases: tuple[type, ...] = (UnspoolParser,)
    members: dict[str, object] = {"strict_level": tool_strict_level or "auto"}
    if is_harmony:
        # For gpt-oss, vLLM's Responses API calls methods that only its own parser has.
        bases += (original("openai", "openai_gptoss", True, is_harmony=True),)
        members["adjust_request"] = _adjust_harmony_request
    else:
        members["tool_parser_cls"] = UnspoolToolParser if enable_auto_tools else None
        members["reasoning_parser_cls"] = ParserManager.get_reasoning_parser(reasoning_parser_name)
    _report_broken_calls()
    if tokenizer is not None:
        _model_for(tokenizer)  # so that a model which cannot be read stops the start-up
    return type(UnspoolParser.__name__, bases, members)


def _adjust_harmony_request(parser: UnspoolParser, request: Any) -> Any:
    """What vLLM's own parser will read, or only it can put in a channel, is left to it."""
    if isinstance(request, ResponsesRequest) or request.structured_outputs is not None:
        return super(UnspoolParser, parser).adjust_request(request)
    return UnspoolParser.adjust_request(parser, request)


def _model_for(tokenizer: Any) -> Model:
    return model_for(tokenizer, host_flags().get("chat-template"))


def _report_broken_calls() -> None:
    """End a stream with `length` if a call in it broke off. vLLM turns any other reason into one to run the call."""
    original = ChatStreamProcessor.step
    if original.__module__ == __name__:
        return

    def step(processor: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(processor, *args, **kwargs)
        if result.finish_reason in ("stop", "tool_calls") and getattr(processor.parser, "broke_off", False):
            return result._replace(finish_reason="length")
        return result

    ChatStreamProcessor.step = step


def check_hooks() -> None:
    """Raise if vLLM lacks something that this module relies on, and that importing it has not shown."""
    methods = ("set_prompt_token_ids", "adjust_request", "is_reasoning_end", "parse", "parse_delta")
    require_parameters(Parser, UnspoolParser, *methods, "count_reasoning_tokens")
    require_parameters(ReasoningParser, UnspoolReasoningParser, "is_reasoning_end", "is_reasoning_end_streaming")
    require_names(Parser, "always_adjust_request", "reasoning_parser", "tool_parser_cls", "reasoning_parser_cls")
    require_names(ChatStreamProcessor, "step")
    require_names(ChatStreamStep, "finish_reason", "_replace")
    check_request_fields()
