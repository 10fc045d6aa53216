"""A chat template that the caller gives in place of the model's own."""

import os
import re
from pathlib import Path

from unspool.decoding.loaders.configs import named_templates, template_text
from unspool.decoding.loaders.reading import Unreadable, as_json, reading
from unspool.errors import InputError, LoadError

# Without a tag or an expression, a template could not write any message.
_JINJA = re.compile(r"\{[{%]")
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')


def given_templates(template: object) -> dict[str, str]:
    """The sources by name, from Jinja source or from the path of a Jinja or JSON file."""
    if not isinstance(template, str | os.PathLike):
        raise InputError(f"chat_template must be Jinja source or a file's path, not {type(template).__name__}")
    name = os.path.expanduser(template)
    if isinstance(template, str) and _JINJA.search(template) and not os.path.exists(name):
        return {"default": template}
    if not os.path.exists(name):
        raise LoadError(f"The chat template {name[:256]!r} is neither a file that exists nor Jinja source.")
    with reading(name):
        return _read(Path(name))


def _read(path: Path) -> dict[str, str]:
    text = template_text(path)
    is_json = path.suffix.lower() == ".json" or (path.suffix.lower() != ".jinja" and _JSON_OBJECT.match(text))
    sources = named_templates(as_json(text).get("chat_template")) if is_json else {"default": text}
    if not sources:
        raise Unreadable('it has no "chat_template"')
    if not all(map(_JINJA.search, sources.values())):
        raise Unreadable("it is no chat template, since it has no Jinja tag or expression")
    return sources
