"""From a request's fields to a `Grammar`: checking them, the limits, and the cache."""

import hashlib
import json
import threading
from collections.abc import Mapping
from functools import cached_property
from operator import itemgetter
from typing import Literal

import msgspec
from cachetools import LRUCache

from unspool.chat.request import AnswerFormat, Tool, ToolChoice, callable_tools
from unspool.errors import RequestError
from unspool.grammars.document import KEYWORDS
from unspool.grammars.gbnf import Gbnf
from unspool.grammars.lark import Lark
from unspool.grammars.markers import Speller
from unspool.grammars.nodes import NEVER, Node, choice, sequence
from unspool.grammars.prefix import after
from unspool.grammars.turn import Turn, TurnSpec
from unspool.grammars.work import Unenforced, Work
from unspool.grammars.xgrammar import XgrammarEbnf
from unspool.interrupts import pause
from unspool.parsing.machine import Machine
from unspool.parsing.options import Options, as_prompt
from unspool.parsing.sink import Sink
from unspool.signatures import Prompt
from unspool.stream.prompt import last_turn
from unspool.stream.roles import TokenRoles

MAX_SIZE = 4 << 20  # bytes of JSON, without annotations
MAX_DEPTH = 128  # levels of JSON
MAX_PREFILL = 1024  # characters of a call that the prompt has begun
CACHE_SIZE = 4 << 20  # such bytes, with at least `_LEAST_WEIGHT` for each grammar
_LEAST_WEIGHT = 16 << 10

