"""The behaviour rules, one construct at a time."""

import pickle
import random
import re

import pytest

import unspool
from tests.support.turns import check_rules, reply, run, tool
from unspool import CallArguments, CallEnd, CallStart, Content, Reasoning, get_format
from unspool.formats.patterns import fill
from unspool.formats.writing import usual_syntax, write_turn

HERMES = get_format("hermes", "think")
QWEN = get_format("qwen3_coder", "think")
GLM = get_format("glm45", "think")
HARMONY = get_format("harmony", "harmony")
TOOLS = [tool("tide", {"port": {"type": "string"}}), tool("ring")]
OBAN = [("tide", {"port": "Oban"})]

BODY = '{"name": "tide", "arguments": {"port": "Oban"}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
FUNCTION = "<function=tide>\n<parameter=port>\nOban\n</parameter>\n</function>"
TAGGED = f"<tool_call>\n{FUNCTION}\n</tool_call>"
UNFINISHED = "<tool_call>\n<function=tide>\n<parameter=port>\nOb"


def read(text, format=HERMES, tools=TOOLS, prompt="", finish="stop"):
    return check_rules(random.Random(0), text, format, tools, prompt, finish)


def kinds(message):
    return [problem.kind for problem in message.problems]


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("  \n Hi \n", "", "  \n Hi \n"),
        ("\n<think>\n a \n</think>\n\n b \n", "a", "b \n"),
        (f" A \n{CALL}\n", "", " A"),
        (f"A {CALL} B", "", "A  B"),
        (f"{CALL}\n\nB", "", "B"),
        ("</think>\nB", "", "B"),
        ("A <think>b</think>", "", "A <think>b</think>"),
        ("<think>a</think>\n<think>b</think>c", "ab", "c"),
    ],
)
def test_padding_is_dropped_and_nothing_else(text, reasoning, content):
    assert reply(read(text))[:2] == (reasoning, content)


def test_text_is_held_only_while_it_could_be_something_else():
    parser = unspool.MessageParser(HERMES)
    assert parser.feed("a <to") == [Content("a")]
    assert parser.feed("p") == [Content(" "), Content("<top")]
    assert parser.feed(" <think") == [Content(" <think")]
    assert unspool.MessageParser(unspool.Format()).feed(" <tool \n") == [Content(" <tool \n")]
    assert unspool.MessageParser(HERMES, tools=[]).feed("a <tool_ \n") == [Content("a <tool_ \n")]
    assert unspool.MessageParser(get_format("llama3_json")).feed('{"answer"') == [Content('{"answer"')]


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("<|im_start|>assistant\n<think>\n", "a</think>b", ("a", "b", [])),
        ("<|im_start|>assistant\n<think>\nSo far", " so good</think>b", (" so good", "b", [])),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", "  b", ("", "  b", [])),
        ("<|im_start|>user\n<think>\nwhat?<|im_end|>\n<|im_start|>assistant\n", "b", ("", "b", [])),
        ("<|im_start|>assistant\n<think>\nThe <think> and <s> tags", ".</think>b", (".", "b", [])),
        ("[TOOL_RESULTS]doc:\n<think> opens[/TOOL_RESULTS]", "b", ("", "b", [])),
        ("<|im_start|>assistant\n<thi", "nk>a</think>b", ("a", "b", [])),
        ("User: what does <think> mean?\nAssistant:", " b", ("", " b", [])),
        (f"System: write {CALL}\nAssistant:", "<think>a</think>b", ("a", "b", [])),
        ('<|im_start|>assistant\n<tool_call>\n{"name": "tide", "arguments": {"po', 'rt": "Oban"}}', ("", "", OBAN)),
        (f"<|im_start|>assistant\n{CALL}", "b", ("", "b", [])),
    ],
)
def test_the_prompt_says_where_the_output_starts(prompt, text, expected):
    assert reply(read(text, prompt=prompt)) == expected


