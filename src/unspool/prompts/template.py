"""A model's chat template."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unspool.chat.fields import as_list, as_object, read, refuse
from unspool.chat.shapes import Message
from unspool.decoding.checkpoint import Checkpoint
from unspool.prompts.conventions import reasoning_of
from unspool.prompts.discovery import conventions_of
from unspool.prompts.errors import RenderError
from unspool.prompts.schemas import with_defaults
from unspool.prompts.source import Template, as_json, check_json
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
        given = read(messages, list[object], "messages")
        messages = [_message(each, f"messages[{index}]") for index, each in enumerate(given)]
        if tools is not None:
            tools = [_tool(each, f"tools[{index}]") for index, each in enumerate(as_list(tools, "tools"))]
        conventions = conventions_of(self)
        # Some templates refuse reasoning in some places, and some need more of a tool than OpenAI does.
        shapes = [conventions]
        if conventions.reasoning and any(map(reasoning_of, messages)):
            shapes.append(replace(conventions, reasoning=""))
        offers = [tools, [with_defaults(tool) for tool in tools]] if tools else [tools]
        ways = [(shape, offer) for shape in shapes for offer in offers]
        try:
            for shape, offer in ways[:-1]:
                with suppress(RenderError):
                    return shape.render(self, messages, offer, add_generation_prompt, variables)
            return shapes[-1].render(self, messages, offers[-1], add_generation_prompt, variables)
        except TypeError:
            check_json(tools or (), "tools")
            check_json(messages, "messages")
            raise


def _message(value: object, param: str) -> Json:
    """The message, if the fields that `Conventions` reads have the right types."""
    message = as_object(value, param)
    as_list(read(message, Message, param).tool_calls, f"{param}.tool_calls")
    return message


def _tool(value: object, param: str) -> Json:
    """The tool, which need not be a function: some templates know others."""
    tool = as_object(value, param)
    if "function" not in tool:
        return tool
    function = as_object(tool["function"], f"{param}.function")
    if not isinstance(function.get("parameters"), dict | None):
        refuse(f"{param}.function.parameters", "it must be an object")
    return {**tool, "function": function}
