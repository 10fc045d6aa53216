"""Writing the reply to a Completions request."""

from collections.abc import Iterator
from typing import Any, Final, final

from unspool.chat.request import CompletionRequest
from unspool.decoding.vocabulary import Vocabulary
from unspool.logprobs import TokenLogprobs, spell
from unspool.model import Model
from unspool.parsing.options import Options
from unspool.protocols.choices import Writer
from unspool.protocols.envelope import Envelope
from unspool.protocols.report import report
from unspool.protocols.sse import compact, escaped, in_slices, members
from unspool.stream.generation import Generation

_COLUMNS: Final = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@final
class CompletionChoices(Envelope):
    """`model` has the plain format, and `options` one item for each prompt. Choice `p * n + k` is sample k of p."""

    def __init__(self, model: Model, request: CompletionRequest, options: list[Options], fingerprint: str) -> None:
        self.prepare(request, id_prefix="cmpl-", kind="text_completion", fingerprint=fingerprint)
        choices: list[tuple[Writer, Options]] = []
        for position, each in enumerate(options):
            self.prompt_tokens += len(each.prompt)
            echo = ""
            if request.echo:
                echo = _prompt_text(request, position) or model.vocabulary.decode(each.prompt, False)
            for _ in range(request.n):
                writer = CompletionWriter(self, len(choices), model.vocabulary, each.prompt, echo, request.logprobs)
                choices.append((writer, each))
        super().__init__(model, choices)


@final
class CompletionWriter(Writer):
    """Logprobs, with `top` alternatives, are a row for each token. Offsets count the characters of the text."""

    def __init__(
        self, envelope: Envelope, index: int, vocabulary: Vocabulary, prompt: list[int], echo: str, top: int | None
    ) -> None:
        super().__init__(top is not None or envelope.returns_ids)
        self._prompt = prompt if envelope.returns_ids else None
        self._ids: Final[list[int]] = []
        self._ids_sent = -1
        self._head = envelope.head + f'{{"index":{index},"text":"'.encode()
        self._foot = envelope.foot
        self._index = index
        self._echo = echo
        self._texts = [echo]
        self._reason = b"null"
        self._vocabulary = vocabulary
        self._decoder = vocabulary.decoder(prompt)
        self._top = top
        self._rows: Final[list[list[Any]]] = []
        self._sent = self._offset = 0
        if top is not None and echo:  # a backend does not score the prompt
            decoder = vocabulary.decoder(skip_special_tokens=False)
            for token in prompt:
                self._rows.append([spell(vocabulary.token_bytes(token)), None, None, min(self._offset, len(echo))])
                self._offset += len(decoder.step(token))
        self._offset = len(echo)

    def content(self, text: str) -> None:
        self._texts.append(text)

    def tokens(self, ids: list[int], text: str | None, logprobs: list[TokenLogprobs]) -> None:
        self._ids.extend(ids)
        if self._top is None:
            return
        for index, item in enumerate(logprobs):
            token = spell(self._vocabulary.token_bytes(ids[index])) if text is None else text
            top: dict[str, float] = {}
            for other, logprob in item.top[: self._top]:
                top.setdefault(spell(self._vocabulary.token_bytes(other)), logprob)
            top.setdefault(token, item.logprob)  # as at OpenAI, the sampled token is always among them
            self._rows.append([token, item.logprob, top, self._offset])
            if text is None:
                self._offset += len(self._decoder.step(ids[index]))
        self._offset += len(text or "")

    def finish(self, generation: Generation) -> None:
        self._reason = compact(generation.wire_finish_reason()) + members(report(generation.message()))

    def frames(self) -> bytes:
        text = escaped("".join(self._texts))
        self._texts.clear()
        if not text and self._reason == b"null":
            return b""
        logprobs = b"null" if self._top is None else compact(self._columns(self._sent))
        ending = self._reason
        if self._prompt is not None:
            ending += members(self._token_ids(self._ids_sent))
        self._sent, self._ids_sent = len(self._rows), len(self._ids)
        return self._head + text + b'","logprobs":' + logprobs + b',"finish_reason":' + ending + b"}" + self._foot

    def whole(self, generation: Generation) -> dict[str, Any]:
        return {**self._without_logprobs(generation), "logprobs": None if self._top is None else self._columns(0)}

    def whole_json(self, generation: Generation) -> Iterator[bytes]:
        head = compact(self._without_logprobs(generation))[:-1]
        if self._top is None:
            yield head + b',"logprobs":null}'
        else:
            yield head + b',"logprobs":'
            for name, column in self._columns(0).items():
                yield b'%b"%b":' % (b"{" if name == _COLUMNS[0] else b",", name.encode())
                yield from in_slices(column, lambda some: compact(some)[1:-1])
            yield b"}}"

    def _without_logprobs(self, generation: Generation) -> dict[str, Any]:
        message = generation.message()
        return {
            "index": self._index,
            "text": self._echo + message.content,
            "finish_reason": generation.wire_finish_reason(),
            **report(message),
            **({} if self._prompt is None else self._token_ids(-1)),
        }

    def _token_ids(self, sent: int) -> dict[str, Any]:
        """Before any frame, `sent` is -1."""
        if sent < 0:
            return {"prompt_token_ids": self._prompt, "token_ids": self._ids[:]}
        return {"token_ids": self._ids[sent:]}

    def _columns(self, start: int) -> dict[str, list[Any]]:
        return {name: [row[column] for row in self._rows[start:]] for column, name in enumerate(_COLUMNS)}


def _prompt_text(request: CompletionRequest, position: int) -> str:
    """A prompt as the client wrote it, which its ids may not decode to. Empty if it came as ids."""
    if position < len(request.prompts) and isinstance(text := request.prompts[position], str):
        return text
    return ""
