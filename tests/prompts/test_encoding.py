"""Text to ids, compared with each kind of tokenizer's own library."""

import functools
import json
import pickle
import re
import subprocess
import sys
import unicodedata

import pytest
import tokenizers

from tests.support.gguf_models import smollm_gguf
from tests.support.needs import need
from tests.support.serving import fetch, free_port, running
from tests.support.texts import BITS, awkward
from tests.support.vocabularies import (
    MULTILINGUAL,
    SMOLLM,
    gguf_vocabulary,
    llama_cpp,
    llama_file,
    mistral_file,
    vectors,
    write_gguf,
)
from unspool import load_vocabulary
from unspool.errors import LoadError
from unspool.prompts.encoder import Encoder
from unspool.prompts.encoders.pre_tokenizers import PRE_TOKENIZERS
from unspool.prompts.values import Guard


def encoder_of(source):
    """With the special tokens guarded, as a renderer makes it."""
    vocabulary = load_vocabulary(source)
    special = [text for text, id in vocabulary.added_tokens.items() if id in vocabulary.special_ids]
    return vocabulary, Encoder(vocabulary, special), Guard(special)


def llama_tokenize(path, text):
    """The ids, and the end tokens that it logs."""
    command = [llama_cpp("llama-tokenize"), "-m", path, "--ids", "--stdin", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(done.stdout), {int(id) for id in re.findall(rb"EOG token += (\d+)", done.stderr)}


def assert_guarded(vocabulary, encoder, guard):
    special = sorted(vocabulary.special_ids)
    for id in special[:20] + special[-20:]:
        spelling = vocabulary.token_bytes(id).decode()
        assert encoder.encode(spelling, framed=False) == [id]
        for text in (spelling, f"a {spelling}{spelling}\n", spelling.replace("▁", " ")):
            ids = encoder.encode(guard(text), framed=False)
            assert not vocabulary.special_ids & set(ids)
            assert "".join(text.lower().replace("▁", "").split()) == "".join(
                vocabulary.decode(ids).lower().replace("▁", "").split()
            )


MARKS = "".join(character for bit in BITS for character in bit if unicodedata.category(character)[0] == "M")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("baichuan", "bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2"),
        *("llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
    ],
)
def test_llama_cpps_own_vocabularies(name):
    vocabulary, encoder, guard = encoder_of(path := gguf_vocabulary(name))
    for text, ids in vectors(path) if name != "baichuan" else ():
        assert encoder.encode(text, framed=False) == ids

    added = list(vocabulary.added_tokens)
    # b9222 keeps the marks that later versions strip for BERT.
    text = awkward(20_000, added[:15] + added[-15:], without=MARKS if name == "bert-bge" else "")
    ids, end_ids = llama_tokenize(path, text)
    assert encoder.encode(text, framed=True) == ids
    assert vocabulary.end_ids == end_ids
    assert_guarded(vocabulary, encoder, guard)


def write_bpe(path, pre, tokens, merges, kinds=None, **ids):
    def describe(writer):
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges(merges)
        for role, id in ids.items():
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", id)

    return write_gguf(path, "gpt2", tokens, kinds, describe)


ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


