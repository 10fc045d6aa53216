"""Each kind of slip, in every format where it can occur; and the text that only looks like one."""

import json
import random
import re

import pytest

import unspool
from tests.support.marked_models import marked_model, ordinary
from tests.support.turns import FORMATS, check_rules, reply, tool
from unspool import get_format
from unspool.formats import Brace, HeaderJson, JsonObject, NestedXml, Pythonic, Tagged
from unspool.formats.patterns import fill
from unspool.formats.writing import spelling, write_turn

TEXT = {"type": "string"}
TOOLS = [tool("tide", {"port": TEXT, "days": {"type": "integer"}, "at": {"properties": {"zip": TEXT}}})]
OBAN, WICK = ("tide", {"port": "Oban", "days": 3}), ("tide", {"port": "Wick"})
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Wick"}}</tool_call>'


def formats_with(*kinds):
    found = {name: each for name, each in FORMATS.items() if not kinds or isinstance(spelling(each).arguments, kinds)}
    return pytest.mark.parametrize("format", found.values(), ids=found)


def read(text, format, tools=TOOLS, finish="stop"):
    return check_rules(random.Random(0), text, format, tools, "", finish)


def assert_repaired(text, format, calls):
    message = read(text, format)
    assert reply(message) == ("Hm.", "", calls)
    assert {problem.kind for problem in message.problems} == {"repaired"}


@formats_with(Tagged, NestedXml)
def test_a_value_without_its_closer_ends_at_an_argument_that_is_due(format):
    closer = fill(spelling(format).arguments.close, key="port").strip()
    text = write_turn(format, "Hm.", "", [OBAN]).replace(closer + "\n", closer).replace(closer, "", 1)
    assert_repaired(text, format, [OBAN])


@pytest.mark.parametrize(
    ("name", "following"),
    [
        *((name, '<invoke name="now"/>') for name in ("minimax_m2", "dots", "ernie55")),
        ("dots", '{"name": "now", "arguments": {}}'),
    ],
)
def test_a_value_ends_before_a_call_in_another_syntax_on_the_same_line(name, following):
    format = FORMATS[name]
    text = write_turn(format, "Hm.", "", [WICK]).replace("\n</invoke>\n", "</invoke>" + following)
    message = read(text, format, [*TOOLS, tool("now")])
    assert (reply(message), list(message.problems)) == (("Hm.", "", [WICK, ("now", {})]), [])


@formats_with(Brace)
@pytest.mark.parametrize("key", ["page[size]", "ids[]", "to[0].name", "xml:lang", "xml:lang:alt"])
def test_a_bare_key_can_hold_brackets_and_colons(format, key):
    keys = {"xml": TEXT, "xml:lang": TEXT, key: {"type": "integer"}}
    call = ("find", {key: 3, "xml": "lang:a", "in": {key: 4}})
    message = read(write_turn(format, calls=[call]), format, [tool("find", keys | {"in": {"properties": keys}})])
    assert (reply(message)[2], list(message.problems)) == ([call], [])


WITH_TAILS = {
    name: each
    for name, each in FORMATS.items()
    if isinstance(spelling(each).arguments, Tagged | NestedXml) and spelling(each).tail.strip() and not each.channels
}


@pytest.mark.parametrize("format", WITH_TAILS.values(), ids=WITH_TAILS)
def test_a_call_without_its_closer_ends_at_the_next(format):
    tail = spelling(format).tail.strip()
    assert_repaired(write_turn(format, "Hm.", "", [OBAN, WICK]).replace(tail, "", 1), format, [OBAN, WICK])


@formats_with(HeaderJson, JsonObject)
@pytest.mark.parametrize(("right", "wrong"), [("3}", "3,}"), ('", "days', '",, "days'), ("\\n", "\n")])
def test_json_with_one_reading_is_repaired(format, right, wrong):
    call = ("tide", {"port": "Port\nEllen", "days": 3})
    assert_repaired(write_turn(format, "Hm.", "", [call, WICK]).replace(right, wrong, 1), format, [call, WICK])


@formats_with()
@pytest.mark.parametrize("key", ["arguments", "parameters"])
def test_a_lone_wrapper_is_taken_off_unless_the_tool_has_it(format, key):
    wrapped = ("tide", {key: OBAN[1]})
    text = write_turn(format, "Hm.", "", [wrapped])
    assert_repaired(text, format, [OBAN])
    has_it = [tool("tide", {key: TOOLS[0]["function"]["parameters"]})]
    assert reply(read(text, format, has_it))[2] == [wrapped]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm45", "minimax_m2", "gemma4", "lfm2", "hunyuan_a13b"])
