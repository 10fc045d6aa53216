"""`model.transcript`: a finished conversation with a mask, for SFT."""

import json
from itertools import compress

import pytest

import unspool
from tests.support.chat_model import WEATHER, WEATHER_CALL
from tests.support.real_templates import model_of, package_templates
from tests.support.vocabularies import GRANITE

END = "<|end_of_text|>"
ASK = {"role": "user", "content": "Weather?"}


def calling(*cities, **fields):
    """A turn that asks about these cities, and its results."""
    ids = [f"{city:0<9}" for city in cities]
    functions = [{"name": "weather", "arguments": json.dumps({"city": city})} for city in cities]
    calls = [{"id": id, "type": "function", "function": each} for id, each in zip(ids, functions, strict=True)]
    results = [{"role": "tool", "tool_call_id": id, "content": "Qsnow"} for id in ids]
    return [{"role": "assistant", "content": None, "tool_calls": calls, **fields}, *results]


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def masked(model, talk):
    return model.vocabulary.decode(list(compress(talk.ids, talk.mask())), False)


@pytest.fixture(scope="module")
def model():
    return unspool.load(GRANITE)


def test_it_is_the_rendering_with_the_assistants_turns_in_the_mask(model):
    messages = [ASK, *calling("Oslo"), answer("Cold.")] * 6
    talk = model.transcript(messages, [WEATHER])
    assert talk.ids == model.render(messages, [WEATHER], add_generation_prompt=False)[:-1]  # less a newline
    assert masked(model, talk) == f"{WEATHER_CALL}{END}Cold.{END}" * 6
    assert talk.messages == messages
    assert talk.turns[0].message.tool_calls[0].id == "Oslo00000"
    talk.add_messages([ASK])
    assert talk.ids == model.render([*messages, ASK], [WEATHER])


def test_messages_in_a_row_are_one_turn_and_what_no_turn_follows_is_not_trained_on(model):
    talk = model.transcript([answer("Hello."), ASK, answer("One."), answer(f"Two{END}."), ASK])
    assert masked(model, talk) == f"One.\nTwo{END}.{END}"
    assert [talk.ids[index] in model.stop_ids for index in talk.turns[0].tokens].count(True) == 1


def test_a_transcript_with_nothing_to_learn_is_refused(model):
    with pytest.raises(unspool.InputError, match="needs an assistant's message"):
        model.transcript([ASK])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")
@pytest.mark.parametrize("package", ["trl", "llama.cpp"])
def test_on_real_templates_each_turn_reads_back_and_nothing_else_is_in_the_mask(package, tmp_path):
    faults = {}
    for source, name in package_templates(package, "-tts|translategemma|-ASR"):
        model, _ = model_of(source, tmp_path)
        format = model.format
        thought = {"reasoning_content": "Qthought"} if format.reasoning or format.channels else {}
        messages = [{"role": "system", "content": "Qsystem"}]
        for city in ("Oslo", "Rome"):
            messages += [ASK, *(calling(city, **thought) if format.reads_calls else ()), answer(city, **thought)]
        talk = model.transcript(messages, [WEATHER] if format.reads_calls else None)

        said = [message for message in messages if message["role"] == "assistant"]
        expected = [(each["content"] or "", len(each.get("tool_calls", ())), []) for each in said]
        found = [(each.content.strip(), len(each.tool_calls), each.problems) for _, each in talk.turns]
        text = masked(model, talk)
        if found != expected or any(word in text for word in ("Qsystem", "Weather?", "Qsnow")):
            faults[name] = found
        elif thought and text.count("Qthought") != len(said):
            faults[name] = "reasoning is lost", text
        elif format.end and not all(talk.ids[turn.tokens[-1]] in model.stop_ids for turn in talk.turns):
            faults[name] = "a turn has no end", text
    assert faults == {}
