"""The forms in which a format's calls can be written: as its template does, and in each syntax that it reads."""

import re
from dataclasses import dataclass, replace

from unspool.formats import CallSyntax, Channels, Format, HeaderJson, JsonObject, patterns
from unspool.formats.arguments import Arguments
from unspool.formats.writing import spelling, usual_syntax

_BRACKET_AFTER_TAG = re.compile(r"(?<=[>\]])\[\Z")


@dataclass(frozen=True)
class Form:
    """`open (head ARGUMENTS tail separator)+ close`, less the last separator.

    `syntax` is the one that the parser reads it as, unless a channel's header frames it. With `any_header`, that header
    takes the place of the head.
    """

    arguments: Arguments
    head: str = ""
    tail: str = ""
    open: str = ""
    separator: str = ""
    close: str = ""
    syntax: CallSyntax | None = None
    is_written: bool = False
    any_header: bool = False


def forms(format: Format) -> list[Form]:
    """All of a format's forms. The first is the usual one."""
    channels = format.channels
    if channels and channels.namespace:
        separator, close = channels.ends[-1] + channels.start, channels.ends[-1]
        addressed = Form(HeaderJson(), f" {channels.recipient}", separator=separator, close=close, any_header=True)
        return [_written(format, None, close), addressed] if channels.written else [addressed]

    usual = usual_syntax(format)
    found = []
    if usual.written or (channels and channels.written):
        last_word = "".join((usual.close.strip() or usual.tail).split()[-1:])
        found.append(_written(format, usual, last_word))
    for syntax in dict.fromkeys([usual, *format.calls]):
        # The markers of a syntax that has a written form need not be spelled out, as in `<|{_}|>`.
        if not syntax.written or isinstance(syntax.arguments, JsonObject):
            found.append(_in_message(_plain(format, syntax), channels) if channels else _plain(format, syntax))
    return found


def _plain(format: Format, syntax: CallSyntax) -> Form:
    head, tail = syntax.head, syntax.tail
    if not format.call_id.startswith("{random"):  # the model counts its calls
        head, tail = head.replace("{id}", "{index}"), tail.replace("{id}", "{index}")
    opener = _BRACKET_AFTER_TAG.sub(" [", syntax.open)
    return Form(syntax.arguments, head, tail, opener, syntax.separator, syntax.close, syntax)


def _in_message(form: Form, channels: Channels) -> Form:
    """A form as the body of a message to the tool."""
    head = f" {channels.recipient}{{name}}{channels.body}{form.open}{form.head}"
    separator = channels.ends[-1] + channels.start
    return Form(form.arguments, head, form.tail + form.close, separator=separator, syntax=form.syntax)


def _written(format: Format, syntax: CallSyntax | None, last_word: str) -> Form:
    """The template's own form. It stops where the end of the turn starts, which may be before a call's `last_word`."""
    written = spelling(format)
    form = Form(
        written.arguments,
        head=written.head,
        tail=written.tail,
        open=written.open,
        separator=written.separator,
        close=written.close,
        syntax=syntax,
        is_written=True,
    )
    form = _with_whole_tags(form)
    if last_word in form.tail + form.close or patterns.holes(last_word):
        return form
    return replace(form, close=form.close + last_word)


def _with_whole_tags(form: Form) -> Form:
    """Mend a derived form that was cut into its parts in the middle of a tag, which may be one token."""
    rest = form.head[: form.head.find(">") + 1]
    if form.separator or not rest or "<" in rest or not form.close.startswith(rest):
        return form
    size = len(rest)
    return replace(form, open=form.open + rest, head=form.head[size:], tail=form.tail + rest, close=form.close[size:])
