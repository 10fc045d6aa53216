"""Encoding with Mistral's tekken.json, as tiktoken does it."""

from typing import Any

from tokenizers import Regex, pre_tokenizers

from unspool.decoding.loaders.reading import Unreadable, required
from unspool.decoding.vocabulary import Vocabulary
from unspool.prompts.encoders.fragments import FragmentEncoder
from unspool.prompts.encoders.merging import by_word, merged


def tekken_encoder(document: dict[str, Any], vocabulary: Vocabulary) -> FragmentEncoder:
    pattern = required(required(document, "config", dict), "pattern", str)
    try:
        splitter = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    except Exception as error:  # the library raises nothing narrower
        raise Unreadable(f'its "pattern" is no regular expression ({error})') from error
    ranks = {vocabulary.token_bytes(id): id for id in range(len(vocabulary)) if id not in vocabulary.special_ids}
    if not all(bytes([byte]) in ranks for byte in range(256)):
        raise Unreadable("it lacks a token for some byte")

    def encode_word(word: str) -> list[int]:
        data = word.encode()
        return [ranks[data]] if data in ranks else [ranks[piece] for piece in merged(data, ranks)]

    def plain(text: str) -> list[int]:
        return by_word((word for word, _ in splitter.pre_tokenize_str(text)), encode_word)

    added, bos_token = vocabulary.added_tokens, vocabulary.checkpoint.bos_token
    return FragmentEncoder(added, plain, [added[bos_token]] if bos_token in added else [])
