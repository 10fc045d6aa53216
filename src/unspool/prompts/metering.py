"""What a template calls as it runs: each of Jinja's operations, charged to the rendering's `Budget`.

Each function first takes the case that nearly every template needs, and leaves the rest to Jinja. They stand apart from
`sandbox` to be compiled.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import BuiltinMethodType
from typing import Any, Final, final

from jinja2.exceptions import SecurityError
from jinja2.runtime import LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment

from unspool.prompts.budget import BASE_SIZE, GROWING, SLOW, SMALL_TEXT, Budget
from unspool.prompts.notations import to_json, to_python
from unspool.prompts.values import CONTAINERS, json_memo

current_budget: Final[ContextVar[Budget]] = ContextVar("current_budget")
_budget: Final = current_budget.get
_new: Final[Any] = object.__new__

STORING: Final = frozenset({"append", "extend", "insert", "setdefault", "update"})
REMAINDERS: Final = frozenset({"divisibleby", "even", "odd"})
_SEARCHING: Final = frozenset({"count", "index", "isdisjoint", "remove", "sort"})
# Filters that hand items on and do not look inside them, and those that work on one item at a time.
_SELECTING: Final = frozenset({"map", "reject", "rejectattr", "select", "selectattr"})
_SHALLOW: Final = _SELECTING | {"attr", "count", "d", "default", "first", "items", "last", "length", "list", "reverse"}
_ITERATING: Final = _SELECTING | {"batch", "groupby", "join", "max", "min", "sort", "sum", "unique"}
_TEXT_FILTERS: Final = frozenset({"lower", "safe", "string", "trim", "upper"})

_DICT_ATTRIBUTES: Final = frozenset(dir(dict))
_TEXT_METHODS: Final = frozenset([name for name in dir(str) if not name.startswith(("_", "format"))])
_HARMLESS: Final[dict[object, frozenset[str]]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: _TEXT_METHODS,
    LoopContext: frozenset({"first", "last", "index", "index0", "length"}),
}
# Methods of a string that take linear time, and give no more than a few times what they are given.
_LINEAR: Final = _TEXT_METHODS - GROWING - SLOW
_STRIPPING: Final = frozenset({"lstrip", "rstrip", "strip"})
LOOP_ATTRIBUTES: Final = frozenset({"first", "last", "index", "index0"})
_UNREAD: Final = object()
_END: Final = object()
# Jinja passes the variables of a loop or block along with a call's own keywords.
_JINJAS_KEYWORDS: Final = ("_loop_vars", "_block_vars")


@final
class Loop:
    """A quicker stand-in for Jinja's `LoopContext`, in a template that reads only `LOOP_ATTRIBUTES`."""

    def __init__(self, items: Any, undefined: object) -> None:
        self._items: Final[Iterator[object]] = iter(items)
        self._next: object = _UNREAD
        self._index = -1

    def __iter__(self) -> "Loop":
        return self

    def __next__(self) -> tuple[object, "Loop"]:
        item, self._next = self._peek(), _UNREAD
        if item is _END:
            raise StopIteration
        self._index += 1
        return item, self

    def attribute(self, name: str) -> object:
        if name == "first":
            return self._index == 0
        if name == "last":
            return self._peek() is _END
        return self._index if name == "index0" else self._index + 1

    def _peek(self) -> object:
        if self._next is _UNREAD:
            self._next = next(self._items, _END)
        return self._next


