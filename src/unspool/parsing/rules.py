"""A format prepared for the machine. This is done once, and all streams share the result."""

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
from unspool.parsing.headers import HeaderReader
from unspool.parsing.leftovers import Leftovers
from unspool.parsing.markers import Marker, MarkerStarts, Word
from unspool.parsing.prefill import PromptReader
from unspool.parsing.siblings import siblings


@final
class CallRule:
    def __init__(self, syntax: CallSyntax, tokens: tuple[str, ...]) -> None:
        self.head = Marker(syntax.head, tokens)
        self.tail = Marker(syntax.tail, tokens)
        open, close, separator = _markers([syntax.open, syntax.close, syntax.separator], tokens)
        markers = CallMarkers(open, self.head, self.tail, close, separator)
        self.reader = _reader(syntax, markers, tokens)
        # What must follow the head for it to count, unless it has a name and an ending that leave no doubt.
        last = self.head.last
        certain = last is not None and (not self.reader.quotes_strings or (last.is_tag and len(self.head.parts) > 2))
        self.must_follow = (
            [] if certain and not isinstance(syntax.arguments, (JsonObject, Pythonic, Brace)) else self.reader.openers
        )
        self.lead = self.reader.openers[0] if self.head.empty else self.head.lead
        self.marked = is_marker(syntax.head)
        self.named = "{name}" in syntax.head
        self.rival: Marker | None = None  # an argument's opener in a later syntax with the same head


@final
class SectionRule:
    """A section of calls: the syntaxes that share an `open` and a `close`."""

    def __init__(self, syntaxes: list[CallSyntax], tokens: tuple[str, ...]) -> None:
        first = syntaxes[0]
        self.open = Marker(first.open, tokens)
        self.separator = Marker(first.separator, tokens)
        self.close = Marker(first.close, tokens)
        self.calls = [CallRule(syntax, tokens) for syntax in syntaxes]
        for index, (syntax, later) in enumerate(pairwise(syntaxes)):
            if (
                syntax.head == later.head
                and isinstance(syntax.arguments, Tagged)
                and isinstance(later.arguments, Tagged)
            ):
                self.calls[index].rival = Marker(later.arguments.open, tokens)
        self.marked = is_marker(first.open + first.head)
        self.single = self.open.empty and self.separator.empty and self.close.empty
        self.heads = [rule.head.lead for rule in self.calls if rule.marked]
        # The words that can start it; None stands for a call that starts with its name.
        self.leads = [rule.lead for rule in self.calls if self.open.empty or rule.marked]
        if not self.open.empty:
            self.leads.append(self.open.lead)
        self._syntax, self._tokens = first, tokens
        self._siblings: list[SectionRule] | None = None

    def siblings(self) -> "list[SectionRule]":
        if self._siblings is None:
            self._siblings = _sections(tuple(siblings(self._syntax)), self._tokens)
        return self._siblings


