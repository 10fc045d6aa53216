"""Reading a Chat Completions request."""

from collections.abc import Mapping
from typing import Any, Final, Literal

from msgspec import Struct, field

from unspool.chat.engine_fields import read_answer_format
from unspool.chat.fields import Count, PositiveCount, one_of
from unspool.chat.history import read_messages
from unspool.chat.request import ChatMessage, ChatRequest, Thinking
from unspool.chat.tools import JSON_FORMATS, read_response_format
from unspool.protocols.chat_completions.tools import ToolAdapter, read_chat_tools
from unspool.protocols.fields import (
    LEAVE_IT_OUT,
    Budget,
    StreamOptions,
    TurnFields,
    first_given,
    read_fields,
    read_sampling_for,
    read_stop,
)
from unspool.signatures import Json


class ChatCompletionRequest(ChatRequest, frozen=True, kw_only=True):
    """With `hides_reasoning`, the model reasons as ever and the reply leaves that out."""

    adapter: ToolAdapter | None = None
    hides_reasoning: bool = False


class _Thinking(Struct):
    """As DeepSeek, Kimi and GLM take it, after Anthropic."""

    type: str = "enabled"
    budget_tokens: Budget | None = None
    clear_thinking: bool | None = None


class _Reasoning(Struct):
    """As OpenRouter takes it."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None


class _Fields(TurnFields, kw_only=True):
    n: PositiveCount = 1
    stream_options: StreamOptions = StreamOptions()
    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    parallel_tool_calls: bool = True
    response_format: Any = None
    reasoning_effort: str | None = None
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    thinking: _Thinking | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    modalities: tuple[Literal["text"], ...] = ()


FIELDS: Final = frozenset(
    {*_Fields.__struct_fields__, "messages", "tools", "tool_choice", "functions", "function_call"}
)
REFUSED: Final = {
    "add_special_tokens": "The chat template writes them.",
    **dict.fromkeys(("audio", "web_search_options", "moderation", "echo"), LEAVE_IT_OUT),
}
# The fields that bear on how an output is read and written.
_OUTPUT_FIELDS: Final = (
    *("model", "n", "stop", "stop_token_ids", "stream_options", "logprobs", "top_logprobs", "return_token_ids"),
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "response_format"),
    *("include_reasoning", "continue_final_message"),
)


def read_request(body: Json) -> ChatCompletionRequest:
    """Check a whole request."""
    return _read(body, read_messages(body.get("messages")), output_only=False)


def read_for_output(body: Json, *, with_history: bool) -> ChatCompletionRequest:
    """Check only what bears on the reply, for a caller who makes the prompt and samples by itself."""
    messages: list[ChatMessage] = []
    if with_history and body.get("messages"):
        messages = read_messages(body["messages"])
    given = {name: body[name] for name in _OUTPUT_FIELDS if name in body}
    # The caller's engine may have formats of its own, such as vLLM's `structural_tag`.
    if isinstance(wanted := given.get("response_format"), Mapping) and wanted.get("type") not in JSON_FORMATS:
        del given["response_format"]
    return _read(given, messages, output_only=True)


def _read(body: Json, messages: list[ChatMessage], *, output_only: bool) -> ChatCompletionRequest:
    fields = read_fields(body, _Fields)
    tools, tool_choice, adapter = read_chat_tools(body, parallel=fields.parallel_tool_calls, output_only=output_only)
    return ChatCompletionRequest(
        model=fields.model,
        stream=fields.stream,
        include_usage=bool(fields.stream_options.include_usage),
        n=fields.n,
        max_tokens=fields.max_completion_tokens or fields.max_tokens,
        stop=read_stop(fields.stop, "stop"),
        logprobs=fields.top_logprobs if fields.logprobs else None,
        return_token_ids=fields.return_token_ids,
        sampling=read_sampling_for(body, output_only=output_only),
        answer=read_answer_format(body, read_response_format(fields.response_format)),
        messages=messages,
        tools=tools,
        tool_choice=tool_choice,
        thinking=_thinking(fields),
        variables=fields.chat_template_kwargs,
        add_generation_prompt=fields.add_generation_prompt,
        continue_final_message=fields.continue_final_message,
        streams_calls=adapter is None,
        adapter=adapter,
        hides_reasoning=not fields.include_reasoning or bool(fields.reasoning.exclude),
    )


def _thinking(fields: _Fields) -> Thinking:
    enabled, budget, keeps_earlier = fields.reasoning.enabled, fields.reasoning.max_tokens, None
    if thinking := fields.thinking:
        enabled = one_of(thinking.type, ("enabled", "adaptive", "disabled"), "thinking.type") != "disabled"
        budget = first_given(thinking.budget_tokens, budget)
        if thinking.clear_thinking is not None:
            keeps_earlier = not thinking.clear_thinking
    return Thinking(
        enabled=enabled,
        effort=fields.reasoning_effort or fields.reasoning.effort,
        budget=fields.budget(budget),
        keeps_earlier=keeps_earlier,
    )
