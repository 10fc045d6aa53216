"""The tools of a Responses request, each as a function with one flat name, which is all that a model knows."""

from collections import defaultdict
from copy import copy
from functools import partial
from typing import Any, Final, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from unspool.chat.fields import Name, as_object, objects, one_of, read, refuse
from unspool.chat.request import Tool, ToolChoice
from unspool.chat.shared import prefer_shared, shared_like
from unspool.chat.tools import MODES, function_tool, named_choice, read_tool_choice
from unspool.errors import RequestError
from unspool.interrupts import pause
from unspool.protocols.custom_tools import custom_tool
from unspool.protocols.fields import paragraphs
from unspool.protocols.responses.client_tools import CLIENT_TOOLS, is_action
from unspool.signatures import Json

SEARCH: Final = "tool_search"
_KINDS: Final = ("function", "custom", "namespace", SEARCH, *CLIENT_TOOLS)
# The types of tool that OpenAI's own servers run start with one of these. Some go on with a version.
_HOSTED: Final = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("clock", "programmatic_tool_calling"),
)
# These run at the client or at OpenAI, as their `execution` says.
_EITHER_SIDE: Final = (SEARCH, "video_read")


class Origin(NamedTuple):
    """What a function stands for. `kind` is the tool's type in the request."""

    kind: str
    name: str
    namespace: str = ""


class _Environment(Struct):
    type: str = "local"


class _Format(Struct):
    definition: str | None = None


class _Tool(Struct):
    type: str = "function"
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Format | None = None
    defer_loading: bool | None = None
    execution: str | None = None
    environment: _Environment | None = None
    tools: Any = None


