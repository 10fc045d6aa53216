"""`model.transcript`: a finished conversation with a mask, for SFT."""

import json
from itertools import compress

import pytest

import unspool
from tests.support.chat_model import WEATHER, WEATHER_CALL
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
