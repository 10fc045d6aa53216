"""From a request's fields to a `Grammar`: checking them, the limits, and the cache."""

import json
import threading
from collections.abc import Mapping
from functools import cached_property
from operator import itemgetter
from typing import Any

import msgspec
from cachetools import LRUCache

from unspool.chat.request import AnswerFormat, Tool, ToolChoice, callable_tools
from unspool.errors import RequestError
from unspool.grammars.ebnf import Gbnf, XgrammarEbnf
from unspool.grammars.lark import print_lark
from unspool.grammars.markers import Speller
from unspool.grammars.nodes import NEVER, Node, choice, sequence
from unspool.grammars.prefix import after
from unspool.grammars.turn import Turn, TurnSpec
from unspool.grammars.work import Unenforced, Work
from unspool.parsing.machine import Machine
from unspool.parsing.options import Options, as_prompt
from unspool.parsing.sink import Sink
from unspool.signatures import Prompt
from unspool.stream.prompt import last_turn
from unspool.stream.roles import TokenRoles

MAX_SIZE = 1 << 20  # bytes of JSON
MAX_DEPTH = 128  # levels of JSON
MAX_PREFILL = 1024  # characters of a call that the prompt has begun
CACHE_SIZE = 2 << 20  # bytes of JSON, with at least `_LEAST_WEIGHT` for each grammar
_LEAST_WEIGHT = 8 << 10


class Grammar:
    """Get one from `Model.grammar`. It is immutable."""

    def __init__(self, root: Node, specials: tuple[str, ...], unenforced: list[Unenforced]) -> None:
        self._root = root
        self._specials = specials
        self._unenforced = unenforced

    @property
    def unenforced(self) -> list[Unenforced]:
        """`(tool, path, keyword)` for all in the schemas that the grammar does not hold the model to."""
        return list(self._unenforced)

    def gbnf(self) -> str:
        """For llama.cpp."""
        return self._gbnf

    def structural_tag(self) -> str:
        """For xgrammar, as JSON."""
        return self._structural_tag

    def lark(self) -> str:
        """For llguidance."""
        return self._lark

    @cached_property
    def _gbnf(self) -> str:
        return Gbnf(self._specials).print(self._root)

    @cached_property
    def _structural_tag(self) -> str:
        ebnf = XgrammarEbnf(self._specials).print(self._root)
        return json.dumps({"type": "structural_tag", "format": {"type": "grammar", "grammar": ebnf}})

    @cached_property
    def _lark(self) -> str:
        return print_lark(self._root)


class _Cache:
    """One model's grammars, each with its weight."""

    def __init__(self, roles: TokenRoles) -> None:
        self.speller = Speller(roles)
        self._grammars: LRUCache[bytes, tuple[Grammar, int]] = LRUCache(CACHE_SIZE, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Grammar | None:
        with self._lock:
            return self._grammars.get(key, (None,))[0]

    def add(self, key: bytes, grammar: Grammar) -> None:
        with self._lock:
            self._grammars[key] = grammar, min(max(len(key), _LEAST_WEIGHT), CACHE_SIZE)


_encode = msgspec.json.Encoder(
    enc_hook=lambda value: dict(value) if isinstance(value, Mapping) else _refuse(value)
).encode


def _refuse(value: object) -> None:
    raise TypeError(f"{type(value).__name__} is no JSON value")


def build_grammar(
    roles: TokenRoles, tools: list[Tool], tool_choice: ToolChoice, answer: AnswerFormat | None, prompt: Prompt
) -> Grammar:
    """The grammar of the turn after a prompt. The choice has been checked against the tools."""
    begun = _begun(roles, as_prompt(prompt))
    spec = _turn_spec(tools, tool_choice, answer)
    param = "tools" if tools or answer is None else answer.param
    try:
        key = _encode([spec, begun])
    except RecursionError:
        raise _too_deep(param) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(f"The schemas in {param} must be JSON: {error}.", param) from None
    cache: _Cache = roles.grammars or _Cache(roles)
    roles.grammars = cache
    if (grammar := cache.get(key)) is None:
        size = len(key) - len(_encode(begun))
        if size > MAX_SIZE:
            message = f"For a grammar, the schemas can have {MAX_SIZE} bytes of JSON, but have {size}."
            raise RequestError(message, param)
        grammar = _build(roles, cache.speller, key, Work(size), answer.param if answer else "")
        cache.add(key, grammar)
    return grammar


def _build(roles: TokenRoles, speller: Speller, key: bytes, work: Work, answer_param: str) -> Grammar:
    # From the key, the grammar gets plain JSON that no caller can change.
    fields, begun = msgspec.json.decode(key)
    spec = TurnSpec(**fields)
    _check_depth(spec.tools, "tools")
    _check_depth(spec.answer, answer_param)
    if spec.callable and not roles.format.reads_calls:
        remedy = "Leave tools out, or name a format with --tool-call-parser."
        raise RequestError(f"This model's format has no tool calls. {remedy}", "tools")
    turn = Turn(roles, speller, spec, work)
    return Grammar(_continued(roles, speller, turn, begun), speller.specials, list(work.unenforced))


def _turn_spec(tools: list[Tool], tool_choice: ToolChoice, answer: AnswerFormat | None) -> TurnSpec:
    offered = [] if tool_choice.mode == "none" else tools
    return TurnSpec(
        tools={tool.name: tool.parameters or {"properties": {}} for tool in offered},
        callable=list(dict.fromkeys(tool.name for tool in callable_tools(tools, tool_choice))),
        forced=tool_choice.mode == "required",
        parallel=tool_choice.parallel,
        answer=None if answer is None else answer.schema or {"type": "object"},
    )


def _check_depth(value: Any, param: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        ]
        if not containers:
            return
        level = [item for each in containers for item in each]
    raise _too_deep(param)


def _too_deep(param: str) -> RequestError:
    return RequestError(f"For a grammar, {param} can have at most {MAX_DEPTH} levels of nesting.", param)


def _begun(roles: TokenRoles, prompt: Any) -> str:
    """What the prompt has written of the turn, as the parser sees it."""
    reader = roles.rules(True).prompt_reader
    if not len(prompt):
        return reader.replay(None)
    text = prompt if isinstance(prompt, str) else last_turn(roles, prompt)[1]
    # To the parser, reasoning that was closed some whitespace ago is as good as none.
    return reader.replay(text) or reader.replay(text.rstrip())


def _continued(roles: TokenRoles, speller: Speller, turn: Turn, begun: str) -> Node:
    if not begun:
        return turn.start
    rules = roles.rules(True)
    if Machine(rules, Sink(), Options(prompt=begun), begun, None, "").phase() == "reasoning":
        return turn.reasoning
    starts = [sequence(speller.marker(closer.pattern.strip()), turn.reply) for closer in rules.reasoning_close]
    starts += [sequence(speller.marker(rules.header.start.pattern), turn.start)] if rules.header else []
    starts += [sequence(speller.marker(noise.pattern.strip()), turn.thinking) for noise in rules.noise]
    root = after(choice(turn.start, *starts), begun) if len(begun) <= MAX_PREFILL else NEVER
    if root is NEVER:
        raise RequestError(f"The prompt ends in {begun[-200:]!r}, from where no grammar for this request can go on.")
    return root
