"""Rule 21 under damage: with one marker dropped, doubled or misspelt, the calls stay as they were or have a problem."""

import json
import random
import re

import pytest

import unspool
from tests.support.turns import FORMATS, check_rules, reply, tool
from unspool.formats import patterns
from unspool.formats.writing import write_turn

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("tide", {"port": TEXT, "days": NUMBER}),
    tool("note", {"path": TEXT, "text": TEXT, "tags": {"type": "array", "items": TEXT}}),
    tool("submit"),
]
CALLS = [
    ("tide", {"port": "Oban", "days": 3}),
    ("tide", {"days": 12, "port": "Port Ellen"}),
    ("tide", {"port": "Wick"}),
    ("note", {"path": "log.txt", "text": "calm\nand clear", "tags": ["neap", "ebb"]}),
    ("submit", {}),
]


def markers_in(text, format):
    """Where the format's markers stand, and the tags in them. A tool's name is no marker."""
    found = []
    for marker in format.markers:
        pieces = [piece for _, piece in patterns.pieces(marker)]
        if "```" in marker:  # without its marker, what stands in a fence is only quoted (rule 13)
            continue
        if "{name}" in pieces:
            found += [
                re.escape(part.strip()) for part in patterns.HOLE.split(marker)[::2] if re.match(r'[^"]{3}', part)
            ]
        else:
            found.append(r"\s*".join(r"\w+" if patterns.holes(piece) else re.escape(piece) for piece in pieces))
        found += [re.escape(piece) for piece in pieces if re.fullmatch(r"<[^<>]+>", piece)]
    return sorted({each.span() for pattern in found for each in re.finditer(pattern, text)})


def damaged(rng, marker):
    signs = [index for index, char in enumerate(marker) if not char.isalnum() and not char.isspace()]
    kind = rng.choice(["drop", "double", "lose a sign", "change a sign", "add a sign"][: 5 if signs else 2])
    if kind in ("drop", "double"):
        return "" if kind == "drop" else marker * 2
    at = rng.choice(signs)
    if kind == "add a sign":  # inside the marker: beside it, the sign would be a value's own
        at = max(at, 1)
        return marker[:at] + rng.choice("/|=") + marker[at:]
    return marker[:at] + ("" if kind == "lose a sign" else rng.choice("/|=:'")) + marker[at + 1 :]


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_damaged_marker_never_changes_a_call_in_silence(format):
    rng = random.Random(4)
    silent = []
    for round in range(150):
        calls = rng.choices(CALLS, k=rng.randint(1, 3))
        text = write_turn(format, "Check the table.", rng.choice(["", "One moment."]), calls)
        start, end = rng.choice(markers_in(text, format))
        text = text[:start] + damaged(rng, text[start:end]) + text[end:]
        message = unspool.parse(text, format, TOOLS) if round % 10 else check_rules(rng, text, format, TOOLS)
        if not message.problems and json.dumps(reply(message)[2]) != json.dumps(calls):
            silent.append(text)
    assert silent == []
