"""OpenAI's responses, written from token ids."""

from unspool.backend import BackendOutput
from unspool.errors import BackendError
from unspool.logprobs import TokenLogprobs
from unspool.postprocessor.postprocessor import Postprocessor
from unspool.postprocessor.steps import ParsedComponents, PostprocessedResponse
from unspool.protocols.embeddings import EmbeddingOutput
from unspool.protocols.streams import ChatStream, ResponseStream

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
