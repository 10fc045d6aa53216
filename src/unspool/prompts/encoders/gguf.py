"""Encoding with a GGUF file's vocabulary, to the ids that llama.cpp gives."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from unspool.decoding.loaders.gguf import read_metadata, token_texts
from unspool.decoding.loaders.gguf_roles import role_ids
from unspool.decoding.loaders.reading import Unreadable, optional, required
from unspool.decoding.loaders.spelling import SPACE_MARK
from unspool.decoding.vocabulary import Vocabulary
from unspool.prompts.encoders.fragments import FragmentEncoder, Plain
from unspool.prompts.encoders.merging import by_word, merged
from unspool.prompts.encoders.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from unspool.prompts.encoders.word_piece import word_piece

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_LINES = re.compile(r"[^\n]+|\n+")


def gguf_encoder(path: Path, vocabulary: Vocabulary, guarded: Collection[str]) -> FragmentEncoder:
    """The encoder for a GGUF file. Raises `Unreadable` where its ids could differ from llama.cpp's."""
    metadata = read_metadata(path)
    texts = token_texts(metadata)
    if len(texts) != len(vocabulary):
        raise Unreadable("it has changed since it was loaded")
    if (scheme := optional(metadata, "metaspace.prepend_scheme", "never")) != "never":
        raise _unmatched(f"its prepend scheme {scheme!r}")
    roles = role_ids(metadata, texts)
    # Some guarded tokens are also ordinary ones, which merging would arrive at.
    ids = {text: id for id, text in enumerate(texts) if len(text) == 1 or text not in guarded}

    def framing(role: str, is_default: bool) -> list[int]:
        return [_role(roles, role)] if optional(metadata, f"add_{role}_token", is_default) else []

    match model := optional(metadata, "model", ""):
        case "llama":
            plain = _sentencepiece(metadata, ids)
            start, end = framing("bos", is_default=True), framing("eos", is_default=False)
        case "gpt2" | "gemma4":
            pre = _pre_tokenizer("gemma4" if model == "gemma4" else optional(metadata, "pre", ""))
            plain = _bpe(metadata, ids, guarded, pre)
            start, end = framing("bos", is_default=pre.adds_bos), framing("eos", is_default=False)
            if pre is PRE_TOKENIZERS["gemma4"]:  # early conversions say that it has none, and llama.cpp overrules them
                start = [_role(roles, "bos")]
        case "bert":
            lowercase = optional(metadata, "normalizer.lowercase", True)
            strip_accents = optional(metadata, "normalizer.strip_accents", lowercase)
            plain = word_piece(ids, _role(roles, "unknown"), lowercase, strip_accents)
            start, end = [_role(roles, "bos")], [_role(roles, "seperator")]
        case _:
            raise _unmatched(f"its tokenizer model {model!r}")
    return FragmentEncoder(vocabulary.added_tokens, plain, start, end, _stripping(metadata, vocabulary.added_tokens))


def _unmatched(what: str) -> Unreadable:
    return Unreadable(f"unspool cannot match llama.cpp's ids for {what}")


def _role(roles: dict[str, int], role: str) -> int:
    if role not in roles:
        raise Unreadable(f'"{role}_token_id" is missing')
    return roles[role]


def _pre_tokenizer(name: str) -> PreTokenizer:
    if not name:
        raise Unreadable("it does not name its pre-tokenizer, so any ids would be a guess")
    if name not in PRE_TOKENIZERS:
        raise _unmatched(f"its pre-tokenizer {name!r}")
    return PRE_TOKENIZERS[name]


def _stripping(metadata: dict[str, Any], added: Collection[str]) -> set[str]:
    """The tokens that swallow the whitespace after them.

    The format cannot say which tokens swallow whitespace, so llama.cpp goes by the model's name.
    """
    if re.search("phi-?3", optional(metadata, "general.name", "").lower()):
        return set(added) - {"<unk>", "<s>", "<|endoftext|>"}
    return set()


def _sentencepiece(metadata: dict[str, Any], ids: dict[str, int]) -> Plain:
    """Encode as llama.cpp's SentencePiece does: by the tokens' scores, with bytes for the rest."""
    scores = optional(metadata, "scores", [0.0] * len(metadata["tokens"]))
    if len(scores) < len(metadata["tokens"]) or type(scores[0]) not in (int, float):
        raise Unreadable("its tokens should each have a score")
    if not all(byte in ids for byte in _BYTES):
        raise Unreadable("it lacks a token for some byte")
    ranks = {text: -scores[id] for text, id in ids.items()}
    prefix = SPACE_MARK if optional(metadata, "add_space_prefix", True) else ""
    # No merge crosses into a space, unless some token has one after the same character.
    joining = {SPACE_MARK} | {head[-1] for text in ids for head in text.split(SPACE_MARK)[:-1] if head}
    boundary = re.compile(f"(?<=[^{re.escape(''.join(joining))}])(?={SPACE_MARK})")

    def encode_word(word: str) -> list[int]:
        pieces = ([piece] if piece in ids else [_BYTES[b] for b in piece.encode()] for piece in merged(word, ranks))
        return [ids[token] for tokens in pieces for token in tokens]

    return lambda text: by_word(boundary.split(prefix + text.replace(" ", SPACE_MARK)), encode_word)


def _bpe(metadata: dict[str, Any], ids: dict[str, int], guarded: Collection[str], pre: PreTokenizer) -> Plain:
    """Encode by the file's merges."""
    lines = required(metadata, "merges", list)
    if lines and type(lines[0]) is not bytes:
        raise Unreadable("its merges should be strings")
    pairs = (line.decode(errors="replace").partition(" ")[::2] for line in dict.fromkeys(lines))
    merges = []
    for left, right in pairs:
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
        elif not any(text in guarded for text in (left, right, left + right)):
            raise Unreadable(f"its merge of {left!r} and {right!r} does not fit its tokens")
    # llama.cpp leaves out a byte that has no token, but it still keeps its neighbours apart.
    unknown = len(metadata["tokens"])
    model = models.BPE(
        ids | {"": unknown}, merges, unk_token="", byte_fallback=not pre.splits, ignore_merges=pre.ignores_merges
    )
    tokenizer = Tokenizer(model)

    def encode(text: str) -> list[int]:
        # Unlike `encode`, the batch methods let other threads run.
        return [id for id in tokenizer.encode_batch_fast([text])[0].ids if id != unknown]

    def encode_line(line: str) -> list[int]:
        return [ids[line]] if line[0] == "\n" and line in ids else encode(line)

    if not pre.splits:
        return lambda text: by_word(_LINES.findall(text.replace(" ", SPACE_MARK)), encode_line)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.splits]
    to_alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_alphabet])
    return encode
