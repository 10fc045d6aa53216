"""Structured output for the embedded engine, by llguidance."""

import json
from typing import Any

import llguidance
import llguidance.hf
import torch

from unspool.chat.sampling import Sampling
from unspool.errors import RequestError


class Constraint:
    """Follows one output through a grammar. `param` is the request's field that asked for it."""

    def __init__(self, matcher: llguidance.LLMatcher, param: str) -> None:
        self._matcher = matcher
        self._param = param
        self._check()

    def allowed(self) -> torch.Tensor:
        """For each token, whether it can come next."""
        mask = bytearray(self._matcher.compute_logit_bias())
        self._check()
        return torch.frombuffer(mask, dtype=torch.uint8) > 0

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._param, self._matcher.get_error())


class Constraints:
    """Makes a `Constraint` for each output. It takes about a second to set up, so keep it."""

    def __init__(self, tokenizer: Any, size: int, end_ids: list[int]) -> None:
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, size, end_ids or None)

    def start(self, sampling: Sampling) -> Constraint:
        param = "grammar" if sampling.grammar else "tools" if sampling.constraint else "response_format"
        try:
            if sampling.constraint is not None:
                grammar = llguidance.LLMatcher.grammar_from_lark(sampling.constraint)
            elif sampling.grammar is None:
                # Given free whitespace, a small model can fill its whole output with it.
                grammar = llguidance.LLMatcher.grammar_from_json_schema(
                    json.dumps(sampling.json_schema),
                    {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
                )
            else:
                grammar = llguidance.grammar_from("gbnf", sampling.grammar)
        # Its GBNF reader raises bare Exceptions.
        except Exception as error:
            raise _unusable(param, str(error)) from error
        return Constraint(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0), param)


def _unusable(param: str, reason: str) -> RequestError:
    what = "the grammar for these schemas" if param == "tools" else f"this {param}"
    return RequestError(f"The engine cannot follow {what}: {reason[:500]}", param)
