"""Grammars for constrained decoding, from the same `Format` that the parser reads.

    schemas ─▶ shapes ─▶ literals, arguments ─▶ calls ─▶ turn ─▶ nodes ─▶ gbnf, xgrammar, lark

A JSON Schema becomes `shapes`, which know no format. Those are spelled as the format's reader expects them, put into
the `frames` of calls, and those into the turn. The result is one graph of `nodes`, which is printed for each engine.

A grammar never rules out a valid value. Where it cannot be exact it admits more, and reports the keyword.
"""

from unspool.grammars.grammar import Grammar, build_grammar

__all__ = ["Grammar", "build_grammar"]
