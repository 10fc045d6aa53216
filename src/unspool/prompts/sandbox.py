"""Jinja set up as transformers sets it up for chat templates, and held to a `Budget`.

As in llama.cpp and OpenVINO, a template may also change lists and dicts. So it gets a copy of its variables, and a
value is weighed where it is read in depth, since it may have grown after it was built.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import cache, lru_cache, wraps
from types import BuiltinMethodType
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, do, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from unspool.errors import TemplateError
from unspool.prompts.budget import BASE_SIZE, GROWING, SLOW, SMALL_TEXT, Budget, RefusalError, RenderError
from unspool.prompts.notations import Verbatim, from_json, to_json, to_python
from unspool.prompts.values import CONTAINERS, copied, json_guard

_budget: ContextVar[Budget] = ContextVar("budget")

_STORING = frozenset({"append", "extend", "insert", "setdefault", "update"})
_SEARCHING = frozenset({"count", "index", "isdisjoint", "remove", "sort"})
_CHANGING = _STORING | {"clear", "pop", "popitem", "remove", "reverse", "sort"}
# Filters that hand items on and do not look inside them, and those that work on one item at a time.
_SELECTING = frozenset({"map", "reject", "rejectattr", "select", "selectattr"})
_SHALLOW = _SELECTING | {"attr", "count", "d", "default", "first", "items", "last", "length", "list", "reverse"}
_ITERATING = _SELECTING | {"batch", "groupby", "join", "max", "min", "sort", "sum", "unique"}
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS = frozenset(
    {(dict, name) for name in ("get", "items", "keys", "values")}
    | {(str, name) for name in dir(str) if not name.startswith(("_", "format"))}
    | {(LoopContext, name) for name in ("first", "last", "index", "index0", "length")}
)
# Methods of a string that take linear time, and give no more than a few times what they are given.
_LINEAR = frozenset(name for kind, name in _HARMLESS if kind is str) - GROWING - SLOW
_STRIPPING = frozenset({"lstrip", "rstrip", "strip"})
_REMAINDERS = frozenset({"divisibleby", "even", "odd"})


class Compiled(NamedTuple):
    """A template, and what its source holds. That suggests what to try; only renderings decide.

    `strings` are those in expressions, and `texts` what stands between the tags. `inputs` are the `names` that a caller
    might set: the template never does, or first looks whether they are defined.
    """

    template: jinja2.Template
    names: tuple[str, ...]
    inputs: tuple[str, ...]
    strings: tuple[str, ...]
    texts: tuple[str, ...]


def render(source: str, variables: Mapping[str, Any]) -> str:
    """Render a template within a budget. Whatever it raises becomes a `TemplateError`."""
    template = compiled(source).template
    token = _budget.set(Budget(variables))
    try:
        return _concat(template.generate(copied(variables)))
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
    """Compile a template, with its loops and outputs metered."""
    environment = _environment()
    try:
        tree = environment.parse(source)
        found = list(tree.find_all((nodes.Name, nodes.Const, nodes.TemplateData, nodes.Test, nodes.Filter)))
        names = [node.name for node in found if isinstance(node, nodes.Name)]
        strings = [node.value for node in found if isinstance(node, nodes.Const) and isinstance(node.value, str)]
        texts = [node.data for node in found if isinstance(node, nodes.TemplateData)]
        inputs = _inputs(found)
        template = environment.from_string(_Meter().visit(tree).set_environment(environment))
        return Compiled(template, *(tuple(dict.fromkeys(each)) for each in (names, inputs, strings, texts)))
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from error
    except (RecursionError, SyntaxError, ValueError, MemoryError) as error:
        raise TemplateError(f"the chat template cannot be compiled: {error}") from error


def _inputs(found: list[nodes.Expr]) -> list[str]:
    names = [node for node in found if isinstance(node, nodes.Name)]
    assigned = {node.name for node in names if node.ctx != "load"}
    for node in found:
        looks = isinstance(node, nodes.Test | nodes.Filter) and node.name in ("defined", "undefined", "default", "d")
        if looks and isinstance(subject := getattr(node, "node", None), nodes.Name):
            assigned.discard(subject.name)
    return [node.name for node in names if node.name not in assigned]


@cache
def _environment() -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, do, loopcontrols], optimized=False
    )
    filters: dict[str, Callable[..., Any]] = {**environment.filters, "tojson": _tojson, "string": _string}
    filters["from_json"] = filters["fromjson"] = _from_json
    environment.filters = {name: _metered(name, function) for name, function in filters.items()}
    environment.filters.update(_counted=_counted, _weighed=_weighed, _written=_written, _timed=_timed)
    environment.filters["tojson"] = _quick_tojson(environment.filters["tojson"])
    tests: dict[str, Callable[..., Any]] = environment.tests  # type: ignore[assignment]
    for name, test in tests.items():
        if name in _REMAINDERS or name in ("in", "lower", "upper") or test.__module__ == "_operator":
            tests[name] = _metered_test(name, test)
    del environment.globals["lipsum"]
    environment.globals.update(
        namespace=_Namespace,
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return environment


def _concat(pieces: Iterable[str]) -> str:
    """Join a template's output, within the budget."""
    budget, size, kept = _budget.get(), 0, []
    for piece in pieces:
        size += len(piece)
        if size > BASE_SIZE:
            budget.allow(size)
        kept.append(piece)
    return "".join(kept)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with each operator and call charged to the budget."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concat)

    def make_globals(self, d: Any) -> dict[str, Any]:
        return {**self.globals, **(d or {})}  # Jinja's ChainMap is slow to copy into each rendering

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if obj is dict and attr in _CHANGING:  # unbound, it would get past `call`
            return False
        return (type(obj) in (list, dict) and attr in _CHANGING) or super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Nearly always a message's field or a string's method, for which Jinja's general checks are slow."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace and attribute[0] != "_" and attribute in (members := obj.__dict__):
            return members[attribute]
        if (kind, attribute) in _HARMLESS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument in obj:
            return obj[argument]
        # An error would spell the key out.
        return super().getitem(obj, argument if isinstance(argument, (str, int)) else _weighed(argument))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+":
            _budget.get().before_operator(operator, left, right)
            return _weighed(self.binop_table[operator](left, right))
        result = left + right
        if type(result) is not str or len(result) > SMALL_TEXT:
            _budget.get().weigh(result)
        return result

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.step()
        if function is _Namespace or _is_cheap(function, args):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            if function is _Namespace or not kwargs:
                return _checked(function(*args, **kwargs))
        if not isinstance(function, (Macro, LoopContext)):
            args = _before_builtin(budget, function, tuple(map(_settled, args)), kwargs)
        return _checked(super().call(context, function, *args, **kwargs))


