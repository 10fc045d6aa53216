"""`load` chooses a format from the first source that gives one."""

import json
import pickle

import pytest

import unspool
from tests.support.templates import HERMES, POSITIONAL, chat, model_folder, reasoning
from unspool.errors import UnspoolWarning
from unspool.templates import find_format

pytestmark = pytest.mark.filterwarnings("error::unspool.UnspoolWarning")

PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": PROPERTIES}}}]
OLD_DEEPSEEK = [f"<｜tool▁{word}｜>" for word in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]


def find(folder, *arguments, **options):
    return find_format(unspool.load_vocabulary(model_folder(folder, *arguments, **options)))


def declaring(**fields):
    return {"start_anchor": "<|start|>", "fields": {"content": {"close_pattern": r"\s*(?:<\|stop\|>|<eos>)"}, **fields}}


def test_the_callers_format_comes_first(tmp_path):
    format = unspool.get_format(calls="mistral")
    assert unspool.load(model_folder(tmp_path, HERMES), format).format == format


def test_the_template_comes_before_the_tokens(tmp_path):
    model = unspool.load(model_folder(tmp_path, HERMES, ["[TOOL_CALLS]", "[ARGS]"], "deepseek_v32"))
    assert (model.format, model.format_source) == (unspool.derive_format(HERMES), "template")


def test_the_template_for_tools_is_the_one_that_counts(tmp_path):
    finding = find(tmp_path, [{"name": "default", "template": chat()}, {"name": "tool_use", "template": HERMES}])
    assert (finding.calls, finding.reasoning) == ("hermes", "think")
    assert pickle.loads(pickle.dumps(finding)) == finding


@pytest.mark.parametrize(
    ("field", "output"),
    [
        (
            {"open_pattern": r"\s*<do>", "close": "</do>", "repeats": True, "content": "json"},
            '<do>{"name": "tide", "arguments": {"port": "7", "days": 2}}</do>',
        ),
        (
            {
                "open": "<do>",
                "close": "</do>",
                "content": "json",
                "transform_each": True,
                "transform": {"type": "function", "function": {"name": "{tool}", "arguments": "{with}"}},
            },
            '<do>[{"tool": "tide", "with": {"port": "7", "days": 2}}]</do>',
        ),
        (
            {"open_pattern": r"<do=(?P<name>[^>\n]+)>", "close": "</do>", "repeats": True, "content": "json"},
            '<do=tide>{"port": "7", "days": 2}</do>',
        ),
        (
            {
                "open_pattern": r"<\|do>run:(?P<name>\w+)",
                "close": "<do|>",
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            },
            "<|do>run:tide{port:<q>7<q>,days:2}<do|>",
        ),
        (
            {
                "open_pattern": r"<do>\s*<f=(?P<name>\w+)>",
                "close_pattern": r"</f>\s*</do>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<a=(?P<key>[^>]+)>\s*(?P<value>.*?)\s*</a>"},
            },
            "<do>\n<f=tide>\n<a=port>\n7\n</a>\n<a=days>\n2\n</a>\n</f>\n</do>",
        ),
        ({"open": "<py>", "close": "</py>", "content": "python-call-list"}, "<py>[tide(port='7', days=2)]</py>"),
    ],
)
def test_a_response_template_comes_before_the_chat_template(tmp_path, field, output):
    declared = declaring(tool_calls=field, thinking={"open": "<muse>", "close": "</muse>"})
    finding = find(tmp_path, HERMES, response_template=declared)
    message = unspool.parse(f"<muse>Hm.</muse>Yes.{output}<eos>", finding.format, tools=TOOLS)
    assert (finding.source, message.reasoning, message.content) == ("response_template", "Hm.", "Yes.")
    assert [(c.name, json.loads(c.arguments)) for c in message.tool_calls] == [("tide", {"port": "7", "days": 2})]


@pytest.mark.parametrize(
    "declared",
    [
        declaring(tool_calls={"open_pattern": r"(?<=\n)do{2,}", "content": "json"}),
        declaring(tool_calls={"open": "<do>", "content": "kv-lines"}),
        declaring(tool_calls={"open": 7, "content": "json"}),
        declaring(citations={"open": "<cite>"}),
        {"fields": "none"},
        {"version": 2, **declaring()},
    ],
)
def test_a_response_template_that_no_format_expresses_is_passed_over(tmp_path, declared):
    finding = find(tmp_path, HERMES, response_template=declared)
    assert (finding.source, finding.calls) == ("template", "hermes")
    assert "response_template cannot be used" in finding.notes[0]


@pytest.mark.parametrize(
    ("tokens", "model_type", "found"),
    [
        (["[TOOL_CALLS]", "[THINK]", "[/THINK]"], "", ("vocabulary", "mistral", "mistral")),
        (["<tool_call>", "</tool_call>"], "", ("vocabulary", "hermes", "")),
        (
            ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
            "",
            ("vocabulary", "glm45", ""),
        ),
        (["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"], "", ("vocabulary", "harmony", "")),
        ([*OLD_DEEPSEEK, "<think>", "</think>"], "deepseek_v32", ("model_type", "deepseek_v32", "think")),
        (["<think>", "</think>"], "", ("vocabulary", "", "think")),
        (["</tool_call>", "<think>"], "llama", ("default", "", "")),
    ],
)
def test_without_a_template_the_type_and_the_tokens_decide(tmp_path, tokens, model_type, found):
    finding = find(tmp_path, None, tokens, model_type)
    assert (finding.source, finding.calls, finding.reasoning) == found
    assert finding.format == unspool.get_format(found[1] or None, found[2] or None)


def test_tokens_give_the_calls_that_a_template_does_not_render(tmp_path):
    finding = find(tmp_path, chat(reasoning("<muse>", "</muse>") + "{{ m.content }}"), ["[TOOL_CALLS]"])
    assert (finding.source, finding.calls, finding.format.reasoning.open) == ("vocabulary", "mistral", "<muse>")


def test_a_plain_chat_model_is_plain_text_and_warns_of_tools(tmp_path):
    model = unspool.load(model_folder(tmp_path, chat()))
    assert (model.format.markers, model.format_source) == ((), "template")
    with pytest.warns(UnspoolWarning, match="--tool-call-parser"):
        model.stream(tools=TOOLS)


@pytest.mark.parametrize(("template", "reason"), [(POSITIONAL, "cannot be read back"), ("{% if %}", "not valid Jinja")])
def test_a_model_with_a_bad_template_loads_with_a_warning(tmp_path, template, reason):
    with pytest.warns(UnspoolWarning, match=reason):
        model = unspool.load(model_folder(tmp_path, template))
    assert not model.format.reads_calls
    assert model.parse([0, 1]).content == "ab"


def test_tokens_do_not_overrule_a_template_that_disproves_them(tmp_path):
    with pytest.warns(UnspoolWarning):
        assert not find(tmp_path, POSITIONAL, ["<tool_call>", "</tool_call>"]).format.reads_calls
