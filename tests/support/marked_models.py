"""SmolLM2's tokenizer with a format's markers as ordinary text, as added tokens or as special tokens."""

import re
from functools import cache

from tokenizers import Tokenizer

import unspool
from tests.support.vocabularies import SMOLLM, hub_tokenizer, vocabulary_of

END_ID = 2

# What real vocabularies have tokens for: whole tags, and parts of tags that many markers share.
_TOKEN = re.compile(r"\]<\]minimax\[>\[|｜DSML｜|<\|\"\|>|<[^<>{}\s]+>|\[/?[A-Z_ ]{3,}\]")


def marker_tokens(format):
    return sorted({token for marker in format.markers for token in _TOKEN.findall(marker)})


def ordinary(text):
    """The text in tokens that are no format's markers."""
    return hub_tokenizer(SMOLLM).encode(text).ids


@cache
def _vocabulary(tokens, special):
    tokenizer = Tokenizer.from_str(hub_tokenizer(SMOLLM).to_str())
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(list(tokens))
    return unspool.load_vocabulary(tokenizer), tokenizer


def marked_model(format, markers, tokens=None):
    """A model with this format, and a function that encodes text for it."""
    if markers == "ordinary":
        return unspool.Model(vocabulary_of(SMOLLM), format), ordinary
    vocabulary, tokenizer = _vocabulary(tuple(tokens or marker_tokens(format)), markers == "special")
    model = unspool.Model(vocabulary, unspool.get_format(format, unspool.Format(end=["<|im_end|>"])))
    return model, lambda text: tokenizer.encode(text).ids
