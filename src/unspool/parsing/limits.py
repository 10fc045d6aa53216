"""Bounds on one call, set well above real use. Past one, the call is a `malformed` problem."""

from typing import Final

MAX_DEPTH: Final = 128
MAX_NAME_LENGTH: Final = 256
MAX_CALL_LENGTH: Final = 16 * 1024 * 1024

# How far into a run of calls we look for the next marker before taking the text as prose.
MAX_STRAY_LENGTH: Final = 64
