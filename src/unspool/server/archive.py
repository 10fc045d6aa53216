"""Stored responses: keeping them, and putting them back into a request that refers to them.

Each field of an entry is the JSON of `{"version": N, "value": ...}`.

                version 2                                       version 1
    input       `items`: the request's own, with references     every item before the output
                left as they are; `earlier`: the ids of the
                responses before it, nearest first
    output      the response's items                            (no such field)
    response    the response, with no items                     the response

Version 3 is an `input` that also has `images`: the references in its items, each of which is the name of a field with
that image's bare base64. An entry with no images is written in version 2.

So a text or an image is in one entry only, and deleting that removes it. What stays is an entry with no items, a null
`output` and no `response`, which links the responses after it to those before.
"""

import asyncio
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from unspool.chat.image_files import Base64
from unspool.errors import BackendError
from unspool.protocols.responses.items import input_list, is_reference
from unspool.protocols.sse import compact
from unspool.server.attachments import Attachments, image_places
from unspool.server.errors import HttpError
from unspool.server.limits import Limits
from unspool.server.store import Store

VERSION = 3
_WITHOUT_IMAGES = 2

Item = dict[str, Any]

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")
# Entries are read this many at a time, so each names this many of the responses before it.
_BATCH = 32
_PREVIOUS = "previous_response_id"


@dataclass(frozen=True, slots=True)
class Draft:
    """What a response's entry takes from its request.

    `chain` is all the responses before it, nearest first. `needs` also has those whose items are referred to.
    """

    input: bytes
    chain: list[str]
    needs: list[str]
    images: dict[str, Base64]


@dataclass(frozen=True, slots=True)
class Resolved:
    """A request's items with nothing left to look up: the `earlier` ones of its chain, and its `own`.

    `size` is the request's in bytes, had it come with them all. There is no `draft` for one with `store: false`.
    """

    earlier: list[Item]
    own: list[Item]
    has_stored_items: bool
    size: int
    draft: Draft | None


class _Field(NamedTuple):
    version: int
    value: Any
    size: int


class Archive:
    """The responses in a store. A failure of the store is a `BackendError`."""

    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._limits = limits

    async def resolve(self, request: Mapping[str, Any], size: int, attachments: Attachments) -> Resolved:
        """Look up all that a request of `size` bytes refers to, and renew it. Images join its `attachments`."""
        images = attachments.base64.copy()
        lookup = _Lookup(self._store, self._limits, size - attachments.size, attachments)
        given = list(input_list(request))
        own = await lookup.own_items(given)
        previous = request.get(_PREVIOUS)
        # Any other value is the reader's to refuse.
        earlier = await lookup.earlier_items(previous) if previous and isinstance(previous, str) else []
        needs = list(dict.fromkeys([*lookup.chain, *lookup.outputs]))
        if needs:
            await self._store.renew(needs)
        draft = None
        if request.get("store") is not False:
            input = {"earlier": lookup.chain[:_BATCH], "items": given}
            encoded = _encoded({**input, "images": list(images)}, VERSION) if images else _encoded(input)
            draft = Draft(encoded, lookup.chain, needs, images)
        if image_places(earlier):
            attachments.has_images = True
        size = lookup.size + attachments.size
        return Resolved(earlier=earlier, own=own, has_stored_items=bool(needs), size=size, draft=draft)

    async def keep(self, draft: Draft, response: Mapping[str, Any]) -> None:
        entry = {
            "input": draft.input,
            "output": _encoded(response["output"]),
            "response": _encoded({**response, "output": []}),
        }
        for reference, base64 in draft.images.items():
            await asyncio.sleep(0)  # the streams have a turn between two copies
            entry[reference] = bytes(base64)
        first = draft.chain[-1] if draft.chain else response["id"]
        await self._store.put(response["id"], entry, first, draft.needs)

    async def response(self, id: str) -> dict[str, Any]:
        [response] = await _read(self._store, [id], "response")
        if response is None:
            raise _unknown(id, "response_id", self._limits)
        if response.version == 1:
            return dict(response.value)
        [output] = await _read(self._store, [id], "output")
        if output is None or output.value is None:
            raise _unknown(id, "response_id", self._limits)
        return {**response.value, "output": output.value}

    async def delete(self, id: str) -> dict[str, Any]:
        [response] = await _read(self._store, [id], "response")
        if response is None:
            raise _unknown(id, "response_id", self._limits)
        previous = response.value.get(_PREVIOUS)
        link = {"input": _encoded({"earlier": [previous] if previous else [], "items": []}), "output": _encoded(None)}
        try:
            await self._store.put(id, link, id, ())
        except BackendError:  # a full store takes nothing new, and the text must go all the same
            await self._store.delete(id)
        return {"id": id, "object": "response", "deleted": True}


