"""Choosing a template's remedies, by rendering small histories and looking at what arrives.

Remedies for messages bear on each other: a system message that becomes the user's may then follow another of the
user's. So they are judged together. The mildest that improves some history and harms none is added, until none does;
then any that the later ones have made needless is taken out again.
"""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import takewhile

from unspool.chat.request import Call, ChatMessage, Role, Text
from unspool.formats import Format
from unspool.formats.patterns import fill
from unspool.prompts.discovery import attempt, conventions_of
from unspool.prompts.probes import CALL, KEYS, Turn
from unspool.prompts.recasts import INSTRUCTIONS, UserTurnMarkup, recast
from unspool.prompts.remedies import LAST_RESORTS, TRIED_TOGETHER, Remedies
from unspool.prompts.source import Template
from unspool.prompts.thinking import ThinkingControls
from unspool.signatures import Json

# A history is a letter for each message: system, developer, user, assistant, and tool. C is a turn with a call, W one
# with words too, and P one with two calls. T answers the first open call, if there is one. A small letter has no text.
_COMMON_HISTORIES = ("UCT", "SU", "SUAU", "SUCT")
_HISTORIES = (
    *_COMMON_HISTORIES,
    *("UAU", "UAAU", "UACTAU", "UPTT", "UPTTAU", "UCU", "UPT", "UCCT", "UCCTT", "UCST", "UCUT"),
    *("UWT", "UWTU", "UWTAU", "UCTWT", "UAT", "UT", "UCTT", "SUTTUT", "SUATAU", "UCAUT"),
    *("SSU", "SDU", "DSU", "DDU", "US", "UD", "USS", "SUSAU", "UASU", "UADU", "UCTS", "UCTD", "UCTUS", "UCTSAU"),
    *("SUCTU", "SUCU", "S", "AU", "SAU", "CT", "CTU", "UCTU", "UCTUAU", "UU", "UAUU", "SUUAU"),
    *("UaU", "u", "sU", "UCt"),
)
# Tool loops in which each turn has reasoning.
_LOOPS = ("UCTS", "UCTD", "UCTU", "UCTSU", "UCST", "UCDT", "UWTWT", "UWTAU", "UPTTCT")
# Tool loops whose prompt should start as that of the plain loop does.
_REMINDED_LOOPS = ("SUCTS", "SUCTD", "SUCTCST", "SUCTCDT")
# Each remedy by itself, and then the two that a template needs together if it knows nothing of tools.
_ADDITIONS = (*((name,) for name in TRIED_TOGETHER), ("results_as_user", "calls_as_text"))
_ROLES: dict[str, Role] = {"S": "system", "D": "developer", "U": "user", "T": "tool"}
# What a history scores. Its texts come first, and then the tools, the reasoning or the cache.
_REFUSED, _ARRIVED, _KEPT = 0, 1, 2
_MARKER = re.compile(r"[^\w\s].{1,60}[^\w\s]")
_MOST_MARKERS = 64


