"""Planning a request: its prompt, its sampling, and how the model is steered to what the client demands.

This is the only place that chooses between a grammar, a prefill and a 400. It does no I/O and needs no server.
The first row that fits a request decides:

    The request has                            The engine takes our grammars   It does not, or `constrain` is "none"
    -----------------------------------------  ------------------------------  -------------------------------------
    tools, for a format without calls          400                             400
    a grammar of its own, and a demand         400                             400
    a grammar of its own                       OWN_GRAMMAR                     OWN_GRAMMAR
    a forced call, in a message already begun  GRAMMAR                         400
    a forced call                              GRAMMAR                         CALL_PREFILL
    a demand for JSON, and a begun answer      400                             400
    a demand for JSON, in an episode           FREE                            FREE
    a demand for JSON, and tools to call       GRAMMAR                         400
    a demand for JSON                          GRAMMAR                         ENGINE_SCHEMA
    a strict tool, or a choice among tools     GRAMMAR                         FREE
    any tool, and `constrain` is "all"         GRAMMAR                         FREE
    a tool that only wants a grammar           GRAMMAR_IF_POSSIBLE             FREE
    none of these                              FREE                            FREE

A regex or a list of choices counts as a grammar of its own, and the prompt then ends past the reasoning.
However the model is steered, what it writes is checked against the demands (rule 28).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Final

from msgspec import Struct, structs

from unspool.chat.engine_info import Dialect, EngineInfo
from unspool.chat.request import (
    AnswerFormat,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Tool,
    ToolChoice,
    call_ids,
    callable_tools,
)
from unspool.chat.sampling import OwnConstraint, Sampling, resolve_sampling
from unspool.chat.tools import check_tool_choice
from unspool.errors import RequestError
from unspool.formats.call_ids import index_after
from unspool.model import Model, grammar_for, open_generation, renderer_of
from unspool.parsing.demands import NO_DEMANDS, Demands
from unspool.parsing.options import Options
from unspool.parsing.sink import Sink
from unspool.parsing.tools import Tools
from unspool.policy import Policy
from unspool.prompts.images import ImagePrompt, image_renderer
from unspool.prompts.renderer import Opening
from unspool.stream.thinking import NO_BUDGET, ThinkingLimit

# Gives the ids for a request, as `Renderer.prompt` does. An episode is another source.
PromptSource = Callable[[ChatRequest, Opening, int | None], Sequence[int]]

_ANY_OBJECT: Final = {"type": "object"}
_UNLIMITED: Final = 2**31
_NEUTRAL: Final = Sampling()


class Steering(Enum):
    """How the model is led to what the client demands."""

    FREE = auto()
    OWN_GRAMMAR = auto()  # the client's, which goes to the engine as it is
    GRAMMAR = auto()  # ours, for the whole turn
    GRAMMAR_IF_POSSIBLE = auto()  # the same, but nothing was demanded, so schemas past its limits are no error
    CALL_PREFILL = auto()  # the prompt ends inside a call
    ENGINE_SCHEMA = auto()  # the prompt ends past the reasoning, and the engine keeps to the answer's schema


class TurnGrammar(Struct, frozen=True):
    """What a turn's grammar is made of, apart from the prompt."""

    tools: list[Tool]
    tool_choice: ToolChoice
    answer: AnswerFormat | None
    dialect: Dialect

    def after(self, model: Model, prompt: Sequence[int]) -> str:
        """The grammar for what follows this prompt, in the engine's dialect."""
        grammar = grammar_for(model, self.tools, self.tool_choice, self.answer, prompt)
        match self.dialect:
            case "gbnf":
                return grammar.gbnf()
            case "lark":
                return grammar.lark()
            case "structural_tag":
                return grammar.structural_tag()


class Plan(Struct, frozen=True, kw_only=True):
    """One prompt, ready for the engine: `prompt` and `sampling` go in, and `options` say how to read what comes out.

    With `fills_cache`, the engine is to read the prompt even though no token is wanted.
    """

    prompt: Sequence[int]
    sampling: Sampling
    options: Options
    thinking: ThinkingLimit | None = None
    grammar: TurnGrammar | None = None
    fills_cache: bool = False


