"""The grammar of a whole turn.

    turn = [reasoning] ( answer | [prose] calls ) [end]

A forced call leaves out the answer and the prose. Under a `response_format` the answer is JSON, and no prose comes
before calls.
"""

import json
from dataclasses import dataclass

from unspool.errors import RequestError
from unspool.formats import JsonObject, Pythonic, patterns
from unspool.formats.writing import text_header
from unspool.grammars.calls import Calls
from unspool.grammars.literals import Json
from unspool.grammars.markers import GAP, SPACE, Speller, marker_words, shortest
from unspool.grammars.nodes import (
    ANY_TEXT,
    NEVER,
    Node,
    Token,
    Without,
    chars,
    choice,
    lexeme,
    optional,
    repeat,
    rule,
    sequence,
)
from unspool.grammars.schemas import SchemaReader
from unspool.grammars.work import Work
from unspool.parsing.rules import is_marker
from unspool.stream.roles import TokenRoles

# A call with no marker counts only where it stands apart from the text before it (rule 17).
_APART = choice(sequence(chars(".!?"), GAP), sequence(chars("", "az"), optional(":"), repeat(SPACE, 1, 2)))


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
        self._roles, self._format, self._rules = roles, roles.format, roles.rules(bool(spec.tools))
        self._marker, self._spec, self._work = speller.marker, spec, work
        self._calls = Calls(roles, speller, work) if spec.callable else None
        words = marker_words(self._rules, spec.tools)
        self._words = shortest([*words, *self._unmarked_words()])
        self._has_prose = spec.answer is None and not spec.forced
        # Where prose can start as well, a marker has to be one piece for a lexer.
        self._gap = lexeme(GAP, self._words) if self._has_prose else GAP

        openers, closers = self._reasoning_markers()
        self.reply = self._reply(closers[0] if closers else "")
        closer = choice(*(self._marker(each.lstrip()) for each in closers))
        self.reasoning = rule("reasoning", sequence(lexeme(Without(ANY_TEXT, words), words), closer, self.reply))
        self.thinking = sequence(self._gap, choice(*(self._marker(each.strip()) for each in openers)), self.reasoning)
        self.start = choice(self.thinking, self.reply)
        work.finish()

    def _reasoning_markers(self) -> tuple[list[str], list[str]]:
        channels, reasoning = self._format.channels, self._format.reasoning
        if channels and channels.reasoning:
            return [text_header(channels, channels.reasoning[0])], [channels.ends[0] + channels.start]
        if reasoning is None:
            return [], []
        # After a closer that is only the start of the usual one, a lexer would take the rest of that for prose.
        closers = [each for each in reasoning.also_close if not reasoning.close.startswith(each)]
        return [reasoning.open, *reasoning.also_open], [reasoning.close, *closers]

    def _reply(self, before: str) -> Node:
        """`before` closes the reasoning."""
        channels, opening = self._format.channels, self._calls.opening if self._calls else ""
        calls, end = self._section(), sequence(self._noise(), self._end())
        if channels:
            openers = [
                text_header(channels, name) for name in dict.fromkeys([channels.content, channels.calls]) if name
            ]
            onward = sequence(self._marker(channels.ends[0] + channels.start), GAP, calls)
        else:
            openers, onward = list(self._format.content_open), sequence(self._noise(after=opening), calls)

        if self._has_prose:
            prose = Without(ANY_TEXT, self._words)
            alone = lexeme(prose, self._words)
            if channels or not opening or is_marker(opening):
                answer = sequence(alone, choice(onward, end))
            else:
                answer = choice(sequence(alone, end), sequence(lexeme(sequence(prose, _APART), self._words), onward))
            content = answer = rule("content", answer)
        else:
            answer = rule("answer", sequence(GAP, self._json(), GAP, end))
            content = choice(answer, sequence(GAP, onward))  # some formats open and close it even if it is empty

        opener = choice(*(self._marker(each.lstrip()) for each in openers))
        marked = choice(sequence(self._noise(before), opener, content), sequence(self._noise(before, opening), calls))
        return rule("reply", choice(sequence(self._gap, marked), NEVER if channels else answer))

    def _json(self) -> Node:
        if self._spec.forced:
            return NEVER
        return Json(self._work).value(SchemaReader(self._spec.answer, None, self._work).read())

    def _section(self) -> Node:
        spec, calls = self._spec, self._calls
        if calls is None:
            return NEVER
        section = calls.section({name: spec.tools[name] for name in spec.callable}, spec.parallel)
        if section is NEVER and spec.forced:
            raise RequestError("This model's format cannot write the name of any tool that may be called.", "tools")
        return rule("calls", sequence(section, self._noise(calls.closing), self._end()))

    def _noise(self, before: str = "", after: str = "") -> Node:
        """Markers that mean nothing, each at most once. Next to itself, one would be a doubled tag."""
        openers = {marker.pattern.strip() for marker in self._rules.reasoning_open}
        noise = dict.fromkeys(each for marker in self._rules.noise if (each := marker.pattern.strip()) not in openers)
        kept = [each for each in noise if not before.rstrip().endswith(each) and not after.lstrip().startswith(each)]
        return sequence(*(optional(self._marker(each), GAP) for each in kept))

    def _end(self) -> Node:
        """The engine adds its own end tokens, which need not be all that end this model's turn."""
        added = self._roles.vocabulary.added_tokens
        ends = [marker.pattern.strip() for marker in self._rules.ends]
        return optional(choice(*(Token(added[end], end) if end in added else self._marker(end) for end in ends)))

    def _unmarked_words(self) -> list[str]:
        """A call with no marker is told from prose by its tool's name."""
        found: list[str] = []
        for syntax in self._format.calls:
            start = (syntax.open + syntax.head).lstrip()
            if is_marker(start):
                continue
            if isinstance(syntax.arguments, JsonObject):
                found += [json.dumps(name, ensure_ascii=False) for name in self._spec.tools]
            elif patterns.holes(start) == ["name"]:
                start += "(" if isinstance(syntax.arguments, Pythonic) else ""
                found += [patterns.fill(start, name=name) for name in self._spec.tools]
        return found
