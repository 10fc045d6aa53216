"""Reading a Responses request."""

from collections.abc import Sequence
from typing import Any, Final

from msgspec import Struct, field

from unspool.chat.engine_fields import read_answer_format
from unspool.chat.fields import PositiveCount, as_object, one_of, read
from unspool.chat.request import AnswerFormat, ChatRequest, FieldNames, Text, Thinking
from unspool.chat.shapes import JsonSchema
from unspool.chat.shared import once
from unspool.errors import RequestError
from unspool.protocols.fields import LEAVE_IT_OUT, TurnFields, read_fields, read_sampling_for, read_stop
from unspool.protocols.responses.echo import echoed_fields
from unspool.protocols.responses.items import History, input_list
from unspool.protocols.responses.tools import Origin, Toolbox
from unspool.signatures import Json

_KEEPS_EARLIER: Final = {"all_turns": True, "current_turn": False}
_NAMES: Final = FieldNames(messages="input")


class ResponsesRequest(ChatRequest, frozen=True, kw_only=True):
    """`origins` say what each function stands for, and `omitted_tools` are the hosted ones that the model lacks.

    `echoed` are the fields that the response repeats. With `seals_reasoning` it has `encrypted_content`.
    """

    origins: dict[str, Origin]
    omitted_tools: tuple[str, ...]
    echoed: dict[str, Any]
    seals_reasoning: bool
    store: bool


class _Reasoning(Struct):
    effort: str | None = None
    context: str | None = None


class _Text(Struct):
    format: Any = None


class _Update(Struct):
    reasoning: _Reasoning | None = None
    text: _Text | None = None


class _Fields(TurnFields, kw_only=True):
    instructions: str = ""
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    max_output_tokens: PositiveCount | None = None
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    text: _Text = field(default_factory=_Text)
    include: tuple[str, ...] = ()
    store: bool = True
    previous_response_id: str | None = None


# The second row asks for nothing that a 200 would lack: a full context is an error, and no hosted tool runs.
FIELDS: Final = frozenset(
    {*_Fields.__struct_fields__, "input", "stream_options", "client_metadata", "access_programs", "storage_routing"}
    | {"truncation", "context_management", "max_tool_calls"}
)
REFUSED: Final = {
    "conversation": "Use previous_response_id.",
    **dict.fromkeys(("logprobs", "top_logprobs"), "Use /v1/chat/completions for logprobs."),
    **dict.fromkeys(("background", "prompt", "moderation"), LEAVE_IT_OUT),
}


def read_request(body: Json, earlier: Sequence[Json] = ()) -> ResponsesRequest:
    """Check a whole request. `earlier` are the stored items that `previous_response_id` stands for."""
    return _read(body, earlier, output_only=False)


def read_for_output(body: Json) -> ResponsesRequest:
    """Check only what bears on the reply, for a caller who makes the prompt and samples by itself."""
    return _read(body, (), output_only=True)


def _read(body: Json, earlier: Sequence[Json], *, output_only: bool) -> ResponsesRequest:
    fields = read_fields(body, _Fields)
    if "message.output_text.logprobs" in fields.include and not output_only:
        raise RequestError("Responses have no logprobs here. Use /v1/chat/completions for them.", "include")

    if output_only:
        toolbox = Toolbox(fields.tools, skips_unknown=True)
    else:
        toolbox = once(fields.tools, Toolbox).copy()
    history = History(toolbox, skips_references=output_only)
    if fields.instructions:
        history.add_message("system", (Text(fields.instructions),))
    history.add_items(earlier, "previous_response_id")
    history.add_items(input_list(body), "input")
    tool_choice = toolbox.choose(fields.tool_choice, fields.parallel_tool_calls)

    effort, answer = fields.reasoning.effort, _answer_format(fields.text.format, "text.format")
    for item, param in history.updates:
        update = read(item, _Update, param)
        if update.reasoning and update.reasoning.effort:
            effort = update.reasoning.effort
        if update.text:
            answer = _answer_format(update.text.format, f"{param}.text.format")
    keeps_earlier = _KEEPS_EARLIER.get(fields.reasoning.context or "auto")

    return ResponsesRequest(
        model=fields.model,
        stream=fields.stream,
        max_tokens=fields.max_output_tokens,
        stop=read_stop(fields.stop, "stop"),
        return_token_ids=fields.return_token_ids,
        sampling=read_sampling_for(body, output_only=output_only),
        answer=read_answer_format(body, answer),
        names=_NAMES,
        messages=history.messages(),
        tools=toolbox.offered(),
        tool_choice=tool_choice,
        thinking=Thinking(effort=effort, budget=fields.budget(), keeps_earlier=keeps_earlier),
        variables=fields.chat_template_kwargs,
        origins=toolbox.origins,
        omitted_tools=tuple(toolbox.omitted),
        echoed=echoed_fields(body),
        seals_reasoning="reasoning.encrypted_content" in fields.include or not fields.store,
        store=fields.store,
    )


def _answer_format(value: object, param: str) -> AnswerFormat | None:
    if value is None:
        return None
    given = as_object(value, param)
    if one_of(given.get("type"), ("text", "json_object", "json_schema"), f"{param}.type") == "text":
        return None
    return read(given, JsonSchema, param).as_format(param)
