"""Finding a built-in format by name, and putting a format for calls together with one for reasoning."""

import re

from unspool.errors import FormatError
from unspool.formats import catalog
from unspool.formats.format import Format


def get_format(calls: str | Format | None = None, reasoning: str | Format | None = None) -> Format:
    """The format with these calls and this reasoning, each a built-in name, an alias, a `Format` or None."""
    first = _find(calls, catalog.CALLS, "calls")
    second = _find(reasoning, catalog.REASONING, "reasoning")
    caller = first if first.reads_calls else second
    return Format(
        reasoning=second.reasoning or first.reasoning,
        calls=caller.calls,
        call_id=caller.call_id,
        channels=first.channels or second.channels,
        content_open=tuple(dict.fromkeys(first.content_open + second.content_open)),
        noise=tuple(dict.fromkeys(first.noise + second.noise)),
        end=tuple(dict.fromkeys(first.end + second.end)),
        turn_start=first.turn_start or second.turn_start,
        content_close=first.content_close or second.content_close,
    )


def means_own_format(name: str) -> bool:
    """Whether a parser's name stands for the format that the checkpoint declares."""
    return _plain(name) in map(_plain, catalog.OWN_FORMAT)


def _find(name: object, entries: dict[str, catalog.Entry], kind: str) -> Format:
    """Look a name up among the entries of one kind. None is plain text, and a `Format` is itself."""
    if name is None:
        return Format()
    if isinstance(name, Format):
        return name
    if not isinstance(name, str):
        raise FormatError(f"{kind} must be a format's name, a Format or None, not {type(name).__name__}")
    if means_own_format(name):
        raise FormatError(
            f"{name!r} is no fixed format: it means the one that a checkpoint declares. "
            "`load(source)` finds that, in the model's response template or chat template."
        )
    known = {alias: entry for own, entry in entries.items() for alias in (own, *entry.aliases)}
    for alias, entry in known.items():
        if _plain(alias) == _plain(name):
            return entry.format

    from difflib import get_close_matches

    nearest = ", ".join(get_close_matches(name.lower(), known, cutoff=0.3))
    hint = f" The nearest are: {nearest}." if nearest else ""
    raise FormatError(f"There is no format for {kind} called {name!r}.{hint} `unspool formats` lists them all.")


def _plain(name: str) -> str:
    """Normalize a name. Servers spell one as `deepseek_v31`, `deepseekv31` and `deepseek-v3.1`."""
    return re.sub(r"[-_.]", "", name.lower())
