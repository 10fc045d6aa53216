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
        param = _param(sampling)
        try:
            grammar = _grammar(sampling)
        # Its GBNF reader raises bare Exceptions.
        except Exception as error:
            raise _unusable(param, str(error)) from error
        return Constraint(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0), param)


def _grammar(sampling: Sampling) -> str:
    """The request's constraint in llguidance's own form."""
    if sampling.constraint is not None:
        return llguidance.LLMatcher.grammar_from_lark(sampling.constraint)
    if sampling.grammar is not None:
        return llguidance.grammar_from("gbnf", sampling.grammar)
    if sampling.json_schema is not None:
        # Given free whitespace, a small model can fill its whole output with it.
        return llguidance.LLMatcher.grammar_from_json_schema(
            json.dumps(sampling.json_schema),
            {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
    return llguidance.LLMatcher.grammar_from_regex(sampling.native["regex"])


def _param(sampling: Sampling) -> str:
    """The request's field that asked for the constraint."""
    if sampling.constraint is not None:
        return "tools"
    if sampling.grammar is not None:
        return "grammar"
    return "regex" if sampling.json_schema is None else "response_format"


def _unusable(param: str, reason: str) -> RequestError:
    what = "the grammar for these schemas" if param == "tools" else f"this {param}"
    return RequestError(f"The engine cannot follow {what}: {reason[:500]}", param)
