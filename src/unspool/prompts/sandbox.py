"""Jinja set up as transformers sets it up for chat templates, and held to a `Budget`."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import cache, lru_cache, wraps
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from unspool.errors import TemplateError
from unspool.prompts.budget import GROWING, Budget, RenderError

_budget: ContextVar[Budget] = ContextVar("budget")


class Compiled(NamedTuple):
    """`names` and `strings` are those in the source. They suggest what to try; only renderings decide."""

    template: jinja2.Template
    names: tuple[str, ...]
    strings: tuple[str, ...]


def render(source: str, variables: Mapping[str, Any]) -> str:
    template = compiled(source).template
    token = _budget.set(Budget(variables))
    try:
        return _concat(template.generate(variables))
    except TemplateError:
        raise
    except RecursionError:
        raise RenderError("the chat template was stopped because it recurses too deeply") from None
    except Exception as error:  # a template can raise whatever Python can
        raise RenderError(f"the chat template cannot render these messages: {error}") from error
    finally:
        _budget.reset(token)


@lru_cache(maxsize=32)
def compiled(source: str) -> Compiled:
    environment = _environment()
    try:
        tree = _Meter().visit(environment.parse(source)).set_environment(environment)
        names = [node.name for node in tree.find_all(nodes.Name)]
        strings = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        return Compiled(environment.from_string(tree), tuple(dict.fromkeys(names)), tuple(dict.fromkeys(strings)))
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from error
    except (RecursionError, SyntaxError, ValueError, MemoryError) as error:
        raise TemplateError(f"the chat template cannot be compiled: {error}") from error


@cache
def _environment() -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols], optimized=False
    )
    filters: dict[str, Callable[..., Any]] = {**environment.filters, "tojson": _tojson}
    environment.filters = {name: _metered(name, function) for name, function in filters.items()}
    environment.filters.update(_counted=_counted, _weighed=_weighed)
    del environment.globals["lipsum"]
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda format: datetime.now().strftime(format)
    )
    return environment


def _concat(pieces: Iterable[str]) -> str:
    budget, size, kept = _budget.get(), 0, []
    for piece in pieces:
        size += len(piece)
        budget.allow(size)
        kept.append(piece)
    return "".join(kept)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concat)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+":
            _budget.get().before_operator(operator, left, right)
        return _weighed(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.step()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            args = tuple(map(_settled, args))
            budget.before_call(method.__name__, subject, (*args, *kwargs.values()))
        result = super().call(context, function, *args, **kwargs)
        return _weighed(result) if function is dict or isinstance(result, str) else result


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Meter(NodeTransformer):
    """Sends what the sandbox has no hook for (loops, `~` and container literals) through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("_counted", node.iter)
        elif isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple):
            is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
            return node if is_target else self._through("_weighed", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    start = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets the context before its subject

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        # There is no budget while compiling, so Jinja's attempt to run a filter on constants there fails, harmlessly.
        budget = _budget.get()
        budget.step()
        if name in GROWING:
            args = tuple(map(_settled, args))
            budget.before_call(name, args[start], (*args[start + 1 :], *kwargs.values()))
        result = function(*args, **kwargs)
        if isinstance(result, Iterator):
            return _counted(result)
        return _weighed(result) if isinstance(result, str) else result

    return metered


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


def _weighed(value: Any) -> Any:
    _budget.get().weigh(value)
    return value


def _settled(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> NoReturn:
    raise RenderError(f"the chat template refuses these messages: {message}")