class Planner:
    """Plans a server's requests for an engine, under a policy."""

    def __init__(self, model: Model, engine: EngineInfo, policy: Policy) -> None:
        self.model = model
        self.engine = engine
        self.policy = policy

    def turn(self, request: ChatRequest) -> Plan:
        return plan_turn(self.model, request, self.engine, self.policy)

    def completions(self, request: CompletionRequest) -> list[Plan]:
        return plan_completions(self.model, request, self.engine, self.policy)


def plan_turn(
    model: Model, request: ChatRequest, engine: EngineInfo, policy: Policy, source: PromptSource | None = None
) -> Plan:
    """Plan an assistant's turn."""
    steering = choose_steering(model, request, engine, policy)
    prompt, images = render_prompt(model, request, steering, engine, policy, engine.context_length, source)
    sampling = _sampling(model, request, prompt, engine, policy)
    if images:
        sampling = replace(sampling, images=images)
    grammar = None
    if steering is Steering.ENGINE_SCHEMA:
        sampling = _with_schema(sampling, request.answer)
    elif steering in (Steering.GRAMMAR, Steering.GRAMMAR_IF_POSSIBLE) and engine.dialect:
        grammar = TurnGrammar(request.tools, request.tool_choice, request.answer, engine.dialect)
        try:
            sampling = replace(sampling, constraint=grammar.after(model, prompt))
        except RequestError:
            if steering is Steering.GRAMMAR:
                raise
            grammar = None

    # A reply that is not streamed buffers every call, so that it never has one that broke off.
    hold = policy.hold if request.stream else None
    if policy.rescues_answers and _thinks_unasked(model, request, prompt):
        request = structs.replace(request, thinking=structs.replace(request.thinking, budget=0))
    room = sampling.max_tokens or _room(prompt, engine)
    return Plan(
        prompt=prompt,
        sampling=sampling,
        options=turn_options(model, request, prompt, hold=hold, enforces=policy.enforces),
        thinking=_thinking_limit(request, steering, policy, room, has_grammar=grammar is not None),
        grammar=grammar,
        fills_cache=request.max_tokens == 0,
    )


def plan_completions(model: Model, request: CompletionRequest, engine: EngineInfo, policy: Policy) -> list[Plan]:
    """Plan each of a request's raw prompts."""
    if (own := request.sampling.own_constraint) and request.answer is not None:
        raise _conflict(own, request.answer.param)
    renderer, plans = renderer_of(model), []
    for given in request.prompts:
        if engine.takes_text and isinstance(given, list):
            raise RequestError("The engine takes text and no ids. Give the prompt as text.", "prompt")
        # Whoever writes a raw prompt writes its special tokens too.
        item = renderer.guard_raw(given) if isinstance(given, str) else given
        prompt = renderer.encode(item, "prompt", engine.context_length, framed=request.add_special_tokens)
        sampling = _with_schema(_sampling(model, request, prompt, engine, policy), request.answer)
        options = completion_options(request, prompt, enforces=policy.enforces)
        plans.append(Plan(prompt=prompt, sampling=sampling, options=options))
    return plans


def plan_rest(model: Model, plan: Plan, output: list[int], tokens: int) -> Plan:
    """Plan to go on from an `output` so far, which has counted as so many `tokens`."""
    prompt, first = [*plan.prompt, *output], plan.sampling
    sampling = replace(
        first,
        max_tokens=first.max_tokens and max(first.max_tokens - tokens, 0),
        min_tokens=max(first.min_tokens - tokens, 0),
        constraint=plan.grammar.after(model, prompt) if plan.grammar else None,
    )
    return structs.replace(plan, prompt=prompt, sampling=sampling)


