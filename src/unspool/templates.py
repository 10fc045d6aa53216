"""Chat templates: rendering them, and reading a model's format off what they render."""

from unspool.derivation.derive import Finding, derive_format
from unspool.derivation.proof import ProbeResult
from unspool.derivation.search import find_format
from unspool.prompts.template import ChatTemplate

__all__ = ["ChatTemplate", "Finding", "ProbeResult", "derive_format", "find_format"]
