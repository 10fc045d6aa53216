"""Text to message: one machine, which takes every format as data. `machine` has the theory of operation."""

from unspool.parsing.parser import MessageParser, parse

__all__ = ["MessageParser", "parse"]
