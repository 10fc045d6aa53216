"""OpenAI's responses, written from token ids."""

from unspool.openai.chat import ChatStream
from unspool.openai.logprobs import TokenLogprobs

__all__ = ["ChatStream", "TokenLogprobs"]
