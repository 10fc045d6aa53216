"""Requests that keep within the default limits, and are as much work as those allow."""

import random
import struct
import zlib
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Raw

from frontends.workloads import Workloads, prose

CHAT, RESPONSES, MESSAGES, COUNT = "chat/completions", "responses", "messages", "messages/count_tokens"
COMPLETIONS, EMBEDDINGS = "completions", "embeddings"
_PROMPT_FIELDS = {
    CHAT: "messages",
    RESPONSES: "input",
    MESSAGES: "messages",
    COUNT: "messages",
    COMPLETIONS: "prompt",
    EMBEDDINGS: "input",
}
_LIMITS = {CHAT: {"max_tokens": 16}, MESSAGES: {"max_tokens": 16}, RESPONSES: {"max_output_tokens": 16}}
_WITH_MESSAGES = (CHAT, RESPONSES, MESSAGES, COUNT)
_RARE = [*map(chr, range(0x13000, 0x13400))]
_QUADRATIC = (
    "{% for a in messages %}{% for b in messages %}{% if a.role == b.role %}{% endif %}{% endfor %}{% endfor %}"
)
# Before a template that takes only text, this makes one that writes an image as a token.
_WRITES_IMAGES = (
    "{% set all = namespace(messages=[]) %}{% for message in messages %}{% set text %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content or [] %}"
    "{{ part.text if part.type == 'text' else '<|unused_1|>' }}{% endfor %}{% endif %}{% endset %}"
    "{% set all.messages = all.messages + [dict(message, content=text)] %}{% endfor %}{% set messages = all.messages %}"
)
# Noise of this many pixels a side is a PNG of 1 MB.
_SCREENSHOT_SIDE = 577


@dataclass(frozen=True)
class Heavy:
    name: str
    route: str
    body: dict[str, Any] = field(default_factory=dict)
    # A second body, which continues the response to the first.
    then: dict[str, Any] | None = None
    # So many clients send it, read nothing, and leave after a while.
    leavers: int = 0
    template: str | None = None


