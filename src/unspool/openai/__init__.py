"""OpenAI's responses, written from token ids."""

from unspool.openai.backend import BackendOutput
from unspool.openai.chat import ChatStream
from unspool.openai.embeddings import EmbeddingOutput
from unspool.openai.errors import BackendError
from unspool.openai.logprobs import TokenLogprobs
from unspool.openai.postprocessor import Postprocessor
from unspool.openai.responses import ParsedComponents, PostprocessedResponse

__all__ = [
    "BackendError",
    "BackendOutput",
    "ChatStream",
    "EmbeddingOutput",
    "ParsedComponents",
    "PostprocessedResponse",
    "Postprocessor",
    "TokenLogprobs",
]
