"""Reading a Messages request."""

from typing import Any, Final

from msgspec import Struct, field

from unspool.chat.engine_fields import read_answer_format
from unspool.chat.fields import Count, objects, read
from unspool.chat.history import with_call_ids
from unspool.chat.request import AnswerFormat, ChatMessage, ChatRequest, FieldNames, Text, Thinking
from unspool.chat.shared import once
from unspool.errors import RequestError
from unspool.protocols.fields import LEAVE_IT_OUT, Budget, TurnFields, read_fields, read_sampling_for, read_stop
from unspool.protocols.messages.blocks import BlockReader
from unspool.protocols.messages.tools import Toolbox
from unspool.signatures import Json

# Claude Code starts with this line, which can differ each time and would then spoil the engine's cache.
_BILLING: Final = "x-anthropic-billing-header:"
# To ignore one of these would lose the conversation, or give an answer where a summary is due.
_NEVER_IGNORED: Final = {"thread": "Send the whole conversation.", "compaction": "Ask for a summary in a message."}


class MessagesRequest(ChatRequest, frozen=True, kw_only=True):
    """`omitted_tools` are the hosted ones that the model lacks. With `hides_reasoning`, only a signature has that."""

    omitted_tools: tuple[str, ...]
    hides_reasoning: bool


class _Thinking(Struct):
    type: str = "enabled"
    budget_tokens: Budget | None = None
    display: str | None = None


class _Format(Struct):
    schema: dict[str, Any] | None = None


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Edit(Struct):
    type: str = ""
    keep: Any = None


class _ContextManagement(Struct):
    edits: list[_Edit] | None = None


class _MessageSettings(Struct):
    output_config: _OutputConfig | None = None
    clear_at: str | None = None


class _Fields(TurnFields, kw_only=True):
    messages: Any = None
    system: Any = None
    tools: Any = None
    tool_choice: Any = None
    max_tokens: Count | None = None
    stop_sequences: Any = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    context_management: _ContextManagement = field(default_factory=_ContextManagement)


# The second row is about Anthropic's billing, regions and other models.
FIELDS: Final = frozenset(
    {*_Fields.__struct_fields__, *_NEVER_IGNORED, "cache_control", "diagnostics", "resumption"}
    | {"billing_policy", "speed", "inference_geo", "fallbacks", "fallback_credit_token", "server_timeout_minutes"}
)
REFUSED: Final = {
    **dict.fromkeys(("logprobs", "top_logprobs"), "Use /v1/chat/completions for logprobs."),
    **dict.fromkeys(("container", "mcp_servers"), LEAVE_IT_OUT),
}


def read_request(body: Json) -> MessagesRequest:
    """Check a whole request."""
    if not body.get("messages"):
        raise RequestError("messages must have at least one message.", "messages")
    return _read(body, output_only=False)


def read_for_output(body: Json) -> MessagesRequest:
    """Check only what bears on the reply, for a caller who makes the prompt and samples by itself."""
    return _read(body, output_only=True)


def _read(body: Json, *, output_only: bool) -> MessagesRequest:
    fields = read_fields(body, _Fields)
    for name, remedy in _NEVER_IGNORED.items():
        if body.get(name):
            raise RequestError(f"{name} is not supported. {remedy}", name)

    if output_only:
        toolbox = Toolbox(fields.tools, skips_unknown=True)
    else:
        toolbox = once(fields.tools, Toolbox).copy()
    messages, effort = _conversation(fields, BlockReader(toolbox))
    tool_choice = toolbox.choose(fields.tool_choice)
    is_prefill = bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls
    stop_name = "stop_sequences" if fields.stop_sequences else "stop"

    return MessagesRequest(
        model=fields.model,
        stream=fields.stream,
        max_tokens=fields.max_tokens,
        stop=read_stop(fields.stop_sequences or fields.stop, stop_name),
        return_token_ids=fields.return_token_ids,
        sampling=read_sampling_for(body, output_only=output_only),
        answer=read_answer_format(body, _answer_format(fields)),
        names=FieldNames(stop=stop_name),
        messages=messages,
        tools=toolbox.offered(),
        tool_choice=tool_choice,
        thinking=_thinking(fields, effort),
        variables=fields.chat_template_kwargs,
        continue_final_message=is_prefill,
        omitted_tools=tuple(toolbox.omitted),
        hides_reasoning=fields.thinking is not None and fields.thinking.display == "omitted",
    )


def _conversation(fields: _Fields, blocks: BlockReader) -> tuple[list[ChatMessage], str | None]:
    """The messages, and the effort that is in force after them, since a system message can change it."""
    system = blocks.text(fields.system, "system")
    if system.startswith(_BILLING):
        system = system.partition("\n")[2]
    messages = [ChatMessage("system", (Text(system),))] if system else []

    given = list(objects(fields.messages, "messages"))
    last_user = max((index for index, (each, _) in enumerate(given) if each.get("role") == "user"), default=0)
    effort = fields.output_config.effort
    for index, (message, param) in enumerate(given):
        settings = read(message, _MessageSettings, param)
        if settings.output_config and settings.output_config.effort:
            effort = settings.output_config.effort
        own = blocks.messages(message, param)
        if settings.clear_at != "next_user_message" or index >= last_user:
            messages += own
    return with_call_ids(messages), effort


def _answer_format(fields: _Fields) -> AnswerFormat | None:
    """Anthropic promises that an answer matches its schema, so it is always strict."""
    if wanted := fields.output_config.format:
        return AnswerFormat(wanted.schema or None, strict=True, param="output_config.format")
    if wanted := fields.output_format:
        return AnswerFormat(wanted.schema or None, strict=True, param="output_format")
    return None


def _thinking(fields: _Fields, effort: str | None) -> Thinking:
    enabled = budget = keeps_earlier = None
    if fields.thinking:
        enabled, budget = fields.thinking.type != "disabled", fields.thinking.budget_tokens
    for edit in fields.context_management.edits or ():
        if edit.type.startswith("clear_thinking"):
            keeps_earlier = edit.keep in ("all", {"type": "all"})
    return Thinking(enabled=enabled, effort=effort, budget=fields.budget(budget), keeps_earlier=keeps_earlier)