def requests(workloads: Workloads) -> Iterator[Heavy]:
    """Each has a text of its own, so that none is helped by a cache that an earlier one filled."""
    dice = random.Random(0)
    for route in _PROMPT_FIELDS:
        yield _ask("2.6 million empty objects", route, metadata={"a": _repeated(b"{}", 2_600_000)})
    for route in _PROMPT_FIELDS:
        yield _ask("A 7.6 MB prompt", route, prose(dice, 1_400_000)[:7_600_000])
    for route in _PROMPT_FIELDS:
        yield _ask("7.6 MB of rare characters, a token for each byte", route, "".join(dice.choices(_RARE, k=1_900_000)))
    for route in _PROMPT_FIELDS:
        yield _ask("2.7 million lines of a comma", route, ",\n" * 2_700_000)
    for route in _PROMPT_FIELDS:
        yield _ask("A prompt of 120,000 tokens", route, prose(dice, 89_000))
    for route in _WITH_MESSAGES:
        yield _ask("80,000 tiny messages", route, _turns(dice, 80_001))
    for route in _WITH_MESSAGES:
        key = "tool_calls" if route == CHAT else "content"
        turn = {"role": "assistant", key: _repeated(b"1", 800_000)}
        yield _ask("800,000 wrong calls or blocks", route, [*_turns(dice, 1), turn, *_turns(dice, 1)])
    for route in (COMPLETIONS, EMBEDDINGS):
        yield _ask("A prompt of 4 million ids", route, _repeated(b"1", 4_000_000))
    yield _ask("600,000 unknown fields", CHAT, **{f"x{number}": 1 for number in range(600_000)})
    for route in (CHAT, COMPLETIONS):
        yield _ask("600,000 wrong biases", route, logit_bias={f"x{number}": "" for number in range(600_000)})

    # The smaller is about the most that becomes a grammar.
    for megabytes, fields in {4: 18_500, 1: 4_600}.items():
        name = f"A {megabytes} MB schema, with `n=128` where there is `n`"
        for route in (CHAT, COMPLETIONS):
            answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _schema(dice, fields)}}
            yield _ask(name, route, n=128, response_format=answer)
        answer = {"type": "json_schema", "schema": _schema(dice, fields)}
        yield _ask(name, RESPONSES, text={"format": {"name": "answer", **answer}})
        yield _ask(name, MESSAGES, output_config={"format": answer | {"schema": _schema(dice, fields)}})

    for stream, form in {False: "not streamed", True: "streamed"}.items():
        many = {"n": 128, "stream": stream}
        yield _ask(f"`echo` of 120,000 tokens, `n=128`, {form}", COMPLETIONS, prose(dice, 89_000), echo=True, **many)
        for route in (CHAT, COMPLETIONS):
            name = f"`return_token_ids` of as many, `n=128`, {form}"
            yield _ask(name, route, prose(dice, 89_000), return_token_ids=True, **many)

    top = {CHAT: {"logprobs": True, "top_logprobs": 20}, COMPLETIONS: {"logprobs": 20}}
    long, wide = {"seed": workloads.flood.seed, "max_tokens": 8000}, {"n": 128, "max_tokens": 128}
    for route, fields in top.items():
        yield _ask("Top-20 logprobs of 8,000 tokens, not streamed", route, **long, **fields)
        yield _ask("Top-20 logprobs of 8,000 tokens, streamed", route, stream=True, **long, **fields)
        yield _ask("Top-20 logprobs of 128 tokens, `n=128`, not streamed", route, **wide, **fields)
    unread = _ask(
        "The same streamed, to a client that does not read and leaves", CHAT, stream=True, **wide, **top[CHAT]
    )
    yield replace(unread, leavers=1)

    for encoding in ("float", "base64"):
        inputs = [prose(dice, 200) for _ in range(2048)]
        yield _ask(f"2,048 embeddings of 1,024 numbers, as {encoding}", EMBEDDINGS, inputs, encoding_format=encoding)

    for route in _WITH_MESSAGES:
        yield _ask("Fifty screenshots of 1 MB, for a model that cannot see", route, _screenshots(dice, route))

    # Only long tokens let so much text fit the context.
    text = "".join(dice.choice("abc") + " " * 129 for _ in range(54_000))
    yield replace(
        _ask("A stored response to 7 MB, and its continuation", RESPONSES, text), then=_ask("", RESPONSES).body
    )

    for route in _WITH_MESSAGES:
        seen = _ask("Fifty screenshots of 1 MB, for a model that can see", route, _screenshots(dice, route))
        yield replace(seen, template=_WRITES_IMAGES + workloads.template)

    name = "A quadratic template; four clients send 8,001 messages and leave"
    yield Heavy(name, CHAT, {"messages": _turns(dice, 8001)}, leavers=4, template=_QUADRATIC + workloads.template)


def _ask(name: str, route: str, prompt: Any = "Hello.", /, **fields: Any) -> Heavy:
    if isinstance(prompt, str) and route in _WITH_MESSAGES:
        prompt = [{"role": "user", "content": prompt}]
    return Heavy(name, route, {_PROMPT_FIELDS[route]: prompt, **_LIMITS.get(route, {}), **fields})


def _turns(dice: random.Random, count: int) -> list[dict[str, str]]:
    roles = ("user", "assistant")
    return [{"role": roles[number % 2], "content": str(dice.randrange(10**6))} for number in range(count)]


def _screenshots(dice: random.Random, route: str) -> list[dict[str, Any]]:
    """Each is in a turn of its own, and the last question has none."""
    messages = []
    for _ in range(50):
        data = b64encode(_png(dice)).decode()
        url = f"data:image/png;base64,{data}"
        if route == CHAT:
            part = {"type": "image_url", "image_url": {"url": url}}
        elif route == RESPONSES:
            part = {"type": "input_image", "image_url": url}
        else:
            part = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        messages += [{"role": "user", "content": [part]}, {"role": "assistant", "content": "I see."}]
    return [*messages, *_turns(dice, 1)]


def _png(dice: random.Random) -> bytes:
    side = _SCREENSHOT_SIDE
    rows = b"".join([b"\0" + dice.randbytes(3 * side) for _ in range(side)])
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows, 0), b"IEND"]
    framed = [struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _schema(dice: random.Random, fields: int) -> dict[str, Any]:
    properties = {f"field_{number}": {"type": "string", "description": prose(dice, 26)} for number in range(fields)}
    return {"type": "object", "properties": properties}


def _repeated(value: bytes, count: int) -> Raw:
    return Raw(b"[%b]" % b",".join([value] * count))