def test_r1_starts_in_reasoning_only_without_a_prompt():
    r1 = get_format(reasoning="deepseek_r1")
    assert reply(read("a</think>b", r1)) == reply(read("<think>a</think>b", r1)) == ("a", "b", [])
    assert reply(read("b", r1, prompt="<｜Assistant｜>")) == ("", "b", [])


@pytest.mark.parametrize(("format", "call"), [(HERMES, CALL), (QWEN, TAGGED)])
class TestRehearsals:
    def test_a_call_stays_reasoning_if_the_closer_follows(self, format, call):
        assert reply(read(f"<think>Try {call} no.</think>B", format)) == (f"Try {call} no.", "B", [])

    def test_it_is_real_if_the_turn_stops_first(self, format, call):
        assert reply(read(f"<think>Try\n{call}\n{call}", format)) == ("Try", "", OBAN * 2)

    def test_it_is_not_real_if_the_turn_is_cut(self, format, call):
        assert reply(read(f"<think>Try {call}", format, finish="length")) == (f"Try {call}", "", [])

    def test_it_is_held_whatever_the_hold(self, format, call):
        assert unspool.MessageParser(format, hold=0).feed(f"<think>Try {call} no") == [Reasoning("Try")]

    def test_a_closer_in_its_value_is_text(self, format, call):
        quoting = call.replace("Oban", "</think>")
        assert reply(read(f"<think>{quoting} no</think>B", format)) == (f"{quoting} no", "B", [])

    @pytest.mark.parametrize("real", [False, True])
    def test_an_unfinished_one_does_not_hide_the_closer(self, format, call, real):
        begun = call[: call.index("Oban") + 2]
        assert reply(read(f"<think>{begun}</think>B{call * real}", format)) == (begun, "B", OBAN * real)

    @pytest.mark.parametrize("fence", ["```", "~~~~"])
    def test_a_fenced_call_is_an_example(self, format, call, fence):
        example = f"Like so:\n{fence}xml\n{call}\n{fence}"
        assert reply(read(example, format)) == ("", example, [])
        assert reply(read(f"{example}\n{call}", format)) == ("", example, OBAN)

    def test_it_is_real_if_the_fence_never_closes(self, format, call):
        assert reply(read(f"```\n{call}", format)) == ("", "```", OBAN)


def test_a_content_opener_closes_reasoning():
    cohere = get_format("command_r7b", "command_r7b")
    assert reply(read("<|START_THINKING|>a<|START_RESPONSE|>b<|END_RESPONSE|>", cohere)) == ("a", "b", [])


def test_a_cut_call_is_a_problem_and_earlier_calls_stay():
    message = read(f"A\n{TAGGED}\n{UNFINISHED}", QWEN, finish="length")
    assert reply(message) == ("", "A", OBAN)
    assert [(problem.kind, problem.raw) for problem in message.problems] == [("truncated", UNFINISHED)]
    assert message.finish_reason == "length"


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "tide", "arguments": {"port": [1,,2]}}',
        '{"name": "tide", "arguments": {"port": NaN}}',
        '{"name": "tide", "arguments": {"port": "Oban}}\n',
        '{"name": "tide", "arguments": {"port": "\\d"}}',
        '{"name": "tide", "arguments": ["Oban"]}',
        '{"name": "tide", "port": "Oban"}',
        '{"arguments": {}}',
        BODY + "]",
        "not json",
        '{"name": "' + "n" * 257 + '", "arguments": {}}',
        '{"name": "tide", "arguments": {"a": ' + "[" * 128 + "]" * 128 + "}}",
    ],
)
def test_a_malformed_call_becomes_content_and_spares_the_next(body):
    bad = f"<tool_call>{body}</tool_call>"
    message = read(bad + CALL)
    assert reply(message) == ("", bad, OBAN)
    assert [(problem.kind, problem.raw) for problem in message.problems] == [("malformed", bad)]