def choose_steering(model: Model, request: ChatRequest, engine: EngineInfo, policy: Policy) -> Steering:
    """The table at the top of this file."""
    if not request.messages:
        raise RequestError(f"{request.names.messages} must have at least one message.", request.names.messages)
    choice, answer = request.tool_choice, request.answer
    check_tool_choice(choice, request.tools)
    tools = callable_tools(request.tools, choice)
    takes_grammars = engine.dialect is not None and policy.constrain != "none"

    if tools and not model.format.reads_calls:
        remedy = "Leave tools out, or start the server with --tool-call-parser."
        raise RequestError(f"This model's format has no tool calls. {remedy}", "tools")

    if own := request.sampling.own_constraint:
        if choice.mode == "required":
            raise _conflict(own, "a tool_choice that forces a call")
        if answer is not None:
            raise _conflict(own, answer.param)
        return Steering.OWN_GRAMMAR

    if choice.mode == "required":
        if takes_grammars:
            return Steering.GRAMMAR
        if request.continues_message or not request.add_generation_prompt:
            raise RequestError("Without a grammar, a call can be forced only at the start of a turn.", "tool_choice")
        return Steering.CALL_PREFILL

    if answer is not None:
        if request.continues_message and request.messages[-1].text.strip():
            message = f"{answer.param} holds for a whole answer, so the last message cannot begin one."
            raise RequestError(message, answer.param)
        if not policy.steers_answers:
            return Steering.FREE
        if takes_grammars:
            return Steering.GRAMMAR
        if tools:
            remedy = 'With tools, set tool_choice to "none" or force a call.'
            raise RequestError(f"Without a grammar, {answer.param} rules out every call. {remedy}", answer.param)
        return Steering.ENGINE_SCHEMA

    if not takes_grammars:
        return Steering.FREE
    if choice.names is not None or any(tool.strict for tool in tools) or (tools and policy.constrain == "all"):
        return Steering.GRAMMAR
    if any(tool.wants_grammar for tool in tools):
        return Steering.GRAMMAR_IF_POSSIBLE
    return Steering.FREE


def render_prompt(
    model: Model,
    request: ChatRequest,
    steering: Steering,
    engine: EngineInfo,
    policy: Policy,
    context: int | None,
    source: PromptSource | None = None,
) -> ImagePrompt:
    """The prompt's ids, which must leave room in the `context`. Where no grammar leads the model, the prompt does."""
    renderer = renderer_of(model)
    if policy.variables:
        request = structs.replace(request, variables=renderer.variables(request, policy.variables))
    opening = _opening(request, steering)
    if request.has_images and engine.vision:
        seeing = image_renderer(renderer, bool(request.tools), needs_placeholder=engine.vision.needs_placeholder)
        if seeing:
            return seeing.image_prompt(request, opening, context)
    render = source or renderer.packed_prompt
    return ImagePrompt(render(request, opening, context), ())


def _opening(request: ChatRequest, steering: Steering) -> Opening:
    if steering is Steering.CALL_PREFILL:
        return "call"
    # The engine applies these from the first token, so in open reasoning the answer would be taken for reasoning.
    own = request.sampling.own_constraint
    if steering is Steering.ENGINE_SCHEMA or (own and own.is_answer):
        return "answer"
    return "turn"


def turn_options(model: Model, request: ChatRequest, prompt: object, *, hold: object, enforces: bool) -> Options:
    """How to read the output of a turn. With `enforces`, to break a demand is an error, and not only a problem."""
    tools = callable_tools(request.tools, request.tool_choice)
    strict = frozenset([tool.name for tool in tools if tool.strict])
    can_run = {tool.name: tool.can_run for tool in tools if tool.can_run}
    forces_call = request.tool_choice.mode == "required"
    # The output is only the rest of an answer that the prompt has begun, so it cannot be checked.
    answer = None if request.continue_final_message and not enforces else request.answer
    demands = NO_DEMANDS
    if strict or forces_call or answer is not None:
        demands = _demands(answer, forces_call=forces_call, enforces=enforces)
    return Options(
        Tools({tool.name: tool.parameters for tool in tools}, strict=strict, can_run=can_run),
        prompt=prompt,
        stop=request.stop,
        hold=hold if request.streams_calls else None,
        json_answer=request.answer is not None,
        max_calls=None if request.tool_choice.parallel else 1,
        call_index=index_after(model.format.call_id, call_ids(request.messages)),
        stop_ids=request.sampling.stop_token_ids,
        min_tokens=request.sampling.min_tokens or 0,
        demands=demands,
    )


def completion_options(request: CompletionRequest, prompt: Sequence[int], *, enforces: bool) -> Options:
    """The same for the output after a raw prompt."""
    demands = NO_DEMANDS
    if request.answer is not None:
        demands = _demands(request.answer, forces_call=False, enforces=enforces)
    return Options(
        Tools({}),
        prompt=prompt,
        stop=request.stop,
        stop_ids=request.sampling.stop_token_ids,
        min_tokens=request.sampling.min_tokens or 0,
        demands=demands,
    )


