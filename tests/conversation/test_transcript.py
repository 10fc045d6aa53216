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


def test_a_turn_of_weight_0_is_not_trained_on(model):
    messages = [ASK, answer("Bad.", weight=0), ASK, answer("Good.", weight=1), ASK, answer("A"), answer("B", weight=0)]
    talk = model.transcript(messages)
    assert masked(model, talk) == f"Good.{END}"
    assert talk.ids == model.transcript([{**message, "weight": None} for message in messages]).ids


@pytest.mark.parametrize("name", ["qwen3.jinja", "qwen3_6.jinja", "deepseek_r1_distill.jinja"])
def test_reasoning_at_the_start_of_the_content_is_the_turns_reasoning(name, tmp_path):
    model, _ = model_of(next(source for source, each in package_templates("trl") if each == name), tmp_path)
    inline = model.transcript([ASK, answer("<think>\nHm.\n</think>\n\nCold.")] * 2)
    assert inline.ids == model.transcript([ASK, answer("Cold.", reasoning_content="Hm.")] * 2).ids
    assert [turn.message.reasoning.strip() for turn in inline.turns] == ["Hm.", "Hm."]


def test_a_call_in_the_content_is_written_with_the_calls_tokens(model):
    inline = model.transcript([ASK, answer(WEATHER_CALL)], [WEATHER])
    assert inline.ids == model.transcript([ASK, calling("Oslo")[0]], [WEATHER]).ids
