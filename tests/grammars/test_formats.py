"""Both ways, in every format and under the engines' own matchers.

Sound: whatever a grammar admits parses with no problem, to valid calls or an answer. Complete: it admits what the
format's writer writes.
"""

import random
from functools import cache

import pytest

import unspool
from tests.grammars.cases import FORMATS, NAMES, REQUESTS, fault, for_walks, refusals
from tests.grammars.matchers import Llguidance, World, Xgrammar, llama_cpp, walk
from tests.support.vocabularies import llama_cpp_files
from unspool.formats import Brace, CallSyntax, Format, NestedXml, Tagged
from unspool.templates import ChatTemplate

# One for each reader, and each way to frame a turn.
VARIED = ["hermes", "qwen3_coder", "pythonic", "llama3_json", "gemma4", "harmony", "deepseek_v32", "minimax_m3"]
QUICK = VARIED[:3]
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
    matcher, model, weights, rng = kind(world), world.model(format), world.weights(format), random.Random(7)
    assert refusals(matcher, world, model, format, indices) == []
    for index in indices or range(len(REQUESTS)):
        request = for_walks(format, REQUESTS[index])
        matcher.load(model.grammar(**request, prompt=prompt))
        for _ in range(walks):
            ids, finished = walk(matcher, world, weights, rng)
            assert fault(model, request, ids, finished, prompt)[0] is None, world.text(ids)


@both_ways
@pytest.mark.parametrize("name", slow_but(QUICK, ALL))
def test_under_llguidance(name, tokens):
    check(Llguidance, ALL[name], tokens, walks=3, indices=None if name in VARIED else [0, 4])


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("name", ALL)
def test_under_xgrammar(name, tokens):
    check(Xgrammar, ALL[name], tokens, walks=2, indices=[0, 1, 4] if name in VARIED else [0])


@cache
def derived():
    """Each distinct format with calls among llama.cpp's templates, and the end of its template's prompt."""
    found = []
    for path in sorted(llama_cpp_files().glob("*.jinja")):
        source = path.read_text("utf-8")
        try:
            format = unspool.derive_format(source, "<|bos|>", "<|eos|>")
            prompt = ChatTemplate(source, "<|bos|>", "<|eos|>").render_request([{"role": "user", "content": "Go"}])
        except unspool.UnspoolError:
            continue
        if format.reads_calls:
            found.append((format, prompt.rpartition("Go")[2]))
    return list(dict.fromkeys(found))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")
def test_derived_formats_after_their_own_prompts():
    assert len(derived()) > 35
    for index, (format, prompt) in enumerate(derived()):
        check(Llguidance, format, index % 3 > 0, walks=2, indices=[0, 2], prompt=prompt)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")
def test_llama_cpp_loads_and_follows_every_grammar():
    """It would ignore one that it cannot parse, and then a forced call would be noise."""
    formats = [*ALL.values(), *dict.fromkeys(format for format, _ in derived())]
    # These walks have only whole characters, so those of the constants must be tokens.
    world = World(formats, True, (*NAMES, "ö", "ß"), special=False)
    varied, calls = [ALL[name] for name in VARIED], 0
    with llama_cpp(world) as llama_walk:
        for seed, format in enumerate(formats):
            model, weights = world.model(format), world.weights(format)
            for request in REQUESTS[:2] + REQUESTS[4:5] if format in varied else REQUESTS[1:2]:
                request = for_walks(format, request)
                ids, finished = llama_walk(model.grammar(**request), weights, seed, longest=120)
                found, message = fault(model, request, ids, finished)
                assert found is None, world.text(ids)
                assert request.get("tool_choice") != "required" or len(message.content) < 64, world.text(ids)
                calls += len(message.tool_calls)
    assert calls > len(formats) // 2
