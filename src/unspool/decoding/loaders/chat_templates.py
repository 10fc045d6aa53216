"""Reading chat templates, from a model's files or from what the caller gives. Each reader returns sources by name."""

import os
import re
from pathlib import Path

from unspool.decoding.loaders.reading import Unreadable, as_json, as_text, expect, reading, required
from unspool.errors import InputError, LoadError

TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"

# Without a tag or an expression, a template could not write any message.
_JINJA = re.compile(r"\{[{%]")
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')


def named_templates(value: object) -> dict[str, str]:
    """Read a config's "chat_template": one source, sources by name, or a list of names and sources."""
    if isinstance(value, list):
        entries = [expect(entry, dict, "a chat template") for entry in value]
        return {required(entry, "name", str): required(entry, "template", str) for entry in entries}
    if isinstance(value, dict):
        return {name: expect(source, str, "a chat template") for name, source in value.items()}
    if not value:
        return {}
    return {"default": expect(value, str, '"chat_template"')}


def template_files(folder: Path) -> dict[str, str]:
    """Read the Jinja files that transformers saves in a model's folder."""
    paths = {"default": folder / TEMPLATE_FILE}
    paths |= {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    templates = {}
    for name, path in paths.items():
        with reading(path):
            if path.is_file():
                templates[name] = _read_text(path)
    return templates


def given_templates(template: object) -> dict[str, str]:
    """Read what a caller gives in place of the model's own templates: Jinja source, or a Jinja or JSON file."""
    if not isinstance(template, str | os.PathLike):
        raise InputError(f"chat_template must be Jinja source or a file's path, not {type(template).__name__}")
    name = os.path.expanduser(template)
    if isinstance(template, str) and _JINJA.search(template) and not os.path.exists(name):
        return {"default": template}
    if not os.path.exists(name):
        raise LoadError(f"The chat template {name[:256]!r} is neither a file that exists nor Jinja source.")
    with reading(name):
        return _read_given_file(Path(name))


def _read_text(path: Path) -> str:
    return as_text(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")


def _read_given_file(path: Path) -> dict[str, str]:
    text = _read_text(path)
    suffix = path.suffix.lower()
    if suffix == ".json" or (suffix != ".jinja" and _JSON_OBJECT.match(text)):
        sources = named_templates(as_json(text).get("chat_template"))
    else:
        sources = {"default": text}
    if not sources:
        raise Unreadable('it has no "chat_template"')
    if not all(map(_JINJA.search, sources.values())):
        raise Unreadable("it is no chat template, since it has no Jinja tag or expression")
    return sources
