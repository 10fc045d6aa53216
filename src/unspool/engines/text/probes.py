"""Finding out what an engine of text does to a prompt and to the output.

None of these faults would make a request fail. The replies would only be worse, or their calls would come as text.
So before the first request, the engine is given a few short prompts, and its counts of their tokens are compared
with ours.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from unspool.engines.identity import another_model, sample_words
from unspool.errors import BackendError
from unspool.model import Model, renderer_of

_WORD = "x"
_REPEATS = 6
# Fewer could all be parts of one character, which has no text until it is whole.
_ECHO_TOKENS = 4
# Two tokenizers of one model may differ on the spaces at a text's ends.
_SLACK = 2


class Probe(NamedTuple):
    """A prompt to be continued greedily. An engine that has `logit_bias` is to write only the token `favoured`."""

    prompt: str
    max_tokens: int = 1
    favoured: int | None = None


class Answer(NamedTuple):
    """What the engine wrote, and how many tokens it counted."""

    text: str
    prompt_tokens: int
    output_tokens: int


Ask = Callable[[Probe], Awaitable[Answer]]


def marker_tokens(model: Model) -> dict[str, int]:
    """The added tokens in the format's markers, by their spellings, but for those at which an engine stops."""
    markers, stops = model.format.markers, model.stop_ids
    return {
        spelling: token
        for spelling, token in model.vocabulary.added_tokens.items()
        if len(spelling.strip()) > 1 and token not in stops and any(spelling in marker for marker in markers)
    }


async def examine(model: Model, ask: Ask) -> bool:
    """Say whether the engine puts a start token before each prompt. Any other change raises a `BackendError`."""

    async def surplus(text: str) -> int:
        return (await ask(Probe(text))).prompt_tokens - len(renderer_of(model).ids(text))

    added = await surplus(_WORD)
    if added > 1:
        raise _unfit(
            f"applies a chat template of its own, which adds {added} tokens to a prompt. "
            "Turn that off or, if it is Ollama, use --engine ollama"
        )

    vocabulary = model.vocabulary
    words = " ".join(vocabulary.decode([token]).strip() for token in sample_words(vocabulary))
    if words and abs(difference := await surplus(words) - added) > _SLACK:
        raise another_model(f"its count of the tokens in a few words is off by {abs(difference)}")

    markers = marker_tokens(model)
    ends = [spelling for spelling, token in vocabulary.added_tokens.items() if token in model.stop_ids]
    # One that is read as text costs at least two more tokens.
    if (tokens := [*markers, *ends]) and await surplus("".join(tokens)) - added > 1:
        raise _unfit(f"reads the model's special tokens in a prompt as plain text, such as {tokens[-1]!r}")

    for spelling, token in markers.items():
        if await _strips(spelling, token, ask):
            raise _unfit(
                f"strips the format's markers from its output, so calls and reasoning cannot be read. {spelling!r} "
                "did not come back. Have it keep special tokens, and turn off its own parsers"
            )
    return added == 1


async def _strips(spelling: str, token: int, ask: Ask) -> bool:
    """Lead the model to write a marker, by a bias and by a pattern. See if it wrote tokens that have no text."""
    answer = await ask(Probe((_WORD + spelling) * _REPEATS + _WORD, _ECHO_TOKENS, token))
    # The last token may be an end token, which never has text.
    return not answer.text.replace(_WORD, "") and answer.output_tokens == _ECHO_TOKENS > len(answer.text) + 1


def _unfit(fault: str) -> BackendError:
    return BackendError(f"The engine {fault}.", 503)
