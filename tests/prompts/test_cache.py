"""A prompt is encoded in pieces that are remembered. Its ids must be those of the whole text."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

import unspool
from tests.support.vocabularies import GRANITE, SMOLLM, hub_tokenizer
from unspool.model import renderer_of

MARKERS = ["<a>", "<a>b", "x<", "<l>", "<r>", "<w>", "<n>", "\n<s>", "<plain>"]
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
    chance = random.Random(5)
    for _ in range(400):
        text = "a" + "".join(chance.choices([*MARKERS, " ", "  ", "\n", "b", "x", "word"], k=9))
        whole = renderer_of(model).ids(text)
        assert model.render([{"role": "system", "content": text}]) == whole, text


def test_a_prompt_is_the_callers_own_list():
    model, messages = unspool.load(GRANITE), [{"role": "user", "content": "Hi"}]
    first = model.render(messages)
    expected = first.copy()
    first.clear()
    assert model.render(messages) == expected
