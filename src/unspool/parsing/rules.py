"""A format prepared for the machine. This is done once, and all streams share the result.

Throughout, `tokens` are the spellings of the vocabulary's tokens that are parts of markers.
"""

from functools import lru_cache
from itertools import pairwise
from typing import final

from unspool.formats import CallSyntax, Format, patterns
from unspool.formats.arguments import Brace, HeaderJson, JsonObject, NestedXml, Pythonic, Tagged
from unspool.parsing.arguments.json_calls import HeaderJsonReader, JsonObjectReader
from unspool.parsing.arguments.keywords import BraceReader, PythonicReader
from unspool.parsing.arguments.nested_xml import NestedXmlReader
from unspool.parsing.arguments.reader import ArgumentReader, CallMarkers
from unspool.parsing.arguments.tagged import TaggedReader
from unspool.parsing.channels import HeaderReader
from unspool.parsing.leftovers import Leftovers
from unspool.parsing.markers import Marker, MarkerStarts, Word
from unspool.parsing.prefill import PromptReader
from unspool.parsing.siblings import siblings


@final
class CallRule:
    """One `CallSyntax`: its head and tail, and the reader of its arguments. Its section's calls have `starts`."""

    def __init__(self, syntax: CallSyntax, starts: list[Marker], tokens: tuple[str, ...]) -> None:
        self.head = Marker(syntax.head, tokens)
        self.tail = Marker(syntax.tail, tokens)
        open, close, separator = _markers([syntax.open, syntax.close, syntax.separator], tokens)
        self.reader = _reader(syntax, CallMarkers(open, self.head, self.tail, close, separator, starts), tokens)
        self.marked = is_marker(syntax.head)
        self.named = "{name}" in syntax.head
        # The word that the call starts with; None if that is its name.
        self.lead = self.head.lead
        if self.head.empty:
            self.lead = self.reader.openers[0]
        # One of these words must follow the head for it to count; if there are none, anything may.
        self.must_follow: list[Word] = []
        if not self._head_leaves_no_doubt(syntax):
            self.must_follow = self.reader.openers
        # If this follows the head, the call is written in a later syntax that has the same head.
        self.rival: Marker | None = None

    def _head_leaves_no_doubt(self, syntax: CallSyntax) -> bool:
        """Whether the head has both a name and an ending, and so proves a call by itself."""
        last = self.head.last
        if last is None or isinstance(syntax.arguments, (JsonObject, Pythonic, Brace)):
            return False
        return not self.reader.quotes_strings or (last.is_tag and len(self.head.parts) > 2)


@final
class SectionRule:
    """A section of calls: the syntaxes that share an `open` and a `close`."""

    def __init__(self, syntaxes: list[CallSyntax], tokens: tuple[str, ...]) -> None:
        first = syntaxes[0]
        self.open = Marker(first.open, tokens)
        self.separator = Marker(first.separator, tokens)
        self.close = Marker(first.close, tokens)
        starts = _markers([_start(syntax) for syntax in syntaxes], tokens)
        self.calls = [CallRule(syntax, starts, tokens) for syntax in syntaxes]
        for index, (syntax, later) in enumerate(pairwise(syntaxes)):
            if syntax.head != later.head:
                continue
            if isinstance(syntax.arguments, Tagged) and isinstance(later.arguments, Tagged):
                self.calls[index].rival = Marker(later.arguments.open, tokens)
        self.marked = is_marker(first.open + first.head)
        self.single = self.open.empty and self.separator.empty and self.close.empty  # it is just one call
        self.heads = [rule.head.lead for rule in self.calls if rule.marked]
        # The words that can start it; None stands for a call that starts with its name.
        self.leads = [rule.lead for rule in self.calls if self.open.empty or rule.marked]
        if not self.open.empty:
            self.leads.append(self.open.lead)
        self._syntax = first
        self._tokens = tokens
        self._siblings: list[SectionRule] | None = None

    def siblings(self) -> "list[SectionRule]":
        """The sections of other formats that may stand in this one's markers. They are made on first use."""
        if self._siblings is None:
            self._siblings = _sections(tuple(siblings(self._syntax)), self._tokens)
        return self._siblings

    def first_markers(self) -> list[Marker]:
        """The markers with which a well-formed section starts."""
        if self.open.empty:
            return [rule.head for rule in self.calls]
        return [self.open]


