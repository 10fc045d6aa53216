"""Anthropic's responses, written from token ids."""

from unspool.protocols.streams import MessageStream

__all__ = ["MessageStream"]
