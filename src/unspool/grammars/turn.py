"""The grammar of a whole turn.

    turn = [reasoning] ( answer | [prose] calls ) [end]

A forced call leaves out the answer and the prose. Under a `response_format` the answer is JSON, and no prose comes
before calls.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from unspool.errors import RequestError
from unspool.formats import Channels, JsonObject, Pythonic, patterns
from unspool.formats.writing import text_header
from unspool.grammars.calls import MOST_TOOLS_IN_ANY_SYNTAX, Calls
from unspool.grammars.literals import Json
from unspool.grammars.markers import GAP, SPACE, Speller, marker_words, shortest
from unspool.grammars.nodes import (
    ANY_TEXT,
    EMPTY,
    NEVER,
    Node,
    Token,
    chars,
    choice,
    lexeme,
    optional,
    raw_text,
    repeat,
    rule,
    sequence,
)
from unspool.grammars.schemas import read_schema
from unspool.grammars.work import Work
from unspool.parsing.rules import is_marker
from unspool.stream.roles import TokenRoles

# A call with no marker counts only where it stands apart from the text before it (rule 17).
_APART = choice(sequence(chars(".!?"), GAP), sequence(chars("", "az"), optional(":"), repeat(SPACE, 1, 2)))

_CallsByOpenings = dict[tuple[str, ...], Node]


@dataclass(frozen=True)
class TurnSpec:
    """What a request allows. `tools` has the parameters of each that is offered, and `answer` is a JSON Schema."""

    tools: dict[str, object]
    callable: list[str]
    forced: bool
    parallel: bool
    answer: object


class Turn:
    """The grammar from each place where a prompt can leave off.

    The `start` is either `thinking` or the `reply`. The first is an opener and then `reasoning`, which goes on to the
    reply too.
    """

    def __init__(self, roles: TokenRoles, speller: Speller, spec: TurnSpec, work: Work) -> None:
        self._roles = roles
        self._format = roles.format
        self._rules = roles.rules(bool(spec.tools))
        self._speller = speller
        self._spec = spec
        self._work = work

        words = marker_words(self._rules, spec.tools)
        self._prose_words = shortest([*words, *self._unmarked_words()])
        self._has_few_tools = len(spec.callable) <= MOST_TOOLS_IN_ANY_SYNTAX
        self._has_prose = spec.answer is None and not spec.forced
        # Where prose can start as well, a marker has to be one piece for a lexer.
        self._gap = lexeme(GAP, self._prose_words) if self._has_prose and not self._format.channels else GAP
        self._calls = self._calls_by_openings()

        openers, closers = self._reasoning_markers()
        self.reply = self._reply(closers[:1])
        closer = self._any_marker(each.lstrip() for each in closers)
        self.reasoning = rule("reasoning", sequence(lexeme(raw_text(ANY_TEXT, words), words), closer, self.reply))
        self.thinking = sequence(self._gap, self._any_marker(each.strip() for each in openers), self.reasoning)
        self.start = choice(self.thinking, self.reply)
        work.finish()

    def _any_marker(self, found: Iterable[str]) -> Node:
        return choice(*map(self._speller.marker, found))

    def _reasoning_markers(self) -> tuple[list[str], list[str]]:
        """The openers and the closers of reasoning."""
        channels, reasoning = self._format.channels, self._format.reasoning
        if channels and channels.reasoning:
            return [text_header(channels, channels.reasoning[0])], [_next_message(channels)]
        if reasoning is None:
            return [], []
        # After a closer that is only the start of the usual one, a lexer would take the rest of that for prose.
        closers = [each for each in reasoning.also_close if not reasoning.close.startswith(each)]
        return [reasoning.open, *reasoning.also_open], [reasoning.close, *closers]

    def _reply(self, closers: list[str]) -> Node:
        """All that comes after the reasoning, which ends in one of the closers."""
        channels = self._format.channels
        answer = content = self._prose() if self._has_prose else self._json()
        if not self._has_prose:  # some formats open and close the content even if it is empty
            content = choice(answer, sequence(GAP, self._calls_after_content(self._calls)))

        openers = list(self._format.content_open)
        if channels:
            openers = [text_header(channels, name) for name in (channels.content, channels.calls) if name]
        opener = self._any_marker(dict.fromkeys(each.lstrip() for each in openers))
        marked = [sequence(self._noise(closers), opener, content)]
        marked += [sequence(self._noise(closers, openings), calls) for openings, calls in self._calls.items()]
        return rule("reply", choice(sequence(self._gap, choice(*marked)), NEVER if channels else answer))

    def _prose(self) -> Node:
        """Prose, and then calls or the end."""
        words = self._prose_words
        marked, unmarked = {}, {}
        for openings, calls in self._calls.items():
            if self._format.channels or is_marker(openings[0]):
                marked[openings] = calls
            elif self._has_few_tools:  # a lexer needs a copy of the prose for each name
                unmarked[openings] = calls
        prose = raw_text(ANY_TEXT, words, rivals=self._unnamed_starts())
        onward = choice(self._calls_after_content(marked), sequence(self._noise(), self._end()))
        apart = sequence(lexeme(sequence(prose, _APART), words), self._calls_after_content(unmarked))
        return rule("content", choice(sequence(lexeme(prose, words), onward), apart))

    def _json(self) -> Node:
        """An answer in JSON, and then the end."""
        if self._spec.forced:
            return NEVER
        value = Json(self._work, keeps_order=True).value(read_schema(self._spec.answer, None, self._work))
        return rule("answer", sequence(GAP, value, GAP, self._noise(), self._end()))

    def _calls_after_content(self, calls: _CallsByOpenings) -> Node:
        if channels := self._format.channels:
            return sequence(self._speller.marker(_next_message(channels)), GAP, choice(*calls.values()))
        return choice(*(sequence(self._noise(before=openings), node) for openings, node in calls.items()))

    def _calls_by_openings(self) -> _CallsByOpenings:
        """The calls and then the end, by the patterns with which the first of them can start."""
        spec = self._spec
        if not spec.callable:
            return {}
        tools = {name: spec.tools[name] for name in spec.callable}
        sections = Calls(self._roles, self._speller, self._work, tools).sections(spec.parallel)
        if spec.forced and not sections:
            raise RequestError("This model's format cannot write the name of any tool that may be called.", "tools")

        closings = [closing for section in sections for closing in section.closings]
        end = rule("end", sequence(self._noise(closings), self._end()))
        more = repeat(choice(*(section.node for section in sections if section.is_chainable)))
        found: _CallsByOpenings = {}
        for section in sections:
            calls = sequence(section.node, more if section.is_chainable else EMPTY, end)
            found[section.openings] = rule("calls", choice(found.get(section.openings, NEVER), calls))
        return found

    def _noise(self, after: Iterable[str] = (), before: Iterable[str] = ()) -> Node:
        """Markers that mean nothing, each at most once. Next to itself, one would be a doubled tag."""
        openers = {marker.pattern.strip() for marker in self._rules.reasoning_open}
        markers = []
        for noise in dict.fromkeys(marker.pattern.strip() for marker in self._rules.noise):
            follows_itself = any(each.rstrip().endswith(noise) for each in after)
            precedes_itself = any(each.lstrip().startswith(noise) for each in before)
            if noise not in openers and not follows_itself and not precedes_itself:
                markers.append(optional(self._speller.marker(noise), GAP))
        return sequence(*markers)

    def _end(self) -> Node:
        """What ends this model's turn. The engine adds its own end tokens, which need not be all of them."""
        added = self._roles.vocabulary.added_tokens
        ends = [marker.pattern.strip() for marker in self._rules.ends]
        return optional(
            choice(*(Token(added[end], end) if end in added else self._speller.marker(end) for end in ends))
        )

    def _unmarked_words(self) -> list[str]:
        """The words by which a call with no marker is told from prose. Each has a tool's name."""
        found: list[str] = []
        for syntax in self._format.calls:
            start = (syntax.open + syntax.head).lstrip()
            if is_marker(start):
                continue
            if isinstance(syntax.arguments, JsonObject):
                found += [json.dumps(name, ensure_ascii=False) for name in self._spec.tools]
            elif patterns.holes(start) == ["name"]:
                if isinstance(syntax.arguments, Pythonic):
                    start += "("
                found += [patterns.fill(start, name=name) for name in self._spec.tools]
        return found

    def _unnamed_starts(self) -> tuple[str, ...]:
        """How a call with no marker starts if its arguments come before the name that would tell it from prose."""
        if not self._spec.callable or not self._has_few_tools:
            return ()
        starts = []
        for syntax in self._format.calls:
            start = (syntax.open + syntax.head).lstrip()
            if isinstance(syntax.arguments, JsonObject) and syntax.arguments.name_key and not is_marker(start):
                starts += [f'{start}{{"{key}":' for key in syntax.arguments.arguments_keys]
        return tuple(starts)


def _next_message(channels: Channels) -> str:
    return channels.ends[0] + channels.start