@final
class ParseRules:
    """All of a format's markers, and the words at which plain text stops in each place of a turn.

    Without `calls`, call syntax is text.
    """

    def __init__(self, format: Format, calls: bool, tokens: tuple[str, ...] = ()) -> None:
        reasoning, channels = format.reasoning, format.channels
        self.call_id = format.call_id
        self.prompt_reader = PromptReader(format, calls)
        self.token_firsts = "".join({token[0] for token in tokens})

        self.reasoning_open: list[Marker] = []
        self.reasoning_close: list[Marker] = []
        self.may_start_open = False
        if reasoning is not None:
            self.reasoning_open = _markers([reasoning.open, *reasoning.also_open], tokens)
            self.reasoning_close = _markers([reasoning.close, *reasoning.also_close], tokens)
            self.may_start_open = reasoning.may_start_open and not reasoning.starts_open
        self.reasoning_closers = list(self.reasoning_close)
        self.misplaced = self.reasoning_open + self.reasoning_close  # each is a problem in the answer
        self.content_open = _markers(list(format.content_open), tokens)

        # An end marker that is also part of another does not end the turn.
        going_on = [end for end in format.end if any([end in marker for marker in format.markers])]
        self.noise = _markers([*format.noise, *going_on], tokens)
        self.ends = _markers([end for end in format.end if end not in going_on], tokens)
        self.last_words = _markers(list(format.end), tokens)  # an output that ends in one of these was not cut

        self.sections: list[SectionRule] = []
        self.leftovers: Leftovers | None = None
        if calls:
            self.sections = _sections(format.calls, tokens)
            self.leftovers = _leftovers(format, self.sections, tokens)

        self.header: HeaderReader | None = None
        self.addressed_call: SectionRule | None = None  # the body of a message to a tool
        if channels is not None:
            self.header = header = HeaderReader(channels, tokens)
            self.reasoning_closers.append(header.ends[0])
            self.noise += header.ends
            self.last_words += header.ends[1:]  # those of a call
            if channels.channel:
                self.misplaced += _markers([channels.channel + name for name in channels.reasoning], tokens)
            if calls:
                body = CallSyntax(HeaderJson(), head="{name}", close=channels.ends[-1])
                self.addressed_call = SectionRule([body], tokens)
        self.reasoning_enders = self.reasoning_closers + self.content_open

        # If one of these comes before any closer, the output did not start in reasoning.
        self.settle_start = self.reasoning_open + self.content_open + self.ends
        marked_calls: list[Word | None] = []
        for section in self.sections:
            if section.marked:
                self.settle_start += section.first_markers()
                marked_calls += section.leads
        self.call_tags = [lead for lead in marked_calls if lead is not None and lead.is_tag]
        closing_tags = _closing_tags(self.reasoning_close, self.sections)
        self._closing_tags = {word.text for word in closing_tags}

        # The columns of the table in `turn`.
        all_calls = [lead for section in self.sections for lead in section.leads]
        in_reasoning = _leads(self.reasoning_enders) + marked_calls
        in_content = _leads(self.noise) + all_calls
        after_marker: list[Word | None] = [*_leads(self.content_open), *closing_tags]
        if self.header is not None:
            header = self.header
            in_reasoning += _leads([header.start, header.channel, *header.ends])
            in_content += _leads([header.start])
            after_marker += _leads([header.channel, header.recipient, header.body, *header.start_halves])
        after_marker = in_content + after_marker
        before_content = after_marker + _leads(self.reasoning_open + self.reasoning_close)
        ends = _leads(self.ends)
        starts_with_name = None in all_calls
        self.in_reasoning = MarkerStarts(in_reasoning + ends)
        self.before_reasoning = MarkerStarts(in_reasoning + ends + _leads(self.reasoning_open))
        self.in_content = MarkerStarts(in_content + ends)
        self.after_marker = MarkerStarts(after_marker + ends, any_text=starts_with_name)
        self.before_content = MarkerStarts(before_content + ends, any_text=starts_with_name)

        # Whether a marker can come before the content, and after it, and so make padding of whitespace.
        self.pads_start = bool(before_content)
        self.pads_end = any([lead is not None for lead in in_content])

    def is_closing(self, tag: Word) -> bool:
        """Whether a tag is the last word of the reasoning, of a call or of a section."""
        return tag.text in self._closing_tags


