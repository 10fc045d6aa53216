"""Histories and conversations on the chat templates that TRL and llama.cpp ship."""

import json

import pytest

from tests.prompts.judge import Judge
from tests.support.real_templates import model_of, package_templates
from tests.support.turns import tool
from unspool.formats.writing import write_turn
from unspool.model import renderer_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")]

TIDE = tool("tide", {"port": {"type": "string", "description": "Where."}})
TIDE["function"]["description"] = "A table."
ROLES = {"S": "system", "D": "developer", "U": "user", "T": "tool"}
SHARES = 4


def history(letters):
    """Besides `ROLES`: an Answer, a Call, and Parallel calls."""
    messages, ids = [], []
    for index, letter in enumerate(letters):
        text = None if letter in "CP" else f"Word{index}."
        messages.append({"role": ROLES.get(letter, "assistant"), "content": text})
        if letter in "CP":
            ids = [f"call{index:03}n{number}" for number in range(1 + (letter == "P"))]
            functions = {id: {"name": "tide", "arguments": json.dumps({"port": f"{id}port"})} for id in ids}
            messages[-1]["tool_calls"] = [{"id": id, "type": "function", "function": functions[id]} for id in ids]
        elif letter == "T":
            messages[-1]["tool_call_id"] = ids.pop(0)
    return messages


def sampled(model, talk, said, added, tools):
    """The turn as the template writes it, through the token at which an engine would stop; None if it does not."""
    prompt, whole = model.render(talk.messages, tools), model.render([*talk.messages, said, *added], tools)
    stops = [index for index in range(len(prompt), len(whole)) if whole[index] in model.stop_ids]
    output = whole[len(prompt) : stops[0] + 1] if stops and whole[: len(prompt)] == prompt else []
    message = model.parse(output, tools, talk.ids)
    is_same = (message.content.strip(), len(message.tool_calls)) == (
        said["content"] or "",
        len(said.get("tool_calls", ())),
    )
    return output if is_same else None


def converse(model, letters):
    """Whether the template left earlier turns alone; the conversation must then be its whole rendering."""
    messages, tools = history(letters), [TIDE] if model.format.reads_calls else None
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    talk, left_alone = model.conversation(messages[: turns[0]], tools), True
    is_renamed = False
    for turn, following in zip(turns, [*turns[1:], len(messages)], strict=True):
        said = messages[turn]
        calls = [("tide", json.loads(call["function"]["arguments"])) for call in said.get("tool_calls", ())]
        added = messages[turn + 1 : following]
        if (output := sampled(model, talk, said, added, tools)) is None:
            output = renderer_of(model).ids(written(model, said["content"] or "", calls, talk.ids))
            left_alone = False
        ids = [call.id for call in talk.add_output(output, "stop").tool_calls] or [None] * len(calls)
        sampled_text = model.vocabulary.decode(output, False)
        # A call may get another id than the one that was written. A conversation's results then name the latter.
        writes_ids = any("{id}" in marker for marker in model.format.markers)
        if writes_ids and not all(str(id) in sampled_text for id in ids):
            is_renamed, left_alone = True, False
        before = talk.ids
        talk.add_messages([{**each, "tool_call_id": ids.pop(0)} if each["role"] == "tool" else each for each in added])
        text, whole = (model.vocabulary.decode(each, False) for each in (talk.ids[len(before) :], talk.ids))
        assert talk.ids[: len(before)] == before and all(text.count(each["content"]) == 1 for each in added)
        afresh = model.render(talk.messages, tools)
        assert len(calls) > 1 or is_renamed or model.vocabulary.decode(afresh, False).endswith(text)
        left_alone &= afresh[: len(before)] == before
        assert not left_alone or whole == model.vocabulary.decode(afresh, False)
        assert not left_alone or talk.ids == afresh
    return left_alone


def written(model, content, calls, prompt):
    is_thinking = model.stream(prompt=prompt).phase == "reasoning" and model.format.reasoning
    return (model.format.reasoning.close if is_thinking else "") + write_turn(model.format, "", content, calls)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("package", ["trl", "llama.cpp"])
def test_a_history_keeps_its_meaning_and_a_conversation_is_the_whole_rendering(package, share, tmp_path):
    faults, left_alone = {}, []
    for source, name in package_templates(package, "-tts|translategemma|-ASR")[share::SHARES]:
        model, tokenizer = model_of(source, tmp_path)
        faults[name] = list(Judge(model, tokenizer, source).faults(seed=name))
        left_alone.append(converse(model, "SU" + ("CTPTTAU" if model.format.reads_calls else "AUAU") * 3))
    assert {name: found for name, found in faults.items() if found} == {}
    assert sum(left_alone) >= len(left_alone) / 4
