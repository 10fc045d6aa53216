"""Naming, building, saving and loading formats."""

import json
import pickle

import pytest

import unspool
from tests.support.turns import FORMATS, reply
from unspool import Format, FormatError, get_format
from unspool.formats import CallSyntax, HeaderJson, JsonObject, ReasoningSyntax, Tagged, catalog

# A file as the first release wrote it. Every later release must read it like this.
VERSION_1 = """{
  "version": 1,
  "reasoning": {"open": "<muse>", "close": "</muse>", "starts_open": false},
  "calls": [
    {
      "arguments": {
        "open": "<set {key}>", "close": "</set>", "separator": "", "padding": "", "string_type": "",
        "cdata": false, "escaped_keys": false, "quoted_strings": false, "reader": "tagged"
      },
      "head": "<do {name}>", "tail": "</do>", "open": "", "separator": "", "close": ""
    }
  ],
  "channels": null,
  "content_open": [], "noise": ["<pad/>"], "end": ["<over>"], "call_id": "id_{random:8}"
}"""
OWN = Format(
    reasoning=ReasoningSyntax("<muse>", "</muse>"),
    calls=[CallSyntax(Tagged("<set {key}>", "</set>"), head="<do {name}>", tail="</do>")],
    noise=["<pad/>"],
    end=["<over>"],
    call_id="id_{random:8}",
)


def test_a_format_built_in_python_parses():
    message = unspool.parse("<muse>Hm.</muse>On<pad/> it.<do tide><set days>3</set></do><over>", OWN)
    assert reply(message) == ("Hm.", "On it.", [("tide", {"days": 3})])
    assert message.tool_calls[0].id.startswith("id_")


def test_version_1_files_open():
    assert Format.from_json(VERSION_1) == OWN


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_formats_survive_json_and_pickling(format, tmp_path):
    format.save(tmp_path / "format.json")
    copies = {format, Format.load(tmp_path / "format.json"), pickle.loads(pickle.dumps(format))}
    assert copies == {format}


@pytest.mark.parametrize("field", [{"may_start_open": True}, {"also_open": ["<m>"]}, {"also_close": ["</m>"]}])
def test_a_later_field_makes_a_file_of_version_2(field):
    format = Format(ReasoningSyntax("<muse>", "</muse>", **field))
    assert json.loads(format.to_json())["version"] == 2
    assert Format.from_json(format.to_json()) == format


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows_opens(encoding, tmp_path):
    format = get_format("deepseek_v3")
    (tmp_path / "format.json").write_bytes((format.to_json() + "\n").replace("\n", "\r\n").encode(encoding))
    assert Format.load(tmp_path / "format.json") == format


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1,', "", "version: must be"),
        ('"version": 1', '"version": 3', "later release"),
        ('"noise"', '"noize"', "noize: there is no such field"),
        ('"<muse>"', '""', "reasoning.open: must start with fixed text"),
        ('"<muse>"', "7", "reasoning.open: must be str, not int"),
        ("<do {name}>", "<do>", r"calls\[0\].head: needs the hole {name}"),
        ("<set {key}>", "<set>", r"calls\[0\].arguments.open: needs the hole {key}"),
        ('"tagged"', '"yaml"', r"calls\[0\].arguments.reader: must be one of json-object"),
        ("id_{random:8}", "id", "call_id: needs"),
        ("null,", "null", "valid JSON"),
    ],
)
def test_a_wrong_file_is_refused_with_the_field_and_the_reason(old, new, cause):
    with pytest.raises(FormatError, match=cause):
        Format.from_json(VERSION_1.replace(old, new))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FormatError, match=r"absent\.json"):
        Format.load(tmp_path / "absent.json")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Format(calls="hermes"), "Format.calls: must be a list of CallSyntax"),
        (lambda: CallSyntax(HeaderJson(), head="<call>"), "CallSyntax.head: needs the hole"),
        (lambda: CallSyntax(JsonObject, head="<call>"), "CallSyntax.arguments: must be JsonObject or"),
        (lambda: Tagged("<{key} {type}>", "</>"), "Tagged.string_type"),
        (lambda: ReasoningSyntax("<a>", "</a>", also_open=["{_}>"]), "also_open: must start with fixed text"),
        (lambda: ReasoningSyntax("<think>", "\ud800"), "ReasoningSyntax.close: is not valid Unicode"),
    ],
)
def test_a_wrong_format_cannot_be_built(build, cause):
    with pytest.raises(FormatError, match=cause):
        build()


def test_other_servers_names_work():
    assert get_format("qwen25", "glm45") == get_format("hermes", "qwen3")
    assert get_format("deepseekv31", "deepseek-r1") == get_format("deepseek_v31", "deepseek_r1")
    assert get_format("openai", "openai_gptoss") == get_format("gpt-oss", "gpt-oss") == get_format("harmony")


@pytest.mark.parametrize("kind", ["calls", "reasoning"])
def test_no_name_is_taken_twice(kind):
    for name, entry in getattr(catalog, kind.upper()).items():
        for alias in (name, *entry.aliases):
            assert get_format(**{kind: alias}) == entry.format, alias


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(FormatError, match="nearest are: hermes"):
        get_format("hermez")


def test_a_file_may_leave_out_what_is_default():
    data = {"version": 1, "calls": [{"arguments": {"reader": "json-object"}, "head": "<c>"}]}
    assert Format.from_json(json.dumps(data)) == Format(calls=[CallSyntax(JsonObject(), head="<c>")])