@pytest.mark.parametrize(
    "body",
    [
        '{"name": "tide", "arguments": {"port": "Wick"}}',
        '[{"name": "tide", "arguments": {"port": "Wick"}}]',
        "<function=tide>\n<parameter=port>\nWick\n</parameter>\n</function>",
        '<invoke name="tide"><parameter name="port">Wick</parameter></invoke>',
        "tide<arg_key>port</arg_key><arg_value>Wick</arg_value>",
        'tide(port="Wick")',
        '<function=tide>\n{"port": "Wick"}\n</function>',
    ],
)
def test_any_body_is_read_between_a_formats_markers_if_it_names_a_tool(name, body):
    format = get_format(name)
    written = write_turn(format, calls=[WICK])
    text = written[: written.index(">") + 1] + body + written[written.rindex("<") :]
    message = read(text, format)
    assert reply(message) == ("", "", [WICK])
    if message.problems:
        assert read(text, format, [tool("ring")]).tool_calls == []


def test_two_objects_may_share_their_tags():
    body = CALL.removeprefix("<tool_call>")
    assert_repaired("<think>Hm.</think>" + CALL.replace("</tool_call>", "\n" + body), FORMATS["hermes"], [WICK, WICK])


@pytest.mark.parametrize(
    ("text", "made"),
    [
        (f"Write ``{CALL}`` or `x`.", False),
        (f"Write `say {CALL} now`.", False),
        (f"A lone ` and {CALL}", True),
        (f"A lone ` and {CALL}\nand another `", True),
        (f"A lone ` and {CALL.replace('Wick', '`Wick`')}", True),
        (f"`a\nb {CALL}`", True),
    ],
)
def test_a_code_span_quotes_a_call_only_within_one_line(text, made):
    message = read(text, get_format("hermes"))
    assert (len(message.tool_calls), message.content == text, message.problems) == (made, not made, [])


def test_a_quoted_tag_is_no_problem_and_one_left_over_is():
    assert read("Calls stand in `<tool_call>` and `</tool_call>`.", get_format("hermes")).problems == []
    for text in (CALL.removeprefix("<tool_call>"), CALL[11:-12], "Done.</tool_call>"):
        message = read(text, get_format("hermes"))
        assert (message.content, [problem.kind for problem in message.problems]) == (text, ["stray"])


def test_bare_values_are_typed_at_any_depth():
    message = read("<|tool_call>call:tide{at:{zip:4410},days:3}<tool_call|>", get_format("gemma4"))
    assert reply(message)[2] == [("tide", {"at": {"zip": "4410"}, "days": 3})]


def test_leading_zeros_are_dropped_only_from_a_number():
    assert read("<|tool_call_start|>[tide(port=0441)]<|tool_call_end|>", get_format("lfm2")).tool_calls == []


def test_a_look_alike_in_ordinary_tokens_is_no_near_miss():
    model, encode = marked_model(get_format("glm45"), "added")
    value = "a</arg_value></tool_call>"
    ids = (
        encode("<tool_call>tide<arg_key>port</arg_key><arg_value>")
        + ordinary(value)
        + encode("</arg_value></tool_call>")
    )
    assert json.loads(model.parse(ids, TOOLS).tool_calls[0].arguments) == {"port": value}


def test_a_cut_inside_a_markers_character_is_a_cut():
    format = get_format("deepseek_v31")
    model, encode = marked_model(format, "ordinary")
    ids = encode(write_turn(format, calls=[WICK]))
    start = len(encode("<｜tool▁calls▁begin｜>"))
    for end in range(start, len(ids)):
        message = model.parse(ids[:end], TOOLS, finish_reason="length")
        assert (message.content, {problem.kind for problem in message.problems} - {"truncated"}) == ("", set())


def test_a_stop_string_matches_the_special_token_that_it_spells():
    model, encode = marked_model(get_format("hermes", "think"), "special")
    ids = encode("<think>a<|im_start|>b</think>Noon.<|im_start|>user")
    message = model.parse(ids, stop=["<|im_start|>"], finish_reason="length")
    assert (message.reasoning, message.content) == ("ab", "Noon.")
    assert (message.stop_string, message.finish_reason) == ("<|im_start|>", "stop")


