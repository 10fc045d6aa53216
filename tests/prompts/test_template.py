"""Rendering: as transformers does, within limits, and from a history in OpenAI's shape."""

import copy
import json
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.support.needs import need
from tests.support.templates import CONTENT, HERMES, JSON, calls, chat, reasoning
from unspool.decoding.checkpoint import Checkpoint
from unspool.errors import InputError, RequestError, TemplateError
from unspool.prompts import budget, sandbox
from unspool.templates import ChatTemplate

ASK = {"role": "user", "content": "Grüß <dich>"}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"id": "call_0123456789abc", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Ō"}'}}
HISTORY = [
    ASK,
    {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "High."},
]

FEATURES = """{{ bos_token }}
  {% for m in messages %}
    {% if m.role == 'skip' %}{% continue %}{% endif %}
    {% generation %}{{ m | tojson }}{{ m | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}{% endgeneration %}
    {% for a, b in m.items() %}{{ loop.length }}{{ loop.revindex }}{{ a ~ b }}{{ loop.last }}{% endfor %}
  {% endfor %}
{% set ns = namespace(seen=[]) %}{% set ns.seen = ns.seen + [(1, 2)] %}{{ ns.seen }}
{{ messages | map(attribute='role') | join(', ') }} {{ '%s=%03d' % ('a', 7) }} {{ '{:>4}'.format('x') }} {{ '-' * 3 }}
{{ '/'.join(messages | map(attribute='role')) }} {{ 'a\nb' | indent(2) }} {{ 'aba' | replace('a', 'cc') }} {{ 2 ** 5 }}
{% for x in [] %}{% else %}none{% endfor %} {{ strftime_now('%Y') | length }} {{ tools is none }} {{ pad_token }}
"""


def test_renders_as_transformers_does():
    utilities = need("transformers.utils.chat_template_utils")
    messages = [ASK, {"role": "skip"}, {"role": "assistant", "content": "Hi"}]
    wanted, _ = utilities.render_jinja_template([messages], chat_template=FEATURES, bos_token="<s>", pad_token="_")
    assert ChatTemplate(FEATURES, "<s>", special_tokens={"pad_token": "_"}).render(messages) == wanted[0]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ loop.first }}{{ loop.last }}{{ loop.last }}{{ loop.index }}{{ loop.index0 }}"
        "{% for c in m.role if c != 'i' %}{{ c }}{{ loop.last }}{% endfor %}{{ loop.index }}{% endfor %}",
        "{% for x in [none, none] %}{{ loop.last }}{% break %}{% endfor %}"
        "{% for x in [] %}{{ loop.first }}{% else %}none{% endfor %}",
        "{% set ns = namespace(n=0) %}{% for x in range(9) if ns.n < 3 %}{% set ns.n = ns.n + 1 %}{{ loop.last }}"
        "{% endfor %}",
        "{% for m in messages %}{{ loop['first'] }}{{ loop.last }}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop.first }}{% endfor %}",
        "{% for m in messages %}{{ '<' + m.role + '>' + ('a' + 'b') + loop.index | string }}{% endfor %}",
        "{{ 1 + 2 + 0.5 }}{{ [1] + [2] + messages[:1] }}{{ '<' + ('>' | safe) + '&' }}",
    ],
)
def test_loops_and_sums_are_as_in_transformers(source):
    utilities = need("transformers.utils.chat_template_utils")
    messages = [ASK, {"role": "skip"}, {"role": "assistant", "content": "Hi"}]
    wanted, _ = utilities.render_jinja_template([messages], chat_template=source)
    assert ChatTemplate(source).render(messages) == wanted[0]


def test_a_template_survives_pickling():
    template = ChatTemplate(HERMES, "<s>", "</s>", {"pad_token": "_"})
    prompt = template.render_request(HISTORY, TOOLS)
    assert pickle.loads(pickle.dumps(template)).render_request(HISTORY, TOOLS) == prompt


