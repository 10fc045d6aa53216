"""Which of the core's grammar backends gets a constraint.

They compile in the core's own process, and both follow a Lark grammar's rules by recursion, as llguidance does a
schema's references. A long chain overflows the stack and kills the core. So it gets no Lark, and no such schema.
"""

import re
from typing import Any

import msgspec

from unspool.chat.sampling import Sampling
from unspool.errors import RequestError

# vLLM takes a grammar that has no such line for Lark.
_GBNF_RULE = re.compile(r"^[^#/\n]*::=", re.MULTILINE)
# A stack of 8 MiB holds about twice as many levels.
_MOST_LEVELS = 2000
# A schema is walked on the event loop.
_MOST_SCHEMA_BYTES = 2**18


def structured_outputs(sampling: Sampling) -> dict[str, str] | None:
    """vLLM's sampling parameter of this name, with the backend that its frontend would have chosen."""
    if sampling.constraint is not None:
        return {"structural_tag": sampling.constraint, "_backend": "xgrammar"}
    if sampling.json_schema is not None:
        # xgrammar passes over many keywords in silence. llguidance enforces each, or refuses the schema.
        return {"json": _schema_text(sampling.json_schema), "_backend": "guidance"}
    if sampling.grammar is None:
        return None
    if not _GBNF_RULE.search(sampling.grammar):
        raise RequestError("grammar must be GBNF, but has no rule like root ::= ...", "grammar")
    return {"grammar": sampling.grammar, "_backend": "xgrammar"}


def _schema_text(schema: dict[str, Any]) -> str:
    data = msgspec.json.encode(schema)
    if len(data) > _MOST_SCHEMA_BYTES:
        raise RequestError(f"For this engine, a schema can have at most {_MOST_SCHEMA_BYTES} bytes.", "response_format")
    if _levels(schema) > _MOST_LEVELS:
        message = f"For this engine, the depths of a schema's $refs can add up to at most {_MOST_LEVELS}."
        raise RequestError(message, "response_format")
    return data.decode()


def _levels(schema: dict[str, Any]) -> int:
    """A bound on how deep references lead, wherever they point: no path goes through one of them twice."""
    level: list[Any] = [schema]
    depth = total = 0
    while level:
        depth += 1
        total += depth * sum(isinstance(node, dict) and "$ref" in node for node in level)
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, (dict, list, tuple))]
    return total