def _conflict(own: OwnConstraint, other: str) -> RequestError:
    return RequestError(f"Give either {own.param} or {other}, not both.", own.param)


def _demands(answer: AnswerFormat | None, *, forces_call: bool, enforces: bool) -> Demands:
    if answer is None:
        return Demands(call=forces_call, enforced=enforces)
    return Demands(call=forces_call, json_answer=True, schema=answer.schema, strict=answer.strict, enforced=enforces)


def _sampling(
    model: Model, request: GenerationRequest, prompt: Sequence[int], engine: EngineInfo, policy: Policy
) -> Sampling:
    _check_ids(request, engine)
    sampling = resolve_sampling(
        request.sampling,
        policy.sampling,
        vocabulary_size=len(model.vocabulary),
        stop_ids=model.stop_ids,
        max_tokens=policy.max_tokens if request.max_tokens is None else request.max_tokens,
        logprobs=request.logprobs,
    )
    _check_lacks(request, sampling, engine)
    # Engines differ on a max_tokens that does not fit. Here it means "as many as do".
    if sampling.max_tokens and sampling.max_tokens >= _room(prompt, engine):
        return replace(sampling, max_tokens=None)
    return sampling


def _check_ids(request: GenerationRequest, engine: EngineInfo) -> None:
    """Refuse what needs ids that the engine does not take or give."""
    if engine.takes_text:
        for param, value in (
            ("return_token_ids", request.return_token_ids),
            ("logit_bias", request.sampling.logit_bias),
            ("stop_token_ids", request.sampling.stop_token_ids),
        ):
            if value:
                raise RequestError(f"{param} needs ids, and the engine takes and gives text. Leave it out.", param)
    if request.return_token_ids and engine.drops_ids:
        message = "The engine does not give the ids that end inside a character. Leave return_token_ids out."
        raise RequestError(message, "return_token_ids")


def _check_lacks(request: GenerationRequest, sampling: Sampling, engine: EngineInfo) -> None:
    """Refuse the sampling that the engine cannot honour."""
    for name, reason in engine.lacks.items():
        # A model's own files may set these, and no request could then be served.
        if name.endswith("_penalty") and getattr(request.sampling, name) is None:
            continue
        if getattr(sampling, name) != getattr(_NEUTRAL, name):
            param = "ignore_eos" if name == "min_tokens" and request.sampling.ignore_eos else name
            raise RequestError(f"The engine cannot honour {param}: {reason}. Leave it out.", param)


def _room(prompt: Sequence[int], engine: EngineInfo) -> int:
    """How many tokens the context has left."""
    return (engine.context_length or _UNLIMITED) - len(prompt)


def _with_schema(sampling: Sampling, answer: AnswerFormat | None) -> Sampling:
    if answer is None:
        return sampling
    return replace(sampling, json_schema=dict(answer.schema or _ANY_OBJECT))


def _thinks_unasked(model: Model, request: ChatRequest, prompt: Sequence[int]) -> bool:
    """Whether the client has turned thinking off, and a template with no switch has opened the reasoning anyway."""
    is_off = request.thinking.enabled is False or request.thinking.effort == "none"
    # The client's own variables and grammar have the last word.
    if not is_off or request.variables or request.sampling.own_constraint:
        return False
    return open_generation(model, Sink(), Options(Tools({}), prompt=prompt)).phase() == "reasoning"


def _thinking_limit(
    request: ChatRequest, steering: Steering, policy: Policy, room: int, *, has_grammar: bool
) -> ThinkingLimit | None:
    """Rule 29. It needs an engine that can go on from the middle of a turn, which a foreign grammar rules out."""
    budget = request.thinking.budget
    if (own := request.sampling.own_constraint) and budget not in (None, NO_BUDGET):
        raise _conflict(own, "a thinking budget")
    if policy.closers is None or steering in (Steering.OWN_GRAMMAR, Steering.ENGINE_SCHEMA) or request.max_tokens == 0:
        return None
    closer, answer_opener = policy.closers
    return ThinkingLimit(
        budget=policy.thinking_budget if budget is None else budget,
        rescues=policy.rescues_answers,
        room=room,
        closer=closer,
        # A grammar may demand a call, which an answer's opener would rule out.
        last_closer=closer if has_grammar else closer + answer_opener,
    )
