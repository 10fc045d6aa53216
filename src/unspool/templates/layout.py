"""Reading off a template all but its calls: how a turn wraps its answer, joins its parts and ends."""

import re
from dataclasses import replace

from unspool.formats import Format, patterns
from unspool.templates.markup import (
    TAG,
    ends_with,
    first_marker,
    last_marker,
    markers,
    shared_end,
    shared_start,
    squeeze,
    without_end,
    without_start,
)
from unspool.templates.prober import ANSWER, ANSWER_AND_CALL, ONE_CALL, THOUGHT, THOUGHT_AND_CALL, TWO_CALLS, Prober
from unspool.templates.probes import CONTENT, FOLLOW_UP, IDS, NAMED_ID, NAMES, REASONING, VALUES, Turn
from unspool.templates.reasoning import derive_reasoning

_RESULT = {"role": "tool", "tool_call_id": IDS[0], "content": FOLLOW_UP}
_CALL_IDS = {"any": Format().call_id, "short": "{random:9}", "named": NAMED_ID}


class Layout:
    """`format` is the template's format without calls, and `calls_only` cuts a turn down to them."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._reasoning = derive_reasoning(prober)
        self._block = (self._reasoning.open, self._reasoning.close) if self._reasoning else ()
        self._before, _, self._after = prober.body(ANSWER).partition(CONTENT)
        call = prober.body(ONE_CALL)
        self.renders_calls = VALUES[0] in call or NAMES[0] in call
        self._answer_end, self._call_end = self._ends(self._through_eos(call).rpartition(VALUES[1])[2])
        self._opener = self._unframed(self._before).lstrip()
        self._closer = without_end(self._after, self._answer_end)
        self.format = self._format()

    def calls_only(self, turn: Turn) -> str:
        text = self._unframed(self._through_eos(self._prober.body(turn)))
        if self._closer.strip() and squeeze(text).startswith(squeeze(self._opener + self._closer)):
            text = self._unframed(without_start(text, self._opener, self._closer))  # an empty answer
        elif self._opener and TAG.fullmatch(self._opener.strip()) and self._precedes_calls():
            text = without_start(text, self._opener)
        return without_end(text, self._call_end).strip()

    def _precedes_calls(self) -> bool:
        """Whether the answer's opener is not a call's as well, but stands before calls as an empty answer."""
        gap = self._prober.body(ANSWER_AND_CALL).partition(CONTENT)[2]
        return NAMES[0] in gap and self._opener.strip() not in gap.partition(NAMES[0])[0]

    def _unframed(self, text: str) -> str:
        """`text` less an empty block of reasoning, and the header of a further message."""
        return without_start(text, *self._block, self._prober.header)

    def _through_eos(self, text: str) -> str:
        eos = self._prober.template.eos_token
        last = max(text.rfind(word) for word in (*VALUES, *NAMES, CONTENT))
        at = text.find(eos, max(last, 0)) if eos else -1
        return text if at < 0 else text[: at + len(eos)]

    def _ends(self, after_call: str) -> tuple[str, str]:
        """What ends a turn after an answer, and after a call."""
        last = last_marker(self._after)
        answer_end = last if _can_end(last) else ""
        if not self.renders_calls:
            return answer_end, ""
        if _can_end(shared := shared_end(self._after, after_call)):
            return shared, shared
        # A call may have an end of its own, which no other call then follows.
        own = last_marker(after_call)
        own = next((tag for tag in TAG.findall(own)[-1:] if own.endswith(tag)), "")
        is_end = own == self._prober.template.eos_token or (answer_end and "/" not in own)
        if not (own and is_end) or self._prober.body(TWO_CALLS).count(own) > 1:
            return answer_end, ""
        return answer_end, own

    def _format(self) -> Format:
        openers, noise = [self._opener], markers(self._closer)
        after_reasoning = self._prober.body(THOUGHT).partition(REASONING)[2]
        if self._reasoning and CONTENT in after_reasoning:
            gap = without_start(after_reasoning.partition(CONTENT)[0], self._reasoning.close)
            noise += self._header_in(gap)
            openers.append(without_start(gap, self._prober.header).lstrip())
        ends = [*markers(self._answer_end), *markers(self._call_end), *self._next_headers()]
        for gap in self._gaps_before_calls():
            noise += [*markers(without_end(gap, self._prober.header)), *self._header_in(gap)]
        return Format(
            reasoning=self._reasoning,
            content_open=_distinct(openers),
            noise=_distinct(noise),
            end=_distinct([end for end in ends if end not in noise and _can_end(end)]),
            call_id=_CALL_IDS[self._prober.conventions.ids],
        )

    def _header_in(self, gap: str) -> list[str]:
        header = self._prober.header
        return [header] if squeeze(header) in squeeze(gap) else []

    def _gaps_before_calls(self) -> list[str]:
        """What joins an answer, or reasoning, to the calls after it."""
        opener = self.calls_only(ONE_CALL).partition(NAMES[0])[0] if self.renders_calls else ""
        gaps = []
        for turn, word, closers in ((ANSWER_AND_CALL, CONTENT, ()), (THOUGHT_AND_CALL, REASONING, self._block[1:])):
            gap, found, _ = self._prober.body(turn).partition(word)[2].partition(NAMES[0])
            if found and ends_with(gap, opener):
                gap = without_start(without_end(gap, opener), *closers)
                gaps.append(without_start(gap, self._opener if word == REASONING else "", self._closer))
        return gaps

    def _next_headers(self) -> list[str]:
        """Where a turn has no end marker, the model ends it by starting the next message."""
        if self._answer_end:
            return []
        followers = [without_start(self._prober.in_history(ANSWER).partition(CONTENT)[2], self._after)]
        if self.renders_calls:
            after_call = self._prober.body(ONE_CALL).rpartition(VALUES[1])[2]
            in_history = self._prober.in_history(ONE_CALL, _RESULT).rpartition(VALUES[1])[2]
            followers.append(without_start(in_history, shared_start(in_history, after_call)))
        return [marker for text in followers if TAG.fullmatch(marker := first_marker(text))]


def _can_end(text: str) -> bool:
    """A word or a rule of dashes may close a turn in the history, but in an output it is just text."""
    return bool(TAG.search(text) or re.fullmatch(r"\s*[^\w\s]+\w+[^\w\s]\S*\s*", text))


def _distinct(found: list[str]) -> tuple[str, ...]:
    return tuple({squeeze(marker): marker for marker in reversed(found) if patterns.lead(marker)}.values())[::-1]
