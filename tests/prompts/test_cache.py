"""A prompt is encoded in pieces that are remembered. Its ids must be those of the whole text."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

import unspool
from tests.support.texts import awkward
from tests.support.vocabularies import GRANITE, SMOLLM, hub_tokenizer
from unspool.decoding.packed import Piece
from unspool.model import renderer_of
from unspool.prompts.piece_cache import PieceCache

MARKERS = ["<a>", "<a>b", "x[", "[b]", "<l>", "<r>", "<w>", "<n>", "\n<s>", "<plain>"]
FLAGS = {"<l>": "lstrip", "<r>": "rstrip", "<w>": "single_word", "<n>": "normalized"}


@pytest.mark.parametrize("scheme", [None, "first", "always"])
def test_pieces_add_up_to_the_whole_whatever_the_tokens_do_to_their_neighbours(scheme):
    tokenizer = Tokenizer.from_str(hub_tokenizer("google-t5/t5-small" if scheme else SMOLLM).to_str())
    if scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        tokenizer.normalizer = normalizers.Strip()
    flags = {marker: {"normalized": False, **({FLAGS[marker]: True} if marker in FLAGS else {})} for marker in MARKERS}
    tokenizer.add_tokens([AddedToken(marker, **flags[marker]) for marker in MARKERS])
    # A system prompt keeps the markers that are not special tokens.
    model = unspool.load(
        tokenizer, unspool.Format(), chat_template=f"{{# {' '.join(MARKERS)} #}}{{{{ messages[0].content }}}}"
    )
    encoder, chance = renderer_of(model).encoder, random.Random(5)
    encoder._shortest_piece = 1  # so that every place is cut that may be
    for _ in range(400):
        text = "a" + "".join(chance.choices([*MARKERS, " ", "  ", "\n", "b", "x", "word"], k=9))
        whole = renderer_of(model).ids(text)
        assert model.render([{"role": "system", "content": text}]) == whole, text
    assert sum(piece.startswith("<") for piece in encoder._pieces._pieces) > 200


def test_a_growing_conversation_has_the_ids_of_tokenizers():
    model, tokenizer = unspool.load(GRANITE), hub_tokenizer(GRANITE)
    encoder, text = renderer_of(model).encoder, ""
    # One turn is left to `tokenizers`, and the last has more ids than are handled at once.
    for said in [*(awkward(size) for size in (3, 900, 20, 2000, 1)), "𐐀 " * 900, " a" * 2**15]:
        text += f"<|start_of_role|>user<|end_of_role|>{said}<|end_of_text|>"
        expected = tokenizer.encode(text, add_special_tokens=False).ids
        first, again = encoder.encode_prompt(text), encoder.encode_prompt(text)
        assert list(first) == list(again) == json.loads(bytes(again.json())) == expected


def test_a_prompt_is_the_callers_own_list():
    model, messages = unspool.load(GRANITE), [{"role": "user", "content": "Hi " * 1000}]
    first = model.render(messages)
    expected = first.copy()
    first.clear()
    assert model.render(messages) == expected


def test_the_cache_keeps_to_its_size_and_forgets_what_was_used_longest_ago():
    cache = PieceCache(10_000)
    pieces = [Piece(bytes(400), letter * 1000) for letter in "abcde"]
    for piece in [*pieces[:4], pieces[0]]:
        cache.add(piece)
    assert cache.get("a" * 1000) is pieces[0]
    cache.add(pieces[4])
    cache.add(Piece(bytes(4), "f" * 10_000))
    assert [letter for letter in "abcde" if cache.get(letter * 1000)] == list("acde")
    assert cache.get("f" * 10_000) is None
