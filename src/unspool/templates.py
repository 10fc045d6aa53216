"""The public names for chat templates: rendering one, and finding a model's format from what it renders."""

from unspool.derivation.derive import Finding
from unspool.derivation.search import find_format
from unspool.prompts.template import ChatTemplate

__all__ = ["ChatTemplate", "Finding", "find_format"]
