"""From a step's logits to its token."""

from collections import Counter

import torch

from unspool.chat.sampling import Sampling
from unspool.engines.local.constraints import Constraint
from unspool.logprobs import TokenLogprobs

# Dividing by less would overflow, and the choice is the greedy one long before.
_LEAST_TEMPERATURE = 1e-5


class Sampler:
    """Chooses the tokens of one output. Its random state is its own, so other requests cannot disturb a seed."""

    def __init__(self, prompt: list[int], sampling: Sampling, constraint: Constraint | None, ends: set[int]) -> None:
        self._sampling = sampling
        self._constraint = constraint
        self._ends = sorted(ends)
        self._prompt = set(prompt)
        self._output: Counter[int] = Counter()
        self._random = torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(sampling.seed)

    def choose(self, logits: torch.Tensor) -> tuple[int, TokenLogprobs | None]:
        """The token, and its logprobs as the model gave them, before any sampling parameter."""
        scores = self._adjusted(logits.clone())
        if self._constraint:
            scores[~self._constraint.allowed()] = -torch.inf
        if self._output.total() < self._sampling.min_tokens:
            scores = self._without_ends(scores)
        if self._sampling.temperature < _LEAST_TEMPERATURE:
            token = int(scores.argmax())
        else:
            token = self._draw(scores)
        self._output[token] += 1
        if self._constraint:
            self._constraint.advance(token)
        if self._sampling.logprobs is None:
            return token, None
        logprobs = logits.log_softmax(0)
        values, ids = logprobs.topk(self._sampling.logprobs)
        return token, TokenLogprobs(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))

    def _adjusted(self, scores: torch.Tensor) -> torch.Tensor:
        """Apply the bias and the penalties, in place."""
        sampling = self._sampling
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
        if (penalty := sampling.repetition_penalty) != 1:
            seen = list(self._prompt.union(self._output))
            scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = torch.tensor(list(self._output.values()))
            scores[list(self._output)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return scores

    def _without_ends(self, scores: torch.Tensor) -> torch.Tensor:
        """Ban the end tokens, unless nothing else is left, as when a grammar is complete."""
        others = scores.clone()
        others[[token for token in self._ends if token < len(scores)]] = -torch.inf
        return others if others.isfinite().any() else scores

    def _draw(self, scores: torch.Tensor) -> int:
        """Sample a token, after the temperature and the cut-offs."""
        sampling = self._sampling
        weights = (scores / sampling.temperature).softmax(0)
        weights[weights < sampling.min_p * weights.max()] = 0
        if sampling.top_k or sampling.top_p < 1:
            kept, ids = weights.topk(min(sampling.top_k or len(weights), len(weights)))
            likelier = kept.cumsum(0) - kept
            kept[1:][likelier[1:] >= sampling.top_p * kept.sum()] = 0
            weights = torch.zeros_like(weights).scatter(0, ids, kept)
        return int(torch.multinomial(weights, 1, generator=self._random))
