"""Anthropic's built-in tools that the client runs. They come with no schema, since Claude was trained on them."""

from typing import Final, NamedTuple

from unspool.signatures import Json


class ClientTool(NamedTuple):
    description: str
    parameters: Json


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _file_tool(description: str, commands: list[str], required: list[str], **own: Json) -> ClientTool:
    """A tool that views and edits files. `own` are the arguments that the others of its kind lack."""
    properties = {
        "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *commands]},
        "path": _text("The file or directory."),
        "view_range": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "For view: the first and last line to show, counted from 1. -1 stands for the end.",
        },
        "file_text": _text("For create: the whole content of the file."),
        "old_str": _text("For str_replace: the exact text to replace. It must be in the file just once."),
        "new_str": _text("For str_replace: the text to put in its place."),
        "insert_line": {"type": "integer", "description": "For insert: the line after which to insert, or 0."},
        "insert_text": _text("For insert: the text to insert."),
    }
    return ClientTool(description, {"type": "object", "properties": properties | own, "required": required})


_BASH: Final = ClientTool(
    "Run a command in a bash shell, which keeps its directory and variables between calls.",
    {
        "type": "object",
        "properties": {
            "command": _text("The command line. It is required unless restart is true."),
            "restart": {"type": "boolean", "description": "Start the shell afresh."},
        },
    },
)
_EDITOR_DESCRIPTION: Final = "View a file or a directory, create a file, or edit one."
_TEXT_EDITOR: Final = _file_tool(_EDITOR_DESCRIPTION, [], ["command", "path"])
# Clients of the first versions can undo, and read the text to insert from `new_str`.
_FIRST_TEXT_EDITOR: Final = _file_tool(
    _EDITOR_DESCRIPTION,
    ["undo_edit"],
    ["command", "path"],
    new_str=_text("For str_replace: the text to put in its place. For insert: the text to insert."),
)
_MEMORY: Final = _file_tool(
    "Keep notes that outlast this conversation, as files under /memories. View that directory before you start a task.",
    ["delete", "rename"],
    ["command"],
    old_path=_text("For rename: what to rename."),
    new_path=_text("For rename: its new path."),
)
_WAIT: Final = ClientTool(
    "Wait until a tool call that is still running has a result.",
    {"type": "object", "properties": {"timeout_seconds": {"type": "integer", "description": "The longest to wait."}}},
)

_BY_FAMILY: Final = {"bash": _BASH, "text_editor": _TEXT_EDITOR, "memory": _MEMORY, "wait": _WAIT}
_LAST_WITH_UNDO: Final = "20250124"

FAMILIES: Final = tuple(_BY_FAMILY)


def client_tool(kind: str) -> ClientTool | None:
    """The tool of a type such as `bash_20250124`, which is its family and the date of its version."""
    family, _, version = kind.rpartition("_")
    if not version.isdecimal():
        return None
    if family == "text_editor" and version <= _LAST_WITH_UNDO:
        return _FIRST_TEXT_EDITOR
    return _BY_FAMILY.get(family)
