"""Fuzzes the format loader: a file is refused with a FormatError, or gives a format under which rules 1 to 3 hold.

pip install atheris
python -m fuzz.format_files -max_total_time=600
"""

import json
import random
import sys

import atheris

with atheris.instrument_imports(include=["unspool"]):
    from fuzz.outputs import edited_turn
    from tests.support.turns import FORMATS, check_rules, random_turn
    from unspool import Format, FormatError

VALUES = [None, True, 0, 1.5, [], {}, "", " ", "\n", "a", "{", "[", "<a>", "{name}", "{key}", "{id}", "{_}", "{index}"]
READERS = ["json-object", "header-json", "tagged", "nested-xml", "pythonic", "brace", "none"]


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


def edited_file(data, format):
    document = json.loads(format.to_json())
    for _ in range(data.ConsumeIntInRange(1, 3)):
        parent, key = data.PickValueInList(list(places(document)))
        old, new = parent[key], data.PickValueInList([*VALUES, *READERS, *format.markers, data.ConsumeUnicode(3)])
        if isinstance(old, str) and isinstance(new, str) and data.ConsumeBool():
            new = old[: data.ConsumeIntInRange(0, len(old))] + new + old[data.ConsumeIntInRange(0, len(old)) :]
        parent[key] = json.loads(json.dumps(new))
    raw = json.dumps(document).encode(data.PickValueInList(["utf-8", "utf-8", "utf-16"]))
    at = data.ConsumeIntInRange(0, 8 * len(raw))
    return raw[:at] + data.ConsumeBytes(2) + raw[at + 2 :] if at < len(raw) else raw


def check_one(raw):
    data = atheris.FuzzedDataProvider(raw)
    original = data.PickValueInList(list(FORMATS.values()))
    try:
        format = Format.from_json(edited_file(data, original))
    except FormatError:
        return
    assert Format.from_json(format.to_json().encode()) == format
    rng = random.Random(data.ConsumeIntInRange(0, 255))
    text, tools, _ = random_turn(rng, original)
    tools, prompt = data.PickValueInList([tools, None]), data.PickValueInList(["", text[:20]])
    output = edited_turn(data, format, text)
    try:
        check_rules(rng, output, format, tools, prompt)
    except Exception:
        print(f"{format=}\n{tools=}\n{prompt=}\n{output=}")
        raise


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=64", "-len_control=0", "-timeout=10"], check_one)
    atheris.Fuzz()
