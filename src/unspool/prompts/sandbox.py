"""Jinja set up as transformers sets it up for chat templates, and held to a `Budget`.

As in llama.cpp and OpenVINO, a template may also change lists and dicts. One that has a way to do so gets a copy
of its variables. A value is weighed where it is read in depth, since it may have grown after it was built.
"""

from collections.abc import Callable, Mapping
from copy import copy
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn, TypeGuard

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, do, loopcontrols
from jinja2.filters import do_indent
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from unspool.errors import TemplateError
from unspool.prompts import metering
from unspool.prompts.budget import Budget
from unspool.prompts.errors import RefusalError, RenderError
from unspool.prompts.notations import Verbatim, from_json, to_json
from unspool.prompts.values import copied, json_guard

_CHANGING = metering.STORING | {"clear", "pop", "popitem", "remove", "reverse", "sort"}


class Compiled(NamedTuple):
    """A template, and what its source holds. That suggests what to try; only renderings decide.

    `strings` are those in expressions, and `texts` what stands between the tags. `inputs` are the `names` that a caller
    might set: the template never does, or first looks whether they are defined. With `may_change`, it has a way to
    change a list or a dict.
    """

    template: jinja2.Template
    may_change: bool
    names: tuple[str, ...]
    inputs: tuple[str, ...]
    strings: tuple[str, ...]
    texts: tuple[str, ...]


def render(source: str, variables: Mapping[str, Any]) -> str:
    """Render a template on JSON, within a budget. Whatever it raises becomes a `TemplateError`."""
    found = compiled(source)
    token = metering.current_budget.set(Budget(variables))
    try:
        if found.may_change:
            variables = copied(variables)
        context = found.template.new_context({**found.template.globals, **variables}, shared=True)
        return metering.concat(found.template.root_render_func(context))
    except TemplateError:
        raise
    except RecursionError:
        raise RenderError("the chat template was stopped because it recurses too deeply") from None
    except Exception as error:  # a template can raise whatever Python can
        raise RenderError(f"the chat template cannot render these messages: {error}") from error
    finally:
        metering.current_budget.reset(token)


@lru_cache(maxsize=32)
def compiled(source: str) -> Compiled:
    """Compile a template, with its loops and outputs metered."""
    try:
        tree = _environment(may_change=False).parse(source)
        found = list(tree.find_all((nodes.Name, nodes.Const, nodes.TemplateData, nodes.Test, nodes.Filter)))
        names = [node.name for node in found if isinstance(node, nodes.Name)]
        strings = [node.value for node in found if isinstance(node, nodes.Const) and isinstance(node.value, str)]
        texts = [node.data for node in found if isinstance(node, nodes.TemplateData)]
        inputs = _inputs(found)
        may_change = _may_change(tree, strings)
        environment = _environment(may_change=may_change)
        has_plain_loops = _has_plain_loops(tree, names)
        template = environment.from_string(_Meter(may_change).visit(tree).set_environment(environment))
        if has_plain_loops:
            template.root_render_func.__globals__["LoopContext"] = metering.Loop
        held = [tuple(dict.fromkeys(each)) for each in (names, inputs, strings, texts)]
        return Compiled(template, may_change, *held)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from error
    except (RecursionError, SyntaxError, ValueError, MemoryError) as error:
        raise TemplateError(f"the chat template cannot be compiled: {error}") from error


def _may_change(tree: nodes.Template, strings: list[str]) -> bool:
    attributes = [node.attr for node in tree.find_all(nodes.Getattr)]
    if not _CHANGING.isdisjoint([*attributes, *strings]):
        return True
    # Jinja lets `{% set a.b %}...{% endset %}` write to any dict, and not only to a namespace.
    targets = [block.target for block in tree.find_all(nodes.AssignBlock)]
    return any(not isinstance(target, nodes.Name) for target in targets)


def _has_plain_loops(tree: nodes.Template, names: list[str]) -> bool:
    """Whether no loop is recursive, and `loop` stands nowhere but before one of a few attributes."""
    subjects = [node.node for node in tree.find_all(nodes.Getattr) if node.attr in metering.LOOP_ATTRIBUTES]
    plain = sum(isinstance(subject, nodes.Name) and subject.name == "loop" for subject in subjects)
    return plain == names.count("loop") and not any(node.recursive for node in tree.find_all(nodes.For))


