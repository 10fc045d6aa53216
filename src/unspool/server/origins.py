"""Which web pages may call the server, and the CORS headers that let them.

A browser lets any page send a POST to any address, loopback included, and names the page in `Origin`. Other clients
send no `Origin`. `Host` proves nothing: a page's own name can be made to lead to this machine.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from unspool.errors import InputError

RawHeaders = list[tuple[bytes, bytes]]

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:*\[\]-]+", re.ASCII)
_LOCAL = re.compile(r"[a-z][a-z0-9+.-]*://(([a-z0-9-]+\.)*localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Origins:
    """Pages on localhost, and those that `allowed` names. There `*` stands for any text."""

    def __init__(self, allowed: str | Sequence[str] = ()) -> None:
        given = [allowed] if isinstance(allowed, str) else allowed
        self._patterns = [_pattern(origin) for each in given for origin in each.replace(",", " ").split()]

    def allow(self, origin: bytes) -> bool:
        text = origin.decode("latin-1").lower()
        return bool(_LOCAL.fullmatch(text)) or any(fnmatchcase(text, pattern) for pattern in self._patterns)


def cors_headers(origin: bytes) -> RawHeaders:
    """What lets a page read a reply."""
    return [(b"access-control-allow-origin", origin), (b"access-control-expose-headers", b"*"), (b"vary", b"origin")]


def preflight_headers(request: Mapping[bytes, bytes]) -> RawHeaders:
    """What a preflight's answer has besides. Each SDK has headers of its own, so all that are asked for may come."""
    return [
        (b"access-control-allow-methods", b"GET, POST, PUT, DELETE"),
        (b"access-control-allow-headers", request.get(b"access-control-request-headers", b"")),
        (b"access-control-allow-private-network", b"true"),
        (b"access-control-max-age", b"600"),
    ]


def _pattern(given: str) -> str:
    """The origin as a browser would write it, for `fnmatch`."""
    origin = given.lower().removesuffix("/")
    if origin in ("*", "null"):
        return origin
    if not _ORIGIN.fullmatch(origin):
        example = "https://chat.example.com or http://10.0.0.5:3000"
        raise InputError(f"--allow-origin takes a scheme and a host with no path, such as {example}, not {given!r}.")
    scheme = origin.partition(":")[0]
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, "")).replace("[", "[[]")
