"""A model's chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unspool.decoding.checkpoint import Checkpoint
from unspool.errors import InputError
from unspool.templates.conventions import Json, reasoning_of
from unspool.templates.limits import RenderError


@dataclass(frozen=True)
class ChatTemplate:
    """Jinja source that turns messages into a prompt. `special_tokens` are further variables, such as `pad_token`."""

    source: str = field(repr=False)
    bos_token: str = ""
    eos_token: str = ""
    special_tokens: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("source", "bos_token", "eos_token"):
            if not isinstance(value := getattr(self, name), str):
                raise InputError(f"a chat template's {name} must be text, not {type(value).__name__}")

    @staticmethod
    def of(checkpoint: Checkpoint, tools: bool = False) -> "ChatTemplate | None":
        """The checkpoint's template for a request with or without tools; None if it has none."""
        sources = checkpoint.chat_templates
        names = ("tool_use", "default") if tools else ("default", "tool_use")
        source = next((sources[name] for name in (*names, *sources) if sources.get(name)), None)
        if source is None:
            return None
        return ChatTemplate(source, checkpoint.bos_token, checkpoint.eos_token, dict(checkpoint.special_tokens))

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Render the messages just as they are given. Raises `TemplateError` if the template fails or runs away."""
        from unspool.templates import sandbox

        tokens = {"bos_token": self.bos_token, "eos_token": self.eos_token, **self.special_tokens}
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return sandbox.render(self.source, {**tokens, "documents": None, **variables, **given})

    def render_request(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Render a history in OpenAI's shape, after putting it in the shape that this template wants."""
        from unspool.templates.discovery import conventions_of

        conventions = conventions_of(self)
        try:
            return conventions.render(self, messages, tools, add_generation_prompt, variables)
        except RenderError:
            if not (conventions.reasoning and any(map(reasoning_of, messages))):
                raise
        # Some templates refuse reasoning in some places, and a history can do without it.
        return replace(conventions, reasoning="").render(self, messages, tools, add_generation_prompt, variables)
