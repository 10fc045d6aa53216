"""How much one server process takes on."""

import math
import sys
from dataclasses import dataclass, fields

from unspool.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes, counts and times that a request may take. One that is past a limit never reaches the engine."""

    # A body apart from its images, and their base64 in all.
    body_bytes: int = 8 * 2**20
    images_bytes: int = 256 * 2**20
    images: int = 500
    # Each image's file, and what it unpacks to.
    image_bytes: int = 20 * 2**20
    image_pixels: int = 64_000_000
    body_seconds: float = 60.0
    # How long a stream waits for a client that has stopped reading.
    send_seconds: float = 120.0
    concurrent_requests: int = 2048
    # `n` times the number of prompts. Each choice is a request to the engine.
    choices: int = 128
    stop_strings: int = 16
    stop_length: int = 256
    embedding_inputs: int = 2048
    # How long a stored response is kept, and how much of them in memory.
    store_seconds: float = 24 * 3600.0
    store_bytes: int = 256 * 2**20
    # How long an idle episode is kept. Past `episodes_bytes` none is begun, and those under way have the reserve.
    episode_seconds: float = 24 * 3600.0
    episodes_bytes: int = 2**30
    episodes_reserve_bytes: int = 256 * 2**20

    def __post_init__(self) -> None:
        for field in fields(self):
            if not (value := getattr(self, field.name)) > 0:
                raise InputError(f"The limit {field.name} must be more than 0, but is {value!r}.")
            if field.type is int:  # it may have been written 1e9, or math.inf
                object.__setattr__(self, field.name, math.ceil(min(value, sys.maxsize)))