class Diagnosis:
    """What one template needs, for requests with tools or for those without.

    `cutting_markers` are those at which it would cut an assistant's text, and `user_turn` is how it writes a user's
    message after a result, if `remedies.keep_loop` can make use of that.
    """

    def __init__(self, template: Template, format: Format, thinking: ThinkingControls, has_tools: bool) -> None:
        self._template = template
        self._format = format
        self._thinking = thinking
        self._conventions = conventions_of(template)
        self._tools = Turn().tools() if has_tools else None
        self._prompts: dict[str, str] = {}

        self._shows_tools = CALL.name in self._prompt("U", Remedies())
        remedies = self._improved(Remedies(), ("UCT",), (), ())
        if self._takes_reasoning_as_text(remedies):
            remedies = replace(remedies, reasoning_as_text=True)
        loops = _LOOPS if self._conventions.reasoning else ()
        self._keeps_reasoning = self._shows_reasoning("UCT", remedies)
        reminded = _REMINDED_LOOPS if self._starts_alike("SUCTCT", remedies) else ()
        remedies = self._improved(remedies, _HISTORIES, loops, reminded)
        self.remedies = replace(
            remedies,
            list_tools=has_tools and not self._shows_tools,
            order_results=not self._shows_pairing(remedies),
            unquote_results=self._quotes_results(remedies),
        )
        self.user_turn = self._user_turn(remedies) if remedies.keep_loop and not remedies.user_in_result else None
        self.cutting_markers = self._cutting_markers(remedies)
        self._prompts.clear()

    def _improved(
        self, remedies: Remedies, histories: tuple[str, ...], loops: tuple[str, ...], reminded: tuple[str, ...]
    ) -> Remedies:
        """The remedies with which these three kinds of history fare best."""
        probes = [(self._score_texts, letters) for letters in histories]
        probes += [(self._score_loop, letters) for letters in loops]
        probes += [(self._score_cache, letters) for letters in reminded]
        scores = [score(letters, remedies) for score, letters in probes]

        def is_no_worse(option: Remedies) -> bool:
            return all(score(letters, option) >= old for (score, letters), old in zip(probes, scores, strict=True))

        def helps(names: tuple[str, ...]) -> bool:
            option = replace(remedies, **dict.fromkeys(names, True))
            for (score, letters), old in zip(probes, scores, strict=True):
                counts = names[0] not in LAST_RESORTS or letters in _COMMON_HISTORIES
                if counts and old < _KEPT and score(letters, option) > old:
                    return is_no_worse(option)
            return False

        while added := next(filter(helps, _ADDITIONS), None):
            remedies = replace(remedies, **dict.fromkeys(added, True))
            scores = [score(letters, remedies) for score, letters in probes]
        for name in reversed(TRIED_TOGETHER):
            if getattr(remedies, name) and is_no_worse(fewer := replace(remedies, **{name: False})):
                remedies = fewer
        return remedies

    def _score_texts(self, letters: str, remedies: Remedies) -> int:
        prompt = self._prompt(letters, remedies)
        if not _arrived(_history(letters), prompt):
            return _REFUSED
        return _ARRIVED if self._shows_tools and KEYS[1] not in prompt else _KEPT

    def _score_loop(self, letters: str, remedies: Remedies) -> int:
        if not _arrived(_history(letters), self._prompt(letters, remedies, reasons=True)):
            return _REFUSED
        is_running = "A" not in letters
        if is_running and self._keeps_reasoning and not self._shows_reasoning(letters, remedies):
            return _ARRIVED
        return _KEPT

    def _score_cache(self, letters: str, remedies: Remedies) -> int:
        if not _arrived(_history(letters), self._prompt(letters, remedies)):
            return _REFUSED
        return _KEPT if self._starts_alike(letters, remedies) else _ARRIVED

    def _shows_reasoning(self, letters: str, remedies: Remedies) -> bool:
        prompt = self._prompt(letters, remedies, reasons=True)
        return all(message.reasoning in prompt for message in _history(letters, reasons=True))

    def _starts_alike(self, letters: str, remedies: Remedies) -> bool:
        """Whether the prompt is that of the first four messages, through the text of the fourth."""
        start, found, _ = self._prompt(letters[:4], remedies).partition(_text(3))
        return bool(found) and self._prompt(letters, remedies).startswith(start + found)

    def _takes_reasoning_as_text(self, remedies: Remedies) -> bool:
        """Whether the template knows the markers of reasoning, but has no place for it other than the content."""
        reasoning = self._format.reasoning
        if (
            self._conventions.reasoning
            or reasoning is None
            or fill(reasoning.close).strip() not in self._template.source
        ):
            return False
        remedies = replace(remedies, reasoning_as_text=True)
        # A template that writes an empty block of its own would give the turn two.
        turn = self._prompt("UCT", remedies, reasons=True).partition(_text(0))[2].partition(_thought(1))[0]
        is_alone = fill(reasoning.close).strip() not in turn
        return self._shows_reasoning("UCT", remedies) and is_alone

    def _shows_pairing(self, remedies: Remedies) -> bool:
        """Whether a prompt says which call each result answers, by more than their order."""
        ask, turn, result = _history("UPT")
        remedies = replace(remedies, one_call_at_a_time=False, answer_every_call=False)
        answers = [ChatMessage("tool", result.content, call_id=call.id) for call in turn.calls]
        first, second = (self._render(recast([ask, turn, each], remedies, self._format)) for each in answers)
        if first and second:
            is_on_one_side = first.count(turn.calls[0].id) == 1
            return first != second and not is_on_one_side
        return self._prompt("UPTT", remedies).count(turn.calls[0].id) > 1

    def _quotes_results(self, remedies: Remedies) -> bool:
        """Whether a result is a JSON string that fills the body of a message, where the format has plain text."""
        channels = self._format.channels
        return channels is not None and f'{channels.body}"{_text(2)}"' in self._prompt("UCT", remedies)

    def _user_turn(self, remedies: Remedies) -> UserTurnMarkup | None:
        """Read off the markup of a user's message after a result; None if it cannot be written afterwards."""
        plain = replace(remedies, keep_loop=False)
        after_result = _between(self._prompt("UCTAU", plain), _text(2), _text(3))
        with_user = self._prompt("UCTUAU", plain)
        after_user = _between(with_user, _text(3), _text(4))
        shared = _length_of_shared_end(after_result, after_user)
        markup = UserTurnMarkup(
            result_end=after_result[: len(after_result) - shared],
            before=_between(with_user, _text(2), _text(3)),
            after=after_user[: len(after_user) - shared],
        )

        # From the result on, the prompt must be the template's own.
        loop = [*_history("UCT", reasons=True), ChatMessage("user", (Text('A "quoted"\nword'),))]
        settings = [switch.setting(is_on) for switch in self._thinking.switches[:1] for is_on in (True, False)]
        for setting in ({}, *settings):
            own = self._render(recast(loop, plain, self._format), setting)
            restored = markup.restore(self._render(recast(loop, remedies, self._format, hides_notes=True), setting))
            if not own or not restored or restored.partition(_text(2))[2] != own.partition(_text(2))[2]:
                return None
        return markup

    def _cutting_markers(self, remedies: Remedies) -> list[str]:
        """The template's own strings that, quoted in an assistant's text, make it lose or change some of that."""
        from unspool.prompts.sandbox import compiled

        strings = dict.fromkeys(each.strip() for each in compiled(self._template.source).strings)
        markers = [each for each in strings if _MARKER.fullmatch(each) and '"' not in each][:_MOST_MARKERS]

        def is_cut(quoted: list[str]) -> bool:
            ask, call, result, answer, again = _history("UWTAU")
            texts = [" ".join([turn.text, *quoted, turn.text]) for turn in (call, answer)]
            call = ChatMessage("assistant", (Text(texts[0]),), calls=call.calls)
            history = [ask, call, result, ChatMessage("assistant", (Text(texts[1]),)), again]
            prompts = [self._render(recast(history[:end], remedies, self._format)) for end in (3, 5)]
            return texts[0] not in prompts[0] or not all(text in prompts[1] for text in texts)

        if is_cut([]) or not is_cut(markers):
            return []
        return [marker for marker in markers if is_cut([marker])] or markers

    def _prompt(self, letters: str, remedies: Remedies, reasons: bool = False) -> str:
        history = recast(_history(letters, reasons), remedies, self._format)
        return self._render(history, self._thinking.on if reasons else {})

    def _render(self, history: list[ChatMessage], setting: Json | None = None) -> str:
        """The prompt, or "" if the template refuses. Most remedies leave most histories alone, so it is remembered."""
        key = repr((history, setting))
        if key not in self._prompts:
            self._prompts[key] = attempt(self._template, self._conventions, history, self._tools, True, setting)
        return self._prompts[key]


