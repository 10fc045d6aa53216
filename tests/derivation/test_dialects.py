"""Templates that are written for other engines, that break on calls, or whose turn end is not the `eos_token`."""

import json
import pickle

import pytest

import unspool
from tests.support.needs import need
from tests.support.templates import CONTENT, EOS, HERMES, OBJECT, arguments, calls, chat, model_folder
from tests.support.turns import reply
from tests.support.vocabularies import tokenizer_json, write_json
from unspool.errors import UnspoolWarning
from unspool.templates import ChatTemplate

pytestmark = pytest.mark.filterwarnings("error::unspool.UnspoolWarning")

ASK = {"role": "user", "content": "When?"}
CALL = {"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
WRITTEN = "<do=tide><a=port>Oban</a></do>"
PAIR = "'<a=' ~ k ~ '>' ~ v ~ '</a>'"


@pytest.mark.parametrize(
    "body",
    [
        f"{{% set l = [] %}}{{% for k, v in c.arguments.items() %}}{{% set _ = l.append({PAIR}) %}}{{% endfor %}}"
        "{{ l | join }}",
        f"{{% for k, v in c.arguments | from_json | items %}}{{{{ {PAIR} }}}}{{% endfor %}}",
        f"{{% for k in c.arguments | list %}}{{% set v = c.arguments.pop(k) %}}{{{{ {PAIR} }}}}{{% endfor %}}",
    ],
    ids=["append", "from_json", "pop"],
)
def test_templates_for_llama_cpp_and_openvino_give_their_calls(body):
    source = chat(CONTENT + calls("<do={{ c.name }}>" + body + "</do>"))
    assert reply(unspool.parse(WRITTEN, unspool.derive_format(source))) == ("", "", [("tide", {"port": "Oban"})])
    assert WRITTEN in ChatTemplate(source).render_request([ASK, {"role": "assistant", "tool_calls": [CALL]}])


def test_json_escapes_do_not_become_a_control_token(tmp_path):
    tokenizers = need("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: id for id, char in enumerate(sorted({*EOS}))}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([EOS])
    tokenizer.save(str(model_folder(tmp_path, "{{ messages[0].content | from_json }}") / "tokenizer.json"))
    vocabulary = unspool.load_vocabulary(tmp_path)
    ids = unspool.Model(vocabulary, unspool.Format()).render([{"role": "user", "content": '"\\u003c|stop|>"'}])
    assert vocabulary.decode(ids, skip_special_tokens=True) == EOS


@pytest.mark.parametrize("where", ["loop.index0 == ns.last", "true"])
def test_tools_may_be_listed_after_the_question(where):
    source = """{% set ns = namespace(last=0) %}
        {%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}
        {%- for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}
        {%- if tools and WHERE %} {{ 'You may call these. ' * 20 }}{{ tools | tojson }}{% endif %}
        {%- else %}<|bot|><think>{{ m.reasoning_content }}</think>TURN<|stop|>{% endif %}{% endfor %}
        {%- if add_generation_prompt %}<|bot|><think>{% endif %}"""
    format = unspool.derive_format(
        source.replace("WHERE", where).replace("TURN", CONTENT + calls(f"<do>{OBJECT}</do>"))
    )
    output = 'Hm.</think>Yes.<do>{"name": "tide", "arguments": {}}</do><|stop|>'
    assert reply(unspool.parse(output, format)) == ("Hm.", "Yes.", [("tide", {})])


BREAKS = calls("<do>{{ c.name }}{{ spell(c) }}")


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (chat(CONTENT + BREAKS), "'spell' is undefined"),
        (chat(CONTENT + calls("{% if c %}{{ c | to_yaml }}{% endif %}")), "to_yaml"),
        (chat("{% if m.content is none %}" + BREAKS + "{% else %}{{ m.content }}{% endif %}"), "'spell' is undefined"),
        (chat("{{ m.content[0] + m.content[1:] }}" + calls(f"<do>{OBJECT}</do>")), "no element 0"),
        (
            chat(CONTENT + calls("<do={{ c.name }}>" + arguments("<a={{ k }}>{{ '' + v }}</a>") + "</do>")),
            "concatenate",
        ),
        ("{% if tools %}{{ spell(tools) }}{% endif %}" + HERMES, "'spell' is undefined"),
    ],
    ids=["function", "filter", "only without content", "empty content", "numbers", "tools"],
)
def test_a_template_that_breaks_on_calls_is_reported(tmp_path, source, error):
    with pytest.raises((UnspoolWarning, unspool.TemplateError), match=error):  # warnings are errors here
        unspool.derive_format(source)
    with pytest.warns(UnspoolWarning, match=error):
        unspool.load(model_folder(tmp_path, source))


@pytest.mark.parametrize(
    "turn",
    [
        CONTENT + calls("{{ raise_exception('No calls.') }}"),
        "{{ '' + m.content }}",
        "{{ m.content[0] + m.content[1:] }}",
    ],
)
def test_a_template_that_has_no_calls_is_not(turn):
    assert not unspool.derive_format(chat(turn)).reads_calls


def base_model(folder, template):
    """Its `eos_token` is not the end of a turn."""
    model_folder(folder, template, eos_token="<|eot|>")
    write_json(folder / "tokenizer.json", tokenizer_json(["a", "b"], {"type": "Fuse"}, [EOS, "<|start|>", "<|eot|>"]))
    return folder


@pytest.mark.parametrize("template", [HERMES, chat(), chat(CONTENT + BREAKS)], ids=["calls", "plain", "broken calls"])
def test_a_named_format_ends_the_turn_where_the_template_does(tmp_path, template):
    format = unspool.get_format(calls="mistral")
    loaded = unspool.load(base_model(tmp_path, template), format)
    added = loaded.vocabulary.added_tokens
    for model in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert (model.format, model.format_source) == (format, "caller")
        assert model.parse([0, added[EOS], added["<|start|>"], 1]).content == "a"


@pytest.mark.parametrize("template", [None, "{% if %}", "{{ spell(messages) }}", "Nothing."])
def test_a_named_format_needs_no_working_template(tmp_path, template):
    assert (
        unspool.load(base_model(tmp_path, template), unspool.get_format(calls="hermes")).parse([0, 1]).content == "ab"
    )


def test_a_marker_of_the_named_format_does_not_end_the_turn(tmp_path):
    model = unspool.load(base_model(tmp_path, chat()), unspool.Format(noise=(EOS,)))
    assert model.parse([0, model.vocabulary.added_tokens[EOS], 1]).content == "ab"


@pytest.mark.parametrize("id", [2**32 - 1, 10**30])
def test_a_huge_end_id_is_ignored(tmp_path, id):
    (model_folder(tmp_path, HERMES) / "generation_config.json").write_text(json.dumps({"eos_token_id": [id, 1, 9]}))
    model = unspool.load(tmp_path)
    assert model.vocabulary.end_ids == {1, 9, model.vocabulary.added_tokens[EOS]}
    assert model.parse([0, 1, 0]).content == "a"
