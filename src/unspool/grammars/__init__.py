"""Grammars for constrained decoding, from the same `Format` that the parser reads.

    schemas ─▶ shapes ─▶ literals, arguments ─▶ turn ─▶ nodes ─▶ ebnf, lark

A JSON Schema becomes `shapes`, which know no format. Those are spelled as the format's reader expects them, and put
into the turn. The result is one graph of `nodes`, which is printed for each engine.
"""

from unspool.grammars.grammar import Grammar, build_grammar

__all__ = ["Grammar", "build_grammar"]
