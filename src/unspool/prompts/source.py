"""A template's Jinja source, rendered with the messages just as they are given."""

import json
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from unspool.errors import InputError, RequestError
from unspool.prompts.errors import RenderError
from unspool.prompts.values import copied
from unspool.signatures import Json


@dataclass(frozen=True)
class Template:
    """Jinja source that turns messages into a prompt. `special_tokens` are further variables, such as `pad_token`."""

    source: str = field(repr=False)
    bos_token: str = ""
    eos_token: str = ""
    special_tokens: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("source", "bos_token", "eos_token"):
            if not isinstance(value := getattr(self, name), str):
                raise InputError(f"a chat template's {name} must be text, not {type(value).__name__}")

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Render the messages just as they are given. Raises `TemplateError` if the template fails or runs away."""
        messages, tools, variables = as_json(messages, tools, variables)
        if not isinstance(messages, Sized):
            raise RequestError("Invalid messages: it must be a list.", "messages")
        return self.render_json(messages, tools, add_generation_prompt, variables)

    def render_json(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, add_generation_prompt: bool, variables: Json
    ) -> str:
        """The same, for values in which every mapping is a plain dict."""
        tokens = {"bos_token": self.bos_token, "eos_token": self.eos_token, **self.special_tokens}
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return _sandbox()(self.source, {**tokens, "documents": None, **variables, **given})


@cache
def _sandbox() -> Callable[[str, Json], str]:
    from unspool.prompts.sandbox import render  # Jinja is slow to import

    return render


def check_json(values: Sequence[object], param: str) -> None:
    """Refuse the first value that JSON cannot hold. Only a library's caller can give one, so look after a failure."""
    for index, value in enumerate(values):
        try:
            json.dumps(copied(value))
        except TypeError as error:
            raise RequestError(f"Invalid {param}[{index}]: {error}.", f"{param}[{index}]") from None


def as_json(*values: Any) -> Any:
    """A caller's values, with a dict in place of any other mapping, and a list in place of an iterator."""
    try:
        return copied(values)
    except RecursionError:
        raise RenderError("the chat template was stopped because it recurses too deeply") from None
