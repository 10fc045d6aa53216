"""The public surface of whichever unspool is installed, as JSON.

    python -m tests.released.surface > tests/released/VERSION.json

Run that on a release, as plain Python. `test_surface.py` holds every later version to the files that it has made.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re

import typer.main

import unspool
from tests.support.vocabularies import GRANITE, SMOLLM, vocabulary_of
from unspool.formats import catalog
from unspool.formats.writing import write_turn

PACKAGES = ["", ".cli", ".decoding", ".formats", ".openai", ".parsing", ".server", ".server.engines", ".stream"]
PACKAGES += [".streamers", ".templates"]
# Their docstrings say where to get one, and their arguments are private types.
NOT_BUILT_BY_USERS = ("Decoder", "Stream", "Vocabulary")
TOKENIZERS = [GRANITE, SMOLLM, "google-t5/t5-small", "google-bert/bert-base-uncased"]
CALL = ("tide", {"port": "Oban", "days": 3})


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def names():
    """Each exported name and each public member of one, with its parameters if it can be called."""
    found = {}
    for package in (importlib.import_module("unspool" + name) for name in PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}:{name}"
            own_init = not inspect.isclass(value) or inspect.isfunction(value.__init__)
            own_init &= not isinstance(value, enum.EnumType)  # its signature is Python's, and changes with it
            is_built = callable(value) and own_init and name not in (*NOT_BUILT_BY_USERS, "Engine")
            found[path] = parameters(value) if is_built else None
            if not inspect.isclass(value):
                continue
            owners = [owner for owner in value.__mro__ if owner.__module__.startswith("unspool")]
            for member in sorted({key for owner in owners for key in vars(owner) if key[0] != "_"}):
                attribute = getattr(value, member)
                found[f"{path}.{member}"] = parameters(attribute) if inspect.isfunction(attribute) else None
    return found


def flags():
    from unspool.cli.app import app

    commands = typer.main.get_command(app).commands
    return {
        f"{name} {spelling}": str(each.default)
        for name, command in commands.items()
        for each in command.params
        for spelling in each.opts
    }


def server():
    """The routes, and the metrics' names and labels after a request to each endpoint."""
    from tests.support.serving import fetch, serving
    from unspool.server import create_app

    class Idle:
        async def aclose(self):
            pass

    app = create_app(unspool.load(vocabulary_of(GRANITE)), Idle(), name="m")
    routes = [
        f"{method} {outer.path}{'' if route is outer else route.path}"
        for outer in app.routes
        for route in getattr(outer, "routes", [outer])
        for method in sorted(route.methods)
    ]
    with serving(app) as url:
        for route in (route[5:] for route in routes if route.startswith("POST")):
            fetch(url + route, b"")
        return [*routes, *re.findall(r"^unspool_\S+", fetch(f"{url}/metrics")[1], re.MULTILINE)]


def checksums():
    plain = unspool.Model(vocabulary_of(GRANITE), unspool.Format())
    return {name: vocabulary_of(name).checksum for name in TOKENIZERS} | {
        "Postprocessor": unspool.openai.Postprocessor(plain).checksum
    }


def saved_formats():
    """Each built-in format's file, its names, and a turn in it with what that stands for."""
    saved = []
    for kind, entries in (("calls", catalog.CALLS), ("reasoning", catalog.REASONING)):
        for name, entry in entries.items():
            turn = write_turn(entry.format, "Hm.", "So.", [CALL] if kind == "calls" else [])
            message = unspool.parse(turn, entry.format)
            read = [message.reasoning, message.content, [dataclasses.astuple(each)[1:] for each in message.tool_calls]]
            file = entry.format.to_json()
            saved.append({"kind": kind, "names": [name, *entry.aliases], "file": file, "turn": turn, "read": read})
    return saved


if __name__ == "__main__":
    parts = {each.__name__: each() for each in (names, flags, server, checksums, saved_formats)}
    rows = {
        name: [json.dumps(each, ensure_ascii=False) for each in (part.items() if isinstance(part, dict) else part)]
        for name, part in parts.items()
    }
    print("{\n" + ",\n".join(f'"{name}": [\n' + ",\n".join(lines) + "\n]" for name, lines in rows.items()) + "\n}")
