"""Finding an episode's stored turns in a history that a client has sent back.

What the client wrote itself must be just as it was, and is compared by digest. What the model wrote has been through
the client's own types, so it may differ in the ways that `Difference` lists, none of which changes its meaning.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from unspool.chat.request import Call, ChatMessage, ChatRequest, Text
from unspool.conversation.transcript import joined
from unspool.derivation.markup import squeeze
from unspool.episodes.turns import Difference, Place, StoredCall, StoredTurn
from unspool.interrupts import pause

# Keys of a message that are compared by way of its typed fields, or that no template reads.
_IGNORED_KEYS = frozenset(
    {"role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls", "function_call", "tool_call_id"}
    | {"cache_control", "id", "status", "annotations"}
)
_NO_REPLY = ChatMessage("assistant")


class Match(NamedTuple):
    """Stored turn number `turn` is the messages from `start` to `end`, which the client sent as `reply`."""

    before: "Match | None"
    turn: int
    start: int
    end: int
    reply: ChatMessage
    differences: set[Difference]


class History:
    """A request's messages, as they are compared with stored turns. A message to be continued is no part of it."""

    def __init__(self, request: ChatRequest) -> None:
        self.messages = request.messages[:-1] if request.continues_message else request.messages
        thinking = request.thinking
        setup = [tool.definition for tool in request.tools], request.variables
        digest = blake2b(_as_bytes((setup, thinking.enabled, thinking.effort, thinking.keeps_earlier)), digest_size=8)
        self.setup = int.from_bytes(digest.digest())
        self._fingerprints = list(_fingerprints(self.messages))

    def place_after(self, match: Match | None) -> Place:
        """Where the turn that answers this history belongs, if it goes on from the match."""
        start = match.end if match else 0
        digest = blake2b(b"".join(self._fingerprints[start:]), digest_size=16).digest()
        return Place(match.turn if match else None, self.setup, len(self.messages) - start, digest)

    def deepest_path(self, turns: Sequence[StoredTurn]) -> list[Match]:
        """The stored turns, from a root on, that account for the most messages. Some message follows the last."""
        children: defaultdict[int | None, list[int]] = defaultdict(list)
        for number, turn in enumerate(turns):
            if turn.place.setup == self.setup:
                children[turn.place.parent].append(number)

        matches = self._matches(turns, children[None], None)
        for match in matches:  # it grows meanwhile
            pause()
            matches += self._matches(turns, children[match.turn], match)

        def merit(match: Match) -> tuple[int, bool, int, int]:
            return match.end, turns[match.turn].delivered, -len(match.differences), match.turn

        path = []
        last = max(matches, key=merit, default=None)
        while last:
            path.append(last)
            last = last.before
        return path[::-1]

    def _matches(self, turns: Sequence[StoredTurn], candidates: list[int], before: Match | None) -> list[Match]:
        """Those of some siblings that come next in the history."""
        first = before.end if before else 0
        hashed, hasher = first, blake2b(digest_size=16)
        matches = []
        for number in sorted(candidates, key=lambda each: turns[each].place.distance):
            turn = turns[number]
            start = first + turn.place.distance
            if start >= len(self.messages):
                break
            hasher.update(b"".join(self._fingerprints[hashed:start]))
            hashed = start
            if hasher.digest() != turn.place.digest:
                continue
            end = start
            while end < len(self.messages) and self.messages[end].role == "assistant":
                end += 1
            reply = joined(self.messages[start:end]) if end > start else _NO_REPLY
            if end < len(self.messages) and (differences := _differences(turn, reply, end - start)) is not None:
                matches.append(Match(before, number, start, end, reply, differences))

        # A call's id names its turn beyond doubt, even where a sibling made the same call.
        named = [match for match in matches if turns[match.turn].calls and "call_ids" not in match.differences]
        taken = {match.start for match in named}
        return named + [match for match in matches if match.start not in taken]


def _fingerprints(messages: Sequence[ChatMessage]) -> Iterator[bytes]:
    """All that counts in each message. Clients make up new call ids, so a result names its call by position."""
    positions: dict[str | None, int] = {}
    role = ""
    for message in messages:
        pause()
        if message.role == "assistant" and role != "assistant":
            positions = {}
        role = message.role
        calls = []
        for call in message.calls:
            positions.setdefault(call.id, len(positions))
            calls.append((call.name, call.arguments))
        others = None
        if not _IGNORED_KEYS.issuperset(message.given):
            others = {key: value for key, value in message.given.items() if _counts(role, key, value)} or None
        media = [part.url for part in message.content if not isinstance(part, Text)]
        yield _as_bytes((role, message.text, media, message.reasoning, calls, positions.get(message.call_id), others))


def _counts(role: str, key: str, value: object) -> bool:
    """Whether a template may print this key of a message. A result's name only repeats its call's."""
    return value is not None and key not in _IGNORED_KEYS and (role, key) != ("tool", "name")


def _as_bytes(value: object) -> bytes:
    try:
        return msgspec.msgpack.encode(value)
    except (TypeError, ValueError, OverflowError):  # a variable of any type, half a surrogate pair, or a huge number
        return ascii(value).encode()


def _differences(turn: StoredTurn, reply: ChatMessage, messages: int) -> set[Difference] | None:
    """How a reply, which came as so many messages, differs from the turn. None if it is another turn, or an edit."""
    found: set[Difference] = set()
    if messages == 0:
        if not turn.delivered:
            return None
        found.add("omitted")
    elif messages > 1:
        found.add("split")

    text = reply.text
    if text != turn.content:
        was_joined = turn.has_pieces or len(reply.content) > 1
        if text.strip() != turn.content.strip() and not (was_joined and squeeze(text) == squeeze(turn.content)):
            return None
        found.add("whitespace")
    if reply.reasoning != turn.reasoning:
        if squeeze(reply.reasoning) == squeeze(turn.reasoning):
            found.add("whitespace")
        elif reply.reasoning.strip():
            return None
        else:
            found.add("reasoning")

    if len(reply.calls) > len(turn.calls) + turn.broken_calls:
        return None
    matched = 0
    for call in reply.calls:
        in_call = _call_differences(turn.calls[matched], call) if matched < len(turn.calls) else None
        if in_call is None:
            found.add("cut_call")
        else:
            found |= in_call
            matched += 1
    return found if matched == len(turn.calls) else None


def _call_differences(stored: StoredCall, call: Call) -> set[Difference] | None:
    if call.name != stored.name:
        return None
    found: set[Difference] = set() if call.id == stored.id else {"call_ids"}
    if call.arguments == stored.arguments:
        return found
    written, returned = _decoded(stored.arguments), _decoded(call.arguments or {})
    if not _contains(returned, written):
        return None
    if returned != written:
        found.add("added_keys")
    elif isinstance(call.arguments, str):  # some protocols have an object here, which has no spelling
        found.add("arguments")
    return found


def _decoded(arguments: object) -> object:
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def _contains(returned: object, written: object) -> bool:
    """Whether a value is the one written, but for keys that were added to its objects."""
    pending = [(returned, written)]
    while pending:
        returned, written = pending.pop()
        if isinstance(written, dict) and isinstance(returned, dict) and written.keys() <= returned.keys():
            pending += [(returned[key], value) for key, value in written.items()]
        elif isinstance(written, list) and isinstance(returned, list) and len(written) == len(returned):
            pending += zip(returned, written, strict=True)
        elif returned != written or isinstance(returned, bool) != isinstance(written, bool):
            return False
    return True
