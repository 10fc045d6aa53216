"""What a model's type and marker tokens say of its format, for when no template does."""

import re
from collections.abc import Collection, Mapping

from unspool.formats import Format, catalog, patterns
from unspool.templates.markup import TAG

# Models whose vocabulary still has the tokens of a format that they no longer write.
MODEL_TYPES = {
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v41",
}


def calls_by_model_type(model_type: str) -> str:
    name = MODEL_TYPES.get(model_type.removesuffix("_text"), "")
    return name if name in catalog.CALLS else ""


def calls_by_tokens(tokens: Collection[str]) -> str:
    return _best(catalog.CALLS, tokens)


def reasoning_by_tokens(tokens: Collection[str]) -> str:
    return _best(catalog.REASONING, tokens)


def _best(entries: Mapping[str, catalog.Entry], tokens: Collection[str]) -> str:
    """The entry with the most tokens, of those whose every fixed tag is one. The first listed wins a tie."""
    counts = {name: _count(entry.format, tokens) for name, entry in entries.items()}
    return max((name for name in counts if counts[name]), key=counts.__getitem__, default="")


def _count(format: Format, tokens: Collection[str]) -> int:
    if channels := format.channels:
        ways = [(channels.start, channels.body, channels.channel, *channels.ends)]
    elif reasoning := format.reasoning:
        ways = [(reasoning.open, reasoning.close)]
    else:
        ways = [Format(calls=(syntax,)).markers for syntax in format.calls]
    tags = [{tag for pattern in way for tag in _fixed_tags(pattern)} for way in ways]
    return max((len(each) for each in tags if all(tag in tokens for tag in each)), default=0)


def _fixed_tags(pattern: str) -> list[str]:
    return [tag for tag in TAG.findall(pattern) if not re.search(patterns.HOLE, tag)]
