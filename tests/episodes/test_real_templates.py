"""Episodes and transcripts on the chat templates that TRL and llama.cpp ship."""

import json
from itertools import compress

import pytest

from tests.support.chat_model import WEATHER
from tests.support.episodes import check_export
from tests.support.real_templates import model_of, package_templates

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")]

SHARES = 2


def script(format):
    """Five questions, each answered after a call, with reasoning; as far as the format has those."""
    thought = {"reasoning_content": "Qthought"} if format.reasoning or format.channels else {}
    messages = [{"role": "system", "content": "Qsystem"}]
    for city in ("Oslo", "Rome", "Bern", "Riga", "Kyiv"):
        messages.append({"role": "user", "content": "Qquestion"})
        if format.reads_calls:
            function = {"name": "weather", "arguments": json.dumps({"city": city})}
            call = {"id": f"{city:0<9}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call], **thought})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Qresult"})
        messages.append({"role": "assistant", "content": f"Cold in {city}.", **thought})
    return messages


def check_transcript(model, talk, messages):
    """Each turn reads back as it was given, and nothing else is in the mask."""
    said = [message for message in messages if message["role"] == "assistant"]
    found = [(message.content.strip(), message.reasoning.strip(), len(message.tool_calls)) for _, message in talk.turns]
    assert found == [
        (each["content"] or "", each.get("reasoning_content", ""), len(each.get("tool_calls", ()))) for each in said
    ]
    assert not any(message.problems for _, message in talk.turns)
    masked = model.vocabulary.decode(list(compress(talk.ids, talk.mask())), False)
    assert not any(word in masked for word in ("Qsystem", "Qquestion", "Qresult"))


def play(model, history, messages, tools, outputs):
    """The export after a client that drops reasoning, makes up call ids and adds a default to each call."""
    episode, generations, sent, outputs = model.episode(history), [], [], iter(outputs)
    for message in messages:
        if message["role"] != "assistant":
            sent.append(message)
            continue
        prompt, ids = episode.prompt(sent, tools, enable_thinking=True), next(outputs)
        generations.append((prompt.ids, ids, [-len(sent) - 0.5] * len(ids)))
        reply = episode.add_output(prompt, ids, "stop", generations[-1][2])
        calls = [
            given | {"function": {"name": call.name, "arguments": {"unit": "C", **json.loads(call.arguments)}}}
            for given, call in zip(message.get("tool_calls", ()), reply.tool_calls, strict=False)
        ]
        sent.append({"role": "assistant", "content": reply.content.strip(), "tool_calls": calls})
        if history == "served":
            fresh = model.render(sent[:-1], tools, enable_thinking=True)
            assert model.vocabulary.decode(prompt.ids, False) == model.vocabulary.decode(fresh, False)
    export = episode.export()
    check_export(export, generations)
    return export


def check(model):
    messages, tools = script(model.format), [WEATHER] if model.format.reads_calls else None
    talk = model.transcript(messages, tools, enable_thinking=True)
    check_transcript(model, talk, messages)
    ids = talk.ids
    outputs = [ids[turn.tokens.start : turn.tokens.stop] for turn in talk.turns]
    (sequence,) = play(model, "sampled", messages, tools, outputs)["sequences"]
    assert (sequence["token_ids"], sequence["loss_mask"]) == (ids, talk.mask())
    play(model, "served", messages[:9], tools, outputs)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("package", ["trl", "llama.cpp"])
def test_before_each_masked_id_stand_the_ids_that_the_engine_had(package, share, tmp_path):
    for source, name in package_templates(package, "-tts|translategemma|-ASR")[share::SHARES]:
        try:
            check(model_of(source, tmp_path)[0])
        except Exception as error:
            error.add_note(f"The template is {name}.")
            raise