def _is_cheap(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether this is one of the usual methods with a few short strings, for which there is nothing to charge."""
    if type(function) is not BuiltinMethodType or len(args) > 2:
        return False
    for argument in args:
        if type(argument) is not str or len(argument) > 64:
            return False
    subject, name = function.__self__, function.__name__
    if type(subject) is str:
        return name in _LINEAR or (name in _STRIPPING and len(subject) <= SMALL_TEXT)
    return type(subject) is dict and name in ("get", "items")


def _before_builtin(budget: Budget, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Charges for a call of a method or a global function, and gives the arguments to call it with."""
    method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
    name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
    # Jinja passes the variables of a loop or block along with the template's own keywords.
    given = (*args, *(value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")))
    if isinstance(subject, str | bytes | int):
        budget.weigh(given)
        budget.before_call(name, subject, given)
    elif name in _STORING:
        budget.store(given)
        if name == "extend" and args and isinstance(args[0], range):
            budget.step(len(args[0]))
    elif name != "get":
        budget.weigh((subject, given) if name in _SEARCHING else given)
    if name == "sort" and "key" in kwargs:
        raise SecurityError("a key for `sort` is unsafe; use the filter `sort` with an attribute")
    if name in ("dict", "fromkeys", "update") and args and not isinstance(args[0], Mapping):
        return (_counted(args[0]), *args[1:])  # keys whose hashes collide take quadratic time
    return args


class _Namespace(Namespace):
    """A template's `namespace()`. Its members are its `__dict__`, which is many times as quick as Jinja's way."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(*args, **kwargs)

    def __setitem__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds is never weighed


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Meter(NodeTransformer):
    """Sends what the sandbox has no hook for (loops, output, `~`, comparisons, literals) through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [self._weighing(part, "_written") for part in node.nodes]
        if isinstance(node, nodes.For):
            node.iter = self._through("_counted", node.iter)
        elif isinstance(node, nodes.Compare):
            return self._comparison(node)
        elif isinstance(node, nodes.Sub | nodes.Getitem):
            is_linear = isinstance(node, nodes.Sub) or isinstance(node.arg, nodes.Slice)
            return self._through("_timed", node) if is_linear else node
        elif isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple):
            is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
            return node if is_target else self._through("_weighed", node)
        return node

    def _comparison(self, node: nodes.Compare) -> nodes.Node:
        first, *chained = node.ops
        if not chained and first.op in ("in", "notin"):
            test = nodes.Test(node.expr, "in", [first.expr], [], None, None, lineno=node.lineno)
            return test if first.op == "in" else nodes.Not(test, lineno=node.lineno)
        if chained or not isinstance(first.expr, nodes.Const):
            node.expr = self._weighing(node.expr)
            for operand in node.ops:
                operand.expr = self._weighing(operand.expr)
        return node

    def _weighing(self, node: nodes.Expr, name: str = "_weighed") -> nodes.Expr:
        is_bounded = isinstance(node, nodes.Const | nodes.TemplateData | nodes.Add)
        return node if is_bounded else self._through(name, node)

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter, charged to the budget."""
    start = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets the context before its subject

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        # There is no budget while compiling, so Jinja's attempt to run a filter on constants there fails, harmlessly.
        budget = _budget.get()
        budget.step()
        if name not in _SHALLOW and not (len(args) == 1 and not kwargs and _is_short_text(name, args[0])):
            args = tuple(map(_settled, args))
            budget.weigh((args[start:], kwargs))
            budget.before_call(name, args[start], (*args[start + 1 :], *kwargs.values()))
        if name in _ITERATING and args[start]:
            args = (*args[:start], _counted(args[start]), *args[start + 1 :])
        result = function(*args, **kwargs)
        return _counted(result) if type(result) is not str and isinstance(result, Iterator) else _checked(result)

    return metered


def _is_short_text(name: str, subject: object) -> bool:
    return name in ("lower", "safe", "string", "trim", "upper") and type(subject) is str and len(subject) <= SMALL_TEXT


def _quick_tojson(metered: Callable[..., str]) -> Callable[..., Any]:
    """The metered `tojson`, with a short cut for a plain object.

    Templates write each tool and each call this way, and one walk through the value is enough.
    """

    def tojson(value: Any, *args: Any, **kwargs: Any) -> Any:
        if type(value) is not dict or args or (kwargs and kwargs != {"ensure_ascii": False}):
            return metered(value, *args, **kwargs)
        budget = _budget.get()
        budget.step()
        return _weighed(to_json(value, budget.measure(value)))

    return tojson


def _metered_test(name: str, test: Callable[..., Any]) -> Callable[..., Any]:
    """The test, charged to the budget."""

    def metered(value: Any, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.step(0)
        if name in _REMAINDERS:  # `%` on text formats it
            budget.before_operator("%", value, next(iter((*args, *kwargs.values())), 2))
        elif len(value) > 1024 if isinstance(value, (str, bytes)) else isinstance(value, CONTAINERS):
            budget.weigh((value, args, kwargs))
        return test(value, *args, **kwargs)

    return metered


def _checked(result: Any) -> Any:
    """A call's result, unless it is too large."""
    if isinstance(result, int):
        _budget.get().allow_integer(result.bit_length())
    return _weighed(result) if isinstance(result, (str, bytes)) else result


def _timed(value: Any) -> Any:
    """The value, unless the rendering has run out of time."""
    _budget.get().step(0)
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    """The items, at a step for each."""
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


def _weighed(value: Any) -> Any:
    """The value, unless it is too large."""
    if type(value) is not str or len(value) > SMALL_TEXT:
        _budget.get().weigh(value)
    return value


def _written(value: Any) -> Any:
    """A value that is about to become text."""
    if type(value) is str and len(value) <= SMALL_TEXT:
        return value
    is_large = _budget.get().weigh(value) > SMALL_TEXT
    return to_python(value) if is_large and type(value) in (list, dict) else value


def _string(value: Any) -> str:
    written = _written(value)
    return written if isinstance(written, str) else str(written)


def _settled(value: Any) -> Any:
    """The value, or a list of an iterator's items, so that it can be weighed."""
    return list(value) if isinstance(value, Iterator) else value


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if isinstance(value, Verbatim):
        return str(value)
    return to_json(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _from_json(text: str) -> Any:
    return json_guard.get()(from_json(text))


def _raise_exception(message: object) -> NoReturn:
    raise RefusalError(f"the chat template refuses these messages: {message}")