def test_an_id_is_never_one_that_the_history_holds():
    format = get_format("kimi_k2")
    turn = write_turn(format, calls=[WICK])
    message = unspool.parse(turn, format, TOOLS, turn.replace(":0", ":1") + "<|im_end|><|im_middle|>")
    assert message.tool_calls[0].id == "functions.tide:2"


@pytest.mark.parametrize(
    ("text", "prompt", "meant"),
    [
        ("hm</think>ok", "", ("hm", "ok", [])),
        ("ok", "", ("", "ok", [])),
        ("<think>hm</think>ok", "", ("hm", "ok", [])),
        (CALL.replace("Wick", "</think>"), "", ("", "", [("tide", {"port": "</think>"})])),
        ("ok</think>", "<|im_start|>assistant\n", ("", "ok</think>", [])),
    ],
)
def test_with_no_prompt_a_closer_may_show_that_reasoning_was_open(text, prompt, meant):
    assert reply(check_rules(random.Random(0), text, get_format("hermes", "qwen3"), TOOLS, prompt)) == meant


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("xlam", f"```json\n[{CALL[11:-12]}]\n```", [WICK]),
        ("xlam", f"```\n[{CALL[11:-12]}]\n```", [WICK]),
        ("olmo3", "<function_calls>tide(port='Wick'), tide(port='Wick')</function_calls>", [WICK, WICK]),
        (
            "k2_horizon",
            "<ifm|tool_calls><ifm|tool_call>tide\n<ifm|arg_key>port</ifm|arg_key>\n<ifm|arg_type>string</ifm|arg_type>"
            "<ifm|arg_value>Wick</ifm|arg_value></ifm|tool_call></ifm|tool_calls>",
            [WICK],
        ),
    ],
)
def test_the_other_forms_of_a_name(name, text, calls):
    assert reply(read(text, get_format(name))) == ("", "", calls)


@pytest.mark.parametrize("text", ["```json\n[1, 2]\n```", '```json\n[{"name": "Ann"}]\n```\n```\nx\n```'])
def test_a_fence_of_other_json_is_no_call(text):
    message = read(text, get_format("xlam"))
    assert (message.content, message.problems) == (text, [])


@formats_with(Tagged)
def test_the_opener_of_an_argument_that_is_given_is_text(format):
    opener = fill(spelling(format).arguments.open, key="days", type="false").replace("\n", "")
    call = ("tide", {"days": 3, "port": f"Write {opener} here"})
    message = read(write_turn(format, "Hm.", "", [call]), format)
    assert (reply(message)[2], message.problems) == ([call], [])


def test_a_word_between_the_markers_is_no_call_unless_it_names_a_tool():
    assert read("<tool_call>oops</tool_call>", get_format("hermes"), None).tool_calls == []


def closer_of(format, key):
    return fill(spelling(format).arguments.close, key=key, name="x").strip()


def unprefixed(closer):
    return "</" + re.search(r"([\w-]+)>$", closer)[1] + ">"


PREFIXED = {
    name: FORMATS[name]
    for name in (
        *("deepseek_v32", "deepseek_v4", "deepseek_v41", "gigachat35"),
        *("atem", "step3", "beam", "k2_horizon", "minimax_m3"),
    )
}


@pytest.mark.parametrize("format", PREFIXED.values(), ids=PREFIXED)
@pytest.mark.parametrize("keys", [["port"], ["days"], ["port", "days"]], ids="+".join)
def test_a_closer_without_the_formats_prefix_is_no_part_of_the_value(format, keys):
    text = write_turn(format, "Hm.", "", [OBAN])
    for key in keys:
        closer, value = closer_of(format, key), str(OBAN[1][key])
        text = re.sub(rf"({value}\n?){re.escape(closer)}", rf"\g<1>{unprefixed(closer)}", text)
    assert_repaired(text, format, [OBAN])


@pytest.mark.parametrize("format", PREFIXED.values(), ids=PREFIXED)
def test_a_closer_without_the_prefix_is_text_in_a_value_that_has_its_own(format):
    plain = unprefixed(closer_of(format, "port"))
    for port in (f"Oban{plain}", f'{plain}\n<parameter name="days">3{plain}\n</invoke>'):
        message = read(write_turn(format, "Hm.", "", [("tide", {"port": port})]), format)
        assert (reply(message)[2], message.problems) == ([("tide", {"port": port})], [])


