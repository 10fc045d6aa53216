"""`/tokenize` and `/detokenize`, with the fields that they have at vLLM, and the counting of a prompt's tokens."""

from typing import Any, Final

from msgspec import Struct

from unspool.chat.engine_info import EngineInfo
from unspool.chat.request import ChatRequest
from unspool.errors import RequestError
from unspool.model import Model, renderer_of
from unspool.plan import choose_steering, render_prompt
from unspool.policy import Policy
from unspool.prompts.images import ImagePrompt
from unspool.prompts.renderer import PromptTooLong
from unspool.protocols.chat_completions import reader as chat_completions
from unspool.protocols.fields import read_fields
from unspool.server.images import Sight
from unspool.server.limits import Limits
from unspool.signatures import Json

# A count may go past the context, but encoding takes about 150 bytes for each token.
_MOST_COUNTED: Final = 2**21


class _TokenizeFields(Struct):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _DetokenizeFields(Struct):
    tokens: list[int]


TOKENIZE_FIELDS: Final = chat_completions.FIELDS | frozenset(_TokenizeFields.__struct_fields__)
TOKENIZE_REFUSED: Final = {
    name: remedy for name, remedy in chat_completions.REFUSED.items() if name != "add_special_tokens"
}
DETOKENIZE_FIELDS: Final = frozenset({"model", "tokens"})


class Tokenization:
    """Gives the ids that a generating route would send to the engine, even if they overflow its context."""

    def __init__(self, model: Model, policy: Policy, limits: Limits) -> None:
        self._model = model
        self._policy = policy
        self._most_tokens = max(limits.body_bytes // 4, _MOST_COUNTED)

    def tokenize(self, body: Json, engine: EngineInfo, sight: Sight) -> tuple[ImagePrompt, dict[str, Any]]:
        """The prompt, and the answer but for its count."""
        fields = read_fields(body, _TokenizeFields)
        if (fields.prompt is None) == (body.get("messages") is None):
            raise RequestError("Give either a text in prompt, or a chat in messages.", "prompt")
        if fields.prompt is None:
            if body.get("add_special_tokens"):
                raise RequestError("A chat's special tokens are the template's. Leave this out.", "add_special_tokens")
            prompt = self.prompt(sight.read(chat_completions.read_request(body)), engine)
        else:
            prompt = ImagePrompt(self._text(fields.prompt, fields.add_special_tokens), ())
        ids = list(prompt.ids)
        spellings = renderer_of(self._model).encoder.token_strings(ids) if fields.return_token_strs else None
        return prompt, {"max_model_len": engine.context_length, "tokens": ids, "token_strs": spellings}

    def detokenize(self, body: Json) -> dict[str, Any]:
        ids, vocabulary = read_fields(body, _DetokenizeFields).tokens, self._model.vocabulary
        if ids and not 0 <= min(ids) <= max(ids) < len(vocabulary):
            raise RequestError(f"tokens must be from 0 to {len(vocabulary) - 1}.", "tokens")
        return {"prompt": vocabulary.decode(ids, skip_special_tokens=False)}

    def prompt(self, request: ChatRequest, engine: EngineInfo) -> ImagePrompt:
        steering = choose_steering(self._model, request, engine, self._policy)
        try:
            return render_prompt(self._model, request, steering, engine, self._policy, self._most_tokens)
        except PromptTooLong:
            raise self._too_long("messages") from None

    def _text(self, text: str, framed: bool) -> list[int]:
        renderer = renderer_of(self._model)
        if not text:  # which is no prompt, but is a text
            return renderer.encoder.encode(text, framed=framed)
        try:
            return renderer.encode(text, "prompt", self._most_tokens, framed=framed)
        except PromptTooLong:
            raise self._too_long("prompt") from None

    def _too_long(self, param: str) -> RequestError:
        return RequestError(f"This server counts only prompts of under {self._most_tokens} tokens.", param)
