import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import calls_in, run
from tests.support.needs import need
from tests.support.vocabularies import GRANITE

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_example_file():
    result = run("parse", GRANITE, EXAMPLES / "rollouts.jsonl")
    parsed = [json.loads(line) for line in result.out.splitlines()]
    assert (result.status, len(parsed)) == (0, 100)
    assert calls_in(parsed[29]) == [("now", {}), ("weather", {"city": "São Paulo", "unit": "F"})]
    assert parsed[30]["message"] == {"role": "assistant", "content": "Need a city to check the weather for."}


def output_of(example):
    for name in ("torch", "transformers", "openai"):
        need(name)
    # Torch's threads spin while they wait for each other, which takes minutes on a busy machine.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUTF8": "1"}
    command = [sys.executable, EXAMPLES / example]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


@pytest.mark.slow
def test_the_openai_client_gets_what_a_real_model_generated():
    output = output_of("generate.py")
    answer, end = json.JSONDecoder().raw_decode(output)
    call = json.loads(output[end:])
    assert ("Paris" in answer["message"]["content"], answer["finish_reason"]) == (True, "stop")
    assert (calls_in(call), call["finish_reason"]) == ([("weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.slow
def test_the_tool_loop_masks_what_a_real_model_sampled():
    rows = [line.split(maxsplit=3) for line in output_of("tool_loop.py").splitlines()]
    assert [row[0] for row in rows] == ["0", "1"] * 4
    assert all(word in row[3] for word, row in zip(["Oslo", "snow", "Rome", "sun"], rows[1::2], strict=True))
    assert all(row[3].endswith("<|end_of_text|>'") for row in rows[1::2])
