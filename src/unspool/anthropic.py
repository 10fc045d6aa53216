"""Anthropic's Messages protocol: `reader` puts a request in the shape of Chat Completions, and `writer` answers it."""

from unspool.protocols.messages.writer import MessageStream

__all__ = ["MessageStream"]
