"""Reading the markers of reasoning off a template."""

from unspool.derivation.markup import ATOM, TAG, closer_of, first_marker, markers, opener_of, starts_with, without_start
from unspool.derivation.prober import ANSWER, THOUGHT, THOUGHT_AND_CALL, Prober
from unspool.formats import ReasoningSyntax, catalog
from unspool.prompts.probes import CONTENT, NAMES, REASONING

_MAX_CANDIDATES = 60


def derive_reasoning(prober: Prober) -> ReasoningSyntax | None:
    """The template's markers of reasoning, if it has any.

    Most templates write reasoning out. The rest show it in the prompt, or by what they cut from the history.
    """
    pair = _rendered(prober) or _prefilled(prober) or _stripped(prober) or _mentioned(prober)
    if pair is None:
        return None
    opener, closer = pair
    prefill = prober.prefill()
    starts_open = starts_with(prefill, opener) and not starts_with(without_start(prefill, opener), closer)
    return ReasoningSyntax(opener, closer, starts_open)


def _rendered(prober: Prober) -> tuple[str, str] | None:
    """The markers around reasoning that the template writes out."""
    for turn, follower in ((THOUGHT, CONTENT), (THOUGHT_AND_CALL, NAMES[0])):
        before, found, after = prober.body(turn).partition(REASONING)
        if not found or follower not in after:
            continue
        gap = after.partition(follower)[0]
        closer = _closer(before, gap)
        opener = before.lstrip() or next(iter(_prefills(prober)), "") or opener_of(closer.strip())
        # Reasoning that is written like an answer, or just before one, has no markers.
        if opener and closer.strip() and not _is_answer_wrapper(prober, opener, closer):
            rest = gap[len(closer) :]
            return opener, closer + rest.removesuffix(rest.lstrip())
    return None


def _closer(opener: str, gap: str) -> str:
    """The start of `gap` that ends the reasoning, with the whitespace before it."""
    mine, theirs = ([*ATOM.finditer(text)] for text in (opener, gap))
    if 1 < len(mine) <= len(theirs) and sum(a[0] != b[0] for a, b in zip(mine, theirs, strict=False)) == 1:
        return gap[: theirs[len(mine) - 1].end()]
    marker = first_marker(gap)
    return gap[: gap.index(marker) + len(marker)]


def _is_answer_wrapper(prober: Prober, opener: str, closer: str) -> bool:
    """Whether a plain answer stands between these markers too."""
    before = prober.body(ANSWER).partition(CONTENT)[0]
    return starts_with(before, opener) and closer.strip() not in without_start(before, opener)


def _prefills(prober: Prober) -> list[str]:
    """The distinct texts with which prompts start the turn, shortest first."""
    found = {prefill.lstrip() for setting in prober.settings if (prefill := prober.prefill(setting)).strip()}
    return sorted(found, key=lambda prefill: (len(prefill), prefill))


def _prefilled(prober: Prober) -> tuple[str, str] | None:
    """The markers that prompts end with.

    With reasoning off, a prompt holds an empty block or only its closer; with it on, the opener.
    """
    answer = prober.body(ANSWER).partition(CONTENT)[0]
    texts = [text.strip() for text in (*_prefills(prober), answer) if text.strip()]
    rows = [markers(text) for text in texts]
    blocks = [(row[0], row[1]) for row in rows if len(row) > 1]
    blocks += [(text.removesuffix(row[2]), row[2]) for text, row in zip(texts, rows, strict=True) if len(row) == 3]
    for opener, closer in blocks:
        if closer == closer_of(opener) or _resemble(opener, closer):
            return opener, closer
    for first, *_ in rows:
        if opener_of(first):
            return opener_of(first), first
    # What is left has no likeness to go by. An opener is then a marker with which no plain answer starts.
    for opener, closer in blocks:
        if TAG.fullmatch(opener) and TAG.fullmatch(closer) and not starts_with(answer, opener):
            return opener, closer
    alone = [row[0] for row in rows if len(row) == 1]
    for opener in (marker for marker in alone if not starts_with(answer, marker)):
        alike = next((marker for marker in alone if _resemble(opener, marker)), "")
        if closer := _cut_at(prober, opener) or alike or closer_of(opener):
            return opener, closer
    return None


def _resemble(opener: str, closer: str) -> bool:
    """Whether these are two ends of one thing, as `<|START_PLAN|>` and `<|END_PLAN|>` are."""
    mine, theirs = (set("".join(c if c.isalpha() else " " for c in text).split()) for text in (opener, closer))
    return opener != closer and bool(mine & theirs) and len(mine - theirs) <= 1 and not opener_of(opener)


def _stripped(prober: Prober) -> tuple[str, str] | None:
    """The markers of what the template cuts from earlier turns."""
    closer = _cut_at(prober, "")
    if not closer:
        return None
    opener = opener_of(closer) or next((tag for tag in _tags(prober) if _resemble(tag, closer)), "")
    return (opener, closer) if opener else None


def _cut_at(prober: Prober, opener: str) -> str:
    """The tag through which the template drops the text of an earlier turn."""
    return next((t for t in _tags(prober) if t != opener and prober.drops_from_history(opener + REASONING + t)), "")


def _tags(prober: Prober) -> list[str]:
    """The tags in the template's strings."""
    from unspool.prompts.sandbox import compiled

    strings = compiled(prober.template.source).strings
    return list(dict.fromkeys(tag for text in strings for tag in TAG.findall(text)))[:_MAX_CANDIDATES]


def _mentioned(prober: Prober) -> tuple[str, str] | None:
    """Known markers that a prompt tells the model to use."""
    prompts = prober.prompts()
    for entry in catalog.REASONING.values():
        known = entry.format.reasoning
        if known and any(known.open.strip() in text and known.close.strip() in text for text in prompts):
            return known.open, known.close
    return None