@final
class Hooks:
    """Stand-ins for an environment's methods of these names. `namespace` is the class of its `namespace()`."""

    def __init__(self, environment: SandboxedEnvironment, namespace: Any) -> None:
        self._getattr: Final[Any] = environment.getattr
        self._getitem: Final[Any] = environment.getitem
        self._call: Final[Any] = environment.call
        self._operators: Final = environment.binop_table
        self._undefined: Final[Any] = environment.undefined
        self._namespace: Final = namespace

    def getattr(self, obj: Any, attribute: Any) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            members: dict[object, object] = obj
            if attribute in members:
                return members[attribute]
            return self._undefined(None, obj, attribute)
        if type(obj) is Loop:
            return obj.attribute(attribute)
        if kind is self._namespace:
            members = obj.__dict__
            if attribute in members and attribute[0] != "_":
                return members[attribute]
        elif kind in _HARMLESS and attribute in _HARMLESS[kind]:
            return getattr(obj, attribute)
        return self._getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument in obj:
            return obj[argument]
        if type(obj) is list and type(argument) is int and 0 <= argument < len(obj):
            return obj[argument]
        # An error would spell the key out.
        return self._getitem(obj, argument if isinstance(argument, (str, int)) else weighed(argument))

    def call_binop(self, context: object, operator: str, left: Any, right: Any) -> Any:
        _budget().before_operator(operator, left, right)
        return weighed(self._operators[operator](left, right))

    def call(self, context: object, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget()
        budget.step()
        if function is self._namespace and not args:
            return self._new_namespace(kwargs)
        if function is self._namespace or _is_cheap(function, args):
            for keyword in _JINJAS_KEYWORDS:
                kwargs.pop(keyword, None)
            if function is self._namespace or not kwargs:
                return _checked(function(*args, **kwargs))
        if not isinstance(function, (Macro, LoopContext)):
            args = _before_builtin(budget, function, _settled(args), kwargs)
        return _checked(self._call(context, function, *args, **kwargs))

    def _new_namespace(self, members: dict[str, Any]) -> Any:
        for keyword in _JINJAS_KEYWORDS:
            members.pop(keyword, None)
        namespace = _new(self._namespace)
        namespace.__dict__ = members
        return namespace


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
    """Charge for a call of a method or a global function, and give the arguments to call it with."""
    method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
    name, subject = str(getattr(method, "__name__", "")), getattr(method, "__self__", None)
    given = (*args, *[value for key, value in kwargs.items() if key not in _JINJAS_KEYWORDS])
    if isinstance(subject, (str, bytes, int)):
        budget.weigh(given)
        budget.before_call(name, subject, given)
    elif name in STORING:
        budget.store(given)
        if name == "extend" and args and isinstance(args[0], range):
            budget.step(len(args[0]))
    elif name != "get":
        budget.weigh((subject, given) if name in _SEARCHING else given)
    if name == "sort" and "key" in kwargs:
        raise SecurityError("a key for `sort` is unsafe; use the filter `sort` with an attribute")
    if name in ("dict", "fromkeys", "update") and args and not isinstance(args[0], Mapping):
        return (counted(args[0]), *args[1:])  # keys whose hashes collide take quadratic time
    return args


def metered_filter(name: str, function: Any) -> Callable[..., Any]:
    """The filter, charged to the budget."""
    start = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets the context before its subject
    is_shallow, iterates, takes_text = name in _SHALLOW, name in _ITERATING, name in _TEXT_FILTERS

    def metered(*args: Any, **kwargs: Any) -> Any:
        # There is no budget while compiling, so Jinja's attempt to run a filter on constants there fails, harmlessly.
        budget = _budget()
        budget.step()
        if not is_shallow and not (takes_text and len(args) == 1 and not kwargs and _is_short_text(args[0])):
            args = _settled(args)
            budget.weigh((args[start:], kwargs))
            budget.before_call(name, args[start], (*args[start + 1 :], *kwargs.values()))
        if iterates and args[start]:
            args = (*args[:start], counted(args[start]), *args[start + 1 :])
        result = function(*args, **kwargs)
        if type(result) is not str and type(result) is not int and isinstance(result, Iterator):
            return counted(result)
        return _checked(result)

    if start:
        metered.jinja_pass_arg = function.jinja_pass_arg  # type: ignore[attr-defined]
    return metered


def quick_tojson(metered: Callable[..., Any]) -> Callable[..., Any]:
    """The metered `tojson`, with a short cut for a plain object.

    Templates write each tool and each call this way, and one walk through the value is enough.
    """

    def tojson(value: Any, *args: Any, **kwargs: Any) -> Any:
        if type(value) is not dict or args:
            return metered(value, *args, **kwargs)
        budget, memo = _budget(), json_memo.get()
        budget.step()
        text = memo.get(value, kwargs) if memo else None
        if text is None:
            if kwargs and kwargs != {"ensure_ascii": False}:
                text = metered(value, **kwargs)
            else:
                text = to_json(value, budget.measure(value))
            if memo:
                memo.keep(value, kwargs, text)
        return weighed(text)

    return tojson


def metered_test(name: str, test: Any) -> Callable[..., Any]:
    """The test, charged to the budget."""
    is_remainder = name in REMAINDERS

    def metered(value: Any, *args: Any, **kwargs: Any) -> Any:
        budget = _budget()
        budget.step(0)
        if is_remainder:  # `%` on text formats it
            budget.before_operator("%", value, [*args, *kwargs.values(), 2][0])
        elif len(value) > 1024 if isinstance(value, (str, bytes)) else isinstance(value, CONTAINERS):
            budget.weigh((value, args, kwargs))
        return test(value, *args, **kwargs)

    return metered


def concat(pieces: Iterable[str]) -> str:
    """Join a template's output, within the budget."""
    budget, size = _budget(), 0
    kept: list[str] = []
    for piece in pieces:
        size += len(piece)
        if size > BASE_SIZE:
            budget.allow(size)
        kept.append(piece)
    return "".join(kept)


def added(*terms: Any) -> Any:
    """The terms of `a + b + c`, added up. Texts are joined in one go, so that the first is copied only once."""
    size = 0
    for term in terms:
        if type(term) is not str:
            return _added_in_turn(terms)
        size += len(term)
    if size > SMALL_TEXT:
        budget = _budget()
        budget.allow(size)
        budget.step(0)
    return "".join(terms)


def _added_in_turn(terms: tuple[Any, ...]) -> Any:
    total = terms[0]
    for term in terms[1:]:
        total = weighed(total + term)
    return total


def timed(value: Any) -> Any:
    """The value, unless the rendering has run out of time."""
    _budget().step(0)
    return value


def counted(items: Any) -> Iterator[Any]:
    """The items, at a step for each."""
    budget = _budget()
    for item in items:
        budget.step()
        yield item


def weighed(value: Any) -> Any:
    """The value, unless it is too large."""
    if not _is_short_text(value):
        _budget().weigh(value)
    return value


def written(value: Any) -> Any:
    """A value that is about to become text."""
    if _is_short_text(value):
        return value
    is_large = _budget().weigh(value) > SMALL_TEXT
    return to_python(value) if is_large and type(value) in (list, dict) else value


def _is_short_text(value: object) -> bool:
    return type(value) is str and len(value) <= SMALL_TEXT


def _checked(result: Any) -> Any:
    """A call's result, unless it is too large."""
    if isinstance(result, (str, bytes)):
        return weighed(result)
    if type(result) is int:
        _budget().allow_integer(result.bit_length())
    return result


def _settled(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The values, with a list in place of each iterator, so that they can be weighed."""
    return tuple([list(value) if isinstance(value, Iterator) else value for value in values])