@lru_cache(maxsize=256)
def rules_for_text(format: Format, calls: bool) -> ParseRules:
    """The rules for an output that comes as text, in which every marker counts by its spelling."""
    return ParseRules(format, calls)


def is_marker(pattern: str) -> bool:
    """Whether text that starts like this announces a call, as a bracket, a fence or a bare name does not."""
    lead = patterns.lead(pattern)
    if lead.lstrip("[").startswith("{"):
        return False
    return bool(lead.removesuffix("json").strip("[(`"))


def _sections(calls: tuple[CallSyntax, ...], tokens: tuple[str, ...]) -> list[SectionRule]:
    """Group the syntaxes that can be mixed within one section."""
    groups: dict[tuple[str, str, bool], list[CallSyntax]] = {}
    for syntax in calls:
        key = (syntax.open, syntax.close, is_marker(syntax.open + syntax.head))
        groups.setdefault(key, []).append(syntax)
    return [SectionRule(syntaxes, tokens) for syntaxes in groups.values()]


def _start(syntax: CallSyntax) -> str:
    """The pattern with which a call starts: its head or, for want of one, the start of its JSON object."""
    if not syntax.head and isinstance(syntax.arguments, JsonObject):
        return '{ "'
    return syntax.head


def _reader(syntax: CallSyntax, markers: CallMarkers, tokens: tuple[str, ...]) -> ArgumentReader:
    arguments = syntax.arguments
    if isinstance(arguments, JsonObject):
        return JsonObjectReader(arguments)
    if isinstance(arguments, HeaderJson):
        return HeaderJsonReader(markers)
    if isinstance(arguments, Tagged):
        return TaggedReader(arguments, markers, tokens)
    if isinstance(arguments, NestedXml):
        return NestedXmlReader(arguments, markers, tokens)
    if isinstance(arguments, Pythonic):
        return PythonicReader()
    if isinstance(arguments, Brace):
        return BraceReader(arguments, tokens)
    return ArgumentReader(openers=[])


def _leftovers(format: Format, sections: list[SectionRule], tokens: tuple[str, ...]) -> Leftovers | None:
    """Collect the markers that a call leaves in the content when its first one is lost."""
    markers: list[Marker] = []
    for section in sections:
        for rule in section.calls:
            markers += [section.close, rule.head, rule.tail]
    for syntax in format.calls:
        if isinstance(syntax.arguments, Tagged):
            markers.append(Marker(syntax.arguments.close, tokens))
    if format.channels is not None:
        markers += _markers([format.channels.body, format.channels.channel], tokens)
    if not markers:
        return None
    return Leftovers(markers)


def _closing_tags(reasoning_close: list[Marker], sections: list[SectionRule]) -> list[Word]:
    closers = list(reasoning_close)
    for section in sections:
        closers += [section.close, *[rule.tail for rule in section.calls]]
    return [marker.last for marker in closers if marker.last is not None and marker.last.is_tag]


def _markers(found: list[str], tokens: tuple[str, ...]) -> list[Marker]:
    return [Marker(pattern, tokens) for pattern in found]


def _leads(markers: list[Marker]) -> list[Word | None]:
    return [marker.lead for marker in markers if not marker.empty]
