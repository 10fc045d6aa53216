"""From a request's fields to a `Grammar`: checking them, the limits, and the cache."""

import json
import threading
from collections.abc import Mapping
from functools import cached_property
from operator import itemgetter
from typing import Any

import msgspec
from cachetools import LRUCache

from unspool.errors import RequestError
from unspool.grammars.ebnf import Gbnf, XgrammarEbnf
from unspool.grammars.lark import print_lark
from unspool.grammars.markers import Speller
from unspool.grammars.nodes import NEVER, Node, choice, sequence
from unspool.grammars.prefix import after
from unspool.grammars.turn import Demand, Turn
from unspool.grammars.work import Unenforced, Work
from unspool.parsing.machine import Machine
from unspool.parsing.options import Options
from unspool.parsing.sink import Sink
from unspool.parsing.tools import Tools, chosen_tools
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
    roles: TokenRoles, tools: Any, tool_choice: Any, parallel_tool_calls: Any, response_format: Any, prompt: Any
) -> Grammar:
    """The arguments are those of `Model.grammar`."""
    begun = _begun(roles, Options(None, prompt, None, None).prompt)
    try:
        key = _encode([tools, tool_choice, bool(parallel_tool_calls), response_format, begun])
    except RecursionError:
        raise _too_deep("tools" if tools else "response_format") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(f"tools, tool_choice and response_format must be JSON: {error}.", "tools") from None
    cache: _Cache = roles.grammars or _Cache(roles)
    roles.grammars = cache
    if (grammar := cache.get(key)) is None:
        size = len(key) - len(_encode(begun))
        if size > MAX_SIZE:
            message = f"For a grammar, tools and response_format can have {MAX_SIZE} bytes of JSON, but have {size}."
            raise RequestError(message, "tools" if tools else "response_format")
        grammar = _build(roles, cache.speller, key, Work(size))
        cache.add(key, grammar)
    return grammar


def _build(roles: TokenRoles, speller: Speller, key: bytes, work: Work) -> Grammar:
    # From the key, the grammar gets plain JSON that no caller can change.
    tools, tool_choice, parallel, response_format, begun = msgspec.json.decode(key)
    _check_depth(tools, "tools")
    _check_depth(response_format, "response_format")
    demand = _demand(tools, tool_choice, parallel, response_format)
    if demand.callable and not roles.format.reads_calls:
        remedy = "Leave tools out, or name a format with --tool-call-parser."
        raise RequestError(f"This model's format has no tool calls. {remedy}", "tools")
    turn = Turn(roles, speller, demand, work)
    return Grammar(_continued(roles, speller, turn, begun), speller.specials, list(work.unenforced))


def _demand(tools: Any, tool_choice: Any, parallel: bool, response_format: Any) -> Demand:
    offered = Tools(tools or None).parameters()
    for name, parameters in offered.items():
        if not isinstance(parameters, dict | None):
            raise RequestError(f"The parameters of the tool {name!r} must be a JSON Schema, as an object.", "tools")
    mode, names = chosen_tools(tool_choice)
    if unknown := [name for name in names or () if name not in offered]:
        raise RequestError(f"tool_choice names {unknown[0]!r:.300}, which is not among the tools.", "tool_choice")
    callable = [] if mode == "none" else list(offered if names is None else dict.fromkeys(names))
    if mode == "required" and not callable:
        raise RequestError("tool_choice asks for a call, but there is no tool to call.", "tool_choice")
    schemas: dict[str, object] = {name: parameters or {"properties": {}} for name, parameters in offered.items()}
    # Naming a function asks for one call of it.
    parallel = parallel and not (isinstance(tool_choice, dict) and tool_choice["type"] == "function")
    return Demand({} if mode == "none" else schemas, callable, mode == "required", parallel, _answer(response_format))


def _answer(response_format: Any) -> object:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": dict(wanted)} if isinstance(wanted.get("schema"), dict | None):
            return wanted.get("schema") or {"type": "object"}
    kinds = 'have the type "text", "json_object", or "json_schema" with an object under json_schema.schema'
    raise RequestError(f"response_format must {kinds}.", "response_format")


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
    if Machine(rules, Sink(), Options(None, begun, None, None), begun, None, "").phase() == "reasoning":
        return turn.reasoning
    starts = [sequence(speller.marker(closer.pattern.strip()), turn.reply) for closer in rules.reasoning_close]
    starts += [sequence(speller.marker(rules.header.start.pattern), turn.start)] if rules.header else []
    starts += [sequence(speller.marker(noise.pattern.strip()), turn.thinking) for noise in rules.noise]
    root = after(choice(turn.start, *starts), begun) if len(begun) <= MAX_PREFILL else NEVER
    if root is NEVER:
        raise RequestError(f"The prompt ends in {begun[-200:]!r}, from where no grammar for this request can go on.")
    return root
