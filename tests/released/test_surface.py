"""Programs and files made for a release keep working. Each JSON file here was written by one, with `surface.py`."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import unspool
from tests.released import surface
from unspool.formats.writing import write_turn

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module", params=sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_bytes())


def test_every_name_takes_the_arguments_that_it_took(released):
    is_compiled = not inspect.isfunction(unspool.parse)
    for path, old in released["names"]:
        value = pkgutil.resolve_name(path)
        if old is None or is_compiled:  # compiled code shows its signatures only roughly
            continue
        new = surface.parameters(value)
        positional = [each for each in old if each[1] in POSITIONAL]
        assert new[: len(positional)] == positional, path
        assert [each for each in old if each not in new] == [], path
        assert [each for each in new if each not in old and each[2] is None] == [], path


def test_flags_and_their_defaults(released):
    assert dict(released["flags"]).items() <= surface.flags().items()


def test_routes_and_metrics(released):
    assert set(released["server"]) <= set(surface.server())


def test_checksums(released):
    assert surface.checksums() == dict(released["checksums"])


def test_saved_formats_open_whole_and_their_names_still_read_the_same(released):
    for saved in released["saved_formats"]:
        opened = unspool.Format.from_json(saved["file"])
        assert opened.to_json() == saved["file"]
        assert write_turn(opened, "Hm.", "So.", [surface.CALL] if saved["kind"] == "calls" else []) == saved["turn"]
        for format in (opened, *(unspool.get_format(**{saved["kind"]: name}) for name in saved["names"])):
            message = unspool.parse(saved["turn"], format)
            calls = [[call.name, call.arguments] for call in message.tool_calls]
            assert [message.reasoning, message.content, calls] == saved["read"], saved["names"]
