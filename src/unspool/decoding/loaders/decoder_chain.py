"""The "decoder" of a tokenizer.json, turned into `DecodingRules`.

It is a chain of steps, each from a list of tokens to a list of tokens. Most edit every token by itself, some
differently if it is the first or the last. Three join tokens: ByteFallback each run of byte tokens, and Fuse and
ByteLevel all of them. So what a step means depends on where it stands:

    steps on tokens ─▶ [ByteFallback ─▶ steps on tokens and runs] ─▶ [Fuse or ByteLevel ─▶ steps on the text]

Steps on tokens are worked out here, once. Steps on runs and on the text are left to the decoder, as edits.
"""

import re
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from unspool.decoding.loaders.reading import Unreadable, expect, optional, required
from unspool.decoding.loaders.spelling import BYTE_TOKENS, SPACE_MARK, from_alphabet
from unspool.decoding.rules import WORD_CLEAN_UP, DecodingRules, Edit, Replace, Separate, StreamEdit, Strip, Substitute

DecoderStep = dict[str, Any]

# A step, and those that must not come before it while tokens are still apart: what it does to a token could then
# not be worked out from the token and its place alone.
_NOT_AFTER = {
    "ByteFallback": ("ByteFallback", "WordPiece", "BPEDecoder"),
    "ByteLevel": ("ByteFallback",),
    "BPEDecoder": ("ByteFallback",),
    "CTC": ("ByteFallback", "WordPiece", "BPEDecoder", "Metaspace", "CTC"),
}


@dataclass
class _Chain:
    """A decoder's steps, by what each of them works on."""

    on_tokens: list[DecoderStep] = field(default_factory=list)
    on_runs: list[DecoderStep] = field(default_factory=list)
    on_text: list[DecoderStep] = field(default_factory=list)
    byte_fallback: bool = False
    byte_level: bool = False


def chain_rules(tokens: list[str], decoder: DecoderStep | None) -> DecodingRules:
    """Work out the rules of a decoder for these tokens. With no decoder, spaces join them."""
    if decoder is None:
        first_pieces = [token.encode() for token in tokens]
        return DecodingRules([b" " + piece for piece in first_pieces], first_pieces=first_pieces)
    chain = _arrange(_flatten(decoder))
    steps = chain.on_tokens + chain.on_runs
    first_differs = _edits(steps, first=True) != _edits(steps)
    last_differs = _edits(steps, last=True) != _edits(steps)
    rules = DecodingRules(
        _pieces(tokens, chain),
        first_pieces=_pieces(tokens, chain, first=True) if first_differs else None,
        last_pieces=_pieces(tokens, chain, last=True) if last_differs else None,
        only_pieces=_pieces(tokens, chain, first=True, last=True) if first_differs and last_differs else None,
        edits=_stream_edits(chain.on_text, first=True, last=True),
    )
    kinds = [step["type"] for step in steps]
    if "CTC" in kinds:
        rules = _with_ctc(rules, tokens, steps[: kinds.index("CTC") + 1])
    if chain.byte_fallback:
        rules = _with_byte_runs(rules, tokens, chain)
    return rules


def _with_ctc(rules: DecodingRules, tokens: list[str], steps_to_ctc: list[DecoderStep]) -> DecodingRules:
    """Add the rules of a CTC decoder: repeated tokens count once, and blanks are dropped."""
    groups: dict[str, int] = {}
    repeat_groups = [groups.setdefault(token, len(groups)) for token in _apply(_edits(steps_to_ctc[:-1]), tokens)]
    return replace(rules, repeat_groups=repeat_groups, blank_ids=_ids_of_empty(_apply(_edits(steps_to_ctc), tokens)))


def _with_byte_runs(rules: DecodingRules, tokens: list[str], chain: _Chain) -> DecodingRules:
    """Add the rules of a ByteFallback decoder, which reads each run of byte tokens as one token."""
    barriers = _ids_of_empty(rules.pieces) - _ids_of_empty(tokens) - rules.blank_ids
    rules = replace(rules, replace_each_byte=True, barrier_ids=barriers)
    if not chain.on_runs:
        return rules
    edited = _apply(_edits(chain.on_tokens), tokens)
    return replace(
        rules,
        byte_ids=frozenset(id for id, token in enumerate(edited) if token in BYTE_TOKENS),
        run_edits=_stream_edits(chain.on_runs),
        first_run_edits=_stream_edits(chain.on_runs, first=True),
    )


def _ids_of_empty(tokens: list[str] | list[bytes]) -> frozenset[int]:
    return frozenset(id for id, token in enumerate(tokens) if not token)


def _flatten(step: object) -> list[DecoderStep]:
    """List a decoder's steps, with every Sequence opened up."""
    fields = expect(step, dict, "a decoder")
    if required(fields, "type", str) != "Sequence":
        return [fields]
    return [inner for member in required(fields, "decoders", list) for inner in _flatten(member)]


