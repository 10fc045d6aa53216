"""A model's chat template."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unspool.decoding.checkpoint import Checkpoint
from unspool.prompts.conventions import reasoning_of
from unspool.prompts.discovery import conventions_of
from unspool.prompts.errors import RenderError
from unspool.prompts.schemas import with_defaults
from unspool.prompts.source import Template, as_json
from unspool.signatures import Json


class ChatTemplate(Template):
    """A template that also takes an OpenAI history. `special_tokens` are further variables, such as `pad_token`."""

    @staticmethod
    def of(checkpoint: Checkpoint, tools: bool = False) -> "ChatTemplate | None":
        """The checkpoint's template for a request with or without tools; None if it has none."""
        sources = checkpoint.chat_templates
        names = ("tool_use", "default") if tools else ("default", "tool_use")
        source = next((sources[name] for name in (*names, *sources) if sources.get(name)), None)
        if source is None:
            return None
        return ChatTemplate(source, checkpoint.bos_token, checkpoint.eos_token, dict(checkpoint.special_tokens))

    def render_request(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Render a history in OpenAI's shape, after putting it in the shape that this template wants."""
        messages, tools, variables = as_json(messages, tools, variables)
        conventions = conventions_of(self)
        # Some templates refuse reasoning in some places, and some need more of a tool than OpenAI does.
        shapes = [conventions]
        if conventions.reasoning and any(map(reasoning_of, messages)):
            shapes.append(replace(conventions, reasoning=""))
        offers = [tools, [with_defaults(tool) for tool in tools]] if tools else [tools]
        ways = [(shape, offer) for shape in shapes for offer in offers]
        for shape, offer in ways[:-1]:
            with suppress(RenderError):
                return shape.render(self, messages, offer, add_generation_prompt, variables)
        return shapes[-1].render(self, messages, offers[-1], add_generation_prompt, variables)