@pytest.mark.slow
def test_a_call_past_the_size_limit_is_malformed():
    text = CALL.replace("Oban", "x" * 2**24)
    message = unspool.parse(text, HERMES)
    assert (message.content == text, kinds(message)) == (True, ["malformed"])
    assert "longer than" in message.problems[0].detail


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, f"<tool_call>\n{BODY}\n"),
        (HERMES, f"<tool_call>\n{BODY}\n</tool_"),
        (HERMES, f"<tool_call>{CALL}"),
        (HERMES, f"{CALL}\n</tool_call>"),
        (HERMES, f"<think></think></think>{CALL}"),
        (HERMES, '<tool_call>{"name": "tide", "arguments": "{\\"port\\": \\"Oban\\"}"}</tool_call>'),
        (QWEN, f"{FUNCTION}\n</tool_call>"),
        (QWEN, TAGGED.replace("<function=tide>\n", "<function=tide>\n" * 2)),
        (QWEN, TAGGED.replace("<parameter=port>\n", "<parameter=port>\n" * 2)),
        (GLM, "<tool_call>tide<arg_key><arg_key>port</arg_key><arg_value>Oban</arg_value></tool_call>"),
        (GLM, "<tool_call>tide\n<arg_key>port</arg_key><arg_value>Oban\n</tool_call>"),
        (HARMONY, '<|channel|>commentary to=functions.tide<|message|><|message|>{"port":"Oban"}'),
        (QWEN, f"<tool_call>\n{FUNCTION}"),
        (QWEN, f"<tool_call>\n{TAGGED}"),
        (QWEN, TAGGED.replace("</function>\n", "")),
        (QWEN, TAGGED.replace("</parameter>\n", "")),
        (QWEN, TAGGED.replace("</parameter>\n", "</parameter>\n" * 2)),
        (QWEN, TAGGED.replace("</function>\n", "</function>\n" * 2)),
        (get_format("glm45"), "<tool_call>tide<arg_key>port</arg_key><arg_value>Oban</arg_value>"),
        (get_format("gemma4"), '<|tool_call><|tool_call>call:tide{port:<|"|>Oban<|"|>}<tool_call|>'),
        (get_format("mistral"), f"[TOOL_CALLS][{BODY}"),
        (get_format("minimax_m2"), '<invoke name="tide"><parameter name="port">Oban</parameter></invoke>'),
        (
            HARMONY,
            '<|channel|>final<|message|><|end|><|channel|>commentary to=functions.tide<|message|>{"port":"Oban"}',
        ),
    ],
)
def test_slips_are_repaired_and_noted(format, text):
    message = read(text, format)
    assert reply(message) == ("", "", OBAN)
    assert set(kinds(message)) == {"repaired"}


def test_a_missing_closer_is_not_repaired_when_the_turn_is_cut():
    assert kinds(read(f"<tool_call>{BODY}", finish="length")) == ["truncated"]


def test_a_call_to_another_tool_is_passed_on_and_noted():
    message = read(CALL, tools=[tool("ring")])
    assert (reply(message)[2], kinds(message)) == (OBAN, ["unknown_tool"])


def test_a_recipient_outside_functions_is_only_a_problem():
    text = "<|channel|>analysis to=browser.open<|message|>{}"
    message = read(text, HARMONY)
    assert reply(message) == ("", "", [])
    assert [(problem.kind, problem.raw) for problem in message.problems] == [("unknown_tool", text)]


@pytest.mark.parametrize(
    ("calls", "text", "tools", "is_call"),
    [
        ("llama3_json", BODY, None, True),
        ("llama3_json", BODY, [tool("ring")], False),
        ("llama3_json", f'{{"example": {BODY}}}', TOOLS, False),
        ("llama3_json", '{"name": "tide"}', None, False),
        ("llama3_json", '{"name": "tide", "type": "neap", "id": 3}', TOOLS, False),
        ("llama3_json", f'{{"a": [null, {BODY}]}}', TOOLS, False),
        ("pythonic", '[tide(port="Oban")]', None, True),
        ("pythonic", '[tide(port="Oban")', TOOLS, False),
        ("pythonic", '[tide(port="Oban"), other()]', TOOLS, False),
        ("pythonic", "[tide(port=__import__('os'))]", TOOLS, False),
        ("pythonic", "rows[tide()] and [a link](url)", None, False),
        ("xlam", "[]", TOOLS, False),
    ],
)
def test_a_call_with_no_marker(calls, text, tools, is_call):
    assert reply(read(text, get_format(calls), tools)) == (("", "", OBAN) if is_call else ("", text, []))


