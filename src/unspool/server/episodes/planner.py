"""A request's plan in an episode: the usual one, from the episode's prompt and under the trainer's settings."""

from dataclasses import replace
from typing import TypeVar

from msgspec import structs

from unspool.chat.engine_info import EngineInfo
from unspool.chat.request import ChatRequest, CompletionRequest, GenerationRequest
from unspool.episodes.prompts import NextPrompt, next_prompt, next_raw_prompt
from unspool.errors import RequestError
from unspool.model import Model, parts_of
from unspool.plan import Plan, Planner, plan_completions, plan_turn
from unspool.policy import Policy
from unspool.prompts.renderer import Opening
from unspool.server.episodes.settings import policy_for
from unspool.server.episodes.store import Snapshot

R = TypeVar("R", bound=GenerationRequest)


class EpisodePlanner(Planner):
    """Plans one request. `prompts` then has the place in the episode of each plan's prompt."""

    def __init__(self, model: Model, engine: EngineInfo, policy: Policy, episode: Snapshot) -> None:
        self._settings = settings = episode.settings
        if limit := settings.max_sequence_tokens:
            engine = replace(engine, context_length=min(limit, engine.context_length or limit))
        super().__init__(model, engine, policy_for(settings, policy))
        self.episode = episode
        self.prompts: list[NextPrompt] = []

    def turn(self, request: ChatRequest) -> Plan:
        request = self._as_trainer_asks(request)
        if (budget := self._settings.thinking_budget) is not None:
            request = structs.replace(request, thinking=structs.replace(request.thinking, budget=budget))
        return self._recorded(plan_turn(self.model, request, self.engine, self.policy, self._prompt))

    def completions(self, request: CompletionRequest) -> list[Plan]:
        request = self._as_trainer_asks(request)
        if request.answer is not None and not self.policy.steers_answers:
            raise _needs_permission(request.answer.param)
        plans = []
        self.prompts = []
        for given, plan in zip(
            request.prompts, plan_completions(self.model, request, self.engine, self.policy), strict=True
        ):
            prompt = next_raw_prompt(
                self.model.vocabulary,
                self.episode.turns,
                list(plan.prompt),
                is_text=isinstance(given, str),
                context=self.engine.context_length,
            )
            self.prompts.append(prompt)
            plans.append(self._recorded(structs.replace(plan, prompt=prompt.ids)))
        return plans

    def _prompt(self, request: ChatRequest, opening: Opening, context: int | None) -> list[int]:
        turns, history = self.episode.turns, self._settings.history
        self.prompts = [next_prompt(parts_of(self.model), turns, history, request, opening, context)]
        return self.prompts[0].ids

    def _as_trainer_asks(self, request: R) -> R:
        if (own := request.sampling.own_constraint) and self._settings.constrain == "none":
            raise _needs_permission(own.param)
        overrides = {
            name: value for name, value in structs.asdict(self._settings.sampling).items() if value is not None
        }
        if not overrides:
            return request
        max_tokens = overrides.pop("max_tokens", None)
        if max_tokens is None or request.max_tokens == 0:  # which asks for no turn, and only fills the engine's cache
            max_tokens = request.max_tokens
        return structs.replace(request, max_tokens=max_tokens, sampling=structs.replace(request.sampling, **overrides))

    def _recorded(self, plan: Plan) -> Plan:
        """The plan, with logprobs, and ending where the sequence must."""
        max_tokens = plan.sampling.max_tokens
        if context := self.engine.context_length:
            room = context - len(plan.prompt)
            # Left open, the limit is the engine's own context, which may be longer than the trainer's.
            if (max_tokens or 0) > room or (max_tokens is None and self._settings.max_sequence_tokens):
                max_tokens = room
        sampling = replace(plan.sampling, logprobs=plan.sampling.logprobs or 0, max_tokens=max_tokens)
        return structs.replace(plan, sampling=sampling)


def _needs_permission(param: str) -> RequestError:
    remedy = 'Leave it out, or PUT the episode with "constrain": "auto".'
    return RequestError(f"In an episode, {param} would alter the policy that is trained. {remedy}", param)
