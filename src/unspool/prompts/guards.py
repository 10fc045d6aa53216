"""Text stays text: which spellings are hidden in which part of a request. `encoder` says how the guard works."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Final, final

from unspool.chat.request import Call, ChatMessage, Text
from unspool.formats import Format
from unspool.formats.patterns import fill
from unspool.pacing import ITEM, advance
from unspool.prompts.conventions import Decoded, decoded
from unspool.prompts.encoders.spellings import GUARD
from unspool.prompts.notations import to_json
from unspool.prompts.recasts import count_instructions
from unspool.prompts.values import Guard
from unspool.signatures import Json

# What a template makes of the guard by writing a value as ASCII JSON or in Python's notation.
ESCAPED_GUARD = ascii(GUARD)[1:-1]
# The guard's own spellings are hidden like any other, so that those in a user's text are not taken out.
OWN_SPELLINGS = (GUARD, ESCAPED_GUARD)

# Keys of a client's JSON whose values the typed message holds, so that no template sees them from there.
_MESSAGE_KEYS: Final = frozenset(
    {"role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls", "function_call", "tool_call_id"}
)
_CALL_KEYS: Final = frozenset({"id", "type", "function"})
_FUNCTION_KEYS: Final = frozenset({"name", "arguments"})
# A template looks these up, and would not find one that is guarded.
_KEYWORDS = frozenset(
    {"type", "function", "name", "description", "parameters", "properties", "required", "items", "enum", "default"}
    | {"string", "number", "integer", "boolean", "array", "object", "null", "id", "arguments", "title", "text"}
)
_HOLE = re.compile(r"%s|\{\w*\}")
_CLOSING_SIGNS = re.compile(r"\W*\Z")


@final
class RequestGuard:
    """Guards the parts of a request for one template.

    `special` tokens are hidden everywhere. `markers`, the other tokens of the template and the format, are hidden but
    for two places: the system prompt may explain them, and templates look for them in an assistant's text. There
    `cutting_markers` are hidden all the same. `literals` are the pieces of text that the template is made of.
    """

    def __init__(
        self,
        special: Collection[str],
        markers: Collection[str],
        cutting_markers: Collection[str],
        literals: Collection[str],
        format: Format,
    ) -> None:
        tokens = {*special, *markers}
        stems, tails = _stems(tokens, [*literals, *format.markers])
        self.outside = Guard({*tokens, *OWN_SPELLINGS}, stems, tails)
        # For what a template decodes from text that has been guarded.
        self.again = Guard({*tokens, ESCAPED_GUARD}, stems, tails)
        self._system = Guard({*special, *OWN_SPELLINGS})
        self._assistant = Guard({*special, *cutting_markers, *OWN_SPELLINGS}) if cutting_markers else self._system
        self._literals = frozenset(literals)
        self._stems = {*stems, *tails}
        self._block = None
        if format.reasoning and cutting_markers:
            self._block = fill(format.reasoning.open).strip(), fill(format.reasoning.close).strip()

    def messages(self, messages: Sequence[ChatMessage], *, keeps_argument_text: bool) -> list[ChatMessage]:
        """The messages, guarded, with their calls' arguments decoded and a line of text for each part that is none."""
        first = count_instructions(messages)
        return [self._message(message, index < first, keeps_argument_text) for index, message in enumerate(messages)]

    def variables(self, variables: Json) -> Json:
        """A setting that the template compares with a word of its own is left as it is."""
        return {
            name: value if self._is_templates_word(value) else self.outside(value) for name, value in variables.items()
        }

    def _assistant_text(self, text: str) -> str:
        """Reasoning that a client left at the start of the text keeps its markers, for the template to find."""
        if self._block is None or self._assistant.passes(text):
            guarded: str = self._assistant(text)
            return guarded
        opener, closer = self._block
        end = 0
        if text.lstrip().startswith(self._block):
            end = text.index(closer) + len(closer) if closer in text else text.index(opener) + len(opener)
        return str(self._system(text[:end]) + self._assistant(text[end:]))

    def _is_templates_word(self, value: object) -> bool:
        return isinstance(value, str) and value in self._literals and value in self._stems and value.isidentifier()

    def _message(self, message: ChatMessage, is_system_prompt: bool, keeps_argument_text: bool) -> ChatMessage:
        """The message, guarded. Its content becomes one text, since no model is given anything else."""
        advance(ITEM)
        role, content, reasoning, calls = message.role, message.content, message.reasoning, message.calls
        only = content[0] if len(content) == 1 else None
        own = only.text if type(only) is Text else None
        text = message.text if own is None else own
        if role == "assistant":
            text = self._assistant_text(text)
        elif is_system_prompt:
            text = self._system(text)
        else:
            text = self.outside(text)
        if text is not own:
            content = (Text(text),)
        if reasoning:
            reasoning = self._assistant(reasoning) if role == "assistant" else self.outside(reasoning)
        if calls:
            calls = tuple([self._call(call, keeps_argument_text) for call in calls])
        given = message.given
        if not _has_only(given, _MESSAGE_KEYS):
            given = self.outside({key: None if key in _MESSAGE_KEYS else value for key, value in given.items()})
        return ChatMessage(role, content, reasoning, calls, self.outside(message.call_id), given)

    def _call(self, call: Call, keeps_argument_text: bool) -> Call:
        """A template may print the arguments' text or their value, in which an escape may have made a spelling."""
        advance(ITEM)
        outside, written = self.outside, call.arguments
        value = decoded(written)
        safe = outside(value)
        arguments: Any = safe
        if keeps_argument_text and isinstance(written, str):
            text = outside(written)
            if (safe is not value or text is not written) and decoded(text) != safe:
                text = to_json(safe)
            arguments = Decoded(text)
            arguments.value = safe
        given = call.given
        if not _is_usual(given):
            given = outside({**given, "function": {**given.get("function", {}), "arguments": None}})
        return Call(outside(call.id), outside(call.name), arguments, given)


def _is_usual(call: Json) -> bool:
    """Whether a client's call has nothing but what the typed one holds."""
    if not _has_only(call, _CALL_KEYS):
        return False
    return call.get("type", "function") == "function" and _has_only(call.get("function", {}), _FUNCTION_KEYS)


def _has_only(given: Any, keys: frozenset[str]) -> bool:
    members: dict[object, object] = given if type(given) is dict else dict(given)
    for key in members:
        if key not in keys:
            return False
    return True


def _stems(spellings: Iterable[str], literals: Iterable[str]) -> tuple[set[str], set[str]]:
    """What is left of each spelling after a start that some literal ends with: without its last signs, and whole."""
    pieces = [piece for literal in literals for piece in _HOLE.split(literal)]
    longest = max(map(len, spellings), default=0)
    ends = {piece[-size:] for piece in pieces for size in range(1, min(len(piece), longest) + 1)}
    stems: set[str] = set()
    tails: set[str] = set()
    for spelling in spellings:
        starts = [start for start in range(1, len(spelling)) if spelling[:start] in ends]
        if not starts or spelling[0].isalnum() or spelling[0].isspace():
            continue
        word_end = len(_CLOSING_SIGNS.sub("", spelling))
        for start in starts:
            tails.add(spelling[start:])
            stems.update(spelling[start:end] for end in range(max(word_end, start + 1), len(spelling)))
    return stems - _KEYWORDS, tails - _KEYWORDS
