"""Formats that no built-in has are derived, and turns that the derivation never saw are read back with them."""

import json
import re
from dataclasses import replace

import pytest

import unspool
from tests.support.templates import (
    CONTENT,
    EOS,
    HERMES,
    JSON,
    OBJECT,
    POSITIONAL,
    VALUE,
    arguments,
    calls,
    chat,
    reasoning,
)
from unspool import derive_format
from unspool.derivation.derive import examine
from unspool.errors import TemplateError, UnspoolWarning
from unspool.formats import Format, JsonObject, ReasoningSyntax, catalog
from unspool.formats.writing import call_opener
from unspool.templates import ChatTemplate

pytestmark = pytest.mark.filterwarnings("error::unspool.UnspoolWarning")
START = "<|start|>assistant"

NESTED = """{% macro xml(v) %}{% if v is mapping %}{% for k, x in v.items() %}<{{ k }}>{{ xml(x) }}</{{ k }}>\
{% endfor %}{% elif v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}<li>{{ xml(x) }}</li>{% endfor %}\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
BRACED = """{% macro b(v) %}{% if v is mapping %}{{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ b(x) }}\
{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}{% elif v is string %}<q>{{ v }}<q>{% elif v is iterable %}[\
{% for x in v %}{{ b(x) }}{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}\
{% endmacro %}"""
KEYWORDS = "{{ c.name }}(" + arguments("{{ k }}={{ v | tojson }}", ", ") + ")"

CALLS = {
    "object": calls(f"<act>{OBJECT}</act>"),
    "object without a closer": calls(f"<|act|>{OBJECT}"),
    "object a line": calls(OBJECT, "<acts>\n", "\n", "\n</acts>"),
    "list": calls(OBJECT, "<ACTS>[", ", ", "]</ACTS>"),
    "other keys": calls("@@{{ {'with': c.arguments, 'do': c.name, 'ref': t.id} | tojson }}@@", separator="\n"),
    "name as the key": calls("{{ {c.name: c.arguments} | tojson }}", "⟦do⟧[", ", ", "]⟦/do⟧"),
    "the whole tool call": calls("<act>{{ t | tojson }}</act>"),
    "list in an object": calls(OBJECT, '<act>{"calls": [', ", ", "]}</act>"),
    "arguments in a string": calls("<act>{{ {'name': c.name, 'arguments': c.arguments | tojson} | tojson }}</act>"),
    "fenced object": calls(f"\n```tool\n{OBJECT}\n```"),
    "header": calls("<do={{ c.name }}>" + JSON + "</do>"),
    "header with an id": calls("<|a|>{{ t.id }}<|b|>{{ c.name }}<|c|>" + JSON + "<|d|>", "<|calls|>"),
    "header with a counter": calls('<do n="{{ loop.index }}" tool="{{ c.name }}">' + JSON + "</do>"),
    "header in prose": calls("{{ '\\nAction: ' }}{{ c.name }}\nAction Input: " + JSON),
    "header of elements": calls("<use>\n<tool>{{ c.name }}</tool>\n<args>\n" + JSON + "\n</args>\n</use>"),
    "name in the closer": calls("<do:{{ c.name }}>" + JSON + "</do:{{ c.name }}>"),
    "name twice": calls("<|to|>{{ c.name }}<|json|>" + OBJECT + "<|done|>"),
    "tagged": calls(
        '<do f="{{ c.name }}">' + arguments('<a k="{{ k }}">' + VALUE + "</a>") + "</do>", "<x>", "", "</x>"
    ),
    "tagged and padded": calls("[DO {{ c.name }}]\n" + arguments("[ARG {{ k }}]\n" + VALUE + "\n[/ARG]\n") + "[/DO]"),
    "tagged and indented": calls(
        "<do={{ c.name }}>\n" + arguments("    <a={{ k }}>" + VALUE + "</a>\n") + "</do>", separator="\n"
    ),
    "tagged in pairs": calls("<do>{{ c.name }}\n" + arguments("<k>{{ k }}</k>\n<v>" + VALUE + "</v>\n") + "</do>"),
    "tagged with types": calls(
        "<do>{{ c.name }}"
        + arguments("<k>{{ k }}</k><t>{{ 'text' if v is string else 'json' }}</t><v>" + VALUE + "</v>")
        + "</do>"
    ),
    "tagged with JSON values": calls("<do={{ c.name }}>" + arguments("<a={{ k }}>{{ v | tojson }}</a>") + "</do>"),
    "tagged by key alone": calls("<do={{ c.name }}>" + arguments("<{{ k }}>" + VALUE + "</{{ k }}>") + "</do>"),
    "tagged by tokens": calls("<|do|>{{ c.name }}" + arguments("<|key|>{{ k }}<|is|>" + VALUE + "<|ok|>") + "<|od|>"),
    "tagged by key": calls(
        "<do><tool>{{ c.name }}</tool><with>" + arguments("<{{ k }}>" + VALUE + "</{{ k }}>") + "</with></do>"
    ),
    "tagged or empty": calls(
        '<do f="{{ c.name }}"{% if c.arguments %}>' + arguments("<a={{ k }}>" + VALUE + "</a>") + "</do>"
        "{% else %}/>{% endif %}"
    ),
    "arguments only if any": calls("<do>{{ c.name }}{% if c.arguments %}<with>" + JSON + "{% endif %}</do>"),
    "nested": NESTED + calls('<do f="{{ c.name }}">{{ xml(c.arguments) }}</do>'),
    "braced": BRACED + calls("<do>run:{{ c.name }}{{ b(c.arguments) }}</do>"),
    "keywords": calls(KEYWORDS, "<py>", "\n", "</py>"),
    "keywords in a list": calls(KEYWORDS, "<|py|>[", ", ", "]<|yp|>"),
    "keywords in a fence": calls("print(api." + KEYWORDS + ")", "\n```tool_code\n", "\n", "\n```"),
}

THINKING = {
    "tags": reasoning("<muse>\n", "\n</muse>\n\n") + CONTENT,
    "another field": reasoning("[PLAN]", "[DONE]", "thinking") + CONTENT,
    "odd brackets": reasoning("◁muse▷", "◁/muse▷") + CONTENT,
    "headings": reasoning("## Thinking\n\n", "\n\n## Response\n\n") + CONTENT,
    "always a block": "<muse>{{ m.reasoning_content }}</muse>" + CONTENT,
    "wrapped answer": reasoning("<muse>", "</muse>\n") + "{% if m.content %}<say>\n{{ m.content }}\n</say>{% endif %}",
    "always wrapped": reasoning("<muse>", "</muse>\n") + "<say>" + CONTENT + "</say>",
    "messages": reasoning("<|mind|>", "<|over|><|start|>assistant\n")
    + "{% if m.content %}<|say|>{{ m.content }}{% endif %}",
}

ARGUMENTS = {
    "path": "/tmp/é.py",
    "text": '  x = {"a": [1]}\n\n\treturn x < 2\n',
    "zip": "01234",
    "count": 7,
    "deep": {"on": False, "rows": [{"n": 1.5}, {"n": 2.5}]},
}
ROWS = {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "number"}}}}
PROPERTIES = {
    **{key: {"type": "string"} for key in ("path", "text", "zip")},
    "count": {"type": "integer"},
    "deep": {"type": "object", "properties": {"on": {"type": "boolean"}, "rows": ROWS}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": PROPERTIES}}}
    for name in ("write_file", "sleep")
]
MADE = [("write_file", ARGUMENTS), ("sleep", {}), ("write_file", {"path": "b"})]


def round_trip(source, thought="", content="", made=(), **variables):
    template, ask = ChatTemplate(source), {"role": "user", "content": "Go."}
    tool_calls = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": json.dumps(values)}}
        for index, (name, values) in enumerate(made)
    ]
    turn = {"role": "assistant", "content": content, "reasoning": thought, "tool_calls": tool_calls}
    prompt = template.render_request([ask], TOOLS, **variables)
    whole = template.render_request([ask, turn], TOOLS, add_generation_prompt=False, **variables)
    output = whole.removeprefix(prompt).rstrip().removesuffix(EOS)
    message = unspool.parse(output, derive_format(source, eos_token=EOS), tools=TOOLS, prompt=prompt)
    return message.reasoning, message.content.strip(), [(c.name, json.loads(c.arguments)) for c in message.tool_calls]


@pytest.fixture
def no_catalog(monkeypatch):
    monkeypatch.setattr(catalog, "CALLS", {})
    monkeypatch.setattr(catalog, "REASONING", {})
    examine.cache_clear()
    yield
    examine.cache_clear()


@pytest.mark.parametrize("name", CALLS)
def test_calls_in_a_new_format_are_read_back(name):
    source = chat(THINKING["tags"] + CALLS[name])
    assert round_trip(source, made=MADE) == ("", "", MADE)
    assert round_trip(source, "Hm.", "On it.", MADE[:1]) == ("Hm.", "On it.", MADE[:1])


@pytest.mark.parametrize("name", THINKING)
def test_reasoning_in_a_new_format_is_read_back(name):
    source = chat(THINKING[name] + CALLS["object"])
    for turn in (("Hm.\nSo.", "Yes.", []), ("", "Yes.", []), ("Hm.", "", MADE), ("Hm.", "Yes.", MADE), ("", "", MADE)):
        assert round_trip(source, *turn) == turn


@pytest.mark.parametrize("eos_token", [EOS, "", "</s>"])
def test_the_end_of_a_turn_is_found_whatever_the_end_token(eos_token):
    format = derive_format(chat(CONTENT + CALLS["object"]), eos_token=eos_token)
    assert (format.end, format.calls[0].tail, format.calls[0].close) == ((EOS,), "</act>", "")


def test_a_plain_template_gives_plain_text():
    assert derive_format(chat()) == Format(end=(EOS,), turn_start=START)


def test_a_prompt_that_is_added_unasked_is_no_part_of_the_turn():
    source = chat(CONTENT + CALLS["object"]).replace("if add_generation_prompt", "if true")
    assert derive_format(source) == derive_format(chat(CONTENT + CALLS["object"]))


def test_calls_that_only_earlier_turns_show():
    source = chat(CONTENT + "{% if not loop.last %}" + CALLS["object"] + "{% endif %}")
    assert derive_format(source) == derive_format(chat(CONTENT + CALLS["object"]))


@pytest.mark.parametrize(
    ("turn", "prefill", "starts_open"),
    [
        (CONTENT, "<muse>\n", True),
        (CONTENT, "{% if enable_thinking is false %}<muse>\n\n</muse>{% endif %}", False),
        (CONTENT, "{{ '<muse>' if deep_thinking else '</muse>' }}", False),
        ("{{ m.content.split('</muse>')[-1] }}", "", False),
        ("<muse>{{ m.reasoning_content }}</muse>" + CONTENT, "<muse>", True),
    ],
)
def test_reasoning_that_shows_in_the_prompt_or_is_cut_from_history(turn, prefill, starts_open):
    assert derive_format(chat(turn, prefill)).reasoning == ReasoningSyntax("<muse>", "</muse>", starts_open)


def test_a_prompt_that_closes_an_empty_block_shows_both_markers():
    block = "<|mind>thought\n<mind|>"
    format = derive_format(chat("{% if loop.last %}" + block + "{% endif %}" + CONTENT, block))
    assert format.reasoning == ReasoningSyntax("<|mind>thought\n", "<mind|>")


def test_a_last_answer_that_is_taken_for_a_prefill_is_no_answer():
    format = derive_format(chat("{% if loop.last %}<muse>{% endif %}" + CONTENT, "<muse>"))
    assert format == Format(ReasoningSyntax("<muse>", "</muse>", starts_open=True), end=(EOS,), turn_start=START)


@pytest.mark.parametrize("brackets", [("[[", "]]"), ("<<", ">>"), ("«", "»"), ("@@", "@@"), ("[|", "|]")])
def test_markers_in_any_brackets(brackets):
    source = chat(THINKING["always a block"] + CALLS["tagged in pairs"])
    source = re.sub(r"<(/?\w+)>", lambda tag: tag[1].replace("k", "key").replace("v", "value").join(brackets), source)
    assert round_trip(source, "Hm.", "Yes.", MADE) == ("Hm.", "Yes.", MADE)


def test_a_marker_that_the_prompt_supplies_for_the_first_call():
    turn = "{% if m.content %}=>say\n{{ m.content }}{% endif %}" + calls("=>{{ c.name }}\n" + JSON)
    for made in (MADE, []):
        assert round_trip(chat(turn, "=>"), "", "Yes.", made) == ("", "Yes.", made)
    assert round_trip(chat(turn, "=>"), made=MADE) == ("", "", MADE)


def test_a_call_is_not_taken_from_the_way_that_text_arguments_are_passed_through():
    passed = "{% if c.arguments is string %}{{ c.arguments }}{% else %}" + arguments("<a={{ k }}>" + VALUE + "</a>")
    format = derive_format(chat(CONTENT + calls("<do={{ c.name }}>" + passed + "{% endif %}</do>")))
    assert format.calls[0].arguments.reader == "tagged"


def test_a_prompt_that_opens_the_answer_opens_no_reasoning():
    format = derive_format(chat("<say>" + CONTENT + "</say>", "<say>"))
    assert format.reasoning is None
    assert unspool.parse("Yes.</say>", format, prompt="<|start|>assistant\n<say>").content == "Yes."


def test_markers_in_the_source_that_are_never_rendered_decide_nothing():
    source = chat() + "{% if false %}<tool_call></tool_call><think></think>{% endif %}"
    assert derive_format(source) == derive_format(chat())


def test_a_built_in_is_preferred_and_keeps_the_templates_end():
    format = derive_format(HERMES)
    assert tuple(replace(syntax, written=None) for syntax in format.calls) == unspool.get_format("hermes").calls
    assert format.end == (EOS,)


def test_no_built_in_is_needed(no_catalog):
    assert round_trip(HERMES, "Hm.", "Yes.", MADE) == ("Hm.", "Yes.", MADE)


def test_a_lenient_built_in_writes_calls_as_the_template_does():
    format = derive_format(chat(CONTENT + calls(OBJECT, "[TOOL_CALLS][", ", ", "]")))
    assert call_opener(format) == '[TOOL_CALLS][{"name": "'
    assert len(format.calls) == len(catalog.CALLS["mistral"].format.calls)


def test_a_built_in_with_the_same_opener_but_other_keys_is_passed_over():
    format = derive_format(
        chat(CONTENT + calls("<tool_call>{{ {'tool': c.name, 'in': c.arguments} | tojson }}</tool_call>"))
    )
    assert isinstance(keys := format.calls[0].arguments, JsonObject)
    assert (keys.name_key, keys.arguments_keys[0]) == ("tool", "in")


def test_a_marker_that_only_the_prompt_asks_for_is_read_too():
    source = "Call tools as functools[...]." + chat(CONTENT + calls(OBJECT, separator=","))
    call = '{"name": "sleep", "arguments": {}}'
    for output in (call, f"functools[{call}]"):
        message = unspool.parse(output, derive_format(source), tools=TOOLS)
        assert (message.content, [call.name for call in message.tool_calls]) == ("", ["sleep"])


@pytest.mark.parametrize(
    ("call", "call_id"),
    [
        ("{% if t.id | length != 9 %}{{ raise_exception('no') }}{% endif %}<do>" + OBJECT, "{random:9}"),
        ("<do>{{ c.name }}<id>{{ t.id[-9:] }}<with>" + JSON, "{random:9}"),
        ("<do>{{ t.id }}<with>" + JSON + "</do>", "functions.{name}:{index}"),
        ("<do>{{ c.name }}<id>{{ t.id }}<with>" + JSON, Format().call_id),
    ],
)
def test_ids_take_the_form_that_the_template_needs(call, call_id):
    assert derive_format(chat(CONTENT + calls(call))).call_id == call_id


def test_what_the_template_cannot_express_is_reported():
    unescaped = calls("{{ c.name }}(" + arguments("{{ k }}='{{ v }}'", ", ") + ")", "<py>", "\n", "</py>")
    statuses = {probe.name: probe.status for probe in examine(ChatTemplate(chat(CONTENT + unescaped))).probes}
    assert statuses["call"] == statuses["parallel calls"] == "passed"
    assert statuses["indented code"] == statuses["numbers and booleans"] == statuses["reasoning"] == "skipped"


def test_calls_that_cannot_be_read_back_are_an_error():
    with pytest.raises(TemplateError, match=r"probe 'call' is written as '<run>book_ferry .*--tool-call-parser"):
        derive_format(POSITIONAL)


def test_one_kind_of_value_that_is_not_read_back_is_a_warning():
    value = "{{ ('yes' if v else 'no') if v is boolean else v if v is string else v | tojson }}"
    source = chat(CONTENT + calls("<do={{ c.name }}>" + arguments("<a={{ k }}>" + value + "</a>") + "</do>"))
    with pytest.warns(UnspoolWarning, match="probe 'numbers and booleans'"):
        assert derive_format(source).reads_calls


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "no chat template"),
        ("Just words.", "no chat template"),
        ("{% if %}", "not valid Jinja: line 1"),
        ("{{ raise_exception('Ask nicely.') }}", "Ask nicely"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "runs too long"),
    ],
)
def test_a_template_that_does_not_work_is_an_error(source, reason):
    with pytest.raises(TemplateError, match=reason):
        derive_format(source)
