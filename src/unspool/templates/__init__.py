"""Chat templates: rendering them, and reading a model's format off what they render.

docs/derivation.md describes the method. The way through the package, from the top:

    search        chooses among `response_template`, the chat template (`derive`) and `hints`
    derive        builds candidates with `layout` and `frames`, tries `known` ones, and keeps what `proof` likes best
    prober        cuts an assistant's turn out of a rendering, by the `conventions` that `discovery` found
    template      renders, in the `sandbox`
"""

from unspool.templates.derive import derive_format
from unspool.templates.finding import Finding, ProbeResult
from unspool.templates.search import find_format
from unspool.templates.template import ChatTemplate

__all__ = ["ChatTemplate", "Finding", "ProbeResult", "derive_format", "find_format"]
