"""Reasoning as an opaque string, for clients that send it back only so. It is encoded, and no secret."""

import base64
from typing import Final

_PREFIX: Final = "unspool.1."


def seal(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unseal(sealed: str | None) -> str:
    """The reasoning in a string of ours. Another server's cannot be read, and gives none."""
    if sealed is None or not sealed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
