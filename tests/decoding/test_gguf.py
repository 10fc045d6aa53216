import random
import tracemalloc

import pytest

from tests.support.needs import need
from tests.support.vocabularies import (
    MULTILINGUAL,
    gguf_vocabulary,
    hub_tokenizer,
    llama_file,
    streamed,
    vectors,
    vocabulary_of,
    write_gguf,
    write_json,
)
from unspool import load_vocabulary
from unspool.errors import LoadError

WITH_VECTORS = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt"),
    *("phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_VECTORS)
def test_llama_cpp_vectors(name):
    vocabulary = load_vocabulary(gguf_vocabulary(name))
    for text, ids in vectors(gguf_vocabulary(name)):
        assert streamed(vocabulary, ids) == text
        for cut in range(len(ids)):
            assert vocabulary.decode(ids[:cut]).rstrip("\ufffd") + streamed(vocabulary, ids[cut:], ids[:cut]) == text


@pytest.mark.slow
def test_bert_vectors():
    """Its encoding loses case and spacing, so the text to expect is that of the tokenizer it was converted from."""
    vocabulary, original = load_vocabulary(gguf_vocabulary("bert-bge")), hub_tokenizer("google-bert/bert-base-uncased")
    for _, ids in vectors(gguf_vocabulary("bert-bge")):
        for skip in (True, False):
            assert streamed(vocabulary, ids, (), skip) == original.decode(ids, skip)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "original"),
    [("gpt-2", lambda: "openai-community/gpt2"), ("llama-bpe", lambda: llama_file("llama3"))],
)
def test_every_token_is_that_of_the_original(name, original):
    vocabulary, expected = load_vocabulary(gguf_vocabulary(name)), vocabulary_of(original())
    assert all(vocabulary.token_bytes(id) == expected.token_bytes(id) for id in range(len(expected)))


@pytest.mark.slow
def test_a_unigram_vocabulary_decodes_as_its_original():
    vocabulary, original = (
        load_vocabulary(gguf_vocabulary("nomic-bert-moe")),
        hub_tokenizer("FacebookAI/xlm-roberta-base"),
    )
    rng = random.Random(1)
    for _ in range(2000):
        ids = [0, *rng.choices(range(7, 250_000), k=8), 2]
        assert streamed(vocabulary, ids) == original.decode(ids)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("aquila", 100_008), ("baichuan", 64_000), ("gpt-neox", 50_432)])
def test_those_without_vectors_can_spell_any_text(name, size):
    vocabulary = load_vocabulary(gguf_vocabulary(name))
    ids = {vocabulary.token_bytes(id): id for id in range(len(vocabulary))}
    spelled = [ids[b"Hello"], ids[b" world"], *(ids[bytes([byte])] for byte in MULTILINGUAL.encode())]
    assert (len(vocabulary), streamed(vocabulary, spelled)) == (size, "Hello world" + MULTILINGUAL)


def write_chat_model(path, **options):
    def describe(writer):
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)
        writer.add_eot_token_id(2)
        writer.add_chat_template([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}])

    tokens = ["<s>", "</s>", "<end>", "<think>", "▁a", "<0x20>", "[PAD6]"]
    return write_gguf(path, "llama", tokens, [3, 3, 3, 4, 1, 6, 5], describe, **options)


@pytest.mark.parametrize("byte_order", ["LITTLE", "BIG"])
def test_metadata(tmp_path, byte_order):
    write_chat_model(tmp_path / "model.gguf", endianess=need("gguf").GGUFEndian[byte_order])
    vocabulary = load_vocabulary(tmp_path)
    assert vocabulary.added_tokens == {"<s>": 0, "</s>": 1, "<end>": 2, "<think>": 3}
    assert (vocabulary.special_ids, vocabulary.end_ids) == ({0, 1, 2}, {1, 2})
    checkpoint = vocabulary.checkpoint
    assert checkpoint.chat_templates == {"default": "plain", "tool_use": "tools"}
    assert (checkpoint.bos_token, checkpoint.eos_token, checkpoint.model_type) == ("<s>", "</s>", "llama")
    assert vocabulary.decode([0, 4, 4, 6, 3, 5, 2]) == "a a<think> "


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|eot_id|>", "<|end_of_text|>", "<|fim_pad|>", "<|end|>", "</s>"], ["<|fim_prefix|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<turn|>", "<|tool_response>"], ["</s>"]),
    ],
)
def test_end_tokens_are_also_known_by_their_spelling(tmp_path, ends, others):
    vocabulary = load_vocabulary(write_gguf(tmp_path / "file", "gpt2", [*ends, *others]))
    assert vocabulary.end_ids == set(range(len(ends))) <= vocabulary.special_ids


def test_the_weights_are_not_read(tmp_path):
    path = write_chat_model(tmp_path / "model.gguf")
    with path.open("r+b") as file:
        file.truncate(2**27)
    tracemalloc.start()
    try:
        assert len(load_vocabulary(path)) == 7
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_file_cut_anywhere_says_so(tmp_path):
    path = write_chat_model(tmp_path / "model.gguf")
    data = path.read_bytes()
    for size in range(4, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(LoadError, match="cut short"):
            load_vocabulary(path)


def test_config_files_beside_it_count(tmp_path):
    write_json(tmp_path / "generation_config.json", {"eos_token_id": 3})
    (tmp_path / "chat_template.jinja").write_text("mended")
    vocabulary = load_vocabulary(write_chat_model(tmp_path / "model.gguf"))
    assert (vocabulary.end_ids, vocabulary.checkpoint.chat_templates) == ({1, 2, 3}, {"default": "mended"})


def test_sampling_defaults_and_the_size_of_the_output_layer(tmp_path):
    def describe(writer):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(20)
        writer.add_sampling_top_p(0.95)
        writer.add_sampling_min_p(0.05)
        writer.add_sampling_penalty_repeat(1.05)

    path = write_gguf(tmp_path / "model.gguf", "gpt2", ["a", "[PAD1]"], [1, 5], describe)
    stated = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05}
    checkpoint = load_vocabulary(path).checkpoint
    assert (checkpoint.sampling, checkpoint.vocab_size) == (stated, 2)
    write_json(tmp_path / "generation_config.json", {"top_k": 40})
    assert load_vocabulary(path).checkpoint.sampling == stated | {"top_k": 40}


def test_a_folder_must_have_one_model(tmp_path):
    for name in ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-m.gguf"):
        write_chat_model(tmp_path / name)
    assert load_vocabulary(tmp_path).checkpoint.tokenizer_file.name == "m-00001-of-00002.gguf"
    write_chat_model(tmp_path / "other.gguf")
    with pytest.raises(LoadError, match="2 GGUF models"):
        load_vocabulary(tmp_path)


@pytest.mark.parametrize(
    ("model", "tokens", "text"),
    [
        ("rwkv", ["\\xe4\\xb8", "\\x96\\n", "\\\\t"], "世\n\\t"),
        ("gpt2", ["▁a", "▁é", "Ġ"], " a éĠ"),
        ("gpt2", ["Ġa", "ĠÃ©", "▁"], " a é▁"),
        ("plamo2", [" a", "▁"], " a▁"),
    ],
)
def test_other_spellings(tmp_path, model, tokens, text):
    assert load_vocabulary(write_gguf(tmp_path / "file", model, tokens)).decode(range(len(tokens))) == text


def test_an_unknown_tokenizer_model_is_named(tmp_path):
    with pytest.raises(LoadError, match="'morse'"):
        load_vocabulary(write_gguf(tmp_path / "file", "morse", ["."]))