def _arrange(steps: list[DecoderStep]) -> _Chain:
    """Sort the steps by what they work on, and refuse an order that cannot be streamed."""
    chain = _Chain()
    stage = chain.on_tokens
    seen: set[str] = set()
    for step in steps:
        kind = step["type"]
        if stage is chain.on_text:
            if kind in ("ByteLevel", "ByteFallback"):
                raise _unstreamable(f"{kind} after tokens have been joined")
        elif clashes := seen.intersection(_NOT_AFTER.get(kind, ())):
            raise _unstreamable(f"{kind} after {min(clashes)}")
        seen.add(kind)
        if kind == "ByteFallback":
            chain.byte_fallback, stage = True, chain.on_runs
        elif kind in ("ByteLevel", "Fuse"):
            chain.byte_level |= kind == "ByteLevel"
            stage = chain.on_text
        else:
            stage.append(step)
    return chain


def _pieces(tokens: list[str], chain: _Chain, first: bool = False, last: bool = False) -> list[bytes]:
    """Work out each token's bytes when it stands in that place of a text."""
    tokens = _apply(_edits(chain.on_tokens, first, last), tokens)
    if chain.byte_level:
        return list(map(from_alphabet, tokens))
    if not chain.byte_fallback:
        return [token.encode() for token in tokens]
    texts = _apply(_edits(chain.on_runs, first, last), tokens)
    return [BYTE_TOKENS.get(token) or text.encode() for token, text in zip(tokens, texts, strict=True)]


def _apply(edits: list[Edit], tokens: list[str]) -> list[str]:
    for edit in edits:
        tokens = edit.apply(tokens)
    return tokens


def _stream_edits(steps: list[DecoderStep], first: bool = False, last: bool = False) -> tuple[StreamEdit, ...]:
    """List the steps' edits, for text that is joined already and so has to go through filters."""
    edits = []
    for edit in _edits(steps, first, last):
        if isinstance(edit, Substitute) or (isinstance(edit, Replace) and not edit.old):
            raise _unstreamable("Replace with a regular expression or an empty pattern, after tokens have been joined")
        edits.append(edit)
    return tuple(edits)


def _edits(steps: list[DecoderStep], first: bool = False, last: bool = False) -> list[Edit]:
    edits = [edit for step in steps for edit in _step_edits(step, first, last)]
    return [edit for edit in edits if edit != Replace("", "")]


def _step_edits(step: DecoderStep, first: bool, last: bool) -> list[Edit]:
    """List what a step does to a token in that place. The joined text is both the first token and the last."""
    match step["type"]:
        case "Replace":
            return [_replacement(required(step, "pattern", dict), required(step, "content", str))]
        case "Strip":
            strip = Strip(required(step, "content", str), required(step, "start", int), required(step, "stop", int))
            if len(strip.character) != 1 or not (0 <= strip.start < 2**31 and 0 <= strip.stop < 2**31):
                raise Unreadable("its Strip decoder needs one character and two counts")
            return [strip]
        case "Metaspace":
            prepends = optional(step, "add_prefix_space", True) and step.get("prepend_scheme") != "never"
            return [Replace(optional(step, "replacement", SPACE_MARK), "" if first and prepends else " ")]
        case "WordPiece":
            edits: list[Edit] = [] if first else [Separate(optional(step, "prefix", "##"))]
            if optional(step, "cleanup", True):
                edits += WORD_CLEAN_UP
            return edits
        case "BPEDecoder":
            return [Replace(optional(step, "suffix", "</w>"), "" if last else " ")]
        case "CTC":
            clean_up = [*WORD_CLEAN_UP, Replace(optional(step, "word_delimiter_token", "|"), " ")]
            unpad = Replace(optional(step, "pad_token", "<pad>"), "")
            return [unpad, *clean_up] if optional(step, "cleanup", True) else [unpad]
        case kind:
            raise Unreadable(f"its decoder {kind!r} is not one that unspool knows")


def _replacement(pattern: dict[str, Any], new: str) -> Edit:
    """Make the edit of a Replace step. A regular expression that is only plain text needs no engine."""
    if "Regex" not in pattern:
        return Replace(required(pattern, "String", str), new)
    source = required(pattern, "Regex", str)
    if source and re.escape(source).replace("\\ ", " ") == source:
        return Replace(source, new)
    try:
        with warnings.catch_warnings():
            # Python warns of syntax that other engines read differently, such as "[[:alpha:]]".
            warnings.simplefilter("error")
            return Substitute(re.compile(source, re.MULTILINE), new)
    except (re.error, Warning, OverflowError, ValueError):
        raise Unreadable(f"its Replace decoder has the pattern {source!r}, which Python cannot run") from None


def _unstreamable(what: str) -> Unreadable:
    return Unreadable(f"its decoder has {what}, which unspool cannot stream")
