"""Requests, and the replies that the engines play for them. English and code come from Python's manual and library."""

import argparse
import inspect
import json
import random
import typing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jinja2
import msgspec
from tokenizers import Tokenizer

from frontends.engines.batch import NAME, Script

END = "<|end_of_text|>"
# The turns that make an agent's prompt about 21,000 tokens long.
TURNS = 29

_WORDS = [
    word
    for _, topic in sorted(topics.items())
    for paragraph in topic.split("\n\n")
    if paragraph[:1].isalpha()
    for word in paragraph.split()
]
_CODE = inspect.getsource(argparse) + inspect.getsource(typing)


@dataclass(frozen=True)
class Reply:
    """What a client should put together for a request with this seed."""

    seed: int
    content: str
    calls: list[tuple[str, Any]]
    tokens: int


@dataclass(frozen=True)
class Request:
    body: bytes
    prompt_tokens: int
    reply: Reply


def prose(dice: random.Random, words: int) -> str:
    """Runs of the manual, shuffled so that no two texts are the same and no cache of whole texts gets a false hit."""
    starts = [dice.randrange(len(_WORDS) - 10) for _ in range(0, words, 10)]
    return " ".join([word for start in starts for word in _WORDS[start : start + 10]][:words])


def code(dice: random.Random, size: int) -> str:
    starts = [dice.randrange(len(_CODE) - size) for _ in range(2)]
    return "\n".join(_CODE[start : start + size // 2] for start in starts)


class Workloads:
    """Prompts are counted apart from every contender, with Jinja and tokenizers alone."""

    def __init__(self, model: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._count = lru_cache(4096)(lambda text: len(self._tokenizer.encode_batch_fast([text])[0]))
        jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
        jinja.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        self.template = (model / "chat_template.jinja").read_text(encoding="utf-8")
        self._render = jinja.from_string(self.template).render
        self._dice = dice = random.Random(0)
        self._tools = [self._tool(number) for number in range(30)]
        self._system = {"role": "system", "content": prose(dice, 1000)}

        self.scripts: list[Script] = []
        self.answers = [self._reply(f"Well, {prose(dice, 215)} Café 東京 🦩.") for _ in range(64)]
        self.words = [self._reply(word) for word in ("Yes", "No", "Done", "Maybe", "Right", "Sure", "Good")]
        self.calls = [self._reply(f"Next, {prose(dice, 45)}.", self._call(560)) for _ in range(24)]
        self.held = [self._reply(f"Well, {prose(dice, 10)} 🦩.", held=True) for _ in range(101)]
        words = ["the", "river", "turned", "north", "past", "a", "mill", "and", "nobody", "counted"]  # a token each
        self.watched = self._reply(" ".join(dice.choices(words, k=10_000)), timed=True)
        self.flood = self._reply(prose(dice, 6_200), tokens_a_step=64)

    def chat(self, replies: list[Reply]) -> Request:
        return self._request([{"role": "user", "content": prose(self._dice, 95)}], None, replies)

    def agent(self, requests: int, replies: list[Reply]) -> list[Request]:
        """A new conversation's requests, each with one more turn. Only the system prompt and the tools are shared.

        The first has a reply of one word.
        """
        messages = [self._system, {"role": "user", "content": prose(self._dice, 60)}]
        first = TURNS - requests // 2
        for turn in range(first + requests):
            (name, arguments), id = self._call(200), f"call_{turn}"
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            messages.append({"role": "assistant", "content": prose(self._dice, 45), "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": id, "content": code(self._dice, 1450)})
        prompts = [messages[: 2 + 2 * (first + more)] for more in range(requests)]
        return [self._request(each, self._tools, self.words if each is prompts[0] else replies) for each in prompts]

    def holding(self, request: Request) -> Request:
        """The same prompt, with a reply that waits."""
        reply = self._dice.choice(self.held)
        body = msgspec.json.decode(request.body, type=dict[str, msgspec.Raw]) | {"seed": reply.seed}
        return replace(request, body=msgspec.json.encode(body), reply=reply)

    def _request(self, messages: list[Any], tools: list[Any] | None, replies: list[Reply]) -> Request:
        reply = self._dice.choice(replies)
        body = {"model": NAME, "messages": messages, "seed": reply.seed, "max_tokens": reply.tokens + 100}
        body |= {"stream": True, "stream_options": {"include_usage": True}} | ({"tools": tools} if tools else {})
        turns = self._render(messages=messages, tools=tools, add_generation_prompt=True).split(END)
        return Request(msgspec.json.encode(body), sum(map(self._count, turns)) + len(turns) - 1, reply)

    def _reply(self, content: str, *calls: tuple[str, Any], **pace: Any) -> Reply:
        written = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
        ids = self._tokenizer.encode(content + "".join(f"\n<tool_call>\n{c}\n</tool_call>" for c in written) + END).ids
        self.scripts.append(Script(ids, **pace))
        return Reply(len(self.scripts) - 1, content, list(calls), len(ids))

    def _call(self, size: int) -> tuple[str, Any]:
        name = self._dice.choice(self._tools)["function"]["name"]
        return name, {"path": f"src/part_{self._dice.randrange(1000)}.py", "text": code(self._dice, size)}

    def _tool(self, number: int) -> dict[str, Any]:
        kinds = {"path": "string", "text": "string", "line": "integer"}
        properties = {key: {"type": kind, "description": prose(self._dice, 10)} for key, kind in kinds.items()}
        parameters = {"type": "object", "properties": properties, "required": ["path"]}
        function = {"name": f"tool_{number}", "description": prose(self._dice, 40), "parameters": parameters}
        return {"type": "function", "function": function}
