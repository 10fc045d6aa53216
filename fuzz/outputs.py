"""Fuzzes the parser in every built-in format, with rules 1 to 3 as the oracle.

    pip install atheris
    python -m fuzz.outputs -max_total_time=600

The first bytes of an input choose a format and a valid turn; the rest are edits to it, made of that format's markers.
"""

import random
import sys

import atheris

with atheris.instrument_imports(include=["unspool"]):
    import unspool.parsing  # noqa: F401  (imported late otherwise, and so not instrumented)
    from tests.support.turns import AWKWARD, CANARY, FORMATS, check_rules, random_turn
    from unspool.formats.patterns import fill


def edited_turn(data, format, text=""):
    """Each edit deletes a few characters and puts a marker, part of one or other text in their place."""
    markers = [fill(marker, name="tool_0", id="0", key="city") for marker in (*format.markers, *format.end)]
    pieces = [*markers, *(word for marker in markers for word in marker.split()), *AWKWARD]
    while data.remaining_bytes():
        start = data.ConsumeIntInRange(0, len(text))
        end = start + data.PickValueInList([0, 0, 1, 2, 8, 30, len(text)])
        patch = data.PickValueInList(pieces) if data.ConsumeIntInRange(0, 3) else data.ConsumeUnicode(3)
        text = text[:start] + patch + text[end:]
    return text


def check_one(raw):
    data = atheris.FuzzedDataProvider(raw)
    format = data.PickValueInList(list(FORMATS.values()))
    rng = random.Random(data.ConsumeIntInRange(0, 255))
    text, tools, _ = random_turn(rng, format)
    tools = data.PickValueInList([tools, tools, None, []])
    finish_reason = data.PickValueInList(["stop", "length"])
    prompt_share, canary_share = data.PickValueInList([0, 0, 0, data.ConsumeProbability()]), data.ConsumeProbability()
    text = edited_turn(data, format, text)
    prompt, text = text[: int(len(text) * prompt_share)], text[int(len(text) * prompt_share) :]
    at = int(len(text) * canary_share)
    output = text[:at] + CANARY + text[at:] if canary_share < 0.5 else text
    try:
        check_rules(rng, output, format, tools, prompt, finish_reason)
    except Exception:
        print(f"{format=}\n{tools=}\n{prompt=}\n{output=}\n{finish_reason=}")
        raise


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=96", "-len_control=0", "-timeout=10"], check_one)
    atheris.Fuzz()