class _Lookup:
    """The reading for one request. `outputs` has each response's that was read, or None if it has been deleted."""

    def __init__(self, store: Store, limits: Limits, size: int, attachments: Attachments) -> None:
        self._attachments = attachments
        self._store = store
        self._limits = limits
        self.size = size
        self.chain: list[str] = []
        self.outputs: dict[str, list[Item] | None] = {}

    async def own_items(self, items: Sequence[Any]) -> list[Item]:
        """The request's items, with each reference replaced."""
        await self._read_outputs(map(_owner, items))
        resolved = list(items)
        for index, item in enumerate(items):
            if _is_reference(item):
                resolved[index] = self._referred(item)
                if resolved[index] is None:
                    raise _unknown(item["id"], f"input[{index}]", self._limits)
        return resolved

    async def earlier_items(self, previous: str) -> list[Item]:
        """The items of the chain that ends with this response, without those of responses that have been deleted."""
        inputs = await self._read_chain(previous)
        await self._read_outputs(_owner(item) for items in inputs for item in items)
        resolved: list[Item] = []
        for id, items in zip(reversed(self.chain), reversed(inputs), strict=True):
            for item in items:
                if not _is_reference(item):
                    resolved.append(item)
                elif _owner(item) not in self.outputs:
                    raise self._broken_chain(previous)
                elif (referred := self._referred(item)) is not None:
                    resolved.append(referred)
            resolved += self.outputs[id] or ()
        return resolved

    async def _read_chain(self, previous: str) -> list[list[Item]]:
        """Fill `chain`, and return each of its responses' own input."""
        inputs: list[list[Item]] = []
        batch = [previous]
        while batch:
            await self._read_outputs(batch)
            if self.outputs.get(previous) is None:
                raise _unknown(previous, _PREVIOUS, self._limits)
            for id, input in zip(batch, await _read(self._store, batch, "input"), strict=True):
                if input is None or id not in self.outputs:
                    raise self._broken_chain(previous)
                self.chain.append(id)
                if input.version == 1:
                    items, earlier = input.value, []
                else:
                    items, earlier = input.value["items"], input.value["earlier"]
                if input.version == VERSION:
                    await self._read_images(id, input.value["images"], previous)
                inputs.append(items)
                self._count(input.size - len(compact(earlier)) + len(compact(self.outputs[id])))
                if not earlier:
                    break
            batch = earlier
        return inputs

    async def _read_images(self, id: str, references: list[str], previous: str) -> None:
        for reference in references:
            if reference not in self._attachments.base64:
                await asyncio.sleep(0)
                [base64] = await self._store.get([id], reference)
                if base64 is None:
                    raise self._broken_chain(previous)
                self._attachments.restore(reference, base64)

    async def _read_outputs(self, ids: Iterable[str | None]) -> None:
        unread = [id for id in dict.fromkeys(ids) if id and id not in self.outputs]
        for start in range(0, len(unread), _BATCH):
            await asyncio.sleep(0)  # a store in memory never waits, and the streams need their turn
            batch = unread[start : start + _BATCH]
            fields = dict(zip(batch, await _read(self._store, batch, "output"), strict=True))
            self.outputs |= {id: field.value for id, field in fields.items() if field}
            if rest := [id for id, field in fields.items() if field is None]:
                for id, response in zip(rest, await _read(self._store, rest, "response"), strict=True):
                    if response is None:
                        return  # the request fails, so the others need not be read
                    self.outputs[id] = response.value["output"]

    def _referred(self, reference: Item) -> Item | None:
        found = _ITEM_ID.fullmatch(reference["id"])
        if found is None:
            return None
        output, index = self.outputs.get(f"resp_{found[1]}") or [], int(found[2])
        if index >= len(output) or output[index].get("id") != reference["id"]:
            return None
        self._count(len(compact(output[index])))
        return output[index]

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > self._limits.body_bytes:
            limit = f"this server's limit of {self._limits.body_bytes} bytes"
            raise HttpError(f"With the stored items that it refers to, the request is over {limit}.", status=413)

    def _broken_chain(self, previous: str) -> HttpError:
        message = f"The store has dropped a response before {previous!r} to make room. Send the whole conversation."
        return HttpError(message, _PREVIOUS, status=404, code="previous_response_not_found")


def _is_reference(item: object) -> bool:
    """Whether it is one that can be looked up. The reader refuses any other."""
    return isinstance(item, dict) and isinstance(item.get("id"), str) and is_reference(item)


def _owner(item: Any) -> str | None:
    """The id of the response whose item this refers to."""
    found = _ITEM_ID.fullmatch(item["id"]) if _is_reference(item) else None
    return f"resp_{found[1]}" if found else None


def _encoded(value: object, version: int = _WITHOUT_IMAGES) -> bytes:
    return compact({"version": version, "value": value})


async def _read(store: Store, ids: Sequence[str], name: str) -> list[_Field | None]:
    """One field of each response's entry, or None where there is none."""
    if not all(map(_RESPONSE_ID.fullmatch, ids)):
        return [None] * len(ids)
    stored = await store.get(ids, name)
    return [None if data is None else _decoded(id, name, data) for id, data in zip(ids, stored, strict=True)]


def _decoded(id: str, name: str, data: bytes) -> _Field:
    try:
        field = json.loads(data)
        version, value = field["version"], field["value"]
    except (ValueError, LookupError, TypeError):
        version = value = None
    if isinstance(version, int) and version > VERSION:
        raise BackendError(f"{id} was stored in version {version} of the format. Upgrade this server to read it.")
    match version, name, value:
        case (1, "input", [*_]) | (1 | 2, "response", {"output": [*_]}):
            pass
        case (2, "input", {"earlier": [*_], "items": [*_]}) | (2, "output", [*_] | None):
            pass
        case (3, "input", {"earlier": [*_], "items": [*_], "images": [*_]}):
            pass
        case _:
            raise BackendError(f"The stored entry for {id} is damaged. Send the whole conversation.")
    return _Field(version, value, len(data))


def _unknown(id: str, param: str, limits: Limits) -> HttpError:
    message = (
        f"Nothing is stored here under the id {id!r:.200}. It was made with store: false, was deleted, "
        f"has expired (after {limits.store_seconds:g} seconds unused, or to make room), "
        "or was made by another replica. Send the whole conversation in input, with store: false, "
        "or start the servers with one --store-url."
    )
    code = "previous_response_not_found" if param == _PREVIOUS else "not_found"
    return HttpError(message, param, status=404, code=code)
