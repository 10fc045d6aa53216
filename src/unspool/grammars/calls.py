"""The grammar of a section of calls, in the format's own spelling."""

import json
import re
from dataclasses import replace

from unspool.formats import HeaderJson, Spelling, patterns
from unspool.formats.call_ids import ID_HOLE
from unspool.formats.writing import spelling, usual_syntax
from unspool.grammars.arguments import arguments_writer
from unspool.grammars.markers import GAP, NAME, Speller
from unspool.grammars.nodes import (
    DIGIT,
    EMPTY,
    NEVER,
    Lexeme,
    Node,
    Sequence,
    Token,
    chars,
    choice,
    optional,
    repeat,
    rule,
    sequence,
)
from unspool.grammars.schemas import SchemaReader
from unspool.grammars.shapes import ANY_OBJECT, Object
from unspool.grammars.work import Unenforced, Work
from unspool.parsing.scanner import MAX_NAME_LENGTH
from unspool.parsing.schema import Schema
from unspool.stream.roles import TokenRoles

_INDEX = Lexeme(repeat(DIGIT, 1, 4))
_ID = Lexeme(repeat(chars("_-", "az", "AZ", "09"), 1, 40))
_UNFINISHED = re.compile(r"(<[^>]*|\w)\Z")


class Calls:
    """`opening` and `closing` are the patterns with which a section starts and ends."""

    def __init__(self, roles: TokenRoles, speller: Speller, work: Work) -> None:
        self._format, self._engine_ends = roles.format, roles.vocabulary.end_ids
        self._marker, self._work = speller.marker, work
        self._form = form = _with_whole_tags(spelling(roles.format))
        self._arguments = arguments_writer(roles.format, speller, work)
        self._close = self._whole_close(form)
        self.opening, self.closing = form.open + form.head, form.tail + self._close

    def section(self, tools: dict[str, object], parallel: bool) -> Node:
        """NEVER if the format can write none of the tools' names."""
        form, name = self._form, choice(*tools)
        call = rule("call", choice(*(self._call(*tool) for tool in tools.items())))
        opener = self._marker(form.open.lstrip(), name=name, index=_INDEX)
        after_call = _gap(form.tail) if form.tail else GAP
        separator = sequence(after_call, self._marker(form.separator, name=name), _gap(form.separator.strip()))
        more = repeat(sequence(separator, call)) if parallel else EMPTY
        return sequence(opener, _gap(form.open), call, more, after_call, self._closer(name), _gap(self._close))

    def _call(self, name: str, parameters: object) -> Node:
        form = self._form
        in_json = isinstance(form.arguments, HeaderJson) and re.fullmatch(
            r'[^{]*\{(?!name\}).*"\{name\}"[^{]*', form.head, re.DOTALL
        )
        if len(name) > MAX_NAME_LENGTH or not (in_json or NAME.fullmatch(name)):
            self._work.unenforced[Unenforced(name, "", "name")] = None
            return NEVER
        value = SchemaReader(parameters, name, self._work).read()
        shapes = [shape for shape in value.shapes if isinstance(shape, Object)]
        if not shapes:
            self._work.unenforced[Unenforced(name, "", "type")] = None
        schema = Schema([parameters], parameters, {})
        arguments = choice(*(self._arguments(shape, value, schema) for shape in shapes or [ANY_OBJECT]))
        spelled = json.dumps(name, ensure_ascii=False)[1:-1]
        holes: dict[str, Node | str] = {"name": spelled, "_": spelled, "index": _INDEX, "id": self._id(name)}
        return rule("call", sequence(self._marker(form.head, **holes), arguments, self._marker(form.tail, **holes)))

    def _id(self, name: str) -> Node:
        if "{name}" not in self._format.call_id:
            return _ID
        pattern = ID_HOLE.sub(lambda hole: "{id}" if hole[2] else hole[0], self._format.call_id)
        return self._marker(pattern, name=name, index=_INDEX, id=_ID)

    def _whole_close(self, form: Spelling) -> str:
        """A spelling stops where the end of the turn starts, which may be before the marker that closes a call."""
        channels = self._format.channels
        if channels and channels.namespace:
            needed = channels.ends[-1]
        else:
            syntax = usual_syntax(self._format)
            needed = "".join((syntax.close.strip() or syntax.tail).split()[-1:])
        return form.close if needed in form.tail + form.close or patterns.holes(needed) else form.close + needed

    def _closer(self, name: Node) -> Node:
        """An engine allows one of its end tokens only once the grammar is complete."""
        node = self._marker(self._close.rstrip(), name=name)
        *first, last = node.items if isinstance(node, Sequence) and node.items else [node]
        return sequence(*first, optional(last)) if isinstance(last, Token) and last.id in self._engine_ends else node


def _with_whole_tags(form: Spelling) -> Spelling:
    """A derived spelling may be cut into its parts in the middle of a tag, which may be one token."""
    rest = form.head[: form.head.find(">") + 1]
    if form.separator or not (rest and "<" not in rest and form.close.startswith(rest)):
        return form
    size = len(rest)
    return replace(form, open=form.open + rest, head=form.head[size:], tail=form.tail + rest, close=form.close[size:])


def _gap(before: str) -> Node:
    return EMPTY if not before or _UNFINISHED.search(before) else GAP
