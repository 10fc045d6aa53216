"""OpenAI's built-in tools that the client runs. To the model each is a function, whose arguments are the action."""

from typing import Any, Final, NamedTuple

import msgspec
from msgspec import Struct

from unspool.signatures import Json


class ClientTool(NamedTuple):
    """A call is an item of the type `call_type`, with the function's arguments under `key`.

    `action` is the type of those, as the client's SDK will insist on it.
    """

    call_type: str
    id_prefix: str
    key: str
    action: Any
    description: str
    parameters: Json


class _Shell(Struct):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _Exec(Struct, tag="exec"):
    command: list[str]
    env: dict[str, str] = {}
    working_directory: str | None = None
    timeout_ms: int | None = None


class _CreateFile(Struct, tag="create_file"):
    path: str
    diff: str


class _UpdateFile(Struct, tag="update_file"):
    path: str
    diff: str


class _DeleteFile(Struct, tag="delete_file"):
    path: str


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def _strings(description: str) -> Json:
    return {"type": "array", "items": {"type": "string"}, "description": description}


_TIMEOUT: Final = {"type": "integer", "description": "The longest that it may run, in milliseconds."}
_DIFF: Final = (
    "To create a file: its lines, each after a '+'. To update one: hunks without line numbers, each a line '@@' and "
    "then the file's lines after ' ' if kept, '-' if removed or '+' if added. Give a few kept lines around each change."
)

CLIENT_TOOLS: Final = {
    "shell": ClientTool(
        call_type="shell_call",
        id_prefix="sh",
        key="action",
        action=_Shell,
        description="Run shell commands on the user's computer, and get the output and exit code of each.",
        parameters=_object(
            ["commands"],
            commands=_strings("Whole command lines, run in order."),
            timeout_ms=_TIMEOUT,
            max_output_length={"type": "integer", "description": "The most characters of output to return."},
        ),
    ),
    "local_shell": ClientTool(
        call_type="local_shell_call",
        id_prefix="lsh",
        key="action",
        action=_Exec,
        description="Run a program on the user's computer, and get its output.",
        parameters=_object(
            ["command"],
            command=_strings('The program and its arguments, such as ["bash", "-lc", "ls -l"].'),
            working_directory={"type": "string", "description": "Where to run it."},
            env={"type": "object", "additionalProperties": {"type": "string"}, "description": "Variables to set."},
            timeout_ms=_TIMEOUT,
        ),
    ),
    "apply_patch": ClientTool(
        call_type="apply_patch_call",
        id_prefix="apc",
        key="operation",
        action=_CreateFile | _UpdateFile | _DeleteFile,
        description="Create, update or delete one file.",
        parameters=_object(
            ["type", "path"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path={"type": "string", "description": "The file, relative to the workspace."},
            diff={"type": "string", "description": _DIFF},
        ),
    ),
}
# Each tool's name, by the type of its calls.
CLIENT_CALLS: Final = {tool.call_type: name for name, tool in CLIENT_TOOLS.items()}


def action_of(tool: ClientTool, arguments: str) -> dict[str, Any] | None:
    """The action that a call's arguments stand for, or None if the client could not take them for one."""
    try:
        # Not strict, since to a JSON schema 1000.0 is an integer too.
        action: dict[str, Any] = msgspec.to_builtins(msgspec.json.decode(arguments, type=tool.action, strict=False))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return action


def is_action(tool: ClientTool, arguments: str) -> bool:
    return action_of(tool, arguments) is not None


def arguments_of(action: Json) -> dict[str, Any]:
    """The arguments that an action was made of: what `action_of` filled in is taken out again."""
    arguments = {key: value for key, value in action.items() if value is not None and value != {}}
    if arguments.get("type") == "exec":
        del arguments["type"]
    return arguments
