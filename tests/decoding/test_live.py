"""Tokenizer objects. Those of sentencepiece and tiktoken are in test_real_tokenizers."""

import random
import shutil

import pytest
import tokenizers

from tests.support.needs import need
from tests.support.vocabularies import (
    MULTILINGUAL,
    SMOLLM,
    hub_tokenizer,
    mistral_file,
    openvino_tokenizer,
    streamed,
    vocabulary_of,
    write_json,
)
from unspool import load_vocabulary
from unspool.errors import InputError, LoadError

T5 = "google-t5/t5-small"


def test_tokenizers():
    ids = hub_tokenizer(SMOLLM).encode(MULTILINGUAL + "<|im_end|>").ids
    vocabulary = load_vocabulary(hub_tokenizer(SMOLLM))
    assert (vocabulary.decode(ids), vocabulary.checkpoint.tokenizer_file) == (MULTILINGUAL, None)


@pytest.mark.slow
@pytest.mark.parametrize("repo_id", [SMOLLM, T5])
def test_transformers_gives_what_its_files_give(repo_id):
    vocabulary = load_vocabulary(need("transformers").AutoTokenizer.from_pretrained(repo_id))
    assert vocabulary.checksum == vocabulary_of(repo_id).checksum
    assert vocabulary.checkpoint.chat_templates == vocabulary_of(repo_id).checkpoint.chat_templates


@pytest.mark.slow
def test_changes_to_a_transformers_tokenizer_count():
    tokenizer = need("transformers").AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = {"default": "A", "tool_use": "B"}
    vocabulary = load_vocabulary(tokenizer)
    assert (vocabulary.decode([49152, 49153]), vocabulary.end_ids) == ("<think>", {49153})
    assert vocabulary.checkpoint.chat_templates == tokenizer.chat_template


@pytest.mark.slow
def test_the_other_backends_of_transformers():
    transformers = need("transformers")
    path = mistral_file("mistral_instruct_tokenizer_240323.model.v3")
    backends = need("transformers.tokenization_utils_sentencepiece")
    for tokenizer in (
        backends.SentencePieceBackend(vocab_file=str(path), eos_token="</s>"),
        transformers.MistralCommonBackend(path),
    ):
        ids = tokenizer.encode("Hello 世界 🎉", add_special_tokens=False)
        vocabulary = load_vocabulary(tokenizer)
        assert (vocabulary.decode([*ids, 2]), vocabulary.end_ids) == ("Hello 世界 🎉", {2})
    with pytest.raises(LoadError, match="ByT5Tokenizer: it decodes in Python"):
        load_vocabulary(transformers.ByT5Tokenizer())


def llama_style_folder(folder):
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    shutil.copy(mistral_file("tokenizer.model.v1"), folder / "tokenizer.model")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("source", [lambda _: SMOLLM, lambda _: T5, llama_style_folder], ids=["bytes", "t5", "llama"])
def test_openvino(tmp_path, source):
    original = need("transformers").AutoTokenizer.from_pretrained(source(tmp_path))
    tokenizer = openvino_tokenizer(original, tmp_path / "openvino")
    vocabulary = load_vocabulary(tokenizer)
    assert (vocabulary.special_ids, vocabulary.end_ids) == (
        {id for id, token in original.added_tokens_decoder.items() if token.special},
        {original.eos_token_id},
    )
    whole = [id for id in range(len(original)) if "\ufffd" not in original.decode([id])]
    rng = random.Random(2)
    for ids in [original.encode(MULTILINGUAL), *(rng.choices(whole, k=8) for _ in range(300))]:
        for skip in (True, False):
            assert streamed(vocabulary, ids, (), skip) == tokenizer.decode(ids, skip)


@pytest.mark.slow
def test_a_folder_with_only_openvinos_tokenizer(tmp_path):
    original = need("transformers").AutoTokenizer.from_pretrained(SMOLLM)
    openvino_tokenizer(original, tmp_path)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": 0})
    vocabulary = load_vocabulary(tmp_path)
    assert (vocabulary.decode(original.encode(MULTILINGUAL)), vocabulary.end_ids) == (MULTILINGUAL, {0, 2})
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "openvino_detokenizer.xml").write_text("<net")
    with pytest.raises(LoadError, match="cannot open its tokenizer"):
        load_vocabulary(tmp_path / "broken")


def test_a_decoder_written_in_python_is_refused():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.decoder = tokenizers.decoders.Decoder.custom(object())
    with pytest.raises(LoadError, match="written in Python"):
        load_vocabulary(tokenizer)


@pytest.mark.parametrize("source", [None, 3, b"gpt2", {}])
def test_what_is_no_tokenizer_is_refused(source):
    with pytest.raises(InputError, match=f"type {type(source).__name__}. Pass a Hub id"):
        load_vocabulary(source)
