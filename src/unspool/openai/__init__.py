"""OpenAI's responses, written from token ids."""

from unspool.errors import BackendError
from unspool.openai.chat import ChatStream
from unspool.openai.embeddings import EmbeddingOutput
from unspool.openai.postprocessor import Postprocessor
from unspool.openai.responses.writer import ResponseStream
from unspool.serving.backend import BackendOutput
from unspool.serving.logprobs import TokenLogprobs
from unspool.serving.steps import ParsedComponents, PostprocessedResponse

__all__ = [
    "BackendError",
    "BackendOutput",
    "ChatStream",
    "EmbeddingOutput",
    "ParsedComponents",
    "PostprocessedResponse",
    "Postprocessor",
    "ResponseStream",
    "TokenLogprobs",
]
