"""A turn as it is stored.

Its saved form is the MessagePack of `[VERSION, turn]`, with ids as little-endian unsigned integers of 4 bytes and
logprobs as doubles. A field that has a default can be added within a version.
"""

import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Final, Literal

import msgspec
from msgspec import Struct

from unspool.errors import InputError
from unspool.message import FinishReason, Message, ProblemKind, SpanField

VERSION: Final = 1
ID_BYTES: Final = 4

# Why a turn does not simply follow the one before. docs/episodes.md explains each.
Branch = Literal["retry", "edit", "history", "tools", "rendering", "template", "context"]
# What a client changed in a turn that is still taken to be that turn.
Difference = Literal["whitespace", "split", "reasoning", "arguments", "added_keys", "call_ids", "cut_call", "omitted"]

# About what Python needs for a turn and for a call, besides their ids and texts.
_TURN_OVERHEAD: Final = 600
_CALL_OVERHEAD: Final = 250


class StoredCall(Struct, frozen=True, gc=False, array_like=True):
    id: str
    name: str
    arguments: str


class StoredProblem(Struct, frozen=True, array_like=True):
    kind: ProblemKind
    raw: str
    detail: str
    tokens: tuple[int, int] | None


class Provenance(Struct, frozen=True, omit_defaults=True):
    """How an output came about. Positions count in its ids.

    - `inserted` are the ranges that were not sampled, such as the closer at a thinking budget.
    - `weight_versions` has the position at which each version of the weights took over.
    """

    sampling: dict[str, Any] = {}
    constrained: bool = False
    inserted: list[tuple[int, int]] = []
    weight_versions: list[tuple[int, str]] = []


class Details(Struct, frozen=True, array_like=True):
    """What only the export reads. Siblings of one request have the same `request`."""

    request: int
    branch: Branch | None
    differences: list[Difference]
    finish_reason: FinishReason | None
    spans: list[tuple[SpanField, int, int, int | None]]
    problems: list[StoredProblem]
    provenance: Provenance


class Place(Struct, frozen=True, gc=False, array_like=True):
    """Where a turn belongs: after turn number `parent` and `distance` more messages, whose digest is `digest`.

    `setup` is the digest of the tools and the template's variables.
    """

    parent: int | None
    setup: int
    distance: int
    digest: bytes


class StoredTurn(Struct, frozen=True, gc=False, kw_only=True):
    """`prompt` has the ids between the parent's output and this one. The texts are those that the client was sent.

    With `has_pieces`, a client may have joined several pieces of content in its own way. It may also have seen the
    starts of so many `broken_calls`, which are not among the `calls`.
    """

    place: Place
    prompt: bytes
    output: bytes
    logprobs: bytes
    content: str
    reasoning: str
    calls: tuple[StoredCall, ...]
    has_pieces: bool
    broken_calls: int
    delivered: bool
    packed_details: bytes

    @property
    def details(self) -> Details:
        return msgspec.msgpack.decode(self.packed_details, type=Details)

    @property
    def size(self) -> int:
        """About how many bytes of memory it takes."""
        held = (self.prompt, self.output, self.logprobs, self.content, self.reasoning, self.packed_details)
        calls = sum(_CALL_OVERHEAD + len(call.arguments) for call in self.calls)
        return _TURN_OVERHEAD + sum(map(len, held)) + calls


def pack_details(
    message: Message, request: int, branch: Branch | None, differences: list[Difference], provenance: Provenance
) -> bytes:
    spans = [(span.field, span.start, span.end, span.index) for span in message.spans]
    problems = [
        StoredProblem(each.kind, each.raw, each.detail, (each.tokens.start, each.tokens.stop) if each.tokens else None)
        for each in message.problems
    ]
    details = Details(request, branch, differences, message.finish_reason, spans, problems, provenance)
    return msgspec.msgpack.encode(details)


def save_turn(turn: StoredTurn) -> bytes:
    return msgspec.msgpack.encode((VERSION, turn))


def load_turn(data: bytes) -> StoredTurn:
    try:
        version, turn = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
        if version == VERSION:
            return msgspec.msgpack.decode(turn, type=StoredTurn)
    except msgspec.DecodeError:
        raise InputError("A stored turn is damaged.") from None
    raise InputError(f"A turn was stored in version {version} of the format. Upgrade unspool to read it.")


def path_to(turns: Sequence[StoredTurn], last: int | None) -> list[int]:
    """The numbers of the turns from a root through this one."""
    path = []
    while last is not None:
        path.append(last)
        last = turns[last].place.parent
    return path[::-1]


def ids_of(turns: Iterable[StoredTurn]) -> "array[int]":
    """The prompts and outputs of these turns, end to end."""
    return unpack_ids(b"".join([part for turn in turns for part in (turn.prompt, turn.output)]))


def pack_ids(ids: Iterable[int]) -> bytes:
    return _little_endian(array("I", ids)).tobytes()


def unpack_ids(data: bytes) -> "array[int]":
    return _little_endian(array("I", data))


def pack_logprobs(logprobs: Iterable[float]) -> bytes:
    return _little_endian(array("d", logprobs)).tobytes()


def unpack_logprobs(data: bytes) -> "array[float]":
    return _little_endian(array("d", data))


def _little_endian(values: "array[Any]") -> "array[Any]":
    if sys.byteorder == "big":
        values.byteswap()
    return values
