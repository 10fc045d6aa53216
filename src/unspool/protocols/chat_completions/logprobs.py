"""The logprobs of Chat Completions, as JSON. All of an entry but its number is made once for each token."""

from typing import Any, Final, final
from weakref import WeakKeyDictionary

from unspool.decoding.vocabulary import Vocabulary
from unspool.protocols.sse import compact

_MOST_TOKENS: Final = 1 << 16


@final
class _Around:
    """What an entry has on either side of its number."""

    def __init__(self, token: bytes) -> None:
        self.before: Final = b'{"token":' + compact(token.decode(errors="replace")) + b',"logprob":'
        self.after: Final = b',"bytes":' + compact(list(token))


_around_by_vocabulary: Final[WeakKeyDictionary[Vocabulary, dict[int, _Around]]] = WeakKeyDictionary()


@final
class LogprobEntries:
    """`top` is how many alternatives go with each token."""

    def __init__(self, vocabulary: Vocabulary, top: int) -> None:
        self._vocabulary: Final = vocabulary
        self._top: Final = top
        self._around: Final = _around_by_vocabulary.setdefault(vocabulary, {})

    def entry(self, token: int | str, logprob: Any, top: list[tuple[Any, ...]]) -> bytes:
        """`token` is an id, or the text that stands for some."""
        count = min(len(top), self._top)
        numbers = [top[index][1] for index in range(count)]
        numbers.append(logprob)
        # One call spells all the numbers, several times as fast as `repr` does.
        spelled = compact(numbers)[1:-1].split(b",")
        around = self._of(token) if isinstance(token, int) else _Around(token.encode(errors="replace"))
        pieces = [around.before, spelled[count], around.after, b',"top_logprobs":[']
        for index in range(count):
            around = self._of(top[index][0])
            pieces.append(around.before)
            pieces.append(spelled[index])
            pieces.append(around.after)
            pieces.append(b"}," if index + 1 < count else b"}")
        pieces.append(b"]}")
        return b"".join(pieces)

    def _of(self, token: Any) -> _Around:
        around = self._around.get(token)
        if around is None:
            if len(self._around) >= _MOST_TOKENS:
                self._around.clear()
            around = self._around[token] = _Around(self._vocabulary.token_bytes(token))
        return around
