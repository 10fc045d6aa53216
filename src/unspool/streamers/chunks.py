"""Text together with exactly the ids that made it."""

from unspool.decoding import Decoder

Chunk = tuple[str, list[int]]


class Chunker:
    """Cuts a stream wherever the decoder holds nothing back, so that no id has text on both sides of a cut."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._texts: list[str] = []
        self._ids: list[int] = []

    def feed(self, ids: list[int]) -> list[Chunk]:
        chunks = []
        for token_id in ids:
            text = self._decoder.advance(token_id)
            if self._ids or self._decoder.holding:
                self._texts.append(text)
                self._ids.append(token_id)
                if not self._decoder.holding:
                    chunks.append(self._take())
            else:
                chunks.append((text, [token_id]))
        return chunks

    def finish(self) -> Chunk:
        self._texts.append(self._decoder.finish())
        return self._take()

    def _take(self) -> Chunk:
        chunk = "".join(self._texts), self._ids
        self._texts, self._ids = [], []
        return chunk
