import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import HERMES, calls_in, run
from tests.support.needs import need
from tests.support.vocabularies import SMOLLM

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_example_file():
    result = run("parse", SMOLLM, EXAMPLES / "generations.jsonl", *HERMES)
    answer, two_calls, cut = map(json.loads, result.out.splitlines())
    assert answer["message"] == {"role": "assistant", "content": "Good morning! 🌞", "reasoning_content": "A greeting."}
    assert calls_in(two_calls) == [("weather", {"city": "Oslo"}), ("notify", {"text": "Skis 🎿"})]
    assert (cut["message"], cut["finish_reason"]) == ({"role": "assistant", "content": "One moment."}, "length")
    assert (result.status, result.err) == (0, "Parsed 3 records. Problems: 1 truncated.\n")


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
    free, end = json.JSONDecoder().raw_decode(done.stdout)
    steered = json.loads(done.stdout[end:])

    assert free["message"] == {"role": "assistant", "content": "The capital of France is Paris."}
    assert free["finish_reason"] == "stop"
    assert steered["message"]["reasoning_content"] == "Check the weather ⛅ first, then tell Ada."
    assert not steered["message"].get("content")
    assert calls_in(steered) == [("weather", {"city": "Tromsø 🇳🇴"}), ("notify", {"text": "Bring skis 🎿"})]
    assert len({call["id"] for call in steered["message"]["tool_calls"]}) == 2
    assert steered["finish_reason"] == "tool_calls"
