"""Formats derived from the chat templates that TRL and llama.cpp ship, held to turns that those templates render.

The turns are cut out here, by comparing each rendering with its prompt, and not by the code that derives.
"""

import json
import re

import pytest

import unspool
from tests.support.real_templates import package_templates
from tests.support.turns import reply, tool
from unspool.formats.writing import call_opener
from unspool.templates import ChatTemplate

BOS, EOS = "<|bos|>", "<|eos|>"
ASK = [{"role": "user", "content": "When is the tide?"}]
THOUGHT, ANSWER = "The almanac will know.", "High water is at noon."
TIDE, BELL = ("tide_table", {"days": 3, "port": "Port Appin"}), ("ring_bell", {"loud": True})
TOOLS = [
    tool(
        TIDE[0],
        {"days": {"type": "integer", "description": "Ahead."}, "port": {"type": "string", "description": "Where."}},
    ),
    tool(BELL[0], {"loud": {"type": "boolean", "description": "How."}}),
]
for each in TOOLS:
    each["function"]["description"] = "A tool."
TURNS = [
    ("", ANSWER, []),
    (THOUGHT, ANSWER, []),
    ("", "", [TIDE]),
    ("", "", [TIDE, BELL]),
    ("", ANSWER, [TIDE]),
    (THOUGHT, "", [TIDE]),
]
CALL_ID = re.compile(r"(?<=\[CALL_ID\])\w{9}|call_[A-Za-z0-9]{24}|functions\.tide_table:0(?=<\|tool_call:name)")
SHARES = 4  # so that several processes can each take one

# For each share of a package: its distinct templates, and the turns that they render.
EXPECTED = {"trl": [(27, 112), (27, 101), (27, 116), (27, 112)], "llama.cpp": [(18, 77), (18, 80), (17, 75), (17, 69)]}
LEFT_OUT = {
    "-tts|translategemma|-ASR": "no chat template",
    "command-r-plus": "it puts a system message after the turn",
    "Nemotron-Nano-v2": "it writes a last answer into the reasoning that its prompt opens",
    "R1-Distill-Qwen-32B": "it writes an answer that calls follow in a turn of its own",
    "K2-Horizon": "its calls cannot be derived",
}


def rendered(template, reasoning, content, calls):
    """The prompt and the output; None if the template refuses the turn, or leaves part of it out."""
    made = [
        {
            "id": f"functions.{name}:{index}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(values)},
        }
        for index, (name, values) in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": made}
    try:
        prompt, whole = template.render_request(ASK, TOOLS), template.render_request([*ASK, turn], TOOLS, False)
    except unspool.TemplateError:
        return None
    prompt, whole = (text.rpartition(ASK[0]["content"])[2] for text in (prompt, whole))
    if not whole.startswith(prompt):  # the prompt opens or closes reasoning, and the turn does otherwise
        prompt = next(
            filter(
                whole.startswith, (prompt[: tag.start()] for tag in reversed([*re.finditer(r"<[^<>]+>|\Z", prompt)]))
            ),
            "",
        )
    output = "".join(whole[len(prompt) :].partition(EOS)[:2])
    has_all = all(word in output for word in (reasoning, content, *(name for name, _ in calls)))
    return (prompt, output) if has_all and prompt.strip() else None


def check(source):
    """How many turns were read back, and what was wrong with the others."""
    template, format = ChatTemplate(source, BOS, EOS), unspool.derive_format(source, BOS, EOS)
    read, wrong = 0, []
    for turn in TURNS:
        cut = rendered(template, *turn)
        if not cut or (turn == TURNS[4] and cut == rendered(template, ANSWER, "", [TIDE])):  # written as reasoning
            continue
        reasoning, content, calls = reply(unspool.parse(cut[1], format, TOOLS, cut[0]))
        if (reasoning.strip(), content.strip(), calls) == turn:
            read += 1
        else:
            wrong.append((cut, (reasoning, content, calls)))
        opener = call_opener(format, TIDE[0]) if turn == TURNS[2] else ""
        if CALL_ID.sub("", opener) not in CALL_ID.sub("", "".join(cut)):
            wrong.append((cut, opener))
    return read, wrong


@pytest.mark.slow
@pytest.mark.filterwarnings("error::unspool.UnspoolWarning")
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("package", EXPECTED)
def test_every_turn_is_read_back_and_calls_are_opened_as_the_template_does(package, share):
    results = {name: check(source) for source, name in package_templates(package, "|".join(LEFT_OUT))[share::SHARES]}
    assert {name: wrong for name, (_, wrong) in results.items() if wrong} == {}
    assert (len(results), sum(read for read, _ in results.values())) == EXPECTED[package][share]
