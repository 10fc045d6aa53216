"""From a request of vLLM's to a `ChatRequest`, and from the plan for that back to a grammar on vLLM's."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import structs
from vllm import envs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.utils import flat_namespace_tool_name, get_function_tools

from unspool.chat.engine_info import Dialect, EngineInfo
from unspool.chat.request import AnswerFormat, ChatMessage, ChatRequest, Tool, ToolChoice
from unspool.chat.sampling import OwnConstraint, SamplingFields
from unspool.chat.tools import named_choice, read_tool_choice, read_tools
from unspool.errors import RequestError
from unspool.model import Model
from unspool.plan import Steering, TurnGrammar, choose_steering
from unspool.plugins.hosts import host_flags, require_names
from unspool.plugins.steps import Stopping
from unspool.policy import Policy

# Where a request keeps what was read of it, since a grammar takes the place of its `response_format`.
_KEPT = "_unspool_turn"


def constrain(request: Any, model: Model, prompt: list[int], strict_level: str) -> None:
    """Put our grammar on a request that needs one. It covers the whole turn, reasoning included."""
    turn = request.__pydantic_private__[_KEPT] = _read(request, strict_level)
    if turn.tools and turn.tool_choice.mode != "none" and not model.format.reads_calls:
        remedy = "Leave tools out, or start the server with UNSPOOL_TOOL_CALL_PARSER set."
        raise RequestError(f"This model's format has no tool calls. {remedy}", "tools")
    dialect = _dialect()
    policy = Policy(constrain="auto" if strict_level == "auto" else "all")
    steering = choose_steering(model, turn, EngineInfo(dialect=dialect), policy)
    if steering is Steering.CALL_PREFILL:
        raise RequestError(
            "To force a call, the structured outputs backend must be xgrammar or guidance.", "tool_choice"
        )
    if steering is not Steering.GRAMMAR or dialect is None:
        return

    text = TurnGrammar(turn.tools, turn.tool_choice, turn.answer, dialect).after(model, prompt)
    grammar = StructuredOutputsParams(**{"grammar" if dialect == "lark" else "structural_tag": text})
    if isinstance(request, ResponsesRequest):
        request._parser_structured_outputs = grammar
    else:
        request.structured_outputs, request.response_format = grammar, None
    request._grammar_from_parser = True  # so it does not wait for the end of reasoning


def turn_of(request: Any, strict_level: str, *, end_ids: Sequence[int]) -> ChatRequest:
    """What bears on how a request's output is read. vLLM ends that at `end_ids`, besides the request's own."""
    turn: ChatRequest = request.__pydantic_private__.get(_KEPT) or _read(request, strict_level)
    stop_ids = list(getattr(request, "stop_token_ids", None) or ())
    if not request.ignore_eos:
        stop_ids += end_ids
    return structs.replace(turn, sampling=SamplingFields(stop_token_ids=stop_ids))


def stopping_of(request: Any) -> Stopping:
    """How vLLM ends a request's output. A stop string that the client wants to see need not be cut."""
    strings = [request.stop] if isinstance(request.stop, str) else request.stop or []
    return Stopping(
        strings=() if request.include_stop_str_in_output else strings,
        min_tokens=getattr(request, "min_tokens", 0),
        ignores_end=request.ignore_eos,
    )


def _read(request: Any, strict_level: str) -> ChatRequest:
    tools = _tools(request, strict_level)
    constraint = request.extract_structured_outputs()
    answer = _answer(request, constraint)
    own = None
    if constraint is not None and answer is None:
        own = OwnConstraint("structured_outputs", is_answer=False)
    return ChatRequest(
        # All that matters of the history is in the prompt, which vLLM has rendered.
        messages=[ChatMessage("user")],
        tools=tools,
        tool_choice=_tool_choice(request, tools),
        answer=answer,
        sampling=SamplingFields(own_constraint=own),
    )


def _tools(request: Any, strict_level: str) -> list[Tool]:
    """The functions as vLLM shows them to the model. A namespace's tools and a custom tool are among them."""
    tools = read_tools([tool.model_dump() for tool in get_function_tools(request.tools or [])])
    if not envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
        return [structs.replace(tool, strict=False) for tool in tools]
    if strict_level == "parameter":
        return [structs.replace(tool, strict=True) for tool in tools]
    return tools


def _tool_choice(request: Any, tools: list[Tool]) -> ToolChoice:
    choice, parallel = request.tool_choice, request.parallel_tool_calls is not False
    if choice is None and not isinstance(request, ResponsesRequest):
        choice = "none"  # vLLM drops the calls of such a chat request
    if choice is None or isinstance(choice, str):
        return read_tool_choice(choice, parallel)
    given = choice.model_dump()
    if not isinstance(request, ResponsesRequest):
        return read_tool_choice(given, parallel)
    if given["type"] == "allowed_tools":
        names = [name for reference in given["tools"] for name in _referred_to(reference, tools)]
        return ToolChoice(given["mode"], tuple(names), parallel)
    if names := _referred_to(given, tools):
        return named_choice(names[0])
    return ToolChoice(parallel=parallel)  # a tool that vLLM runs itself


def _referred_to(reference: dict[str, Any], tools: list[Tool]) -> list[str]:
    """The functions that a reference in Responses means. It may leave the namespace out."""
    name = reference.get("name")
    if reference.get("type") == "namespace":
        return [tool.name for tool in tools if tool.name.startswith(flat_namespace_tool_name(name, ""))]
    if reference.get("type") not in ("function", "custom") or not isinstance(name, str):
        return []
    if reference.get("namespace"):
        return [flat_namespace_tool_name(reference["namespace"], name)]
    names = [tool.name for tool in tools]
    if name in names:
        return [name]
    return [each for each in names if each.endswith(flat_namespace_tool_name("", name))] or [name]


def _answer(request: Any, constraint: Any) -> AnswerFormat | None:
    """The demand for JSON, whether it came as a `response_format`, a `text.format` or `structured_outputs`."""
    if constraint is None or (constraint.json is None and not constraint.json_object):
        return None
    schema = constraint.json
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError):
            return None  # vLLM says what is wrong with it
    if isinstance(request, ResponsesRequest):
        wanted, param = request.text and request.text.format, "text.format"
    else:
        wanted, param = getattr(request.response_format, "json_schema", None), "response_format"
    return AnswerFormat(schema or None, strict=bool(getattr(wanted, "strict", False)), param=param)


def _dialect() -> Dialect | None:
    """The form in which the server's structured outputs backend takes our grammars."""
    settings = " ".join(value for name, value in host_flags().items() if name.startswith("structured-outputs-config"))
    if "guidance" in settings:
        return "lark"
    if "outlines" in settings:
        return None
    return "structural_tag"


def check_request_fields() -> None:
    """Raise if vLLM's requests lack something that the plug-in reads or sets."""
    shared = ["tools", "tool_choice", "parallel_tool_calls", "stop", "include_stop_str_in_output", "ignore_eos"]
    shared += ["include_reasoning", "skip_special_tokens", "extract_structured_outputs", "_grammar_from_parser"]
    require_names(ChatCompletionRequest, *shared, "response_format", "structured_outputs")
    require_names(ResponsesRequest, *shared, "text", "_parser_structured_outputs")
