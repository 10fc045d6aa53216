"""Reading OpenAI's `tools`, `tool_choice` and `response_format`, which Chat Completions and the library both take."""

from typing import Final, Literal

from unspool.chat import shapes
from unspool.chat.fields import LONGEST_NAME, as_list, as_object, one_of, read, refuse
from unspool.chat.request import AnswerFormat, Tool, ToolChoice
from unspool.errors import RequestError
from unspool.interrupts import pause
from unspool.pacing import ITEM, advance
from unspool.signatures import Json

MODES: Final[tuple[Literal["none", "auto", "required"], ...]] = ("none", "auto", "required")
JSON_FORMATS: Final = ("json_object", "json_schema")


def read_tools(tools: object) -> list[Tool]:
    """Check a list of function tools."""
    given = as_list(tools, "tools")
    return usual_tools(given) or [read_tool(tool, f"tools[{index}]") for index, tool in enumerate(given)]


def usual_tools(definitions: object) -> list[Tool]:
    """Read a list of faultless function tools in their wrappers, as most are. Any other list gives none."""
    if not isinstance(definitions, list):
        return []
    tools = []
    for definition in definitions:
        advance(ITEM)
        if type(definition) is not dict or definition.get("type") != "function":
            return []
        function = definition.get("function")
        if type(function) is not dict:
            return []
        name, parameters, strict = function.get("name"), function.get("parameters"), function.get("strict", False)
        if type(name) is not str or not 0 < len(name) <= LONGEST_NAME or type(strict) is not bool:
            return []
        if type(function.get("description", "")) is not str or not (_is_object(function) and _is_object(parameters)):
            return []
        tools.append(Tool(name, parameters, definition, strict))
    return tools


def read_tool(value: object, param: str) -> Tool:
    """Check a function tool, which may lack its wrapper. Templates print it as JSON, so its keys keep their order."""
    pause()
    tool = as_object(value, param)
    if tool.get("type", "function") != "function":
        refuse(f"{param}.type", f"only function tools are taken, not {tool['type']!r:.80}")
    if "function" in tool:
        param += ".function"
        given = as_object(tool["function"], param)
        if "type" not in tool:
            definition: Json = {"type": "function", **tool, "function": given}
        elif given is not tool["function"]:
            definition = {**tool, "function": given}
        else:
            definition = tool
    else:
        given = {key: item for key, item in tool.items() if key != "type"}
        definition = {"type": "function", "function": given}
    function = read(given, shapes.ToolFunction, param)
    # A stream keeps the schema, so it gets the caller's own rather than msgspec's copy.
    parameters = given.get("parameters")
    if type(parameters) is not dict:
        parameters = function.parameters
    return Tool(function.name, parameters, definition, bool(function.strict))


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool = False) -> Tool:
    """A tool of another protocol or kind, as the function that the model is shown."""
    members = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    function = {key: value for key, value in members.items() if value is not None}
    return Tool(name, parameters, {"type": "function", "function": function}, strict=strict)


def read_tool_choice(choice: object, parallel: bool = True, param: str = "tool_choice") -> ToolChoice:
    """Check a `tool_choice`. One that names a tool asks for one call of it."""
    if choice is None:
        return ToolChoice(parallel=parallel)
    if isinstance(choice, str):
        return ToolChoice(one_of(choice, MODES, param), parallel=parallel)
    given = as_object(choice, param)
    if given.get("type") != "allowed_tools":
        return named_choice(_chosen_name(given, param))
    param += ".allowed_tools"
    allowed = read(given.get("allowed_tools"), shapes.AllowedTools, param)
    names = [_chosen_name(tool, f"{param}.tools[{index}]") for index, tool in enumerate(allowed.tools)]
    return ToolChoice(one_of(allowed.mode, MODES[1:], f"{param}.mode"), tuple(dict.fromkeys(names)), parallel)


def named_choice(name: str) -> ToolChoice:
    """The choice of exactly one call of this tool."""
    return ToolChoice("required", (name,), parallel=False)


def check_tool_choice(choice: ToolChoice, tools: list[Tool]) -> None:
    """Refuse a choice that the tools cannot meet."""
    offered = {tool.name for tool in tools}
    for name in choice.names or ():
        if name not in offered:
            raise RequestError(f"tool_choice names {name!r:.300}, which is not among the tools.", "tool_choice")
    if choice.mode == "required" and (not tools or choice.names == ()):
        raise RequestError("tool_choice asks for a call, but there is no tool to call.", "tool_choice")


def read_response_format(value: object, param: str = "response_format") -> AnswerFormat | None:
    """Check a `response_format`. None stands for free text."""
    if value is None:
        return None
    wanted = read(as_object(value, param), shapes.ResponseFormat, param)
    kind = one_of(wanted.type, ("text", *JSON_FORMATS), f"{param}.type")
    if kind == "text":
        return None
    if wanted.json_schema is not None:
        return wanted.json_schema.as_format(param)
    if kind == "json_schema" and wanted.schema is None:
        refuse(param, "the type json_schema needs the field json_schema")
    return AnswerFormat(wanted.schema or None, param=param)


def _is_object(value: object) -> bool:
    """Whether this is a plain dict whose keys are all text."""
    if type(value) is not dict:
        return False
    members: dict[object, object] = value
    for key in members:
        if type(key) is not str:
            return False
    return True


def _chosen_name(value: object, param: str) -> str:
    tool = as_object(value, param)
    kind = one_of(tool.get("type", "function"), ("function", "custom"), f"{param}.type")
    if kind in tool:
        return read(tool[kind], shapes.Named, f"{param}.{kind}").name
    return read(tool, shapes.Named, param).name
