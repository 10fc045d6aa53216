"""The logprobs of Chat Completions, as JSON. All of an entry but its number is made once for each token."""

from typing import Any, Final, final
from weakref import WeakKeyDictionary

from unspool.decoding import Vocabulary
from unspool.serving.sse import compact

_MOST_TOKENS: Final = 1 << 16
_around_by_vocabulary: Final[WeakKeyDictionary[Vocabulary, dict[int, tuple[bytes, bytes]]]] = WeakKeyDictionary()


@final
class LogprobEntries:
    """`top` is how many alternatives go with each token."""

    def __init__(self, vocabulary: Vocabulary, top: int) -> None:
        self._vocabulary: Final = vocabulary
        self._top: Final = top
        self._around: Final = _around_by_vocabulary.setdefault(vocabulary, {})

    def entry(self, token: int | str, logprob: Any, top: Any) -> bytes:
        """`token` is an id, or the text that stands for some."""
        alternatives: list[Any] = list(top)[: self._top]
        # One call spells all the numbers, several times as fast as `repr` does.
        numbers = compact([logprob, *[each[1] for each in alternatives]])[1:-1].split(b",")
        before, after = self._of(token) if isinstance(token, int) else _around(token.encode(errors="replace"))
        pieces = [before, numbers[0], after, b',"top_logprobs":[']
        for index, each in enumerate(alternatives):
            before, after = self._of(each[0])
            pieces.append(before)
            pieces.append(numbers[index + 1])
            pieces.append(after)
            pieces.append(b"}," if index + 1 < len(alternatives) else b"}")
        pieces.append(b"]}")
        return b"".join(pieces)

    def _of(self, token: int) -> tuple[bytes, bytes]:
        around = self._around.get(token)
        if around is None:
            if len(self._around) >= _MOST_TOKENS:
                self._around.clear()
            around = self._around[token] = _around(self._vocabulary.token_bytes(token))
        return around


def _around(data: bytes) -> tuple[bytes, bytes]:
    return b'{"token":' + compact(data.decode(errors="replace")) + b',"logprob":', b',"bytes":' + compact(list(data))
