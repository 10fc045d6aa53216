"""Both ways, in every format and under the engines' own matchers.

Sound: whatever a grammar admits parses with no problem, to valid calls or an answer. Complete: it admits what the
format's writer writes.
"""

import random

import pytest

from tests.grammars.cases import EFFORT, FORMATS, NAMES, REQUESTS, VARIED, fault, for_walks, real_templates, refusals
from tests.grammars.matchers import LlamaCpp, Llguidance, World, Xgrammar, walk
from unspool.formats import Brace, CallSyntax, Format, NestedXml, Tagged

QUICK = VARIED[:2]
UNUSUAL = {
    "quoted_strings": CallSyntax(Tagged("<a {key}>", "</a>", ",", quoted_strings=True), "<c {name}>", "</c>"),
    "plain_xml": CallSyntax(NestedXml("<x:{key}>", "</x:{key}>"), "<call {name}>", "</call>"),
    "quotes_all": CallSyntax(Brace("<q>", quotes_all=True), "<call>{name}", "</call>"),
}
ALL = FORMATS | {name: Format(calls=(syntax,)) for name, syntax in UNUSUAL.items()}

both_ways = pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "spelled"])


def slow_but(quick, names):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]


def check(kind, format, tokens, walks, indices=None, prompt=()):
    world = World([format], tokens, NAMES)
    matcher, model, rng = kind(world), world.model(format), random.Random(7)
    # The other two engines keep special tokens only out of text that has no constraint.
    weights = world.weights(format, specials=kind is Llguidance)
    assert refusals(matcher, world, model, format, indices) == []
    for index in indices or range(len(REQUESTS)):
        request = for_walks(format, REQUESTS[index])
        matcher.load(model.grammar(**request, prompt=prompt))
        for _ in range(walks * EFFORT):
            ids, finished = walk(matcher, world, weights, rng)
            found = fault(model, request, ids, finished, prompt)[0]
            assert found is None, f"{found} in {world.text(ids)!r}"


@both_ways
@pytest.mark.parametrize("name", slow_but(QUICK, ALL))
def test_under_llguidance(name, tokens):
    indices = [0] if tokens else [4]
    check(Llguidance, ALL[name], tokens, walks=2, indices=None if name in VARIED or EFFORT > 1 else indices)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [Xgrammar, LlamaCpp])
@pytest.mark.parametrize("name", ALL if EFFORT > 1 else [*VARIED, *UNUSUAL, "minicpm5", "kimi_k3", "functionary_v32"])
def test_under_the_other_engines(engine, name):
    # llama.cpp takes an ordinary token that spells a well-known marker for an end token.
    tokens = engine is LlamaCpp or list(ALL).index(name) % 2 == 0
    check(engine, ALL[name], tokens, walks=2, indices=[0, 4] if name in VARIED else [0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")
def test_derived_formats_after_their_own_prompts():
    assert len(real_templates()) > 35
    for index, (format, template) in enumerate(real_templates().items()):
        prompt = template.render_request([{"role": "user", "content": "Go"}]).rpartition("Go")[2]
        check(Llguidance, format, index % 3 > 0, walks=1, indices=[0, 2], prompt=prompt)
