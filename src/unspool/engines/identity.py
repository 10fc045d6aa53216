"""Whether an engine runs the model whose tokenizer this server has.

With another model's ids every reply is nonsense, and yet nothing fails. So the engine is asked what a few ids spell.
Two models that share a tokenizer cannot be told apart, and need not be: their ids mean the same.
"""

import re
from collections.abc import Awaitable, Callable

from unspool.decoding.vocabulary import Vocabulary
from unspool.errors import BackendError

# The engine's text for some ids, or None if it does not tell.
Detokenize = Callable[[list[int]], Awaitable[str | None]]

_SAMPLES = 16
_FIRST = 2
_MOST_ENDS = 4
# How far past each place in the vocabulary to look for a plain word.
_REACH = 256
_WORD = re.compile(rb" ?[A-Za-z]{2,}")
# Engines differ on the spaces between tokens, and on the marks that stand for them.
_SPACING = re.compile(r"[\s#▁]")
# An output layer is padded to a round size, by a few per cent at most. It may also lack a few last tokens.
_SIZE_TOLERANCE = 0.1


class ModelCheck:
    """Compares an engine with a `vocabulary`, or failing that with its `size`."""

    def __init__(self, vocabulary: Vocabulary | None, size: int | None) -> None:
        self._vocabulary = vocabulary
        self._size = size

    async def run(self, engine_size: int | None, detokenize: Detokenize) -> None:
        """Raise a `BackendError` if the engine runs another model. One that does not tell passes."""
        if self._vocabulary and await self._spells_alike(self._vocabulary, engine_size, detokenize):
            return
        if self._size and engine_size and abs(engine_size - self._size) > self._size * _SIZE_TOLERANCE:
            raise another_model(f"it has {engine_size} tokens, and MODEL has {self._size}")

    async def _spells_alike(self, vocabulary: Vocabulary, engine_size: int | None, detokenize: Detokenize) -> bool:
        """Whether the engine confirms our spellings. It raises if the engine has others."""
        words = sample_words(vocabulary)
        ends = sorted(vocabulary.end_ids)
        if engine_size and any(token >= engine_size for token in [*words, *ends]):
            raise another_model(f"it has {engine_size} tokens, and MODEL has {len(vocabulary)}")
        text = await detokenize(words) if words else None
        if text is None:
            # An engine with fewer ids may refuse the rest. Every vocabulary has the first of them.
            if words and (text := await detokenize(words[:_FIRST])):
                _compare(text, vocabulary, words[:_FIRST])
            return False
        _compare(text, vocabulary, words)
        # A fine-tuned model may differ from its base in these alone. Some engines spell them as nothing.
        for end in ends[:_MOST_ENDS]:
            if text := await detokenize([end]):
                _compare(text, vocabulary, [end])
        return True


def sample_words(vocabulary: Vocabulary) -> list[int]:
    """The ids of plain words from all over the vocabulary."""
    added = set(vocabulary.added_tokens.values())
    size = len(vocabulary)
    words = []
    for start in range(0, size, max(size // _SAMPLES, 1)):
        for token in range(start, min(start + _REACH, size)):
            if token not in added and _WORD.fullmatch(vocabulary.token_bytes(token)):
                words.append(token)
                break
    return words


def _compare(theirs: str, vocabulary: Vocabulary, ids: list[int]) -> None:
    ours = vocabulary.decode(ids, skip_special_tokens=False)
    if _SPACING.sub("", theirs) != _SPACING.sub("", ours):
        raise another_model(f"the ids that spell {ours[:40]!r} for MODEL spell {theirs[:40]!r} there")


def another_model(evidence: str) -> BackendError:
    remedy = "Give unspool the model that the engine has loaded."
    return BackendError(f"The engine runs another model than MODEL: {evidence}. {remedy}", 503)
