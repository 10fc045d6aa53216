"""Stored responses: keeping them, and putting them back into a request that refers to them.

An entry has the fields `response` and `input`, each the JSON of `{"version": 1, "value": ...}`. The input is the whole
conversation before the response, so an entry does not depend on another, which may expire first.
"""

import asyncio
import json
import re
from typing import Any

from unspool.chat.fields import read
from unspool.errors import BackendError
from unspool.protocols.responses.items import input_list, is_reference
from unspool.protocols.responses.reader import read_for_output
from unspool.protocols.sse import compact
from unspool.server.errors import HttpError, logger
from unspool.server.limits import Limits
from unspool.server.store import Store

VERSION = 1

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")


def as_field(value: object) -> bytes:
    return compact({"version": VERSION, "value": value})


class Archive:
    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._limits = limits

    async def keep(self, input: bytes, response: dict[str, Any]) -> None:
        """`input` is `as_field`'s. A store that fails must not cost the client its answer."""
        try:
            await self._store.put(response["id"], {"response": as_field(response), "input": input})
        except BackendError as error:
            logger.warning("%s was not stored. %s", response["id"], error)

    async def response(self, id: str) -> dict[str, Any]:
        response: dict[str, Any] = (await self._read(id, "response", id, "response_id"))[0]
        return response

    async def delete(self, id: str) -> dict[str, Any]:
        if not (_RESPONSE_ID.fullmatch(id) and await self._store.delete(id)):
            raise self._unknown(id, "response_id")
        return {"id": id, "object": "response", "deleted": True}

    async def resolved(self, request: dict[str, Any], size: int) -> tuple[dict[str, Any], int]:
        """The request with all its items in `input`, and its size with them, which the limit on bodies holds for."""
        items = list(input_list(request))
        outputs: dict[str, list[Any]] = {}
        for index, item in enumerate(items):
            if isinstance(item, dict) and "id" in item and is_reference(item):
                await asyncio.sleep(0)  # a store in memory never waits, and the streams need their turn
                items[index] = await self._item(item, f"input[{index}]", outputs)
                size = self._checked(size + len(compact(items[index])))
        if previous := read(request.get("previous_response_id") or "", str, "previous_response_id"):
            # Now, while an error can still name an item by its place in the request.
            await asyncio.to_thread(read_for_output, {"input": items})
            earlier, count = await self._read(previous, "input", previous, "previous_response_id")
            output = (await self._read(previous, "response", previous, "previous_response_id"))[0]["output"]
            items, size = earlier + output + items, self._checked(size + count + len(compact(output)))
        return {**request, "input": items}, size

    async def _item(self, reference: dict[str, Any], param: str, outputs: dict[str, list[Any]]) -> Any:
        """`outputs` are those of the responses that have been read so far."""
        found = _ITEM_ID.fullmatch(id := read(reference["id"], str, f"{param}.id"))
        owner, index = (f"resp_{found[1]}", int(found[2])) if found else ("", 0)
        if owner not in outputs:
            outputs[owner] = (await self._read(owner, "response", id, param))[0]["output"]
        if index >= len(outputs[owner]) or outputs[owner][index]["id"] != id:
            raise self._unknown(id, param)
        return outputs[owner][index]

    def _checked(self, size: int) -> int:
        if size > self._limits.body_bytes:
            limit = f"this server's limit of {self._limits.body_bytes} bytes"
            raise HttpError(f"With the stored items that it refers to, the request is over {limit}.", status=413)
        return size

    async def _read(self, key: str, name: str, id: str, param: str) -> tuple[Any, int]:
        """A field's value, and its size."""
        data = await self._store.get(key, name) if _RESPONSE_ID.fullmatch(key) else None
        if data is None:
            raise self._unknown(id, param)
        try:
            entry = json.loads(data)
            version, value = entry["version"], entry["value"]
        except (ValueError, LookupError, TypeError):
            raise BackendError(f"The stored entry for {id} is damaged. Send the whole conversation.") from None
        if version != VERSION:
            raise BackendError(f"{id} was stored in version {version!r} of the format. Upgrade this server to read it.")
        return value, len(data)

    def _unknown(self, id: str, param: str) -> HttpError:
        message = (
            f"{id!r:.200} is not stored here: it was made with store: false, was deleted, has expired (after "
            f"{self._limits.store_seconds:g} seconds, or to make room), or was made by another worker or replica. "
            "Send the whole conversation in input, with store: false, or start the servers with one --store-url."
        )
        is_previous = param == "previous_response_id"
        return HttpError(message, param, status=404, code="previous_response_not_found" if is_previous else "not_found")
