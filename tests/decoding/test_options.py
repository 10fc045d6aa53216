"""`chat_template`, and `revision` where there is no Hub. test_hub has the rest."""

import json

import pytest
import tokenizers

import unspool
from tests.support.vocabularies import tokenizer_json, write_json
from unspool.errors import InputError, LoadError

TEMPLATE = "{% for message in messages %}\né{{ message.content }}\n{% endfor %}"


@pytest.fixture
def folder(tmp_path):
    write_json(tmp_path / "model" / "tokenizer.json", tokenizer_json(["a"], None))
    config = {"chat_template": {"default": "A", "tool_use": "B"}, "response_template": {"fields": {}}}
    return write_json(tmp_path / "model" / "tokenizer_config.json", config).parent


def test_a_template_replaces_all_of_any_sources_own(folder):
    own = unspool.load_vocabulary(folder)
    live = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for source in (folder, own, unspool.Model(own, unspool.Format()), live):
        vocabulary = unspool.load_vocabulary(source, chat_template=TEMPLATE)
        checkpoint = vocabulary.checkpoint
        assert (checkpoint.chat_templates, checkpoint.response_template) == ({"default": TEMPLATE}, None)
        assert vocabulary.checksum == own.checksum
    assert own.checkpoint.response_template and len(own.checkpoint.chat_templates) == 2


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("name", ["t.jinja", "t.txt", "chat_template.json", "json.txt"])
def test_a_template_in_a_file(folder, tmp_path, name, encoding, newline):
    text = json.dumps({"chat_template": TEMPLATE}, indent=1) if "json" in name else TEMPLATE
    (path := tmp_path / name).write_text(text, encoding, newline=newline)
    for given in (path, str(path)):
        assert unspool.load_vocabulary(folder, chat_template=given).checkpoint.chat_templates == {"default": TEMPLATE}


@pytest.mark.parametrize("given", ["missing.jinja", "~/no/such", "chatml", "", "a\0", "a" * 5000])
def test_a_missing_file_is_not_taken_for_a_template(folder, given):
    with pytest.raises(LoadError, match="neither a file that exists nor Jinja source"):
        unspool.load_vocabulary(folder, chat_template=given)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.jinja", "", "no Jinja tag"),
        ("t.jinja", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("t.json", '{"chat_template": "{{ a', "not valid JSON"),
        ("t.json", '{"template": "{{ a }}"}', 'no "chat_template"'),
    ],
)
def test_a_file_that_holds_no_template(folder, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(LoadError, match=cause):
        unspool.load_vocabulary(folder, chat_template=tmp_path / name)


def test_only_a_hub_id_has_revisions(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    for source in (folder, "model", "model/tokenizer.json", unspool.load_vocabulary(folder)):
        with pytest.raises(InputError, match="Only a Hub id has revisions"):
            unspool.load_vocabulary(source, "main")


@pytest.mark.parametrize("option", [{"revision": ""}, {"revision": 3}, {"chat_template": b"{{ a }}"}])
def test_an_option_of_the_wrong_kind(folder, option):
    with pytest.raises(InputError, match=f"{next(iter(option))} must be"):
        unspool.load_vocabulary(folder, **option)
