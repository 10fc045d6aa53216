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


@pytest.mark.slow
def test_the_openai_client_gets_what_a_real_model_generated():
    for name in ("torch", "transformers", "openai"):
        need(name)
    # Torch's threads spin while they wait for each other, which takes minutes on a busy machine.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, EXAMPLES / "generate.py"],
        env=environment,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    )
    answer, end = json.JSONDecoder().raw_decode(done.stdout)
    call = json.loads(done.stdout[end:])
    assert ("Paris" in answer["message"]["content"], answer["finish_reason"]) == (True, "stop")
    assert (calls_in(call), call["finish_reason"]) == ([("weather", {"city": "Oslo"})], "tool_calls")