def test_jinja_is_imported_only_to_render():
    code = "import sys, unspool.templates as t; t.ChatTemplate('x'); sys.exit('jinja2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("sources", "with_tools", "without"),
    [
        ({"default": "d", "tool_use": "t", "rag": "r"}, "t", "d"),
        ({"default": "d"}, "d", "d"),
        ({"rag": "r", "tool_use": "t"}, "t", "t"),
        ({"rag": "r"}, "r", "r"),
    ],
)
def test_picks_among_named_templates(sources, with_tools, without):
    checkpoint = Checkpoint(sources, {"eos_token": "</s>"})
    assert [ChatTemplate.of(checkpoint, tools).source for tools in (True, False)] == [with_tools, without]
    assert ChatTemplate.of(checkpoint).eos_token == "</s>"
    assert ChatTemplate.of(Checkpoint()) is None


def test_the_source_must_be_text():
    with pytest.raises(InputError, match="source must be text"):
        ChatTemplate(None)


def doubling(start, step):
    return f"{{% set n = namespace(x={start}) %}}{{% for _ in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% set s = 'x' * 1000000 %}{% for _ in range(99999) %}{{ s }}{% endfor %}",
        "{% set s = 'x' * 1000000 %}{% set all %}{% for _ in range(99999) %}{{ s }}{% endfor %}{% endset %}",
        doubling("'x'", "n.x + n.x"),
        doubling("'x'", "n.x ~ n.x"),
        doubling("'xx'", "n.x.replace('x', 'xx')"),
        doubling("['x' * 999]", "[n.x, n.x]"),
        doubling("['x' * 999]", "n.x + n.x"),
        doubling("3", "n.x * n.x"),
        "{{ 'x' * 10 ** 10 }}",
        "{{ ['x' * 99999] * 99999 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ range(10 ** 9) | list }}",
        "{{ 'x' | center(10 ** 10) }}",
        "{{ 'x'.ljust(10 ** 10) }}",
        "{{ '%9999999999s' % 'x' }}",
        "{{ '{:9999999999}'.format('x') }}",
        "{{ ('\\n' * 99999) | indent(99999, blank=true) }}",
        "{{ range(99999) | join('x' * 99999) }}",
        "{{ ('x' * 99999).join('y' * 99999) }}",
        "{{ ('x' * 99999) | replace('x', 'y' * 99999) }}",
        "{{ [1] | tojson(indent=10 ** 10) }}",
        "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}",
    ],
    ids=lambda source: source[-50:],
)
def test_a_template_that_loops_or_explodes_is_stopped(source):
    with pytest.raises(TemplateError, match=r"was stopped|Range too big|cannot be compiled"):
        ChatTemplate(source).render([ASK])


@pytest.mark.parametrize(
    "source", ["{{ dict.update(messages[0], a=1) }}", "{{ [1].sort(key=range) }}", "{{ messages.__class__.__name__ }}"]
)
def test_a_template_reaches_nothing_but_its_data(source):
    with pytest.raises(TemplateError, match="unsafe"):
        ChatTemplate(source).render([ASK])


def test_a_template_may_change_lists_and_dicts():
    source = """{% set l, d = [3], {} %}{% set _ = l.append(d) %}{% do l.extend([1, 2]) %}{% do d.update(a=l.pop()) %}
        {%- do d.update([('b', '[true]' | from_json)]) %}{% do l.insert(0, d.setdefault('c', 0)) %}{{ l | tojson }}"""
    assert json.loads(ChatTemplate(source).render([ASK])) == [0, 3, {"a": 2, "b": [True], "c": 0}, 1]


@pytest.mark.parametrize(
    "change",
    [
        "messages.pop()",
        "messages[0].update(content='')",
        "messages[1].tool_calls[0].function.clear()",
        "tools[0].function.parameters.properties.update(a=1)",
        "tools.append(1)",
        "tools | indent",  # this filter starts with `+=`
        "extra.parts.append(1)",
    ],
)
@pytest.mark.parametrize("method", ["render", "render_request"])
def test_a_template_changes_only_its_own_copy(change, method):
    history, tools, extra = copy.deepcopy(HISTORY), copy.deepcopy(TOOLS), SimpleNamespace(parts=[])
    with suppress(TemplateError):
        getattr(ChatTemplate(f"{{{{ {change} }}}}"), method)(history, tools, extra=extra)
    assert (history, tools, extra.parts) == (HISTORY, TOOLS, [])


