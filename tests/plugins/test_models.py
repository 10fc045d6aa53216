"""The model behind each kind of tokenizer that a host may hold."""

import shutil
from types import SimpleNamespace

import pytest

import unspool
from tests.support.needs import need
from tests.support.vocabularies import mistral_file, smollm_with, write_json
from unspool.plugins.models import model_for


@pytest.fixture
def tokenizer(tmp_path):
    """One that decodes in code of its own, so that all there is to read is its folder."""
    smollm_with(tmp_path / "model")
    return SimpleNamespace(name_or_path=str(tmp_path / "model"), vocab_size=49152)


def test_a_model_is_loaded_once_and_its_files_may_tell_the_format(tokenizer, tmp_path):
    config = tmp_path / "model/config.json"
    config.unlink(missing_ok=True)
    write_json(config, {"model_type": "deepseek_v32"})
    model = model_for(tokenizer)
    assert model.format.calls == unspool.get_format("deepseek_v32").calls
    assert model_for(SimpleNamespace(**vars(tokenizer))) is model


def test_a_model_without_calls_gets_a_warning_that_names_the_remedy(tokenizer, caplog):
    assert not model_for(tokenizer).format.reads_calls
    assert "UNSPOOL_TOOL_CALL_PARSER" in caplog.text


def test_the_environment_names_a_format(tokenizer, monkeypatch):
    monkeypatch.setenv("UNSPOOL_TOOL_CALL_PARSER", "hermes")
    monkeypatch.setenv("UNSPOOL_REASONING_PARSER", "qwen3")
    assert model_for(tokenizer).format == unspool.get_format("hermes", "qwen3")


@pytest.mark.slow
def test_mistrals_tokenizer_as_vllm_wraps_it(tmp_path):
    shutil.copy(mistral_file("tekken_240911.json"), tmp_path / "tekken.json")
    inner = need("transformers").MistralCommonBackend.from_pretrained(tmp_path)
    model = model_for(SimpleNamespace(transformers_tokenizer=inner))
    assert model.format.calls == unspool.get_format("mistral").calls