def _inputs(found: list[nodes.Expr]) -> list[str]:
    names = [node for node in found if isinstance(node, nodes.Name)]
    assigned = {node.name for node in names if node.ctx != "load"}
    for node in found:
        looks = isinstance(node, nodes.Test | nodes.Filter) and node.name in ("defined", "undefined", "default", "d")
        if looks and isinstance(subject := getattr(node, "node", None), nodes.Name):
            assigned.discard(subject.name)
    return [node.name for node in names if node.name not in assigned]


@cache
def _environment(*, may_change: bool) -> jinja2.Environment:
    environment = (_ChangingSandbox if may_change else _Sandbox)(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, do, loopcontrols], optimized=False
    )
    hooks = metering.Hooks(environment, _Namespace)
    for name in ("getattr", "getitem", "call", "call_binop"):
        setattr(environment, name, getattr(hooks, name))

    filters: dict[str, Callable[..., Any]] = dict(environment.filters)
    filters.update(tojson=_tojson, string=_string, indent=_indent, from_json=_from_json, fromjson=_from_json)
    environment.filters = {name: metering.metered_filter(name, function) for name, function in filters.items()}
    environment.filters["tojson"] = metering.quick_tojson(environment.filters["tojson"])
    for function in (metering.added, metering.counted, metering.weighed, metering.written, metering.timed):
        environment.filters[f"_{function.__name__}"] = function

    tests: dict[str, Callable[..., Any]] = environment.tests  # type: ignore[assignment]
    for name, test in tests.items():
        if name in metering.REMAINDERS or name in ("in", "lower", "upper") or test.__module__ == "_operator":
            tests[name] = metering.metered_test(name, test)

    del environment.globals["lipsum"]
    environment.globals.update(
        namespace=_Namespace,
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return environment


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, in which no value can be changed."""

    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(metering.concat)

    def make_globals(self, d: Any) -> dict[str, Any]:
        return {**self.globals, **(d or {})}  # Jinja's ChainMap is slow to copy into each rendering

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if obj is dict and attr in _CHANGING:  # unbound, it would get past Jinja's check and ours
            return False
        return super().is_safe_attribute(obj, attr, value)


class _ChangingSandbox(_Sandbox):
    """The same, but lists and dicts can be changed."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) in (list, dict) and attr in _CHANGING) or super().is_safe_attribute(obj, attr, value)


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
    """Sends what the sandbox has no hook for (loops, output, `+`, `~`, comparisons, literals) through the budget."""

    def __init__(self, may_change: bool) -> None:
        self._may_change = may_change

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [self._weighing(part, "_written") for part in node.nodes]
        if isinstance(node, nodes.For):
            node.iter = self._through("_counted", node.iter)
        elif isinstance(node, nodes.Add):
            return self._sum(node)
        elif isinstance(node, nodes.Compare):
            return self._comparison(node)
        elif isinstance(node, nodes.Sub | nodes.Getitem):
            is_linear = isinstance(node, nodes.Sub) or isinstance(node.arg, nodes.Slice)
            return self._through("_timed", node) if is_linear else node
        elif isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple):
            is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
            return node if is_target else self._through("_weighed", node)
        return node

    def _sum(self, node: nodes.Add) -> nodes.Node:
        """One call for a whole chain of `+`, if no term can change an earlier one as it is worked out."""
        if _is_sum(node.left) and not self._may_change:
            node.left.args.append(node.right)
            return node.left
        return nodes.Filter(node.left, "_added", [node.right], [], None, None, lineno=node.lineno)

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
        is_bounded = isinstance(node, nodes.Const | nodes.TemplateData) or _is_sum(node)
        return node if is_bounded else self._through(name, node)

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _is_sum(node: nodes.Node) -> TypeGuard[nodes.Filter]:
    return isinstance(node, nodes.Filter) and node.name == "_added"


def _string(value: Any) -> str:
    written = metering.written(value)
    return written if isinstance(written, str) else str(written)


def _indent(value: Any, *args: Any, **kwargs: Any) -> str:
    return do_indent(copy(value), *args, **kwargs)  # it starts with `+=`, which would change a list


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