def test_a_short_call_arrives_whole():
    parser = unspool.MessageParser(HERMES)
    assert parser.feed(CALL[:-1]) == []
    events = parser.feed(">")
    assert events == [CallStart(0, events[0].id, "tide"), CallArguments(0, '{"port": "Oban"}'), CallEnd(0, True)]


def test_a_call_that_breaks_off_after_streaming_keeps_its_index():
    parser = unspool.MessageParser(HERMES, hold=0)
    events = run(parser, ['<tool_call>{"name": "tide", "arguments": {"port": ', "oops}}</tool_call>", CALL])
    assert [event for event in events if isinstance(event, CallEnd)] == [CallEnd(0, False), CallEnd(1, True)]
    assert reply(parser.message)[2] == OBAN


def test_a_value_streams_once_its_type_is_out_of_doubt():
    parser = unspool.MessageParser(QWEN, [tool("tide", {"port": {"type": ["string", "null"]}})], hold=0)
    assert parser.feed("<tool_call><function=tide><parameter=port>nu")[1:] == [CallArguments(0, '{"port": ')]
    assert parser.feed("ll and void") == [CallArguments(0, '"null and void')]


@pytest.mark.parametrize(
    ("schema", "raw", "expected"),
    [
        ({"type": "string"}, "12", '"12"'),
        ({"type": "string"}, '"a"', '"\\"a\\""'),
        ({"type": "integer"}, " 12 ", "12"),
        ({"type": "integer"}, "1.5", '"1.5"'),
        ({"type": "integer"}, "007", '"007"'),
        ({"type": "integer"}, "true", '"true"'),
        ({"type": "integer"}, "6*7", '"6*7"'),
        ({"type": "number"}, "0.10000000000000000001", "0.10000000000000000001"),
        ({"type": "number"}, "+.5", "0.5"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": ["string", "integer"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "None", "null"),
        ({"enum": [1, 2]}, "2", "2"),
        ({"enum": ["1", "2"]}, "2", '"2"'),
        ({"const": True}, "True", "true"),
        ({"oneOf": [{"type": "null"}, {"type": "array"}]}, "('a', 1,)", '["a", 1]'),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "12", '"12"'),
        ({"$ref": "#/$defs/loop"}, "[]", "[]"),
        ({"$ref": "#/$defs/loop"}, "12", '"12"'),
        ({"type": "object"}, '{"a": "\\/"}', '{"a": "\\/"}'),
        ({"type": "object"}, '{"a": 1} x', '"{\\"a\\": 1} x"'),
        ({"type": 7, "anyOf": "what", "$ref": "#/nowhere"}, "12", "12"),
        (None, '"a"', '"a"'),
        (None, "[1]", "[1]"),
        (None, "True", '"True"'),
    ],
)
def test_untyped_values_take_their_type_from_the_schema(schema, raw, expected):
    definitions = {"$defs": {"loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "array"}]}}}
    tools = None if schema is None else [tool("tide", {"port": schema}, **definitions)]
    assert read(TAGGED.replace("Oban", raw), QWEN, tools).tool_calls[0].arguments == f'{{"port": {expected}}}'


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        (r"'\x41\101\u00e9\U0001F980\N{SNOWMAN}\d'", "AAé🦀☃\\d"),
        (r"'\ud83e\udd80'", "🦀"),
        (r"r'\n\''", "\\n\\'"),
        ('"""a "b"\nc"""', 'a "b"\nc'),
        ("{1: (0x1F, 1_000, 5., null)}", {"1": [31, 1000, 5.0, None]}),
    ],
)
def test_python_literals(literal, value):
    assert reply(read(f"[tide(port={literal})]", get_format("pythonic")))[2] == [("tide", {"port": value})]


