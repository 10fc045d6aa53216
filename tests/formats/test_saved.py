"""Saved formats keep opening. The file has each built-in format as version 1 saved it, and a turn written in it."""

import json
from pathlib import Path

import pytest

import unspool
from unspool.formats.writing import write_turn

SAVED = [json.loads(line) for line in Path(__file__).with_name("saved_version_1.jsonl").read_bytes().splitlines()]
CALL = ("tide", {"port": "Oban", "days": 3})

each_saved_format = pytest.mark.parametrize("saved", SAVED, ids=lambda saved: f"{saved['kind']}-{saved['names'][0]}")


def read(turn, format):
    message = unspool.parse(turn, format)
    return [message.reasoning, message.content, [[call.name, call.arguments] for call in message.tool_calls]]


@each_saved_format
def test_it_opens_unchanged_and_reads_and_writes_the_same_turn(saved):
    format = unspool.Format.from_json(saved["file"])
    assert format.to_json() == saved["file"]
    assert write_turn(format, "Hm.", "So.", [CALL] if saved["kind"] == "calls" else []) == saved["turn"]
    assert read(saved["turn"], format) == saved["read"]


@each_saved_format
def test_its_names_still_read_that_turn(saved):
    for name in saved["names"]:
        assert read(saved["turn"], unspool.get_format(**{saved["kind"]: name})) == saved["read"]
