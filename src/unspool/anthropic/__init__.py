"""Anthropic's Messages protocol: `reader` puts a request in the shape of Chat Completions, and `writer` answers it."""

from unspool.anthropic.writer import MessageStream

__all__ = ["MessageStream"]
