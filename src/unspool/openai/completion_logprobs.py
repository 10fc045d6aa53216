"""Log probabilities in the shape of the Completions endpoint: four lists with an item for each token."""

from typing import Any

from unspool.decoding import Vocabulary
from unspool.openai.logprobs import TokenLogprobs, as_logprobs


class CompletionLogprobs:
    """Those of one choice, with `top` alternatives. Offsets count the characters of the choice's text."""

    def __init__(self, vocabulary: Vocabulary, prompt: Any, top: int) -> None:
        self._vocabulary = vocabulary
        self._decoder = vocabulary.decoder(prompt)
        self._top = top
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        self._offset = 0
        self._sent = 0

    def add_prompt(self, ids: list[int], length: int) -> None:
        """An echoed prompt of `length` characters. A backend does not score it, so its logprobs are null."""
        decoder = self._vocabulary.decoder(skip_special_tokens=False)
        offset = 0
        for token in ids:
            self._rows.append((spell(self._vocabulary.token_bytes(token)), None, None, min(offset, length)))
            offset += len(decoder.step(token))
        self._offset = length

    def add_ids(self, ids: list[int], logprobs: list[TokenLogprobs]) -> None:
        for token, item in zip(ids, logprobs, strict=False):
            self._add(spell(self._vocabulary.token_bytes(token)), item, self._decoder.step(token))

    def add_text(self, text: str, logprobs: Any) -> None:
        """Text has no token boundaries, so it is one item, with the sum of what the engine gave for its tokens."""
        items = as_logprobs(logprobs, len(logprobs) if isinstance(logprobs, list) else 1)
        if items:
            self._add(text, items[0] if len(items) == 1 else TokenLogprobs(sum(item.logprob for item in items)), text)
        else:
            self._offset += len(text)

    def whole(self) -> dict[str, list[Any]]:
        return self._columns(0)

    def unsent(self) -> dict[str, list[Any]]:
        start, self._sent = self._sent, len(self._rows)
        return self._columns(start)

    def _add(self, token: str, item: TokenLogprobs, text: str) -> None:
        top: dict[str, float] = {}
        for other, logprob in item.top[: self._top]:
            top.setdefault(spell(self._vocabulary.token_bytes(other)), logprob)
        # As at OpenAI, the sampled token is always among them.
        top.setdefault(token, item.logprob)
        self._rows.append((token, item.logprob, top, self._offset))
        self._offset += len(text)

    def _columns(self, start: int) -> dict[str, list[Any]]:
        rows = self._rows[start:]
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def spell(token: bytes) -> str:
    """A token as text or, if it holds part of a character, in OpenAI's notation: `bytes:\\xf0\\x9f`."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