def test_ids_have_the_form_that_the_template_takes_back():
    def ids(text, calls, prompt=""):
        return [call.id for call in read(text, get_format(calls), prompt=prompt).tool_calls]

    first, second = ids("[TOOL_CALLS]ring[CALL_ID]abcDEF123[ARGS]{}" * 2, "mistral")
    assert first == "abcDEF123" and re.fullmatch("[a-zA-Z0-9]{9}", second)
    assert ids('[TOOL_CALLS][{"name": "ring", "arguments": {}, "id": "abcDEF123"}]', "mistral") != ["abcDEF123"]
    kimi = "<|tool_call_begin|>functions.ring:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
    assert ids(kimi * 2, "kimi_k2", prompt=kimi * 3 + "<|im_middle|>") == ["functions.ring:3", "functions.ring:4"]
    assert ids(kimi.replace(":0", ":7"), "kimi_k2") == ["functions.ring:7"]


def test_text_after_an_end_marker_is_kept_as_a_problem():
    message = read("<|channel|>final<|message|>Hi<|return|>more", HARMONY, finish="length")
    assert (message.content, message.finish_reason, message.problems[0].raw) == ("Hi", "stop", "more")


def test_to_dict_is_an_openai_message():
    message = read(f"<think>a</think>{CALL}")
    function = {"name": "tide", "arguments": '{"port": "Oban"}'}
    calls = [{"id": message.tool_calls[0].id, "type": "function", "function": function}]
    assert message.to_dict() == {"role": "assistant", "content": None, "reasoning_content": "a", "tool_calls": calls}


def test_events_are_values():
    events = run(unspool.MessageParser(HERMES), [f"<think>a</think>a{CALL}"])
    assert pickle.loads(pickle.dumps(events)) == events
    assert len(set(events)) == 5
    assert repr(events[-1]) == "CallEnd(index=0, complete=True)"


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: unspool.parse("", "hermes"), "get_format"),
        (lambda: unspool.parse(b"", HERMES), "must be a str"),
        (lambda: unspool.parse("", HERMES, prompt=[1]), "prompt must be"),
        (lambda: unspool.parse("", HERMES, tools=TOOLS[0]), "must be a list"),
        (lambda: unspool.parse("", HERMES, tools=[{"function": {}}]), r"tools\[0\]"),
        (lambda: unspool.parse("", HERMES, finish_reason="abort"), "'stop' or 'length'"),
        (lambda: unspool.MessageParser(HERMES, hold=-1), "hold must be"),
    ],
)
def test_mistakes_name_their_cause(mistake, cause):
    with pytest.raises(unspool.UnspoolError, match=cause):
        mistake()


def test_a_mistake_loses_nothing():
    parser = unspool.MessageParser(HERMES)
    parser.feed("a <tool")
    with pytest.raises(unspool.InputError):
        parser.finish("abort")
    parser.finish()
    with pytest.raises(unspool.InputError, match="finished"):
        parser.feed("b")
    assert parser.message.content == "a <tool"


def test_a_prompt_may_end_inside_a_marker():
    functionary = get_format("functionary_v32")
    assert reply(read("all\nhi", functionary, [], "<|end_header_id|>\n\n>>>")) == ("", "hi", [])
    assert reply(read(CALL[5:], prompt="<|im_start|>assistant\n" + CALL[:5])) == ("", "", OBAN)


def test_an_argument_may_be_named_by_its_tag():
    call = unspool.formats.CallSyntax(unspool.formats.Tagged("<{key}>", "</{key}>"), head="<do={name}>", tail="</do>")
    assert reply(read("<do=tide><port>Oban</port></do>", unspool.Format(calls=[call]))) == ("", "", OBAN)


def test_a_list_may_start_in_the_prompt():
    message = read('port="Oban")]', get_format("pythonic"), prompt="<|eot|>[ring(), tide(")
    assert reply(message) == ("", "", OBAN)


