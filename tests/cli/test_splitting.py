import io
import json
import tracemalloc

import pytest

from unspool.cli.splitting import split

RECORD = json.dumps({"text": "word " * 400})


@pytest.mark.parametrize("layout", [("", "\n", ""), ("[", ",", "]")], ids=["lines", "array on one line"])
def test_memory_does_not_grow_with_the_file(layout):
    start, between, end = layout
    source = io.BufferedReader(io.BytesIO((start + between.join([RECORD] * 5000) + end).encode()))
    tracemalloc.start()
    try:
        count = sum(cut.text == RECORD for cut in split(source))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 5000
    assert peak < 1_000_000  # of 10 MB