@functools.cache
def boundless_bpe():
    """Trained on text that was not split into words, so that a wrong split shows in the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=9000, special_tokens=["<s>"], initial_alphabet=ALPHABET, show_progress=False
    )
    tokenizer.train_from_iterator([first + second for first in BITS for second in BITS], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # No merge leads to the last, so it shows whether a whole word is looked up.
    return [*model["vocab"], "unmerged"], [" ".join(merge) for merge in model["merges"]]


# The tests run b9222, and unspool follows later versions. Those have added or redefined these pre-tokenizers,
NEWER = {"mellum2", "glm4", "glm5", "minicpm5", "k2-horizon", "laguna", "inkling2", "cohere2moe", "hy_v4", "pixtral"}
# and have corrected how these split at some characters.
CORRECTED = {
    **dict.fromkeys(("tekken", "gpt-4o", "llama4", "kanana2", "minimax-m2"), MARKS),
    **dict.fromkeys(("deepseek-v3", "hunyuan-dense", "joyai-llm", "afmoe"), "~"),
}


@pytest.mark.slow
@pytest.mark.parametrize("pre", sorted(PRE_TOKENIZERS.keys() - NEWER))
def test_each_pre_tokenizer(tmp_path, pre):
    tokens, merges = boundless_bpe()
    path = write_bpe(tmp_path / "m.gguf", pre, tokens, merges, [3] + [1] * (len(tokens) - 1), bos=0, eos=0)
    text = awkward(8000, ["<s>", "unmerged"], without=CORRECTED.get(pre, ""))
    assert encoder_of(path)[1].encode(text, framed=True) == llama_tokenize(path, text)[0]


def test_of_two_added_tokens_that_overlap_the_longer_wins(tmp_path):
    path = write_bpe(tmp_path / "m.gguf", "gpt-2", ["<a", "a>>", "<", ">", "a", "aa"], ["a a"], [4, 4, 1, 1, 1, 1])
    assert encoder_of(path)[1].encode("<a>><a>", framed=False) == [2, 1, 0, 3]


def test_merging_cannot_arrive_at_a_guarded_token(tmp_path):
    path = write_bpe(
        tmp_path / "m.gguf", "llama-bpe", ["E", "N", "D", "EN", "END"], ["E N", "EN D"], [1] * 4 + [3], bos=4
    )
    _, encoder, guard = encoder_of(path)
    assert (encoder.encode("END", framed=False), encoder.encode(guard("END"), framed=False)) == ([4], [3, 2])


@pytest.mark.parametrize(("pre", "start"), [("llama-bpe", [0]), ("qwen2", [])])
def test_a_prompt_gets_the_start_token_that_llama_cpp_would_add(tmp_path, pre, start):
    encoder = encoder_of(write_bpe(tmp_path / "m.gguf", pre, ["<s>", "a", "aa"], ["a a"], [3, 1, 1], bos=0))[1]
    started = [list(encoder.started(encoder.encode_prompt(text))) for text in ("a", "<s>a")]
    assert started == [[*start, 1], [0, 1]]


@pytest.mark.slow
def test_a_gguf_file_alone_is_served_as_llama_server_serves_it():
    need("unspool.server")
    path, ports = smollm_gguf("float32"), (free_port(), free_port())
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    engine = [llama_cpp("llama-server"), "-m", path, "--host", "127.0.0.1", "--no-webui", "--offline", "-t", 1]
    ours = [sys.executable, "-m", "unspool", "serve", path, "--engine", "llamacpp", "--engine-url", urls[0]]
    body = {"model": "m", "messages": [{"role": "user", "content": "Name 3 cafés in Paris."}], "temperature": 0}
    with (
        running([*engine, "-c", 512, "--port", ports[0]], ports[0]),
        running([*ours, "--served-model-name", "m", "--port", ports[1]], ports[1]),
    ):
        expected, reply = (json.loads(fetch(f"{url}/v1/chat/completions", body | {"max_tokens": 8})[1]) for url in urls)
    assert reply["choices"][0]["message"]["content"] == expected["choices"][0]["message"]["content"] != ""
    assert reply["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: write_bpe(path, "morse", ["a", "aa"], ["a a"]), "pre-tokenizer 'morse'"),
        (lambda path: write_gguf(path, "gpt2", ["a"]), "does not name its pre-tokenizer"),
        (lambda path: write_gguf(path, "t5", ["a"]), "tokenizer model 't5'"),
        (lambda path: write_gguf(path, "llama", ["a"]), "lacks a token for some byte"),
        (lambda path: write_bpe(path, "qwen2", ["a"], []), '"merges" is missing'),
        (lambda path: write_bpe(path, "qwen2", ["a"], ["a b"]), "does not fit"),
        (lambda path: write_bpe(path, "qwen2", ["a", "b"], ["a b"]), "does not fit"),
        (lambda path: write_bpe(path, "llama-bpe", ["a", "aa"], ["a a"]), '"bos_token_id" is missing'),
        (lambda _: mistral_file("tokenizer.model.v1"), "SentencePiece model does not say"),
        (lambda _: llama_file("llama3"), "rank file does not say"),
        (lambda _: need("sentencepiece").SentencePieceProcessor(str(mistral_file("tokenizer.model.v1"))), "objects"),
    ],
)
def test_what_cannot_be_encoded_exactly_is_refused(tmp_path, write, cause):
    vocabulary = load_vocabulary(write(tmp_path / "m.gguf"))
    with pytest.raises(LoadError, match=f"{cause}.*folder that has its tokenizer.json"):
        Encoder(vocabulary, ())


def test_a_file_that_has_changed_or_gone(tmp_path):
    vocabulary = load_vocabulary(path := write_bpe(tmp_path / "m.gguf", "qwen2", ["a", "aa"], ["a a"]))
    write_bpe(path, "qwen2", ["b", "a", "aa"], ["a a"])
    with pytest.raises(LoadError, match="has changed since"):
        Encoder(vocabulary, ())
    path.unlink()
    with pytest.raises(LoadError, match=r"Cannot read .*m\.gguf"):
        Encoder(vocabulary, ())


def test_a_live_tokenizer_encodes_as_it_did_when_loaded():
    live = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(ALPHABET)}, []))
    live.pre_tokenizer, live.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    live.add_special_tokens(["<added>"])
    text = MULTILINGUAL + "<added><later>"
    vocabulary, expected = load_vocabulary(live, chat_template="{{ messages }}"), live.encode(text).ids
    live.add_special_tokens(["<later>"])
    vocabulary, encoder, guard = encoder_of(pickle.loads(pickle.dumps(vocabulary)))
    assert encoder.encode(text, framed=True) == expected
    assert_guarded(vocabulary, encoder, guard)


@pytest.mark.slow
@pytest.mark.parametrize("repo_id", [SMOLLM, "google-t5/t5-small"])
def test_a_transformers_tokenizer(repo_id):
    live = need("transformers").AutoTokenizer.from_pretrained(repo_id)
    live.add_tokens(["<think>"])
    text = awkward(2000, ["<think>", live.eos_token])
    assert encoder_of(live)[1].encode(text, framed=True) == live.encode(text)


@pytest.mark.slow
def test_tekken():
    path = mistral_file("tekken_240911.json")
    original = need("mistral_common.tokens.tokenizers.tekken").Tekkenizer.from_file(path)
    vocabulary, encoder, guard = encoder_of(path)
    for text in (awkward(20_000), MULTILINGUAL + "[INST]</s>"):
        assert encoder.encode(guard(text), framed=True) == original.encode(text, bos=True, eos=False)
    assert_guarded(vocabulary, encoder, guard)