@pytest.mark.parametrize("calls", ["qwen3_coder", "glm45", "minimax_m2", "deepseek_v32", "kimi_k3", "minimax_m3"])
def test_closing_markers_quoted_in_code_do_not_end_a_value(calls):
    format = get_format(calls)
    syntax = usual_syntax(format)
    closer, tail, close = (
        fill(part, key="port").strip() for part in (syntax.arguments.close, syntax.tail, syntax.close)
    )
    for quoted in {tail + close, closer + tail if close else closer, closer + close}:
        meant = [("tide", {"port": f'END = "{quoted}" + x'})]
        assert reply(read(write_turn(format, calls=meant), format)) == ("", "", meant)


def test_a_rehearsal_is_not_completed_by_a_mention_of_its_closer():
    begun, answer = "<tool_call>tide<arg_key>port</arg_key><arg_value>Ob, no.", "Calls end with </tool_call>"
    assert reply(read(f"<think>{begun}</think>{answer}", GLM)) == (begun, answer, [])


def test_fences_still_count_after_reasoning_that_never_closed():
    example = f"Like:\n```\n{CALL}\n```"
    assert reply(read(f"<think>a\n{CALL}\n{example}")) == ("a", example, OBAN)


@pytest.mark.parametrize("mark", ["> ", "- ", "1. "])
def test_a_fence_may_stand_in_a_list_or_a_quote(mark):
    example = f"{mark}```\n{CALL}\n{mark}```"
    assert reply(read(example)) == ("", example, [])


@pytest.mark.parametrize(
    "between", ["<|end|>assistant", "<|end|><|start|>", "<|start|>assistant", "<|call|><|start|>assistant", ""]
)
def test_a_harmony_header_counts_with_part_of_its_frame_missing(between):
    analysis = f"<|channel|>analysis<|message|>a{between}"
    answer = read(f"{analysis}<|channel|>final<|message|>b", HARMONY)
    assert (reply(answer), set(kinds(answer))) == (("a", "b", []), {"repaired"})
    call = '<|channel|>commentary to=functions.tide<|message|>{"port": "Oban"}'
    assert reply(read(analysis + call, HARMONY)) == ("a", "", OBAN)


def test_a_harmony_call_can_be_rehearsed():
    thought = "Maybe <|channel|>commentary to=functions.ring<|message|>{} no."
    assert reply(read(f"<|channel|>analysis<|message|>{thought}<|end|>", HARMONY)) == (thought, "", [])


@pytest.mark.parametrize(
    ("format", "text"),
    [(GLM, "Use <tool_call> and </tool_call>."), (GLM, "<tool_call>...</tool_call>"), (QWEN, "It is <function=ring>")],
)
def test_markers_named_in_prose_are_no_call(format, text):
    assert reply(read(text, format)) == ("", text, [])


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ("hermes", '<tool_call>{"name": "ring", "arguments": null}</tool_call>'),
        ("hermes", '<tool_call>{"name": "ring", "arguments": ""}</tool_call>'),
        ("kimi_k2", "<|tool_call_begin|>functions.ring<|tool_call_argument_begin|><|tool_call_end|>"),
        ("mistral", "[TOOL_CALLS]ring[ARGS]"),
        ("mistral", '[TOOL_CALLS]{"name": "ring"}'),
        ("harmony", "<|channel|>commentary to=functions.ring<|message|><|call|>"),
        ("deepseek_v32", '<｜DSML｜invoke name="ring">\n{}\n</｜DSML｜invoke>'),
    ],
)
def test_ways_to_give_no_arguments(calls, text):
    assert reply(read(text, get_format(calls))) == ("", "", [("ring", {})])


def test_missing_arguments_are_not_made_up():
    mistral = get_format("mistral")
    assert kinds(read("[TOOL_CALLS]tide[ARGS]", mistral)) == ["malformed"]
    assert kinds(read("[TOOL_CALLS]ring[ARGS]", mistral, finish="length")) == ["truncated"]


def test_the_answer_may_go_on_after_a_call_that_lacks_its_closer():
    assert reply(read(f"<tool_call>{BODY}\nDone.")) == ("", "Done.", OBAN)