class _Reference(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


class _AllowedTools(Struct):
    tools: list[Any]
    mode: str = "auto"


class Toolbox:
    """Gathers the tools from a request's `tools` and from its items. `omitted` are the types of the hosted ones.

    With `skips_unknown`, a type that we cannot show to a model is passed over, and not refused.
    """

    def __init__(self, tools: object, *, skips_unknown: bool = False) -> None:
        self.origins: dict[str, Origin] = {}
        self.omitted: list[str] = []
        self._skips_unknown = skips_unknown
        self._functions: dict[str, Tool] = {}
        self._deferred: set[str] = set()
        # The flat names that a reference may mean, by its type and name.
        self._by_reference: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for tool, param in objects(tools, "tools"):
            self._add(tool, param)
        self._first_offer = shared_like(tools, self._shown())

    def copy(self) -> Self:
        """A toolbox that one request may change."""
        other: Self = copy(self)
        other.origins, other.omitted = self.origins.copy(), self.omitted.copy()
        other._functions, other._deferred = self._functions.copy(), self._deferred.copy()
        other._by_reference = defaultdict(dict, {key: names.copy() for key, names in self._by_reference.items()})
        return other

    def add_from_item(self, tools: object, param: str) -> list[str]:
        """Take in an item's tools, and give their flat names.

        The client will send the item again, so an unknown type is omitted, and not refused.
        """
        names: list[str] = []
        for tool, path in objects(tools, param):
            pause()
            kind = read(tool, _Tool, path).type
            if kind in _KINDS:
                names += self._add(tool, path)
            else:
                self._omit(kind)
        return names

    def reveal(self, names: list[str]) -> None:
        """Offer these tools, even if they were deferred."""
        self._deferred.difference_update(names)

    def update(self, change: object, param: str) -> None:
        """Apply the `tools` of a `configuration_update` item."""
        given = as_object(change, param)
        if given.get("replace") is not None:
            self._functions.clear()
            self.add_from_item(given["replace"], f"{param}.replace")
        for reference, path in objects(given.get("remove"), f"{param}.remove"):
            for name in self._referred_to(reference, path):
                self._functions.pop(name, None)
        self.add_from_item(given.get("add"), f"{param}.add")

    def choose(self, choice: object, parallel: bool) -> ToolChoice:
        """Check a `tool_choice`. The tools that it names are offered, even if they were deferred."""
        if choice is None or isinstance(choice, str):
            return read_tool_choice(choice, parallel)
        given = as_object(choice, "tool_choice")
        if given.get("type") != "allowed_tools":
            names = self._referred_to(given, "tool_choice")
            if not names:
                raise RequestError("tool_choice must name a tool of the request that the client runs.", "tool_choice")
            self.reveal(names)
            if len(names) == 1:
                return named_choice(names[0])
            return ToolChoice("required", tuple(names), parallel)

        allowed = read(given, _AllowedTools, "tool_choice")
        references = objects(allowed.tools, "tool_choice.tools")
        chosen: dict[str, None] = {}
        for reference, path in references:
            pause()
            chosen |= dict.fromkeys(self._referred_to(reference, path))
        self.reveal(list(chosen))
        return ToolChoice(one_of(allowed.mode, MODES[1:], "tool_choice.mode"), tuple(chosen), parallel)

    def offered(self) -> list[Tool]:
        """The functions that the model is shown. A deferred one waits for a search, if the client can search."""
        return prefer_shared(self._shown(), self._first_offer)

    def _shown(self) -> list[Tool]:
        if self.origins.get(SEARCH) != Origin(SEARCH, SEARCH):
            return list(self._functions.values())
        return [tool for name, tool in self._functions.items() if name not in self._deferred]

    def _add(self, given: Json, param: str, namespace: str = "", about: str | None = None) -> list[str]:
        """`about` describes the namespace, and goes before the tool's own description."""
        pause()
        tool = read(given, _Tool, param)
        if tool.type == "namespace" and not namespace:
            return self._add_namespace(tool, param)
        if is_hosted(given):
            self._omit(tool.type)
            return []
        if tool.type in CLIENT_TOOLS or tool.type == SEARCH:
            origin = Origin(tool.type, tool.type, namespace)
        elif tool.type in ("function", "custom"):
            origin = Origin(tool.type, _name_of(tool, param), namespace)
        elif self._skips_unknown:
            return []
        else:
            kinds = ", ".join(_KINDS)
            refuse(f"{param}.type", f"a model here can be given {kinds}, but not {tool.type!r:.80}")

        name = flat_name(origin.name, namespace)
        if self.origins.setdefault(name, origin) != origin:
            raise RequestError(f"Two tools would both be called {name!r:.200}. Rename one.", param)
        self._functions[name] = _function(name, tool, paragraphs(about, tool.description) or None)
        self._by_reference[origin.kind, origin.name][name] = None
        self._by_reference["namespace", namespace][name] = None
        if tool.defer_loading:
            self._deferred.add(name)
        else:
            self._deferred.discard(name)
        return [name]

    def _omit(self, kind: str) -> None:
        if kind[:64] not in self.omitted:
            self.omitted.append(kind[:64])

    def _add_namespace(self, namespace: _Tool, param: str) -> list[str]:
        names: list[str] = []
        for member, path in objects(namespace.tools, f"{param}.tools"):
            about = None if names else namespace.description  # once is enough
            names += self._add(member, path, _name_of(namespace, param), about)
        return names

    def _referred_to(self, given: Json, param: str) -> list[str]:
        """The flat names of the tools that a reference means. A namespace may be left out where no other tool fits."""
        reference = read(given, _Reference, param)
        own_name = reference.name or reference.type
        names = self._by_reference.get((reference.type, own_name), {})
        exact = flat_name(own_name, reference.namespace or "")
        if reference.type != "namespace" and exact in names:
            return [exact]
        return list(names)


def is_hosted(tool: Json) -> bool:
    """Whether only OpenAI's own servers could run this tool, which has been checked."""
    kind: str = tool.get("type", "function")
    if kind == "shell":
        environment: Json = tool.get("environment") or {}
        return environment.get("type") not in (None, "local")
    if kind in _EITHER_SIDE:
        return tool.get("execution") != "client"
    return kind.startswith(_HOSTED)


def flat_name(name: str, namespace: str) -> str:
    """The name by which the model knows a tool. `functions` is the default namespace, and adds nothing."""
    if namespace in ("", "functions"):
        return name
    return f"{namespace.rstrip('_')}__{name}"


def _name_of(tool: _Tool, param: str) -> str:
    if tool.name is None:
        raise RequestError(f"The field {param}.name is required.", f"{param}.name")
    return tool.name


def _function(name: str, tool: _Tool, description: str | None) -> Tool:
    if tool.type == "custom":
        return custom_tool(name, description, tool.format.definition if tool.format else None)
    if built_in := CLIENT_TOOLS.get(tool.type):
        function = function_tool(name, built_in.description, built_in.parameters)
        return replace(function, wants_grammar=True, can_run=partial(is_action, built_in))
    function = function_tool(name, description, tool.parameters, bool(tool.strict))
    if tool.strict is None and _could_be_strict(tool.parameters):
        return replace(function, wants_grammar=True)
    return function


def _could_be_strict(schema: Json | None) -> bool:
    """Whether a schema is closed and requires all its keys. OpenAI then constrains calls unless it is told not to."""
    if schema is None or schema.get("additionalProperties") is not False:
        return False
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return isinstance(properties, dict) and isinstance(required, list) and len(required) >= len(properties)
