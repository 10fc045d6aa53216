"""Histories and conversations on the chat templates that TRL and llama.cpp ship."""

import json
import random

import pytest

from tests.support.real_templates import model_of, package_templates
from tests.support.turns import tool
from unspool.formats.writing import write_turn
from unspool.model import renderer_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")]

TIDE = tool("tide", {"port": {"type": "string", "description": "Where."}})
TIDE["function"]["description"] = "A table."
BARE = {"type": "function", "function": {"name": "tide"}}
ROLES = {"S": "system", "D": "developer", "U": "user", "T": "tool"}
SHARES = 4


def history(letters):
    """Besides `ROLES`: an Answer, a Call, Words and a call, Parallel calls, a Broken one. Small ones have no text."""
    messages, ids = [], []
    for index, letter in enumerate(letters):
        text = f"Word{index}." if letter in "SDUTAW" else "" if letter == "u" else None
        messages.append({"role": ROLES.get(letter.upper(), "assistant"), "content": text})
        if letter in "CWPB":
            ids = [f"call{index:03}n{number}" for number in range(1 + (letter == "P"))]
            texts = [json.dumps({"port": f"{id}port"})[: -2 if letter == "B" else None] for id in ids]
            messages[-1]["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": "tide", "arguments": text}}
                for id, text in zip(ids, texts, strict=True)
            ]
        elif letter in "Tt":
            messages[-1]["tool_call_id"] = ids.pop(0) if ids else "stray"
    return messages


def words(message):
    return [*filter(None, [message["content"]]), *(call["id"] + "port" for call in message.get("tool_calls", ()))]


def histories(seed):
    steps = ["S", "D", "U", "U", "U", "A", "A", "CT", "WT", "PTT", "BT", "a", "Ct", "u", "T", "C", "PT"]
    chance = random.Random(seed)
    mixed = ["".join(chance.choices(steps, k=chance.randint(1, 6))) + chance.choice(["U", "CT"]) for _ in range(8)]
    return ["UBT", "SSU", "SDU", "US", "UASU", "UU", "UCTU", "UPTT", *mixed]


def faults_in_histories(model, seed):
    for letters in histories(seed):
        for tools in ([TIDE], None, [BARE]):
            messages = history(letters)
            text = model.vocabulary.decode(model.render(messages, tools), False)
            yield from ((letters, word) for message in messages for word in words(message) if word not in text)
            if letters == "UASU" and text.rfind("Word2") < text.find("Word1"):
                yield letters, "moved"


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
    for turn, following in zip(turns, [*turns[1:], len(messages)], strict=True):
        said = messages[turn]
        calls = [("tide", json.loads(call["function"]["arguments"])) for call in said.get("tool_calls", ())]
        added = messages[turn + 1 : following]
        if (output := sampled(model, talk, said, added, tools)) is None:
            output = renderer_of(model).ids(written(model, said["content"] or "", calls, talk.ids))
            left_alone = False
        ids = [call.id for call in talk.add_output(output, "stop").tool_calls] or [None] * len(calls)
        before = talk.ids
        talk.add_messages([{**each, "tool_call_id": ids.pop(0)} if each["role"] == "tool" else each for each in added])
        text, whole = (model.vocabulary.decode(each, False) for each in (talk.ids[len(before) :], talk.ids))
        assert talk.ids[: len(before)] == before and all(text.count(each["content"]) == 1 for each in added)
        afresh = model.render(talk.messages, tools)
        assert len(calls) > 1 or model.vocabulary.decode(afresh, False).endswith(text)
        left_alone &= afresh[: len(before)] == before
        assert not left_alone or whole == model.vocabulary.decode(afresh, False)
        assert not left_alone or talk.ids == afresh
    return left_alone


def written(model, content, calls, prompt):
    is_thinking = model.stream(prompt=prompt).phase == "reasoning" and model.format.reasoning
    return (model.format.reasoning.close if is_thinking else "") + write_turn(model.format, "", content, calls)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("package", ["trl", "llama.cpp"])
def test_no_text_is_lost_and_a_conversation_is_the_whole_rendering(package, share, tmp_path):
    faults, left_alone = {}, []
    for source, name in package_templates(package, "-tts|translategemma|-ASR")[share::SHARES]:
        model, _ = model_of(source, tmp_path)
        faults[name] = list(faults_in_histories(model, name))
        left_alone.append(converse(model, "SU" + ("CTPTTAU" if model.format.reads_calls else "AUAU") * 3))
    assert {name: found for name, found in faults.items() if found} == {}
    assert sum(left_alone) >= len(left_alone) / 4
