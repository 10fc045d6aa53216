"""The tools of a Responses request, each as a function with one flat name, which is all that a model knows."""

from typing import Any, NamedTuple

from unspool.errors import RequestError
from unspool.protocols.custom_tools import custom_function
from unspool.protocols.fields import function_tool, named, objects, schema, text
from unspool.signatures import Json

SEARCH = "tool_search"


class Tool(NamedTuple):
    """`kind` is "function", "custom" or `SEARCH`."""

    kind: str
    name: str
    namespace: str = ""


class Toolbox:
    """Tools that only OpenAI's own servers run, such as `web_search`, are not shown to the model."""

    def __init__(self, request: Json) -> None:
        self.by_name: dict[str, Tool] = {}
        self._functions: dict[str, dict[str, Any]] = {}
        self._deferred: set[str] = set()
        for tool, param in objects(request.get("tools"), "tools"):
            self._add(tool, param)
        items = request.get("input")
        for index, item in enumerate(items if isinstance(items, list | tuple) else ()):
            if isinstance(item, dict) and item.get("type") in ("additional_tools", "tool_search_output"):
                for tool, param in objects(item.get("tools"), f"input[{index}].tools"):
                    self._add(tool, param, is_found=item["type"] == "tool_search_output")
        self._choice = self._read_choice(request.get("tool_choice"))

    def fields(self) -> dict[str, Any]:
        """A deferred tool waits until a search finds it, if the client can search."""
        hidden = self._deferred if self.by_name.get(SEARCH) == Tool(SEARCH, SEARCH) else ()
        return {"tools": [each for name, each in self._functions.items() if name not in hidden], **self._choice}

    def _add(self, tool: Json, param: str, namespace: str = "", about: str = "", is_found: bool = False) -> None:
        kind = text(tool, "type", param, "function")
        if kind == "namespace" and not namespace:
            about = text(tool, "description", param, "")
            for member, path in objects(tool.get("tools"), f"{param}.tools"):
                self._add(member, path, text(tool, "name", param), about, is_found)
                about = ""  # once is enough
        if kind not in ("function", "custom") and (kind, tool.get("execution")) != (SEARCH, "client"):
            return
        own = Tool(kind, SEARCH if kind == SEARCH else text(tool, "name", param), namespace)
        if self.by_name.setdefault(name := flat_name(own.name, namespace), own) != own:
            raise RequestError(f"Two tools would both be called {name!r:.200}. Rename one.", param)
        description = "\n\n".join(filter(None, (about, text(tool, "description", param, ""))))
        if kind == "custom":
            self._functions[name] = custom_function(name, description, tool.get("format"))
        else:
            parameters = schema(tool, "parameters", param)
            self._functions[name] = function_tool(name, description or None, parameters, tool.get("strict"))
        (self._deferred.add if tool.get("defer_loading") and not is_found else self._deferred.discard)(name)

    def _read_choice(self, choice: Any) -> dict[str, Any]:
        if not isinstance(choice, dict):
            return {"tool_choice": choice}
        if choice.get("type") != "allowed_tools":
            return {"tool_choice": named(self._chosen(choice, "tool_choice")[0])}
        names = [name for each in objects(choice.get("tools"), "tool_choice.tools") for name in self._chosen(*each)]
        allowed = {"mode": choice.get("mode", "auto"), "tools": list(map(named, names))}
        return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    def _chosen(self, choice: Json, param: str) -> list[str]:
        """The flat names of the tools that this refers to."""
        kind, name, namespace = choice.get("type"), choice.get("name", SEARCH), choice.get("namespace")
        if kind == "namespace":
            names = [flat for flat, tool in self.by_name.items() if tool.namespace == name]
        else:
            same = [(flat, tool) for flat, tool in self.by_name.items() if (tool.kind, tool.name) == (kind, name)]
            names = [flat for flat, tool in same if tool.namespace == (namespace or "")] or [flat for flat, _ in same]
        if not names and param == "tool_choice":
            raise RequestError("tool_choice must name a function or a custom tool of the request.", param)
        self._deferred.difference_update(names)
        return names


def flat_name(name: str, namespace: str) -> str:
    """`functions` is the default namespace, and prompts call those by their bare names."""
    return name if namespace in ("", "functions") else f"{namespace.rstrip('_')}__{name}"
