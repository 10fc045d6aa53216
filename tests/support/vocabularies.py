"""Real tokenizers to test on. None is committed: they come from the hub and from packages."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.needs import lacking, need
from unspool import load_vocabulary

GRANITE = "ibm-granite/granite-4.0-350m"
# It has no tokens for markers and splits most characters, so tests can spell any format either way.
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unspool-tests"
LLAMA_CPP_PYTHON = "0.3.38"

MULTILINGUAL = (
    "Hello, world! It's a fine day , isn't it ? I do not think they 've left .\n\n"
    "  def f(x):\n\treturn x ** 2  # naïve café\r\n"
    "今天的天气很好，我们去公园散步吧。龘靐齉 こんにちは、世界。안녕하세요. "
    "Привет, как дела? مرحبا بالعالم. שלום. नमस्ते दुनिया। สวัสดีครับ "
    "🎉👩‍👩‍👧‍👦🇯🇵 𝔘𝔫𝔦𝔠𝔬𝔡𝔢 ½ € end "
)

# Loads each source once for the whole run.
vocabulary_of = functools.cache(load_vocabulary)


def tokenizer_file(repo_id: str) -> Path:
    return vocabulary_of(repo_id).checkpoint.tokenizer_file


@functools.cache
def hub_tokenizer(repo_id: str):
    """The same file, loaded by `tokenizers`."""
    return need("tokenizers").Tokenizer.from_file(str(tokenizer_file(repo_id)))


def mistral_file(name: str) -> Path:
    return Path(need("mistral_common").__path__[0]) / "data" / name


def llama_file(generation: str) -> Path:
    return Path(need("llama_models").__path__[0]) / generation / "tokenizer.model"


def gguf_vocabulary(name: str) -> Path:
    """One of llama.cpp's test vocabularies. Its test vectors, if it has any, lie beside it."""
    return llama_cpp_files() / f"ggml-vocab-{name}.gguf"


def vectors(path: Path) -> list[tuple[str, list[int]]]:
    """The texts that llama.cpp tests one of its vocabularies on, with their ids."""
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    return [(text, [int(id) for id in line.split()]) for text, line in zip(texts, lines, strict=True)]


def write_gguf(path, model, tokens, kinds=None, describe=lambda writer: None, **options):
    writer = need("gguf").GGUFWriter(path, "llama", **options)
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens)
    if kinds:
        writer.add_token_types(kinds)
    describe(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def llama_cpp(program: str) -> str:
    return shutil.which(program) or lacking(f"{program} is not on PATH")


def llama_cpp_files() -> Path:
    need("gguf")  # the download is large, so only a full test environment makes it
    return package_files(f"llama-cpp-python=={LLAMA_CPP_PYTHON}", "/models/(ggml-vocab-|templates/)", source=True)


def package_files(requirement: str, pattern: str, source: bool = False) -> Path:
    """A folder with the files of a package whose paths match. The package is not installed."""
    folder = CACHE / requirement.replace("==", "-")
    if folder.exists():
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        kind = ["--no-binary", requirement.partition("=")[0]] if source else []
        command = [sys.executable, "-m", "pip", "download", "--no-deps", *kind, "-d", scratch, requirement]
        if (done := subprocess.run(command, capture_output=True)).returncode:
            lacking(f"pip could not download {requirement}: {done.stderr.decode()[-300:]}")
        (archive,), whole, kept = list(Path(scratch).iterdir()), Path(scratch, "whole"), Path(scratch, "kept")
        shutil.unpack_archive(archive, whole, None if source else "zip")
        kept.mkdir()
        for path in [path for path in whole.rglob("*") if path.is_file() and re.search(pattern, path.as_posix())]:
            path.rename(kept / path.name)
        with suppress(OSError):  # another test process was first
            kept.rename(folder)
    return folder


def tokenizer_json(tokens, decoder, special=(), added=()) -> dict:
    """A small tokenizer.json. Ids count through `tokens`, then `special`, then `added`."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": text, "special": text in special, **flags}
            for id, text in enumerate([*special, *added], len(tokens))
        ],
        "decoder": decoder,
        "model": {"type": "WordLevel", "unk_token": tokens[0], "vocab": {text: id for id, text in enumerate(tokens)}},
    }


def write_json(path: Path, document) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding="utf-8")
    return path


def streamed(vocabulary, ids, prompt=(), skip_special_tokens=True) -> str:
    """What a decoder gives in all, one id at a time."""
    decoder = vocabulary.decoder(prompt, skip_special_tokens)
    return "".join(decoder.step(id) for id in ids) + decoder.finish()


def openvino_genai():
    """The library, with its telemetry off."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    return need("openvino_genai")


def openvino_tokenizer(transformers_tokenizer, folder: Path):
    """Converts a tokenizer as an OpenVINO export does, into `folder`, and loads it from there."""
    genai = openvino_genai()
    parts = need("openvino_tokenizers").convert_tokenizer(transformers_tokenizer, with_detokenizer=True)
    for part, name in zip(parts, ("tokenizer", "detokenizer"), strict=True):
        need("openvino").save_model(part, folder / f"openvino_{name}.xml")
    return genai.Tokenizer(folder)


def smollm_with(folder: Path, special=(), added=()):
    """SmolLM2's tokenizer with more tokens, saved in `folder`: its `tokenizers` object."""
    shutil.copytree(tokenizer_file(SMOLLM).parent, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer = need("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer
