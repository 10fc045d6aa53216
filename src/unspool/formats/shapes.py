"""Shapes that several built-in formats share, each under its own tags."""

from dataclasses import replace
from typing import Any

from unspool.formats.arguments import HeaderJson, JsonObject, NoArguments, Pythonic, Tagged
from unspool.formats.format import Format
from unspool.formats.syntax import CallSyntax, ReasoningSyntax


def calls(*syntaxes: CallSyntax, **rest: Any) -> Format:
    return Format(calls=syntaxes, **rest)


def reasoning(tag: str, **rest: Any) -> ReasoningSyntax:
    return ReasoningSyntax(f"<{tag}>", f"</{tag}>", **rest)


def json_block(tag: str) -> CallSyntax:
    """`<tag>{"name": ..., "arguments": ...}</tag>`."""
    return CallSyntax(JsonObject(), head=f"<{tag}>\n", tail=f"\n</{tag}>")


def json_list(open: str, close: str = "", keys: JsonObject | None = None) -> CallSyntax:
    """`[{"name": ..., "arguments": ...}, ...]`, between two markers."""
    return CallSyntax(keys or JsonObject(), open=open + "[", separator=", ", close="]" + close)


def python_list(open: str = "", close: str = "") -> CallSyntax:
    """`[name(key=value), ...]`, between two markers."""
    return CallSyntax(Pythonic(), head="{name}", open=open + "[", separator=", ", close="]" + close)


def in_section(tag: str, *syntaxes: CallSyntax, gap: str = "\n") -> tuple[CallSyntax, ...]:
    """Put each of the syntaxes between `<tag>` and `</tag>`."""
    return tuple(replace(each, open=f"<{tag}>{gap}", tail=each.tail + gap, close=f"</{tag}>") for each in syntaxes)


def functions(section: str, padding: str = "\n") -> tuple[CallSyntax, ...]:
    """`<function=name><parameter=key>value</parameter></function>`, in a section."""
    arguments = Tagged("<parameter={key}>", "</parameter>\n", padding=padding)
    return in_section(section, CallSyntax(arguments, "<function={name}>\n", "</function>"))


def invokes(section: str, prefix: str = "", typed: bool = False, padding: str = "") -> tuple[CallSyntax, ...]:
    """`<invoke name="name"><parameter name="key">value</parameter></invoke>` or `<invoke name="name"/>`."""
    opener = f'<{prefix}parameter name="{{key}}"' + (' string="{type}">' if typed else ">")
    arguments = Tagged(opener, f"</{prefix}parameter>\n", padding=padding, string_type="true" if typed else "")
    (call,) = in_section(section, CallSyntax(arguments, f'<{prefix}invoke name="{{name}}">\n', f"</{prefix}invoke>"))
    return call, replace(call, arguments=NoArguments(), head=f'<{prefix}invoke name="{{name}}"/>\n', tail="")


def pairs(tag: str, key: str = "arg_key", value: str = "arg_value", gap: str = "\n", padding: str = "") -> CallSyntax:
    """`<tag>name<arg_key>key</arg_key><arg_value>value</arg_value></tag>`."""
    arguments = Tagged(f"<{key}>{{key}}</{key}>\n<{value}>", f"</{value}>{gap}", padding=padding)
    return CallSyntax(arguments, head=f"<{tag}>{{name}}{gap}", tail=f"</{tag}>")


def dsml(section: str, gap: str = "") -> Format:
    """DeepSeek's markup: `invokes` with a prefix and with types, whose body may also be JSON."""
    prefix = "｜DSML｜" + gap
    tagged = invokes(prefix + section, prefix, typed=True)
    # A model may write the section as an earlier one did. Its calls are then read as those that lack their opener.
    others = [name for name in ("function_calls", "tool_calls") if name != section]
    noise = tuple(f"<{slash}{prefix}{name}>" for name in others for slash in ("", "/"))
    return calls(replace(tagged[0], arguments=HeaderJson()), *tagged, noise=noise)


def deepseek(head: str, tail: str = "") -> CallSyntax:
    """DeepSeek's earlier calls: a head and a JSON object between its own tokens."""
    head, tail = "<｜tool▁call▁begin｜>" + head, tail + "<｜tool▁call▁end｜>"
    return CallSyntax(HeaderJson(), head, tail, open="<｜tool▁calls▁begin｜>", close="<｜tool▁calls▁end｜>")


def hunyuan(*separators: str, gap: str) -> Format:
    """Hunyuan's `pairs`. A checkpoint may give every tag a suffix of its own, as in `<tool_call:6124c78e>`."""
    syntaxes: list[CallSyntax] = []
    for suffix in ("", ":{_}"):
        call = pairs("tool_call" + suffix, "arg_key" + suffix, "arg_value" + suffix, gap)
        for tag in separators:
            separator = f"<{tag}{suffix}>" if tag else ""
            head = f"<tool_call{suffix}>{{name}}{separator}{gap}"
            syntaxes += in_section("tool_calls" + suffix, replace(call, head=head), gap=gap)
    return calls(*syntaxes)