@final
class ParseRules:
    """`tokens` are the vocabulary's spellings of parts of markers. Without `calls`, call syntax is text."""

    def __init__(self, format: Format, calls: bool, tokens: tuple[str, ...] = ()) -> None:
        reasoning, channels = format.reasoning, format.channels
        self.call_id = format.call_id
        self.prompt_reader = PromptReader(format, calls)
        self.token_firsts = "".join({token[0] for token in tokens})

        self.reasoning_open = _markers([reasoning.open, *reasoning.also_open] if reasoning else [], tokens)
        self.reasoning_close = _markers([reasoning.close, *reasoning.also_close] if reasoning else [], tokens)
        self.content_open = _markers(list(format.content_open), tokens)
        # An end marker that is also part of another does not end the turn.
        goes_on = [end for end in format.end if any([end in marker for marker in format.markers])]
        self.noise = _markers([*format.noise, *goes_on], tokens)
        self.ends = _markers([end for end in format.end if end not in goes_on], tokens)
        self.sections = _sections(format.calls, tokens) if calls else []
        # An output that ends in one of these was not cut. A channel format's last end is that of a call.
        self.last_words = _markers([*format.end, *(channels.ends[1:] if channels else ())], tokens)
        self.misplaced = [*self.reasoning_open, *self.reasoning_close]
        if channels and channels.channel:
            self.misplaced += _markers([channels.channel + name for name in channels.reasoning], tokens)
        self.reasoning_closers = list(self.reasoning_close)
        self.header: HeaderReader | None = None
        self.addressed_call: SectionRule | None = None
        header_leads: list[Word | None] = []
        unended: list[Word | None] = []  # what starts a header in a message that lacks its end
        in_content = _leads(self.noise)
        if channels is not None:
            self.header = header = HeaderReader(channels, tokens)
            addressed = CallSyntax(HeaderJson(), head="{name}", close=channels.ends[-1])
            self.addressed_call = SectionRule([addressed], tokens) if calls else None
            self.reasoning_closers.append(header.ends[0])
            self.noise += header.ends
            in_content = _leads([*self.noise, header.start])
            header_leads = _leads([header.channel, header.recipient, header.body, *header.start_halves])
            unended = _leads([header.start, header.channel, *header.ends])

        self.reasoning_enders = self.reasoning_closers + self.content_open
        self.may_start_open = reasoning is not None and reasoning.may_start_open and not reasoning.starts_open
        # If one of these comes before any closer, the output did not start in reasoning.
        self.settle_start = self.reasoning_open + self.content_open + self.ends
        for section in self.sections:
            if section.marked:
                self.settle_start += [rule.head for rule in section.calls] if section.open.empty else [section.open]

        closers = self.reasoning_close + [section.close for section in self.sections]
        closers += [rule.tail for section in self.sections for rule in section.calls]
        closing_tags = [marker.last for marker in closers if marker.last is not None and marker.last.is_tag]
        parts = [part for each in self.sections for rule in each.calls for part in (each.close, rule.head, rule.tail)]
        tagged = [each.arguments for each in format.calls if calls and isinstance(each.arguments, Tagged)]
        parts += _markers([each.close for each in tagged], tokens)
        if channels is not None and calls:
            parts += _markers([channels.body, channels.channel], tokens)
        self.leftovers = Leftovers(parts) if parts else None
        marked_calls = [lead for section in self.sections if section.marked for lead in section.leads]
        self.call_tags = [lead for lead in marked_calls if lead is not None and lead.is_tag]
        all_calls = [lead for section in self.sections for lead in section.leads]
        in_content += all_calls
        after_marker = in_content + header_leads + _leads(self.content_open) + [*closing_tags]
        before_content = after_marker + _leads(self.reasoning_open + self.reasoning_close)
        starts_with_name = None in all_calls
        ends = _leads(self.ends)

        self._closing_tags = {word.text for word in closing_tags}
        self.pads_start = bool(before_content)
        self.pads_end = any([lead is not None for lead in in_content])
        self.in_reasoning = MarkerStarts(_leads(self.reasoning_enders) + unended + marked_calls + ends)
        self.before_reasoning = MarkerStarts([*self.in_reasoning.words, *_leads(self.reasoning_open)])
        self.in_content = MarkerStarts(in_content + ends)
        self.after_marker = MarkerStarts(after_marker + ends, starts_with_name)
        self.before_content = MarkerStarts(before_content + ends, starts_with_name)

    def is_closing_tag(self, word: Word | None) -> bool:
        return word is not None and word.text in self._closing_tags


@lru_cache(maxsize=256)
def rules_for_text(format: Format, calls: bool) -> ParseRules:
    return ParseRules(format, calls)


def is_marker(pattern: str) -> bool:
    """Whether text that starts like this announces a call, as a bracket, a fence or a bare name does not."""
    lead = patterns.lead(pattern)
    return bool(lead.removesuffix("json").strip("[(`")) and not lead.lstrip("[").startswith("{")


def _sections(calls: tuple[CallSyntax, ...], tokens: tuple[str, ...]) -> list[SectionRule]:
    groups: dict[tuple[str, str, bool], list[CallSyntax]] = {}
    for syntax in calls:
        groups.setdefault((syntax.open, syntax.close, is_marker(syntax.open + syntax.head)), []).append(syntax)
    return [SectionRule(syntaxes, tokens) for syntaxes in groups.values()]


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
    return ArgumentReader([])


def _markers(found: list[str], tokens: tuple[str, ...]) -> list[Marker]:
    return [Marker(pattern, tokens) for pattern in found]


def _leads(markers: list[Marker]) -> list[Word | None]:
    return [marker.lead for marker in markers if not marker.empty]
