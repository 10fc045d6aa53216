"""Outputs shaped after public bug reports. They were written for this project, and are model-labelled."""

import json
import random
from pathlib import Path

import pytest

import unspool
from tests.support.turns import check_rules, mutate, reply

FILES = [Path(__file__).with_name(name) for name in ("reports.jsonl", "slips.jsonl")]
CASES = [json.loads(line) for file in FILES for line in file.read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_report(case):
    format = unspool.get_format(case["calls"], case["reasoning"])
    message = check_rules(random.Random(0), case["output"], format, case["tools"], case["prompt"], case["finish"])
    expect = case["expect"]
    calls = [(call["name"], call["arguments"]) for call in expect["tool_calls"]]
    assert json.dumps(reply(message)) == json.dumps((expect["reasoning"], expect["content"], calls)), case["why"]
    assert message.finish_reason == expect["finish_reason"]
    if "noted" in expect:
        assert bool(message.problems) == expect["noted"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_rules_1_to_3_hold_for_a_report_that_is_broken_further(case):
    rng, format = random.Random(1), unspool.get_format(case["calls"], case["reasoning"])
    for _ in range(5):
        text = mutate(rng, case["output"], format) if format.markers else case["output"]
        check_rules(
            rng, text, format, rng.choice([case["tools"], None]), case["prompt"], rng.choice(["stop", "length"])
        )
