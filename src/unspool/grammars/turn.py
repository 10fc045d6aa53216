"""The grammar of a whole turn.

    turn = [reasoning] ( answer | [prose] calls ) [end]

A forced call leaves out the answer and the prose. Under a `response_format` the answer is JSON, and no prose comes
before calls.
"""

import json
import re
from dataclasses import dataclass

from unspool.errors import RequestError
from unspool.formats import HeaderJson, JsonObject, Pythonic, patterns
from unspool.formats.call_ids import ID_HOLE
from unspool.formats.writing import spelling, text_header
from unspool.grammars.arguments import arguments_writer
from unspool.grammars.literals import Json
from unspool.grammars.markers import Speller, marker_words, shortest
from unspool.grammars.nodes import (
    ANY_TEXT,
    DIGIT,
    EMPTY,
    NEVER,
    Lexeme,
    Node,
    Sequence,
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
from unspool.grammars.shapes import ANY_OBJECT, Object
from unspool.grammars.work import Unenforced, Work
from unspool.parsing.rules import is_marker
from unspool.parsing.schema import Schema
from unspool.stream.roles import TokenRoles

_SPACE = chars(" \n")
_GAP = rule("gap", repeat(_SPACE, 0, 2))
_INDEX = Lexeme(repeat(DIGIT, 1, 4))
_ID = Lexeme(repeat(chars("_-", "az", "AZ", "09"), 1, 40))
_BARE_NAME = re.compile(r"[\w.:/@$#+?-]{1,256}")
# A call with no marker counts only where it stands apart from the text before it (rule 17).
_APART = choice(
    sequence(chars(".!?"), repeat(_SPACE, 0, 2)), sequence(chars("", "az"), optional(":"), repeat(_SPACE, 1, 2))
)


@dataclass(frozen=True)
class Demand:
    """What a request allows. `tools` has the parameters of each that is offered, and `answer` is a JSON Schema."""

    tools: dict[str, object]
    callable: list[str]
    forced: bool
    parallel: bool
    answer: object


class Turn:
    """The grammar from three places: the `start`, inside the `reasoning`, and at the `reply` that follows that."""

    def __init__(self, roles: TokenRoles, speller: Speller, demand: Demand, work: Work) -> None:
        self._roles, self._format, self._rules = roles, roles.format, roles.rules(bool(demand.tools))
        self._marker, self._speller = speller.marker, speller
        self._demand, self._work = demand, work
        words = marker_words(self._rules, demand.tools)
        self._words = shortest([*words, *self._unmarked_words()])
        has_prose = demand.answer is None and not demand.forced
        # Where prose can start as well, a marker has to be one piece for a lexer.
        self._gap = lexeme(repeat(_SPACE, 0, 2), self._words) if has_prose else _GAP

        opener, closers = self._reasoning_markers()
        self.reply = self._reply(closers[0] if closers else "")
        closer = choice(*(self._marker(each.strip()) for each in closers))
        self.reasoning = rule("reasoning", sequence(lexeme(Without(ANY_TEXT, words), words), closer, self.reply))
        self.start = choice(sequence(self._gap, opener, self.reasoning), self.reply)
        work.finish()

    def _reasoning_markers(self) -> tuple[Node, list[str]]:
        channels, reasoning = self._format.channels, self._format.reasoning
        if channels and channels.reasoning:
            return self._marker(text_header(channels, channels.reasoning[0]).lstrip()), [self._next_message()]
        if reasoning is None:
            return NEVER, []
        openers = [self._marker(each.strip()) for each in (reasoning.open, *reasoning.also_open)]
        return choice(*openers), [reasoning.close, *reasoning.also_close]

    def _next_message(self) -> str:
        channels = self._format.channels
        return channels.ends[0] + channels.start if channels else ""

    def _reply(self, before: str) -> Node:
        demand, channels = self._demand, self._format.channels
        calls = rule("calls", self._calls()) if demand.callable else NEVER
        end = sequence(self._noise(""), self._end())
        if channels:
            names = dict.fromkeys(filter(None, [channels.content, channels.calls]))
            opener = choice(*(self._marker(text_header(channels, name).lstrip()) for name in names))
            onward = sequence(self._marker(self._next_message()), _GAP, calls)
        else:
            opener = choice(*(self._marker(each.lstrip()) for each in self._format.content_open))
            onward = sequence(self._noise(""), calls)
        text: Node
        if demand.answer is not None or demand.forced:
            answer = NEVER if demand.forced else SchemaReader(demand.answer, None, self._work).read()
            json_answer = NEVER if answer is NEVER else sequence(Json(self._work).value(answer), _GAP, end)
            text, unopened = choice(sequence(_GAP, json_answer), sequence(_GAP, onward)), json_answer
        else:
            prose = Without(ANY_TEXT, self._words)
            if channels or calls is NEVER or self._calls_are_marked():
                text = sequence(lexeme(prose, self._words), choice(onward, end))
            else:
                apart = sequence(lexeme(sequence(prose, _APART), self._words), onward)
                text = choice(apart, sequence(lexeme(prose, self._words), end))
            unopened = NEVER
        text = rule("content", text)
        marked = sequence(
            self._gap, self._noise(before), choice(sequence(opener, text), calls, NEVER if channels else unopened)
        )
        is_prose = demand.answer is None and not demand.forced
        return rule("reply", choice(marked, text if is_prose and not channels else NEVER))

    def _noise(self, before: str) -> Node:
        """Markers that mean nothing, each at most once. Right after itself, one would be a doubled tag."""
        noise = dict.fromkeys(marker.pattern.strip() for marker in self._rules.noise)
        return sequence(*(optional(self._marker(each), _GAP) for each in noise if not before.rstrip().endswith(each)))

    def _end(self) -> Node:
        """The engine adds its own end tokens, which need not be all that end this model's turn."""
        added = self._roles.vocabulary.added_tokens
        ends = [marker.pattern.strip() for marker in self._rules.ends]
        return optional(choice(*(Token(added[end], end) if end in added else self._marker(end) for end in ends)))

    def _calls_are_marked(self) -> bool:
        form = spelling(self._format)
        return is_marker(form.open + form.head)

    def _unmarked_words(self) -> list[str]:
        """A call with no marker is told from prose by its tool's name."""
        found: list[str] = []
        for syntax in self._format.calls if self._demand.tools else ():
            if is_marker(syntax.open + syntax.head):
                continue
            start = (syntax.open + syntax.head).strip()
            if isinstance(syntax.arguments, JsonObject):
                found += [json.dumps(name, ensure_ascii=False) for name in self._demand.tools]
            elif not patterns.holes(start.replace("{name}", "")):
                after = "(" if isinstance(syntax.arguments, Pythonic) else ""
                written = (syntax.open + syntax.head).lstrip() + after
                found += [patterns.fill(written, name=name) for name in self._demand.tools]
        return found

    def _calls(self) -> Node:
        form, channels = spelling(self._format), self._format.channels
        write = arguments_writer(form, self._speller, self._work)
        quoted = isinstance(form.arguments, HeaderJson) and '"{name}"' in form.head
        calls = []
        for name in self._demand.callable:
            if not (len(name) <= 256 and ((quoted and form.head.count("{") > 1) or _BARE_NAME.fullmatch(name))):
                self._work.unenforced[Unenforced(name, "", "name")] = None
                continue
            parameters = self._demand.tools[name]
            value = SchemaReader(parameters, name, self._work).read()
            shapes = [shape for shape in value.shapes if isinstance(shape, Object)]
            if not shapes:
                self._work.unenforced[Unenforced(name, "", "type")] = None
            schema = Schema([parameters], parameters, {})
            arguments = choice(*(write(shape, value, schema) for shape in shapes or [ANY_OBJECT]))
            spelled = json.dumps(name, ensure_ascii=False)[1:-1]
            holes: dict[str, Node | str] = {"name": spelled, "_": spelled, "index": _INDEX, "id": self._id(name)}
            head = self._marker(form.head.lstrip(), **holes)
            calls.append(rule("call", sequence(head, arguments, self._marker(form.tail, **holes))))
        call = rule("call", choice(*calls))
        if call is NEVER and self._demand.forced:
            raise RequestError("This model's format cannot write the name of any tool that may be called.", "tools")
        any_name = choice(*self._demand.callable)
        separator = sequence(self._marker(form.separator.strip(), name=any_name), _GAP)
        more = repeat(sequence(_GAP if form.separator.strip() else EMPTY, separator, call))
        opener = self._marker(form.open.strip(), name=any_name, index=_INDEX)
        close = form.close.strip() or (channels.ends[-1] if channels and channels.namespace else "")
        return sequence(
            opener,
            EMPTY if opener is EMPTY else _GAP,
            call,
            more if self._demand.parallel else EMPTY,
            _GAP,
            self._last_marker(close, name=any_name),
            optional(_SPACE) if close else EMPTY,
            self._noise(close or form.tail),
            self._end(),
        )

    def _last_marker(self, pattern: str, name: Node) -> Node:
        """An engine allows one of its end tokens only once the grammar is complete."""
        node = self._marker(pattern, name=name)
        *first, last = node.items if isinstance(node, Sequence) and node.items else [node]
        is_end = isinstance(last, Token) and last.id in self._roles.vocabulary.end_ids
        return sequence(*first, optional(last)) if is_end else node

    def _id(self, name: str) -> Node:
        form = self._format.call_id
        if "{name}" not in form:
            return _ID
        return self._marker(
            ID_HOLE.sub(lambda hole: "{id}" if hole[2] else hole[0], form), name=name, index=_INDEX, id=_ID
        )
