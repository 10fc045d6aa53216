"""Tokenizer and config files: what is read from them, however they were saved, and what is said of broken ones."""

import base64
import gc
import json
import shutil

import pytest

from tests.support.needs import need
from tests.support.vocabularies import SMOLLM, mistral_file, tokenizer_json, vocabulary_of, write_json
from unspool import load_vocabulary
from unspool.errors import LoadError, UnspoolWarning

TOKENIZER = tokenizer_json(["a", "é", "<pad>"], {"type": "Fuse"}, special=["<s>", "</s>", "<end>"], added=["<think>"])
RANKS = "".join(
    f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate([b"a", b"\xc3", b"\xa9"] * 5)
)
TEKKEN = {
    "config": {"default_vocab_size": 5, "default_num_special_tokens": 3},
    "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(["YQ==", "Yg==", "Yw=="])],
    "special_tokens": [{"rank": 0, "token_str": "[THINK]"}, {"rank": 1, "token_str": "</s>"}],
}
WRITES_A_SURROGATE = {
    "type": "Sequence",
    "decoders": [{"type": "Fuse"}, {"type": "Replace", "pattern": {"String": "a"}, "content": "\ud800"}],
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


def load(folder, files):
    for name, content in ({"tokenizer.json": TOKENIZER} | files).items():
        if isinstance(content, bytes):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        else:
            write_json(folder / name, content)
    return load_vocabulary(folder)


def test_a_real_checkpoint():
    vocabulary = vocabulary_of(SMOLLM)
    checkpoint = vocabulary.checkpoint
    assert (checkpoint.bos_token, checkpoint.eos_token, checkpoint.model_type) == (
        "<|im_start|>",
        "<|im_end|>",
        "llama",
    )
    assert "<|im_start|>" in checkpoint.chat_templates["default"]
    assert (vocabulary.end_ids, vocabulary.special_ids, vocabulary.added_tokens["<|im_end|>"]) == ({2}, {*range(17)}, 2)
    for source in (checkpoint.tokenizer_file, str(checkpoint.tokenizer_file.parent)):
        again = load_vocabulary(source)
        assert (again.checksum, again.checkpoint) == (vocabulary.checksum, checkpoint)
    assert load_vocabulary(vocabulary) is vocabulary


def test_a_tokenizer_without_configs(tmp_path):
    vocabulary = load(tmp_path, {})
    assert vocabulary.added_tokens == {"<s>": 3, "</s>": 4, "<end>": 5, "<think>": 6}
    assert (vocabulary.special_ids, vocabulary.end_ids) == ({3, 4, 5}, set())
    checkpoint = vocabulary.checkpoint
    assert (checkpoint.chat_templates, checkpoint.eos_token, checkpoint.response_template) == ({}, "", None)


@pytest.mark.parametrize(
    ("files", "end_ids"),
    [
        (
            {"generation_config.json": {"eos_token_id": [5, 0]}, "tokenizer_config.json": {"eos_token": "</s>"}},
            {0, 4, 5},
        ),
        ({"config.json": {"eos_token_id": 0}, "generation_config.json": {"eos_token_id": None}}, {0}),
        ({"config.json": {"text_config": {"eos_token_id": [4, -1]}}}, {4}),
        ({"config.json": {"eos_token_id": [0, 4]}, "generation_config.json": {"eos_token_id": 5}}, {4, 5}),
        ({"special_tokens_map.json": {"eos_token": {"content": "<end>"}}}, {5}),
    ],
)
def test_end_ids(tmp_path, files, end_ids):
    assert load(tmp_path, files).end_ids == end_ids


def test_sampling_defaults(tmp_path):
    assert load(tmp_path, {}).checkpoint.sampling == {}
    config = {"do_sample": True, "temperature": 1, "top_p": 0.95, "top_k": 20.0, "min_p": None, "max_new_tokens": 2048}
    sampling = load(tmp_path, {"generation_config.json": config}).checkpoint.sampling
    assert repr(sampling) == "{'temperature': 1.0, 'top_p': 0.95, 'top_k': 20, 'max_tokens': 2048}"
    assert load(tmp_path, {"generation_config.json": {"top_k": -1}}).checkpoint.sampling == {"top_k": 0}
    penalties = {"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": -0.5}
    assert load(tmp_path, {"generation_config.json": penalties}).checkpoint.sampling == penalties


@pytest.mark.parametrize(
    "bad", [{"top_p": 0}, {"top_p": "0.9"}, {"top_k": 1.5}, {"top_k": True}, {"top_k": 1e999}, {"min_p": float("nan")}]
)
def test_an_invalid_sampling_default_is_a_warning(tmp_path, bad):
    with pytest.warns(UnspoolWarning, match=f"default for {next(iter(bad))}"):
        vocabulary = load(tmp_path, {"generation_config.json": {"temperature": 0.6} | bad})
    assert vocabulary.checkpoint.sampling == {"temperature": 0.6}


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({}, None),
        ({"vocab_size": 64}, 64),
        ({"vocab_size": 8, "text_config": {"vocab_size": 64}, "vision_config": {"vocab_size": 2}}, 64),
        ({"thinker_config": {"text_config": {"vocab_size": 64}}}, 64),
        ({"vocab_size": None}, None),
    ],
)
def test_the_size_of_the_output_layer(tmp_path, config, size):
    assert load(tmp_path, {"config.json": config}).checkpoint.vocab_size == size