@pytest.mark.parametrize("target", ["tool.type", "tool.type | upper", "tool.type, rest"])
def test_a_block_that_is_assigned_to_a_member_changes_only_the_copy(target):
    source = f"{{% for tool in tools %}}{{% set {target} %}}AB{{% endset %}}{{{{ tool.type }}}}{{% endfor %}}"
    tools = copy.deepcopy(TOOLS)
    assert sandbox.render(source, {"messages": [], "tools": tools}).startswith("A")
    assert tools == TOOLS


@pytest.mark.parametrize(
    ("messages", "tools", "param"),
    [
        (None, None, "messages"),
        (["Hi"], None, "messages[0]"),
        ([{**ASK, 1: 2}], None, "messages[0]"),
        ([ASK, {"role": "assistant", "reasoning": ["Hm."]}], None, "messages[1].reasoning"),
        ([ASK, {"role": "assistant", "tool_calls": 1}], None, "messages[1].tool_calls"),
        ([ASK], ["tide"], "tools[0]"),
        ([ASK], [{"function": {"name": "tide", "parameters": "none"}}], "tools[0].function.parameters"),
    ],
)
def test_a_request_of_the_wrong_types_is_refused(messages, tools, param):
    with pytest.raises(RequestError) as refusal:
        ChatTemplate("{{ messages }}").render_request(messages, tools)
    assert refusal.value.param == param


# Each list is small when it is stored, and `top` is 2 ** 60 of them when it is read.
GROWN = """{% set top, twin = [], [] %}{% for root in (top, twin) %}{% set n = namespace(x=root) %}
    {% for _ in range(60) %}{% set inner = [] %}{% do n.x.extend([inner, inner]) %}{% set n.x = inner %}{% endfor %}
    {% endfor %}"""
READS = ["top", "top ~ ''", "top | string", "top | tojson", "top == twin", "top is eq(twin)", "twin[0] in top"]
READS += ["top.index(twin[0])", "'%s' % top", "'{}'.format(top)", "raise_exception(top)", "{}[top].x", "top | sort"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        *(f"{GROWN}{{{{ {read} }}}}" for read in READS),
        "{% set l = [1] %}{% for _ in range(99) %}{% do l.extend(l) %}{% endfor %}",
        "{% set l = [1] %}{% for x in l %}{% do l.append(x) %}{% endfor %}",
        "{% set l = [] %}{% do l.append(l) %}{{ l }}",
        "{{ ([[1]] * 300000) | sum(start=[]) }}",
        "{{ ([[1]] * 90000) | sum(start=[1] * 900000) }}",
        "{{ range(0, (2 ** 61 - 1) * 90000, 2 ** 61 - 1) | unique | list }}",
        "{{ dict.fromkeys(range(0, (2 ** 61 - 1) * 90000, 2 ** 61 - 1)) }}",
        "{{ ('x' * 7000000) | sort }}",
        "{{ ('x' * 7000000) | reject | list }}",
        "{{ ('x' * 9999) | sort(attribute='0.' * 99999 + '0') }}",
        "{{ ('x' * 999999) | wordwrap(1) }}",
        "{{ (')' * 99999 + 'x)') | urlize }}",
        "{{ ('<>' * 999999) | striptags }}",
        "{{ ('x' * 3000000).strip('y' * 3000000 + 'x') }}",
        "{{ ('x' * 3000000).rfind('xy' + 'x' * 999999) }}",
        "{{ ('é' * 99999).encode('punycode') }}",
        "{{ ('f' * 3000000) | int(base=16) // 7 }}",
        "{{ '{:{}}'.format('x', '9999999999') }}",
        "{{ '%9999999999d' is odd }}",
    ],
    ids=lambda source: source[-50:],
)
def test_no_single_operation_outruns_the_limits(source, monkeypatch):
    monkeypatch.setattr(budget, "BASE_SECONDS", 0)
    start = time.thread_time()
    with pytest.raises(TemplateError, match="was stopped"):
        ChatTemplate(source).render([ASK])
    assert time.thread_time() - start < 10  # unstopped, each takes minutes


