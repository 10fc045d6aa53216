"""What the tests of both plug-ins share: unspool installed beside a host, a model's turns, and real clients."""

import json
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import anthropic
import mypy_extensions
import openai

from tests.engines.harness.servers import CHAT_MODEL, ROOT
from tests.support.vocabularies import hub_tokenizer

# Calls in XML, unlike those of the model's own template. So a format is right only if it was read off this one.
TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
{%- for message in messages %}
{{- '<|start_of_role|>' + message.role + '<|end_of_role|>' }}
{%- if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '\\n' if message.content or not loop.first }}
{{- '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
{%- for key, value in call.function.arguments.items() %}
{{- '<parameter=' + key + '>\\n' + (value if value is string else value | tojson) + '\\n</parameter>\\n' }}
{%- endfor %}
{{- '</function>\\n</tool_call>' }}
{%- endfor %}
{{- '<|end_of_text|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|start_of_role|>assistant<|end_of_role|>' }}
{%- if opens_reasoning %}{{ '<think>\\n' }}{% endif %}
{%- endif %}
"""

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
HI = [{"role": "user", "content": "Hi"}]


def install(folder, change=""):
    """Fill a folder as pip would, with the source, the entry points and the one dependency that the hosts lack.

    `change` is code that runs in the host just before our plug-in, to stand for another release.
    """
    (folder / "unspool").symlink_to(ROOT / "src/unspool")
    (folder / "mypy_extensions.py").symlink_to(mypy_extensions.__file__)
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
    about = folder / "unspool-0.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: unspool\nVersion: 0\n")
    sections = [f"[{group}]\nchange = change:run\nunspool = {points['unspool']}\n" for group, points in groups.items()]
    (about / "entry_points.txt").write_text("\n".join(sections))
    (folder / "change.py").write_text(f"def run():\n    exec({change!r}, {{}})\n")
    (folder / "template.jinja").write_text(TEMPLATE)
    return Path(folder)


def ids(text):
    return hub_tokenizer(CHAT_MODEL).encode(text).ids


def ordinary_ids(text):
    """The text, with any marker in it spelled in ordinary tokens."""
    return [token for character in text for token in ids(character)]


def call(city="Oslo", days=3, name="weather"):
    arguments = f"<parameter=city>\n{city}\n</parameter>\n<parameter=days>\n{days}\n</parameter>\n"
    return f"<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>"


@dataclass
class Reply:
    """A reply in any protocol. `end` is "calls" if the client is told to run them, and else "cut" or "stop"."""

    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    end: str = "stop"


class Client:
    """Asks a server through the SDKs. `force` is "any", or a tool's name."""

    def __init__(self, engine):
        self.engine = engine
        self.openai = openai.OpenAI(base_url=f"{engine.url}/v1", api_key="-", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=engine.url, api_key="-", max_retries=0)

    def ask(self, route, script, *, tools=("weather",), strict=False, force=None, limit=2000, **extra):
        """`route` is a protocol, with "-stream" or without. `script` is what the model tries to write."""
        self.engine.stage.set(ids(script) if isinstance(script, str) else script)
        protocol, _, stream = route.partition("-")
        return getattr(self, f"_{protocol}")(bool(stream), tools, strict, force, limit, extra)

    def _chat(self, stream, tools, strict, force, limit, extra):
        request = {"model": "base", "messages": HI, "max_tokens": limit, "extra_body": extra}
        if tools:
            functions = [{"name": name, "parameters": SCHEMA, "strict": strict} for name in tools]
            request["tools"] = [{"type": "function", "function": function} for function in functions]
        if force:
            request["tool_choice"] = "required" if force == "any" else {"type": "function", "function": {"name": force}}
        if stream:
            choices = [
                each for chunk in self.openai.chat.completions.create(**request, stream=True) for each in chunk.choices
            ]
            parts = [choice.delta for choice in choices]
        else:
            choices = self.openai.chat.completions.create(**request).choices
            parts = [choices[0].message]
        calls = {}
        for part in parts:
            for position, each in enumerate(part.tool_calls or []):
                known = calls.setdefault(each.index if stream else position, [each.function.name, ""])
                known[1] += each.function.arguments or ""
        reasoning = [part.model_extra.get("reasoning") or part.model_extra.get("reasoning_content") for part in parts]
        reason = choices[-1].finish_reason
        # vLLM ends a call that was forced by name with "stop".
        end = "cut" if reason == "length" else "calls" if calls else reason
        content = "".join(part.content or "" for part in parts)
        return Reply("".join(filter(None, reasoning)), content, [_call(*each) for each in calls.values()], end)

    def _responses(self, stream, tools, strict, force, limit, extra):
        request = {"model": "base", "input": "Hi", "max_output_tokens": limit, "extra_body": extra}
        request["tools"] = [
            {"type": "function", "name": name, "parameters": SCHEMA, "strict": strict} for name in tools
        ]
        if force:
            request["tool_choice"] = "required" if force == "any" else {"type": "function", "name": force}
        if stream:
            events = list(self.openai.responses.create(**request, stream=True))
            response = events[-1].response
            if response.status == "failed":
                raise openai.APIError(response.error.message, None, body=None)
            items = [event.item for event in events if event.type == "response.output_item.done"]
        else:
            response = self.openai.responses.create(**request)
            items = response.output
        calls = [_call(item.name, item.arguments) for item in items if item.type == "function_call"]
        reasoning, content = (
            "".join(part.text for item in items if item.type == kind for part in item.content)
            for kind in ("reasoning", "message")
        )
        return Reply(
            reasoning, content, calls, "cut" if response.status == "incomplete" else "calls" if calls else "stop"
        )

    def _messages(self, stream, tools, strict, force, limit, extra):
        request = {"model": "base", "messages": HI, "max_tokens": limit, "extra_body": extra}
        if tools:
            request["tools"] = [{"name": name, "input_schema": SCHEMA, "strict": strict} for name in tools]
        if force:
            request["tool_choice"] = {"type": "any"} if force == "any" else {"type": "tool", "name": force}
        if stream:
            with self.anthropic.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = self.anthropic.messages.create(**request)
        return Reply(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(block.name, block.input) for block in message.content if block.type == "tool_use"],
            {"tool_use": "calls", "max_tokens": "cut"}.get(message.stop_reason, "stop"),
        )


def _call(name, arguments):
    try:
        return name, json.loads(arguments)
    except ValueError:
        return name, arguments
