"""Chat templates: rendering them, and reading a model's format off what they render."""

from unspool.templates.template import ChatTemplate

__all__ = ["ChatTemplate"]