def test_long_prompts_fit_the_limits():
    assert len(ChatTemplate(HERMES).render([{"role": "user", "content": "x" * 20_000_000}])) > 20_000_000
    looks_ahead = "{% for m in messages %}{% for later in messages[loop.index:] %}{% endfor %}.{% endfor %}"
    assert ChatTemplate(looks_ahead).render([ASK] * 1000) == "." * 1000


@pytest.mark.parametrize(
    "arguments",
    [
        JSON,
        "{{ '' + c.arguments }}",
        "{{ c.arguments }}",
        '{{ \'{\' }}{% for k, v in c.arguments.items() %}"{{ k }}": "{{ v }}"{% endfor %}}',
    ],
)
def test_arguments_are_given_as_the_template_wants_them(arguments):
    history = copy.deepcopy(HISTORY)
    prompt = ChatTemplate(chat(CONTENT + calls("<do>{{ c.name }}" + arguments))).render_request(history, TOOLS)
    assert 'assistant\n<do>tide{"port": "Ō"}<|stop|>' in prompt
    assert history == HISTORY


@pytest.mark.parametrize(
    "turn",
    [
        reasoning("<m>", "</m>"),
        reasoning("<m>", "</m>", "thinking"),
        reasoning("<m>", "</m>", "tool_plan"),
        "{% for p in m.content %}{% if p.type == 'thinking' %}<m>{{ p.thinking }}</m>{% endif %}{% endfor %}",
    ],
)
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_given_where_the_template_looks(turn, field):
    history = [ASK, {"role": "assistant", "content": "Yes.", field: "Hm."}]
    assert "<m>Hm.</m>" in ChatTemplate(chat(turn)).render_request(history)


def test_reasoning_is_left_out_where_the_template_refuses_it():
    refusal = "{% if m.thinking and not loop.last %}{{ raise_exception('no') }}{% endif %}"
    template = ChatTemplate(chat(refusal + reasoning("<m>", "</m>", "thinking") + CONTENT))
    assert "assistant\nYes." in template.render_request(
        [ASK, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}, ASK]
    )


@pytest.mark.parametrize(
    "turn", ["{{ m.content + '' }}CALLS", "{% if m.content is none %}CALLS{% else %}{{ m.content }}{% endif %}"]
)
def test_calls_without_content_are_rendered(turn):
    template = ChatTemplate(chat(turn.replace("CALLS", calls("<do>{{ c.name }}" + JSON))))
    assert "assistant\n<do>tide" in template.render_request(HISTORY, TOOLS)


@pytest.mark.parametrize("listing", ["{{ functions + datetime[:0] }}", "{{ messages[0].tools }}"])
def test_tools_are_given_where_the_template_looks(listing):
    prompt = ChatTemplate(listing + "|{{ messages[-1].content }}").render_request([ASK], TOOLS)
    assert json.loads(prompt.partition("|")[0]) == [TOOLS[0]["function"]]


def test_foreign_ids_are_shortened_alike_and_results_are_named():
    check = "{% if t.id | length != 9 %}{{ raise_exception('no') }}{% endif %}"
    source = chat(calls(check + "{{ c.name }}" + JSON + "#{{ t.id }}#"))
    source += "{{ messages[-1].name }}#{{ messages[-1].tool_call_id }}"
    _, call_id, name, result_id = ChatTemplate(source).render_request(HISTORY, TOOLS, False).split("#")
    assert (len(call_id), result_id) == (9, call_id)
    assert name.endswith("tide")


def test_text_parts_and_the_developer_role_suit_a_template_that_knows_neither():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    prompt = ChatTemplate(chat()).render_request([{"role": "developer", "content": parts}], None, False)
    assert prompt == "<|start|>system\na\nb<|stop|>\n"


def test_text_suits_a_template_that_knows_only_parts():
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert ChatTemplate(source).render_request([ASK]) == ASK["content"]


def test_a_call_without_a_name_is_the_callers_error():
    with pytest.raises(RequestError, match="needs a `function`"):
        ChatTemplate(HERMES).render_request([ASK, {"role": "assistant", "tool_calls": [{"function": {}}]}])
