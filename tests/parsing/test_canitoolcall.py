"""The public canitoolcall suite, read from its package and judged by its own checks."""

import random

import pytest
from canitoolcall.adapters.base import ReplayInput
from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

import unspool
from tests.support.turns import check_rules

FAMILIES = load_families()
FIXTURES = list(load_fixtures())

# By the first of these that is in the model's name.
FORMAT_NAMES = {
    "Llama-3": ("llama3_json", None),
    "Llama-4": ("pythonic", None),
    "gemma-4": ("gemma4", "gemma4"),
    "Qwen3-Coder": ("qwen3_coder", "think"),
    "Qwen3.": ("qwen3_coder", "think"),
    "Qwen3-": ("hermes", "think"),
    "GLM": ("glm45", "think"),
    "Magistral-Small-2506": ("mistral", "think"),
    "mistralai/": ("mistral", "mistral"),
    "Kimi-K3": ("kimi_k3", "kimi_k3"),
    "Kimi-K2": ("kimi_k2", "think"),
    "gpt-oss": ("harmony", "harmony"),
    "DeepSeek-V4.1": ("deepseek_v41", "think"),
    "DeepSeek-V4": ("deepseek_v4", "think"),
    "DeepSeek-V3.2": ("deepseek_v32", "think"),
    "DeepSeek-V3.1": ("deepseek_v31", "think"),
    "DeepSeek-V3": ("deepseek_v3", "think"),
}


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.id)
def test_fixture(fixture):
    family = FAMILIES[fixture.family]
    replay = ReplayInput.from_fixture(fixture, family)
    format = unspool.get_format(*next(names for part, names in FORMAT_NAMES.items() if part in replay.model))
    prompt, finish_reason = replay.generation_prompt or "", "length" if replay.truncated else "stop"
    message = check_rules(random.Random(0), replay.text, format, list(fixture.tools), prompt, finish_reason)
    calls = tuple(ParsedToolCall(call.name, call.arguments) for call in message.tool_calls)
    result = ParseResult(content=message.content, reasoning_content=message.reasoning, tool_calls=calls)
    rows = run_checks(fixture, family, Observation(nonstream=result, streams={}))
    # The suite keeps the space between text and a call in some fixtures and drops it in others. We always drop it.
    keeps_padding = fixture.expected and (fixture.expected.content or "").endswith(" ")
    assert case_status(rows) is (Status.SOFT_PASS if keeps_padding else Status.PASS), rows
