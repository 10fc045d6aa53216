"""A model's chat template."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from unspool.decoding.checkpoint import Checkpoint
from unspool.prompts.budget import RenderError
from unspool.prompts.conventions import Conventions, reasoning_of
from unspool.prompts.discovery import conventions_of
from unspool.prompts.source import Template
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
        conventions = conventions_of(self)
        # Some templates refuse reasoning in some places, and some need more of a tool than OpenAI does.
        has_reasoning = conventions.reasoning and any(map(reasoning_of, messages))
        ways = [conventions, replace(conventions, reasoning="")] if has_reasoning else [conventions]
        *earlier, last = product(ways, (False, True) if tools else (False,))

        def render(way: Conventions, spelled_out: bool) -> str:
            offered = [_spelled_out(tool) for tool in tools or ()] if spelled_out else tools
            return way.render(self, messages, offered, add_generation_prompt, variables)

        for each in earlier:
            with suppress(RenderError):
                return render(*each)
        return render(*last)


def _spelled_out(tool: Json) -> Json:
    """The tool with the defaults of all that it leaves out."""
    if not isinstance(function := tool.get("function"), Mapping):
        return tool
    parameters = _schema({"type": "object", **(function.get("parameters") or {})})
    return {
        **tool,
        "function": {**function, "description": function.get("description") or "", "parameters": parameters},
    }


def _schema(schema: Any) -> Any:
    schema = dict(schema) if isinstance(schema, Mapping) else {}
    options = [each for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for each in schema[key]]
    kinds = [each.get("type") for each in (schema, *options) if isinstance(each, Mapping)]
    kind = next((each for each in kinds if each), "object" if {"properties", "$ref"} & schema.keys() else "string")
    schema["type"] = kind[0] if isinstance(kind, list) else kind
    if schema["type"] == "array":
        schema["items"] = _schema(schema.get("items"))
    elif schema["type"] == "object":
        members = schema.get("properties") if isinstance(schema.get("properties"), Mapping) else {}
        schema["properties"] = {key: {"description": "", **_schema(each)} for key, each in members.items()}
        schema = {"required": [], "additionalProperties": {}, **schema}
    return schema
