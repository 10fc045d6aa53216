"""The grammar of a turn's calls: sections of them, in each of the format's forms."""

import json
from typing import NamedTuple

from unspool.formats import HeaderJson, JsonObject, NestedXml, NoArguments, Tagged
from unspool.grammars.arguments import ArgumentsWriter, arguments_writer
from unspool.grammars.forms import Form, forms
from unspool.grammars.frames import INDEX, Frames, can_name, gap_after
from unspool.grammars.markers import Speller
from unspool.grammars.nodes import EMPTY, NEVER, Node, Token, choice, items_of, optional, repeat, rule, sequence
from unspool.grammars.schemas import read_schema
from unspool.grammars.shapes import ANY_OBJECT, Object
from unspool.grammars.work import Place, Work
from unspool.interrupts import pause
from unspool.parsing.rules import is_marker
from unspool.parsing.schema import Schema
from unspool.stream.roles import TokenRoles

# With more tools, arguments are written only in the usual syntax and after the name. Others multiply the grammar.
MOST_TOOLS_IN_ANY_SYNTAX = 128


class Section(NamedTuple):
    """Calls between the same markers. `openings` and `closings` are the patterns with which it can start and end.

    It is `chainable` if another such section can follow it.
    """

    node: Node
    openings: tuple[str, ...]
    closings: tuple[str, ...]
    is_chainable: bool


class _Tool(NamedTuple):
    """The shapes of a tool's arguments, and the parser's view of its schema."""

    shapes: list[Object]
    schema: Schema


class Calls:
    """Writes the calls of some tools, given as the parameters of each by its name."""

    def __init__(self, roles: TokenRoles, speller: Speller, work: Work, tools: dict[str, object]) -> None:
        self._format = roles.format
        self._engine_ends = roles.vocabulary.end_ids
        self._speller = speller
        self._work = work

        self._forms = forms(roles.format)
        has_few_tools = len(tools) <= MOST_TOOLS_IN_ANY_SYNTAX
        if not has_few_tools:
            self._forms = _usual_forms(self._forms)
        self._frames = Frames(roles.format, speller, arguments_first=has_few_tools)
        self._writers: dict[object, ArgumentsWriter] = {}
        self._arguments: dict[tuple[ArgumentsWriter, str], Node] = {}

        self._tools: dict[str, _Tool] = {}
        for name, parameters in tools.items():
            if any(can_name(form, name) for form in self._forms):
                self._tools[name] = self._read(name, parameters)
            else:
                work.report(Place(name, ""), "name")

    def sections(self, parallel: bool) -> list[Section]:
        """Each kind of section that can hold a call of some tool. Without `parallel` it holds only one."""
        groups: dict[tuple[str, str, str, bool], list[Form]] = {}
        for form in self._forms:
            groups.setdefault((form.open, form.separator, form.close, is_marker(form.open + form.head)), []).append(
                form
            )
        sections = [self._section(group, parallel) for group in groups.values()]
        return [section for section in sections if section.node is not NEVER]

    def _read(self, name: str, parameters: object) -> _Tool:
        shapes = [shape for shape in read_schema(parameters, name, self._work).shapes if isinstance(shape, Object)]
        if not shapes:
            self._work.report(Place(name, ""), "type")
        return _Tool(shapes or [ANY_OBJECT], Schema([parameters], parameters, {}))

    def _section(self, group: list[Form], parallel: bool) -> Section:
        """The section for forms that have the same opener, separator and closer."""
        form = group[0]
        calls = call = rule("call", choice(*(rule("call", self._call(each)) for each in group)))
        opener = sequence(self._marker(form.open.lstrip()), gap_after(form.open))
        closer = self._marker(form.close.rstrip())

        # An engine allows one of its end tokens only once the grammar is complete.
        *before_last, last = items_of(closer) or (EMPTY,)
        ends_turn = form.close.strip().endswith(tuple(noise.strip() for noise in self._format.noise))
        if isinstance(last, Token) and last.id in self._engine_ends:
            closer = sequence(*before_last, optional(last))
            ends_turn = True
        is_chainable = parallel and is_marker(form.open + form.head) and not ends_turn and not self._format.channels

        has_own_markers = bool(form.open or form.separator or form.close)
        if parallel and (has_own_markers or not is_chainable):
            calls = sequence(call, repeat(sequence(self._separator(form), call)))
        return Section(
            rule("section", sequence(opener, calls, closer, gap_after(form.close))),
            openings=tuple(each.open + each.head for each in group),
            closings=tuple(each.tail + each.close for each in group),
            is_chainable=is_chainable,
        )

    def _separator(self, form: Form) -> Node:
        """What stands between two calls. In a section that has no closer, the parser can do without it."""
        bare = form.separator.strip()
        separator = sequence(self._marker(bare), gap_after(bare))
        if not form.close and not form.is_written and not self._format.channels:
            return optional(separator)
        if form.separator != bare:
            return choice(separator, self._marker(form.separator))
        return separator

    def _marker(self, pattern: str) -> Node:
        """A marker of a section, which may name any of the tools."""
        if "{name}" not in pattern:
            return self._speller.marker(pattern, index=INDEX)
        quoted = choice(*(json.dumps(name, ensure_ascii=False) for name in self._tools))
        return self._speller.marker(pattern, name=choice(*self._tools), quoted_name=quoted, index=INDEX)

    def _call(self, form: Form) -> Node:
        arguments = {}
        for name, tool in self._tools.items():
            needs_arguments = all(shape.required or not shape.may_be_empty for shape in tool.shapes)
            is_left_to_others = isinstance(form.arguments, NoArguments) and needs_arguments and len(self._forms) > 1
            if can_name(form, name) and not is_left_to_others:
                arguments[name] = self._arguments_of(name, form)
        return self._frames.call(form, arguments)

    def _arguments_of(self, name: str, form: Form) -> Node:
        """The rule for a tool's arguments, which forms with the same syntax for them share."""
        pause()
        key = _writer_key(form)
        if key not in self._writers:
            self._writers[key] = arguments_writer(form.arguments, form.syntax, self._speller, self._work)
        writer = self._writers[key]
        if (writer, name) not in self._arguments:
            shapes, schema = self._tools[name]
            self._arguments[writer, name] = rule("arguments", choice(*(writer.write(each, schema) for each in shapes)))
        return self._arguments[writer, name]


def _usual_forms(found: list[Form]) -> list[Form]:
    """The forms whose arguments are written in the usual way, but only one of those that have no marker.

    To tell such a call from prose, llguidance follows every name in every form at once, and it has room for 2,000.
    """
    alike = [form for form in found if _writer_key(form) == _writer_key(found[0])]
    unmarked = [form for form in alike if not form.any_header and not is_marker(form.open + form.head)]
    unmarked.sort(key=lambda form: not isinstance(form.arguments, JsonObject))  # its spacings count as one
    return [form for form in alike if form not in unmarked[1:]]


def _writer_key(form: Form) -> object:
    """A key that is equal for forms whose arguments are written alike."""
    if isinstance(form.arguments, JsonObject):
        return HeaderJson()
    if isinstance(form.arguments, Tagged | NestedXml) and form.syntax:
        return form.arguments, form.syntax.tail, form.syntax.close
    return form.arguments