def test_closers_without_their_prefix_or_suffix_in_other_places():
    dsml = FORMATS["deepseek_v32"]
    text = write_turn(dsml, "Hm.", "", [OBAN])
    assert_repaired(text.replace("</｜DSML｜", "</"), dsml, [OBAN])
    hunyuan = FORMATS["hy_v3"]
    text = re.sub(r"<(/?(?:tool|arg)_\w+)>", r"<\1:61c7>", write_turn(hunyuan, "Hm.", "", [OBAN]))
    assert_repaired(text.replace("</arg_value:61c7>", "</arg_value>"), hunyuan, [OBAN])
    nested = ("tide", {"at": {"zip": "PA34"}, "days": 3})
    text = write_turn(M3, "Hm.", "", [nested])
    assert_repaired(text.replace(f"{NS}</zip>{NS}</at>", "</zip></at>"), M3, [nested])


@formats_with(Tagged, NestedXml)
@pytest.mark.parametrize("key", ["port", "days"])
@pytest.mark.parametrize("words", [" and ", ",", "\nNow the days:\n"])
def test_words_after_an_argument_are_stray_and_no_part_of_its_value(format, key, words):
    closer, value = closer_of(format, key), str(OBAN[1][key])
    text = re.sub(rf"{value}\n?{re.escape(closer)}", rf"\g<0>{words}", write_turn(format, "Hm.", "", [OBAN]))
    message = read(text + "".join(format.end[:1]), format)
    assert reply(message) == ("Hm.", "", [OBAN])
    assert [(problem.kind, problem.raw.strip()) for problem in message.problems] == [("stray", words.strip())]


@formats_with(Tagged, NestedXml, Brace, Pythonic)
def test_many_words_between_arguments_never_end_up_in_the_call(format):
    text = write_turn(format, "Hm.", "", [OBAN])
    if isinstance(spelling(format).arguments, Brace | Pythonic):
        text = re.sub(r", ?days", " and days", text)
    else:
        closer = closer_of(format, "port")
        text = text.replace(closer, closer + " and so on" * 30, 1)
    message = read(text, format)
    assert message.tool_calls == [] and message.problems[0].kind == "malformed"


M3, NS = FORMATS["minimax_m3"], "]<]minimax[>["
STOPS = {"type": "array", "items": TEXT}
TRIP_TOOLS = [tool("trip", {"stops": STOPS, "port": TEXT, "at": {"properties": {"zip": TEXT, "stops": STOPS}}})]
TRIP = {"stops": ["Oban", "Wick"], "port": "Ayr", "at": {"zip": "PA34", "stops": ["Uig"]}}


@pytest.mark.parametrize("tools", [TRIP_TOOLS, None], ids=["schema", "no-schema"])
@pytest.mark.parametrize(
    ("opener", "left"), [*[(key, NS) for key in ("stops", "item", "port", "at", "zip")], ("port", "")]
)
def test_a_closer_names_the_argument_whose_opener_is_missing(tools, opener, left):
    text = write_turn(M3, "Hm.", "", [("trip", TRIP)]).replace(f"{NS}<{opener}>", left, 1)
    message = read(text, M3, tools)
    assert reply(message)[2] == [("trip", TRIP)]
    assert [problem.detail for problem in message.problems] == ["an argument's opener is missing"]


def test_a_missing_opener_is_not_inferred_from_the_closer_of_an_unknown_argument():
    text = write_turn(M3, "Hm.", "", [("tide", {"moon": "full"})]).replace("<moon>", "")
    message = read(text, M3)
    assert message.tool_calls == [] and message.problems[0].kind == "malformed"


@pytest.mark.parametrize(
    ("arguments", "closer"),
    [
        ({"stops": []}, "stops"),
        ({"stops": [], "port": "Ayr"}, "stops"),
        ({"at": {"stops": []}}, "stops"),
        ({"at": {}}, "at"),
        ({"at": {"zip": "PA34"}, "port": "Ayr"}, "zip"),
    ],
)
def test_a_nested_element_without_its_closer(arguments, closer):
    text = write_turn(M3, "Hm.", "", [("trip", arguments)]).replace(f"{NS}</{closer}>", "")
    message = read(text, M3, TRIP_TOOLS)
    assert reply(message)[2] == [("trip", arguments)]
    assert {problem.kind for problem in message.problems} == {"repaired"}
