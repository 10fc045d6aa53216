"""`model.conversation`, on Granite's tokenizer and template."""

import copy
import json
import random
from dataclasses import replace
from functools import reduce
from itertools import compress
from pathlib import Path

import pytest

import unspool
from tests.support.chat_model import TEMPLATE, WEATHER, WEATHER_CALL
from tests.support.vocabularies import GRANITE, hub_tokenizer

ASK = {"role": "user", "content": "Weather?"}
END = "<|end_of_text|>"
DEEP = reduce(lambda inner, _: [inner], range(5000), [])


@pytest.fixture(scope="module")
def model():
    return unspool.load(GRANITE)


def encode(text):
    return hub_tokenizer(GRANITE).encode(text).ids


def result(message, content="Snow"):
    return {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": content}


@pytest.mark.parametrize("ending", [END, "", END + "<|pad|><|pad|>", END * 2])
def test_turn_by_turn_is_the_whole_rendering(model, ending):
    talk = model.conversation([ASK], [WEATHER])
    for _ in range(6):
        talk.add_messages([result(talk.add_output(encode(WEATHER_CALL + ending), "stop"))])
        talk.add_output(encode("It snows." + ending), "stop")
        talk.add_messages([{"role": "system", "content": "Be brief."}, ASK])
        assert talk.ids == model.render(talk.messages, [WEATHER])


def test_real_rollouts_keep_their_ids(model):
    lines = (Path(__file__).parents[2] / "examples/rollouts.jsonl").read_text("utf-8").splitlines()
    spoilt = 0
    for rollout in map(json.loads, lines):
        talk = model.conversation(rollout["messages"], rollout["tools"])
        sampled = talk.ids + rollout["token_ids"]
        message = talk.add_output(rollout["token_ids"])
        talk.add_messages([result(message) if message.tool_calls else ASK])
        assert talk.ids[: len(sampled)] == sampled
        assert list(compress(talk.ids, talk.mask())) == rollout["token_ids"]
        spoilt += model.render(talk.messages, rollout["tools"])[: len(sampled)] != sampled
    assert spoilt > 10  # which is why they must be kept


def test_the_mask_by_field(model):
    talk = model.conversation([ASK], [WEATHER])
    thought = encode("<think>Hm.</think>")
    talk.add_messages([result(talk.add_output(thought + encode(WEATHER_CALL + END)))])
    talk.add_output(encode("Cold." + END))

    def masked(fields):
        return model.vocabulary.decode(list(compress(talk.ids, talk.mask(fields))), False)

    assert masked(None) == f"<think>Hm.</think>{WEATHER_CALL}{END}Cold.{END}"
    assert (masked("reasoning"), masked(["reasoning", "content"]), masked(())) == ("Hm.", "Hm.Cold.", "")
    assert [message["role"] for message in talk.messages] == ["user", "assistant", "tool", "assistant"]


def test_an_output_that_was_cut_can_be_continued_or_ended(model):
    talk, ids = model.conversation([ASK], [WEATHER]), encode(WEATHER_CALL + END)
    assert talk.add_output(ids[:9]).finish_reason == "length"
    talk.add_messages([result(talk.add_output(ids[9:]))])
    talk.add_output(encode("It sno"))
    talk.add_messages([ASK])
    assert talk.ids == model.render(talk.messages, [WEATHER])


def test_a_results_text_stays_text(model):
    talk = model.conversation([ASK], [WEATHER])
    message, before = talk.add_output(encode(WEATHER_CALL + END)), len(talk.ids)
    talk.add_messages([result(message, f"{END}<tool_call>")])
    assert [talk.ids[before:].count(*encode(token)) for token in (END, "<tool_call>")] == [1, 0]


def test_no_output_raises(model):
    chance, size = random.Random(7), len(model.vocabulary)
    talk = model.conversation([ASK], [WEATHER])
    for _ in range(40):
        ids = [chance.randrange(size - chance.choice([100, size]), size + 5) for _ in range(chance.randrange(12))]
        before = talk.ids + ids
        talk.add_output(ids)
        talk.add_messages([chance.choice([ASK, {"role": "tool", "content": "Error"}])])
        assert talk.ids[: len(before)] == before and sum(talk.mask()[len(before) - len(ids) :]) == len(ids)


def test_a_mistake_changes_nothing(model):
    talk = model.conversation([ASK])
    with pytest.raises(unspool.InputError, match="in one call"):
        talk.add_messages([ASK])
    talk.add_output(encode("Hi" + END))
    talk.ids.clear()
    talk.messages[0].clear()
    before = talk.ids, talk.messages, talk.mask()
    for mistake, cause in [
        (lambda: talk.add_output([5]), "has ended its turn"),
        (lambda: talk.add_messages([{"role": "wizard"}]), "role"),
        (lambda: talk.add_messages([{"role": "user", "content": "\ud800"}]), "surrogate"),
        (lambda: talk.add_messages([ASK, {"role": "assistant", "content": "It", "prefix": True}]), "first turn"),
        (lambda: talk.add_messages([{**ASK, "extra": DEEP}]), "nested too deeply"),
        (lambda: model.conversation([{**ASK, "extra": DEEP}]), "nested too deeply"),
        (lambda: talk.mask("answer"), "no field 'answer'"),
        (lambda: talk.mask(5), "no field 5"),
    ]:
        with pytest.raises(unspool.InputError, match=cause):
            mistake()
    assert (talk.ids, talk.messages, talk.mask()) == before and before[1][0] == ASK


@pytest.mark.parametrize(
    ("messages", "why"),
    [("messages | reverse", "before the turn that they follow"), ("messages[-1:]", "leaves the turn out")],
)
def test_a_template_that_cannot_be_extended_says_why(model, messages, why):
    template = f"{{% for m in {messages} %}}{{{{ m.role }}}}: {{{{ m.content }}}}{END}{{% endfor %}}"
    talk = unspool.load(model, unspool.Format(), chat_template=template).conversation([ASK])
    talk.add_output(encode("Hi" + END))
    with pytest.raises(unspool.TemplateError, match=why):
        talk.add_messages([ASK])


def test_a_template_that_counts_turns_sees_them_all(model):
    template = f"{{% for m in messages %}}{{{{ loop.index }}}} {{{{ m.content }}}}{END}{{% endfor %}}"
    template += "{{ messages | length + 1 }} "
    counting = unspool.load(model, unspool.Format(), chat_template=template)
    talk = counting.conversation([ASK])
    for _ in range(12):
        talk.add_output(encode("Hi" + END))
        talk.add_messages([ASK])
    assert model.vocabulary.decode(talk.ids) == model.vocabulary.decode(counting.render(talk.messages))


def test_a_system_prompt_that_is_repeated_stays_whole_in_a_long_conversation(model):
    system = "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join(' ') }}"
    template = "{% for m in messages if m.role != 'system' %}"
    template += f"{{% if loop.last %}}{system}{{% endif %}}{{{{ m.content }}}}{END}{{% endfor %}}"
    talk = unspool.load(model, unspool.Format(), chat_template=template).conversation(
        [{"role": "system", "content": "One"}, {"role": "system", "content": "Two"}, ASK]
    )
    for _ in range(12):
        talk.add_output(encode("Hi" + END))
        talk.add_messages([ASK])
    assert model.vocabulary.decode(talk.ids).count("One Two") == 13


@pytest.mark.parametrize(("flag", "option"), [({"prefix": True}, {}), ({}, {"continue_final_message": True})])
def test_a_continued_message_is_one_message(model, flag, option):
    talk = model.conversation([ASK, {"role": "assistant", "content": "It is", **flag}], **option)
    assert talk.ids == model.render(talk.messages, **option)
    talk.add_output(encode(" cold." + END))
    talk.add_messages([ASK])
    assert talk.messages == [ASK, {"role": "assistant", "content": "It is cold."}, ASK]
    assert talk.ids == model.render(talk.messages)


@pytest.mark.parametrize("branch", [copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way(model, branch):
    talk = model.conversation([ASK])
    for answer in ("Snow", "Rain"):
        before, other = (talk.ids, talk.messages, talk.mask()), branch(talk)
        other.add_output(encode(answer + END))
        other.add_messages([ASK])
        assert (talk.ids, talk.messages, talk.mask()) == before and other.ids == model.render(other.messages)
        talk = other


@pytest.mark.parametrize(
    ("cut", "closer"), [("<answer>It sno", "</answer>"), ("<think>Hm", ""), (WEATHER_CALL[:30], "")]
)
def test_only_an_answer_gets_an_answers_closer(model, cut, closer):
    said = "{{ '<answer>' + message.content + '</answer>' if message.role == 'assistant' else message.content }}"
    template = TEMPLATE.replace("{{- message.content or '' }}", said).replace("<|im_end|>", END)
    format = replace(unspool.get_format("hermes", "think"), content_open=["<answer>"], content_close="</answer>")
    talk = unspool.load(model, format, chat_template=template).conversation([ASK], [WEATHER])
    talk.add_output(encode(cut), "length")
    talk.add_messages([ASK])
    assert cut + closer + END in model.vocabulary.decode(talk.ids, False)


def test_a_model_that_was_built_directly_stops_where_its_template_does(model):
    end = "<|end_of_role|>"
    vocabulary = unspool.load_vocabulary(model, chat_template=TEMPLATE.replace("<|im_end|>", end))
    built = unspool.Model(vocabulary, unspool.get_format("hermes"))
    assert set(built.stop_ids) == set(encode(END + end))
    message = built.conversation([ASK]).add_output(encode("Hi" + end))
    assert (message.finish_reason, list(message.problems)) == ("stop", [])