@cache
def _history(letters: str, reasons: bool = False) -> tuple[ChatMessage, ...]:
    """The messages that the letters stand for."""
    messages: list[ChatMessage] = []
    open_ids: list[str] = []
    for index, letter in enumerate(letters):
        role = _ROLES.get(letter.upper(), "assistant")
        content = (Text(_text(index)),) if letter in "SDUTAW" else ()
        if role == "assistant":
            numbers = range({"C": 1, "W": 1, "P": 2}.get(letter, 0))
            calls = tuple(Call(f"Qzid{index}n{n:03}", CALL.name, _arguments(f"Qzvalue{index}n{n}")) for n in numbers)
            open_ids += [call.id for call in calls]
            messages.append(ChatMessage(role, content, _thought(index) if reasons else "", calls))
        elif role == "tool":
            messages.append(ChatMessage(role, content, call_id=open_ids.pop(0) if open_ids else "Qzidstray"))
        else:
            messages.append(ChatMessage(role, content))
    return tuple(messages)


def _text(index: int) -> str:
    return f"Qztext{index}"


def _thought(index: int) -> str:
    return f"Qzthought{index}"


def _arguments(value: str) -> str:
    return json.dumps({KEYS[0]: value})


def _between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]


def _length_of_shared_end(text: str, other: str) -> int:
    pairs = zip(reversed(text), reversed(other), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _arrived(history: tuple[ChatMessage, ...], prompt: str) -> bool:
    """Whether all is in the prompt, with each late instruction after the user's message that came before it."""
    if not prompt:
        return False
    asked = 0
    for message in history:
        words = [message.text, *(json.loads(str(call.arguments))[KEYS[0]] for call in message.calls)]
        start = asked if message.role in INSTRUCTIONS else 0
        if any(prompt.find(word, start) < 0 for word in words):
            return False
        if message.role == "user":
            asked = prompt.find(message.text)
    return True
