"""Fuzzes the readers of tokenizer and config files: only an UnspoolError may come out, and nothing may hang.

A file that does load must then decode to valid Unicode, the same in a stream as in one piece.

    pip install atheris
    python fuzz/tokenizer_files.py -max_total_time=600 -timeout=10
"""

import base64
import contextlib
import json
import pickle
import random
import struct
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["unspool"]):
    import unspool.decoding.loaders.detect  # noqa: F401  (imported late otherwise, and so not instrumented)
    from unspool import load_vocabulary
    from unspool.decoding.loaders.configs import CONFIG_READERS, TEMPLATE_FILE
    from unspool.errors import UnspoolError

# An input is a byte that picks the config file's name, the tokenizer file, SEPARATOR and the config file.
CONFIG_NAMES = [*CONFIG_READERS, TEMPLATE_FILE]
SEPARATOR = b"\xff\0\xff"
TOKENS = ["<unk>", "<s>", "</s>", "▁a", "Ġb", "##c", "d</w>", "<0xE4>", "<0xB8>", "<0x96>", " .", ""]
KINDS = [2, 3, 3, 1, 1, 4, 5, 6, 6, 6, 1, 1]
DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "},
    {"type": "Strip", "content": " ", "start": 1, "stop": 1},
    *({"type": kind} for kind in ("CTC", "WordPiece", "BPEDecoder", "Metaspace", "ByteFallback", "ByteLevel", "Fuse")),
]
CONFIG = {
    "eos_token_id": [2],
    "eos_token": {"content": "</s>"},
    "extra_special_tokens": ["##c"],
    "added_tokens_decoder": {"12": {"content": "<x>", "special": True}},
    "chat_template": [{"name": "default", "template": "{{ messages }}"}],
    "clean_up_tokenization_spaces": True,
    "text_config": {"eos_token_id": 1},
}
ODD_VALUES = [None, True, -1, 0, 3, 2**31, 10**30, 1.5, "", "a", "\ud800", [], [[]], {}, {"a": None}, *DECODERS]


def check(data: bytes, folder: Path) -> None:
    tokenizer, _, config = data[1:].partition(SEPARATOR)
    config_path = folder / CONFIG_NAMES[sum(data[:1]) % len(CONFIG_NAMES)]
    (folder / "file").write_bytes(tokenizer)
    if config:
        config_path.write_bytes(config)
    try:
        vocabulary = load_vocabulary(folder / "file")
    except UnspoolError:
        return
    finally:
        config_path.unlink(missing_ok=True)

    for text in (*vocabulary.added_tokens, *vocabulary.checkpoint.special_tokens.values()):
        text.encode()
    ids = random.Random(data).choices(range(min(len(vocabulary), 20) + 1), k=30)
    for skip in (True, False):
        decoder = vocabulary.decoder((), skip)
        text = "".join(map(decoder.step, ids)) + decoder.finish()
        assert text.encode() == vocabulary.decode(ids, skip).encode()
        decoder.reset(ids)
        (decoder.feed(ids) + decoder.finish()).encode()
    if len(vocabulary) < 1000:
        assert pickle.loads(pickle.dumps(vocabulary)).checksum == vocabulary.checksum


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Changes to bytes seldom leave JSON valid, so half of the time one of its values is swapped instead."""
    rng = random.Random(seed)
    parts = data[1:].split(SEPARATOR)
    index = rng.randrange(len(parts))
    if rng.random() < 0.5:
        with contextlib.suppress(ValueError, RecursionError):
            parts[index] = json.dumps(swap_value(json.loads(parts[index]), rng)).encode()
            return (data[:1] + SEPARATOR.join(parts))[:max_size]
    return atheris.Mutate(data, max_size)


def swap_value(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = swap_value(value[key], rng)
        return value
    return rng.choice(ODD_VALUES)


def seed_files():
    added = [{"id": 1, "content": "<s>", "special": True, "normalized": True}]
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, *DECODERS[:3]]}
    for vocab in ({token: id for id, token in enumerate(TOKENS)}, [[token, 0.0] for token in TOKENS]):
        for steps in (DECODERS[:1] + DECODERS[6:8] + DECODERS[9:] + DECODERS[2:3], DECODERS[1:6], DECODERS[8:9]):
            decoder = {"type": "Sequence", "decoders": steps}
            document = {"model": {"vocab": vocab}, "added_tokens": added, "decoder": decoder, "normalizer": normalizer}
            yield json.dumps(document).encode()

    encoded = [base64.b64encode(token.encode()).decode() for token in TOKENS if token]
    yield "".join(f"{token} {rank}\n" for rank, token in enumerate(encoded)).encode()
    tekken = {
        "config": {"default_vocab_size": 12, "default_num_special_tokens": 3},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(encoded)],
        "special_tokens": [{"rank": 2, "token_str": "</s>"}],
    }
    yield json.dumps(tekken).encode()

    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    pieces = [field(1, field(1, token.encode()) + bytes([24, kind])) for token, kind in zip(TOKENS, KINDS, strict=True)]
    yield b"".join(pieces) + field(2, b"\xe2\x02\x01?") + field(3, b"\x18\x01\x20\x00")

    def string(text):
        return struct.pack("<Q", len(text.encode())) + text.encode()

    for model in ("llama", "gpt2", "bert", "rwkv"):
        pairs = {
            "ggml.model": struct.pack("<I", 8) + string(model),
            "ggml.tokens": struct.pack("<IIQ", 9, 8, len(TOKENS)) + b"".join(map(string, TOKENS)),
            "ggml.token_type": struct.pack(f"<IIQ{len(KINDS)}i", 9, 5, len(KINDS), *KINDS),
            "ggml.eos_token_id": struct.pack("<II", 4, 2),
            "chat_template": struct.pack("<I", 8) + string("{{ messages }}"),
        }
        body = b"".join(string(f"tokenizer.{key}") + value for key, value in pairs.items())
        yield b"GGUF" + struct.pack("<IQQ", 3, 0, len(pairs)) + body


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, corpus = Path(scratch) / "model", Path(scratch) / "corpus"
        folder.mkdir()
        corpus.mkdir()
        for number, tokenizer in enumerate(seed_files()):
            for choice, name in enumerate(CONFIG_NAMES):
                config = {"<x>": 12} if name == "added_tokens.json" else CONFIG
                seed = bytes([choice]) + tokenizer + SEPARATOR + json.dumps(config).encode()
                (corpus / f"{number}-{choice}").write_bytes(seed)
        replaying = any(not argument.startswith("-") for argument in sys.argv[1:])
        arguments = sys.argv if replaying else [*sys.argv, str(corpus)]
        atheris.Setup(arguments, lambda data: check(data, folder), custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