NAMED = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]


@pytest.mark.parametrize(
    ("files", "templates"),
    [
        ({"tokenizer_config.json": {"chat_template": NAMED}}, {"default": "A", "tool_use": "B"}),
        ({"chat_template.json": {"chat_template": "P"}, "tokenizer_config.json": {}}, {"default": "P"}),
        (
            {"chat_template.json": {"chat_template": "P"}, "tokenizer_config.json": {"chat_template": "T"}},
            {"default": "T"},
        ),
        ({"tokenizer_config.json": {"chat_template": NAMED}, "chat_template.jinja": b"F"}, {"default": "F"}),
        ({"chat_template.jinja": b"F", "additional_chat_templates/rag.jinja": b"R"}, {"default": "F", "rag": "R"}),
    ],
)
def test_chat_templates(tmp_path, files, templates):
    assert load(tmp_path, files).checkpoint.chat_templates == templates


FULL_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": {"__type": "AddedToken", "content": "<s>"},
    "pad_token": "<pad>",
    "unk_token": None,
    "add_bos_token": True,
    "extra_special_tokens": {"image_token": "<image>"},
    "added_tokens_decoder": {"7": {"content": "<image>", "special": True}, "8": {"content": "<new>", "special": False}},
    "response_template": {"fields": {}},
    "chat_template": NAMED,
}


def test_the_config_adds_tokens_and_names_them(tmp_path):
    vocabulary = load(tmp_path, {"tokenizer_config.json": FULL_CONFIG})
    assert vocabulary.checkpoint.special_tokens == {"bos_token": "<s>", "pad_token": "<pad>", "image_token": "<image>"}
    assert vocabulary.checkpoint.response_template == {"fields": {}}
    assert vocabulary.decode(range(9)) == "aé<think><new>"


@pytest.mark.slow
def test_the_config_is_read_as_transformers_reads_it(tmp_path):
    vocabulary = load(tmp_path, {"tokenizer_config.json": FULL_CONFIG})
    library = need("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert vocabulary.checkpoint.special_tokens == library.special_tokens_map
    assert vocabulary.checkpoint.chat_templates == library.chat_template
    for skip in (True, False):
        assert vocabulary.decode(range(9), skip) == library.decode(list(range(9)), skip)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    def saved(content):
        text = content if isinstance(content, str) else f"\n{json.dumps(content, indent=1, ensure_ascii=False)}\n\n"
        return text.replace("\n", "\r\n").encode(encoding)

    files = {"tokenizer.json": TOKENIZER, "tokenizer_config.json": {"eos_token": "</s>"}, "chat_template.jinja": "é\nb"}
    vocabulary = load(tmp_path, {name: saved(content) for name, content in files.items()})
    assert (vocabulary.decode([0, 1]), vocabulary.end_ids) == ("aé", {4})
    assert vocabulary.checkpoint.chat_templates == {"default": "é\nb"}
    assert load(tmp_path, {"tokenizer.json": saved(f"\n{RANKS}\n")}).decode([0, 1, 2]) == "aé"


def test_a_rank_file_takes_its_special_tokens_from_the_config(tmp_path):
    (tmp_path / "tiktoken.model").write_text(RANKS)
    config = {"added_tokens_decoder": {"20": {"content": "[EOS]", "special": True}}, "eos_token": "[EOS]"}
    write_json(tmp_path / "tokenizer_config.json", config)
    vocabulary = load_vocabulary(tmp_path)
    assert (len(vocabulary), vocabulary.end_ids, vocabulary.decode([1, 17, 2, 20], False)) == (21, {20}, "é[EOS]")


@pytest.mark.parametrize(
    ("added", "chosen"),
    [(["[THINK]", "</s>", "<SPECIAL_2>"], "tekken.json"), (["[THINK]", "</s>", "<|im_end|>"], "tokenizer.json")],
)
def test_a_tekken_file_is_preferred_unless_a_fine_tune_has_added_tokens(tmp_path, added, chosen):
    document = tokenizer_json([*added, "a", "b"], None)
    document["added_tokens"] = [{"id": id, "content": text, "special": True} for id, text in enumerate(added)]
    converted = write_json(tmp_path / "tokenizer.json", document)
    write_json(tmp_path / "tekken.json", TEKKEN)
    assert load_vocabulary(tmp_path).checkpoint.tokenizer_file.name == chosen
    assert load_vocabulary(converted).checkpoint.tokenizer_file == converted
    (tmp_path / "tekken.json").write_bytes(LFS_POINTER)
    assert load_vocabulary(tmp_path).checkpoint.tokenizer_file == converted


def test_a_tekken_file_that_names_its_control_tokens(tmp_path):
    vocabulary = load_vocabulary(write_json(tmp_path / "any.name", TEKKEN))
    assert (vocabulary.decode(range(6), False), vocabulary.end_ids) == ("[THINK]</s><SPECIAL_2>ab", {1})


def test_a_sentencepiece_model_under_another_name_and_with_added_tokens(tmp_path):
    shutil.copy(mistral_file("mistral_instruct_tokenizer_240323.model.v3"), tmp_path / "tokenizer.json")
    vocabulary = load_vocabulary(tmp_path)
    assert vocabulary.added_tokens["[TOOL_CALLS]"] in vocabulary.special_ids
    assert (vocabulary.checkpoint.bos_token, vocabulary.end_ids) == ("<s>", {2})
    write_json(tmp_path / "added_tokens.json", {"<think>": 32768, "<|end|>": 32769})
    write_json(tmp_path / "tokenizer_config.json", {"eos_token": "<|end|>"})
    vocabulary = load_vocabulary(tmp_path)
    assert (vocabulary.decode([32768, 32769]), vocabulary.end_ids) == ("<think>", {32769})


def test_cut_files_say_so(tmp_path):
    model = mistral_file("tokenizer.model.v1").read_bytes()
    small = tokenizer_json(["é🎉"], None, special=["<s>"])
    escaped, plain = json.dumps(small).encode(), json.dumps(small, indent=1, ensure_ascii=False).encode()
    cuts = [data[:size] for data in (escaped, plain) for size in range(1, len(data))]
    cuts += [model[:size] for size in (*range(3, 60), len(model) - 1)]
    for data in cuts:
        with pytest.raises(LoadError, match=r"tokenizer\.json: .*cut short"):
            load(tmp_path, {"tokenizer.json": data})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b"", "empty"),
        ("tokenizer.json", LFS_POINTER, "Git LFS pointer"),
        ("tokenizer.json", b"<!DOCTYPE html><html>", "web page"),
        ("tokenizer.json", b"\x08\0\0\0\0\0\0\0{}", "not a tokenizer.json, a tekken.json"),
        ("tokenizer.json", {"model_type": "llama"}, "JSON, but not a tokenizer"),
        ("tokenizer.json", {"model": {"vocab": {"a": "0"}}}, '"vocab" should be'),
        ("tokenizer.json", {"model": {"vocab": {"a": -1}}}, "whole number"),
        ("tokenizer.json", {"model": {"vocab": {"a": 2**40}}}, "only 1 tokens"),
        ("tokenizer.json", b'{"model": {"vocab": {"\\ud800": 0}}}', "not valid Unicode"),
        ("tokenizer.json", b'{"a": ' + b"[" * 100_000, "nested too deeply"),
        ("tokenizer.json", b"YQ== 0\n!!!! 1\nYg== 2\n", "line 2"),
        ("tokenizer.json", TEKKEN | {"vocab": []}, "does not have"),
        ("tokenizer.json", b"GGUF\1\0\0\0", "version 1"),
        ("tokenizer.json", b"GGUF\3" + bytes(19), "no vocabulary"),
        ("tokenizer_config.json", LFS_POINTER, "Git LFS pointer"),
        ("tokenizer_config.json", b'{\n"a": 1,\n}', "not valid JSON at line"),
        ("tokenizer_config.json", '{"eos_token": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        ("tokenizer_config.json", {"chat_template": 3}, '"chat_template" should be a string'),
        ("generation_config.json", {"eos_token_id": "2"}, '"eos_token_id" should be an integer'),
        ("config.json", [], "should be an object"),
        ("special_tokens_map.json", b'{"bos_token": "\\ud800"}', "not valid Unicode"),
        ("tokenizer.json", json.dumps(TOKENIZER | {"decoder": WRITES_A_SURROGATE}).encode(), "not valid Unicode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(LoadError, match=f"{name}: .*{message}"):
        load(tmp_path, {name: content})
    assert gc.isenabled()


def test_paths_that_lead_nowhere(tmp_path):
    with pytest.raises(LoadError, match=r"has no tokenizer\.json"):
        load_vocabulary(tmp_path)
    for source in (tmp_path / "absent", "./absent", "absent/tokenizer.json", "C:\\absent", "a/b/c", "", "a\0/b/c"):
        with pytest.raises(LoadError, match="no file or folder"):
            load_vocabulary(source)
