"""Parsers for finished texts. Each reads the "content" of a message, which is a dict, and changes it in place."""

from collections.abc import Iterable
from itertools import groupby, product
from typing import Any

from unspool.errors import InputError
from unspool.formats.lookup import get_format
from unspool.parsing.parser import parse
from unspool.streamers.incremental import IncrementalParser, load_arguments, reasoning_format, resolve_parsers


class Parser:
    """The base of all parsers for finished texts."""

    def parse(self, message: dict[str, Any]) -> None:
        """Read `message["content"]`, and put the results into `message`."""
        raise NotImplementedError


class ReasoningParser(Parser):
    """Sets "reasoning_content". Without `expect_open_tag`, a text starts in reasoning."""

    def __init__(
        self,
        expect_open_tag: bool = True,
        keep_original_content: bool = True,
        open_tag: str = "<think>",
        close_tag: str = "</think>",
    ) -> None:
        self._format = reasoning_format(expect_open_tag, open_tag, close_tag)
        self._keep_original_content = keep_original_content

    def parse(self, message: dict[str, Any]) -> None:
        parsed = parse(_content(message), self._format)
        message["reasoning_content"] = parsed.reasoning
        if not self._keep_original_content:
            message["content"] = parsed.content


class DeepSeekR1ReasoningParser(ReasoningParser):
    """A `ReasoningParser` for texts that start in reasoning."""

    def __init__(self) -> None:
        super().__init__(expect_open_tag=False)


class Phi4ReasoningParser(ReasoningParser):
    """A `ReasoningParser` for texts that open their reasoning with `<think>`."""

    def __init__(self) -> None:
        super().__init__(expect_open_tag=True)


class Llama3JsonToolParser(Parser):
    """Sets "tool_calls", if there are any, each with a "name" and its "parameters". The content stays."""

    def parse(self, message: dict[str, Any]) -> None:
        _set_calls(message, "llama3_json", "parameters")


class Llama3PythonicToolParser(Parser):
    """Sets "tool_calls", if there are any, each with a "name" and its "arguments". The content stays."""

    def parse(self, message: dict[str, Any]) -> None:
        _set_calls(message, "pythonic", "arguments")


def parse_texts(
    texts: str | Iterable[str], parsers: Iterable[Parser | IncrementalParser | str]
) -> list[dict[str, Any]]:
    """Make a message of each text: {"content": text}, after each parser in turn has seen it.

    Names and incremental parsers work as in a `TextParserStreamer`.
    """
    if isinstance(texts, str):
        texts = [texts]
    chain = _resolve_chain(parsers)
    messages = [{"content": text} for text in texts]
    for message, parser in product(messages, chain):
        if isinstance(parser, Parser):
            parser.parse(message)
        else:
            parser.reset()
            message["content"] = parser.parse(message, _content(message)) + parser.flush(message)
    return messages


def _resolve_chain(parsers: Iterable[Any]) -> list[Parser | IncrementalParser]:
    """Resolve the names among the parsers. Neighbours are resolved together, since two names may make one parser."""
    if isinstance(parsers, str):
        parsers = [parsers]
    chain: list[Parser | IncrementalParser] = []
    for needs_resolving, neighbours in groupby(parsers, lambda parser: not isinstance(parser, Parser)):
        if needs_resolving:
            chain += resolve_parsers(neighbours)
        else:
            chain += neighbours
    return chain


def _set_calls(message: dict[str, Any], format_name: str, key: str) -> None:
    if calls := parse(_content(message), get_format(format_name)).tool_calls:
        message["tool_calls"] = [{"name": call.name, key: load_arguments(call.arguments)} for call in calls]


def _content(message: object) -> str:
    if not (isinstance(message, dict) and isinstance(content := message.get("content"), str)):
        raise InputError('A parser takes a dict with the text as its "content", such as {"content": "Hi"}.')
    return content
