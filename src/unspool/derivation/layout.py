"""Reading off a template all but its calls: how a turn wraps its answer, joins its parts and ends."""

import re

from unspool.derivation.markup import (
    TAG,
    ends_with,
    first_marker,
    last_marker,
    markers,
    shared_end,
    shared_start,
    squeeze,
    starts_with,
    without_end,
    without_start,
)
from unspool.derivation.prober import ANSWER, ANSWER_AND_CALL, ONE_CALL, THOUGHT, THOUGHT_AND_CALL, TWO_CALLS, Prober
from unspool.derivation.reasoning import derive_reasoning
from unspool.formats import Format, patterns
from unspool.formats.checks import MAX_PATTERN_LENGTH
from unspool.prompts.probes import CONTENT, FOLLOW_UP, IDS, NAMED_ID, NAMES, REASONING, VALUES, Turn

_RESULT = {"role": "tool", "tool_call_id": IDS[0], "content": FOLLOW_UP}
_CALL_IDS = {"any": Format().call_id, "short": "{random:9}", "named": NAMED_ID}


class Layout:
    """How a template lays out a turn. `format` is its format without calls."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._eos = prober.template.eos_token
        self._reasoning = derive_reasoning(prober)
        self._block = (self._reasoning.open, self._reasoning.close) if self._reasoning else ()
        call = self._through_eos(prober.body(ONE_CALL))
        self.renders_calls = VALUES[0] in call or NAMES[0] in call
        before, _, self._after = prober.body(ANSWER).partition(CONTENT)
        self._answer_end, call_end = self._turn_ends(call.rpartition(VALUES[1])[2])
        self._ends = [*markers(self._answer_end), *markers(call_end), *self._next_headers()]
        self._opener = self._unframed(before).lstrip()
        self._closer = without_end(self._after, self._answer_end)
        self._opener_beside_calls = self._find_opener_beside_calls()
        self.format = self._format()

    def calls_only(self, turn: Turn) -> str:
        """The turn as the template writes it, cut down to its calls."""
        text = self._unframed(self._through_eos(self._prober.body(turn)))
        if self._opener_beside_calls and starts_with(text, self._opener_beside_calls):
            text = self._unframed(without_start(text, self._opener_beside_calls, self._closer))  # an empty answer
        while end := next((end for end in self._ends if ends_with(text, end)), ""):
            text = without_end(text, end)
        return self._prober.prefilled_opener + text.strip()

    def indent(self) -> str:
        """The whitespace between the prompt and a turn's first call."""
        body, prefill = self._prober.body(ONE_CALL), self._prober.prefill()
        space = body.removesuffix(body.lstrip()).removeprefix(prefill.removesuffix(prefill.lstrip()))
        # More than one is only the indentation of the template's source.
        return space if len(space) == 1 and starts_with(body, self.calls_only(ONE_CALL)) else ""

    def _find_opener_beside_calls(self) -> str:
        """What opens an answer that calls follow, unless it is how each call starts too."""
        before, _, after = self._prober.body(ANSWER_AND_CALL).partition(CONTENT)
        opener = self._unframed(before).lstrip()
        return opener if NAMES[0] in after and squeeze(opener) not in squeeze(after.partition(NAMES[0])[0]) else ""

    def _unframed(self, text: str) -> str:
        """`text` less an empty block of reasoning, and the header of a further message."""
        return without_start(text, *self._block, self._prober.header)

    def _through_eos(self, text: str) -> str:
        """The text through the first end token after the probe's last word."""
        last = max(0, *(text.rfind(word) for word in (*VALUES, *NAMES, CONTENT)))
        at = text.find(self._eos, last) if self._eos else -1
        return text if at < 0 else text[: at + len(self._eos)]

    def _turn_ends(self, after_call: str) -> tuple[str, str]:
        """What ends a turn after an answer, and after a call."""
        if self.renders_calls and _can_end(shared := shared_end(self._after, after_call)):
            return shared, shared
        # What only the last turn has, such as an end of the whole text, follows the turn's own end.
        in_every_turn = shared_start(self._after, self._prober.in_history(ANSWER).partition(CONTENT)[2])
        last = last_marker(in_every_turn) + self._after[len(in_every_turn) :]
        answer_end = last if _can_end(last) else ""
        # A call may have an end of its own, which no other call then follows.
        tags = TAG.findall(after_call)
        if not tags or not ends_with(after_call, own := tags[-1]):
            return answer_end, ""
        is_end = own == self._eos or (answer_end and "/" not in own)
        if is_end and self._prober.body(TWO_CALLS).count(own) < 2:
            return answer_end, own
        return answer_end, ""

    def _next_headers(self) -> list[str]:
        """The headers of the next message, where they are what ends a turn.

        Where a turn has no end marker, the model ends it by starting the next message.
        """
        if self._answer_end:
            return []
        followers = [without_start(self._prober.in_history(ANSWER).partition(CONTENT)[2], self._after)]
        if self.renders_calls:
            after_call = self._prober.body(ONE_CALL).rpartition(VALUES[1])[2]
            in_history = self._prober.in_history(ONE_CALL, _RESULT).rpartition(VALUES[1])[2]
            followers.append(without_start(in_history, shared_start(in_history, after_call)))
        return [marker for text in followers if TAG.fullmatch(marker := first_marker(text)) and " " not in marker]

    def _format(self) -> Format:
        openers, noise = [self._opener, self._opener_beside_calls], markers(self._closer)
        gap, found, _ = self._prober.body(THOUGHT).partition(REASONING)[2].partition(CONTENT)
        if self._reasoning and found:
            gap = without_start(gap, self._reasoning.close)
            openers.append(without_start(gap, self._prober.header).lstrip())
            # What closes reasoning ends one message of the turn, and others may follow.
            noise += [end for end in self._ends if end == self._reasoning.close.strip() != self._eos]
            noise += self._header_in(gap)
        for gap in self._gaps_before_calls():
            noise += [*markers(without_end(gap, self._prober.header)), *self._header_in(gap)]
        # A bare word opens an answer only after the marker that the prompt lends.
        lent = self._prober.prefilled_opener
        openers = [text if TAG.match(text) else f"{lent} {text}".lstrip() for text in openers if text]
        start = self._prober.header or without_start(self._prober.lead, *self._ends)
        return Format(
            reasoning=self._reasoning,
            content_open=_distinct(openers),
            noise=_distinct(noise),
            end=_distinct([end for end in self._ends if end not in noise and _can_end(end)]),
            call_id=_CALL_IDS[self._prober.conventions.ids],
            turn_start=without_end(start, lent).strip()[-MAX_PATTERN_LENGTH:],
            content_close=self._closer.rstrip() if self._opener else "",
        )

    def _header_in(self, gap: str) -> list[str]:
        header = self._prober.header
        return [header] if squeeze(header) in squeeze(gap) else []

    def _gaps_before_calls(self) -> list[str]:
        """What joins an answer, or reasoning, to the calls after it."""
        opener = self.calls_only(ONE_CALL).partition(NAMES[0])[0] if self.renders_calls else ""
        empty_answer = (self._opener_beside_calls, self._closer)
        gaps = []
        for turn, word, known in (
            (ANSWER_AND_CALL, CONTENT, (self._closer,)),
            (THOUGHT_AND_CALL, REASONING, (*self._block[1:], *empty_answer)),
        ):
            gap, found, _ = self._prober.body(turn).partition(word)[2].partition(NAMES[0])
            if found and ends_with(gap, opener):
                gaps.append(without_start(without_end(gap, opener), *known))
        return gaps


def _can_end(text: str) -> bool:
    """Whether the text can serve as an end marker.

    A word or a rule of dashes may close a turn in the history, but in an output it is just text.
    """
    return bool(TAG.search(text) or re.fullmatch(r"\s*[^\w\s]+\w+[^\w\s]\S*\s*", text))


def _distinct(found: list[str]) -> tuple[str, ...]:
    """The markers, less any that differs from an earlier one only in whitespace."""
    firsts: dict[str, str] = {}
    for marker in filter(patterns.lead, found):
        firsts.setdefault(squeeze(marker), marker)
    return tuple(firsts.values())