_ANNOTATIONS = {"description", "title", "examples", "default", "$comment"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_BY_NAME |= {"dependencies", "dependentRequired", "dependentSchemas"}
_WITH_SCHEMAS = KEYWORDS - {"enum", "const"} | {"then", "else"}
_Kind = Literal["schema", "table", "data"]
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Grammar:
    """The tokens that a turn may have, in the notation of each engine. Get one from `Model.grammar`."""

    def __init__(self, root: Node, speller: Speller, unenforced: list[Unenforced]) -> None:
        self._root = root
        self._speller = speller
        self._unenforced = unenforced

    @property
    def unenforced(self) -> list[Unenforced]:
        """`(tool, path, keyword)` for each keyword of the schemas that some engine is not held to in full."""
        return list(self._unenforced)

    def gbnf(self) -> str:
        """The grammar for llama.cpp."""
        return self._gbnf

    def structural_tag(self) -> str:
        """The grammar for xgrammar, as JSON."""
        return self._structural_tag

    def lark(self) -> str:
        """The grammar for llguidance."""
        return self._lark

    @cached_property
    def _gbnf(self) -> str:
        return Gbnf(self._speller.specials, self._speller.tokens).print(self._root)

    @cached_property
    def _structural_tag(self) -> str:
        ebnf = XgrammarEbnf(self._speller.specials).print(self._root)
        return json.dumps({"type": "structural_tag", "format": {"type": "grammar", "grammar": ebnf}})

    @cached_property
    def _lark(self) -> str:
        return Lark().print(self._root)


class _Cache:
    """One model's grammars, each with its weight."""

    def __init__(self, roles: TokenRoles) -> None:
        self.speller = Speller(roles)
        self._grammars: LRUCache[bytes, tuple[Grammar, int]] = LRUCache(CACHE_SIZE, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Grammar | None:
        with self._lock:
            entry = self._grammars.get(key)
        return entry[0] if entry else None

    def add(self, key: bytes, grammar: Grammar, size: int) -> None:
        with self._lock:
            self._grammars[key] = grammar, min(max(size, _LEAST_WEIGHT), CACHE_SIZE)


def _as_dict(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{type(value).__name__} is no JSON value")
    return dict(value)


_encode = msgspec.json.Encoder(enc_hook=_as_dict).encode


def build_grammar(
    roles: TokenRoles, tools: list[Tool], tool_choice: ToolChoice, answer: AnswerFormat | None, prompt: Prompt
) -> Grammar:
    """The grammar of the turn after a prompt. The choice has been checked against the tools."""
    begun = _begun(roles, prompt)
    answer_param = answer.param if answer else ""
    param = "tools" if tools or answer is None else answer_param
    try:
        spec_json = _encode(_turn_spec(tools, tool_choice, answer))
    except RecursionError:
        raise _too_deep(param) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(f"The schemas in {param} must be JSON: {error}.", param) from None

    cache: _Cache = roles.grammars or _Cache(roles)
    roles.grammars = cache
    key = hashlib.sha256(spec_json).digest() + hashlib.sha256(begun.encode(errors="surrogatepass")).digest()
    if grammar := cache.get(key):
        return grammar

    # From its JSON, the grammar gets schemas that no caller can change.
    spec = msgspec.json.decode(spec_json, type=TurnSpec)
    for parameters in spec.tools.values():
        _drop_annotations(parameters, "tools")
    _drop_annotations(spec.answer, answer_param)
    size = len(_encode(spec))
    if size > MAX_SIZE:
        limit = f"{MAX_SIZE} bytes of JSON without their descriptions"
        raise RequestError(f"For a grammar, the schemas can have {limit}, but have {size}.", param)
    if spec.callable and not roles.format.reads_calls:
        remedy = "Leave tools out, or name a format with --tool-call-parser."
        raise RequestError(f"This model's format has no tool calls. {remedy}", "tools")

    work = Work(size, answer_param)
    root = _continued(roles, cache.speller, Turn(roles, cache.speller, spec, work), begun)
    grammar = Grammar(root, cache.speller, list(work.unenforced))
    cache.add(key, grammar, size)
    return grammar


def _turn_spec(tools: list[Tool], tool_choice: ToolChoice, answer: AnswerFormat | None) -> TurnSpec:
    offered = [] if tool_choice.mode == "none" else tools
    return TurnSpec(
        tools={tool.name: _NO_PARAMETERS if tool.parameters is None else tool.parameters for tool in offered},
        callable=list(dict.fromkeys(tool.name for tool in callable_tools(tools, tool_choice))),
        forced=tool_choice.mode == "required",
        parallel=tool_choice.parallel,
        answer=None if answer is None else _answer_schema(answer),
    )


def _answer_schema(answer: AnswerFormat) -> object:
    """The schema of an answer. One that declares keys and names no type is meant as an object's."""
    if not answer.schema or "properties" in answer.schema:
        return {"type": "object", **(answer.schema or {})}
    return answer.schema


def _drop_annotations(schema: object, param: str) -> None:
    """Delete a schema's descriptions and the like, which count toward no limit, and check the depth of the rest."""
    waiting: list[tuple[object, _Kind, int]] = [(schema, "schema", 1)]
    while waiting:
        value, kind, depth = waiting.pop()
        if not isinstance(value, dict | list):
            continue
        pause()
        if depth > MAX_DEPTH:
            raise _too_deep(param)
        if isinstance(value, list):
            waiting += [(item, kind, depth + 1) for item in value]
        elif kind != "schema":
            waiting += [(item, "schema" if kind == "table" else "data", depth + 1) for item in value.values()]
        else:
            for keyword in _ANNOTATIONS & value.keys():
                del value[keyword]
            waiting += [(item, _kind_under(keyword), depth + 1) for keyword, item in value.items()]


def _kind_under(keyword: str) -> _Kind:
    """What a keyword holds. The keys of a table are names, and under an unknown keyword they may be too."""
    if keyword in _BY_NAME:
        return "table"
    return "schema" if keyword in _WITH_SCHEMAS else "data"


def _too_deep(param: str) -> RequestError:
    return RequestError(f"For a grammar, {param} can have at most {MAX_DEPTH} levels of nesting.", param)


def _begun(roles: TokenRoles, prompt: Prompt) -> str:
    """What the prompt has written of the turn, as the parser sees it."""
    reader = roles.rules(True).prompt_reader
    given = as_prompt(prompt)
    if not len(given):
        return reader.replay(None)
    text = given if isinstance(given, str) else last_turn(roles, given)[1]
    # To the parser, reasoning that was closed some whitespace ago is as good as none.
    return reader.replay(text) or reader.replay(text.rstrip())


def _continued(roles: TokenRoles, speller: Speller, turn: Turn, begun: str) -> Node:
    """The rest of a turn that the prompt has begun."""
    if not begun:
        return turn.start
    rules = roles.rules(True)
    if Machine(rules, Sink(), Options(prompt=begun), begun, history="").phase() == "reasoning":
        return turn.reasoning
    starts = [turn.start]
    starts += [sequence(speller.marker(closer.pattern.strip()), turn.reply) for closer in rules.reasoning_close]
    starts += [sequence(speller.marker(noise.pattern.strip()), turn.thinking) for noise in rules.noise]
    if rules.header:
        starts.append(sequence(speller.marker(rules.header.start.pattern), turn.start))
    root = after(choice(*starts), begun) if len(begun) <= MAX_PREFILL else NEVER
    if root is NEVER:
        raise RequestError(f"The prompt ends in {begun[-200:]!r}, from where no grammar for this request can go on.")
    return root
