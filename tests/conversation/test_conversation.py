"""`model.conversation`, on Granite's tokenizer and template."""

import copy
import gc
import json
import pickle
import random
import tracemalloc
from dataclasses import replace
from functools import reduce
from itertools import compress
from pathlib import Path
from types import MappingProxyType
from unittest import mock

import numpy
import pytest

import unspool
from tests.support.chat_model import END_ID, TEMPLATE, WEATHER, WEATHER_CALL, write_chat_model
from tests.support.real_templates import model_of, package_templates
from tests.support.turns import tool
from tests.support.vocabularies import GRANITE, hub_tokenizer
from unspool.formats.writing import write_turn
from unspool.stream.generation import Generation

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
        ids.append(chance.randrange(1, 1000))  # so that none of it is padding
        before = talk.ids + ids
        talk.add_output(ids)
        talk.add_messages([chance.choice([ASK, {"role": "tool", "content": "Error"}])])
        assert talk.ids[: len(before)] == before and sum(talk.mask()[len(before) - len(ids) :]) == len(ids)


def test_messages_and_tools_may_be_read_only(model):
    def ids(mapping):
        tools = [{"type": "function", "function": mapping(WEATHER["function"])}]
        talk = model.conversation([mapping(ASK)], tools, extra=mapping({}))
        talk.add_output(encode("Hi" + END))
        talk.add_messages([mapping(ASK)], tools)
        return talk.ids, talk.messages

    assert ids(MappingProxyType) == ids(dict)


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
    ("cut", "closer"), [("<answer>It sno", "</answer>"), ("<think>Hm", "\n</think>"), (WEATHER_CALL[:30], "")]
)
def test_a_cut_answer_or_thought_gets_its_own_closer_and_a_cut_call_none(model, cut, closer):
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


PAD = "<|pad|>"
TIDE = tool("tide", {"port": {"type": "string", "description": f"Where. {END}"}})


@pytest.mark.parametrize(
    ("sampled", "padding", "options"),
    [
        (WEATHER_CALL, PAD * 6, {"finish_reason": "stop"}),
        (WEATHER_CALL[:30], PAD, {"finish_reason": "length"}),
        ("Hi" + END, "!!!", {}),
        ("Hi" + END, "!", {}),
        ("Hi" + END + " there", PAD * 2, {}),
        ("Hi, STOP", END * 3, {"stop": "STOP"}),
        ("", PAD * 2, {}),
    ],
)
def test_padding_is_in_neither_the_ids_nor_the_logprobs(model, sampled, padding, options):
    talk, ids = model.conversation([ASK], [WEATHER]), encode(sampled)
    prompt, row = talk.ids, ids + ([0] * len(padding) if "!" in padding else encode(padding))
    logprobs = [-0.1 * (index + 1) for index in range(len(row))]
    talk.add_output(row, logprobs=logprobs, **options)
    assert (talk.ids, sum(talk.mask())) == (prompt + ids, len(ids))
    assert talk.logprobs == [0.0] * len(prompt) + logprobs[: len(ids)]


def test_turns_and_logprobs_line_up_with_the_ids(model):
    talk, call, answer = model.conversation([ASK], [WEATHER]), encode(WEATHER_CALL + END), encode("Cold." + END)
    talk.add_output(call[:5], logprobs=numpy.full(5, -1.0))
    asked = talk.add_output(call[5:], logprobs=[-2.0] * len(call[5:]))
    talk.add_messages([result(asked)])
    with pytest.raises(unspool.InputError, match="one item for each token"):
        talk.add_output(answer, logprobs=[-1.0])
    answered = talk.add_output(answer)
    assert [([talk.ids[i] for i in turn.tokens], turn.message) for turn in talk.turns] == [
        (call, asked),
        (answer, answered),
    ]
    assert list(compress(talk.logprobs, talk.mask())) == [-1.0] * 5 + [-2.0] * len(call[5:]) + [0.0] * len(answer)
    assert len(talk.logprobs) == len(talk.ids)


@pytest.mark.parametrize(
    ("reason", "read"),
    [("tool_calls", "stop"), ("end_turn", "stop"), ("abort", "length"), ({"type": "abort"}, "length")],
)
def test_an_engines_own_finish_reason_is_taken(model, reason, read):
    assert model.conversation([ASK]).add_output(encode("Hi"), reason).finish_reason == read


def test_id_by_id_each_message_is_that_of_the_output_so_far(model):
    talk, ids = model.conversation([ASK], [WEATHER]), encode(f"<think>Hm.</think>{WEATHER_CALL}\n{WEATHER_CALL}{END}")
    prompt = talk.ids
    messages = [talk.add_output(token, seed=1) for token in ids]
    for count, message in enumerate(messages, 1):
        expected = model.parse(ids[:count], [WEATHER], prompt, finish_reason=None, seed=1)
        assert message == expected and expected == message and pickle.loads(pickle.dumps(message)) == expected
        assert (repr(message), message.parts) == (repr(expected), expected.parts)


def test_a_call_keeps_its_id_when_the_output_goes_on(model):
    talk, ids = model.conversation([ASK], [WEATHER]), encode(WEATHER_CALL + END)
    (first,) = talk.add_output(ids[:-1]).tool_calls
    assert copy.copy(talk).add_output(ids[-1:]).tool_calls == talk.add_output(ids[-1:]).tool_calls == [first]


def test_an_output_in_pieces_is_read_about_once(model):
    opened = []
    with mock.patch("unspool.model.Generation", lambda *given: opened.append(1) or Generation(*given)):
        talk = model.conversation([ASK])
        for token in encode("word " * 2000):
            assert talk.add_output(token).finish_reason == "length"
    assert len(opened) <= 3 and talk.turns[0].message.content.count("word") == 2000


def test_copies_of_a_cut_output_go_their_own_ways(model):
    talk = model.conversation([ASK])
    for token in encode("It is very"):
        talk.add_output(token)
    other = copy.copy(talk)
    assert talk.add_output(encode(" cold")).content == "It is very cold"
    assert other.add_output(encode(" hot")).content == "It is very hot"
    assert talk.ids[:-1] == other.ids[:-1] and talk.ids[-1:] == encode(" cold")


@pytest.mark.slow
def test_copies_share_their_storage(model):
    talk = model.conversation([{"role": "user", "content": "word " * 20_000}])
    talk.add_output(encode("word " * 5000 + END))
    copy.copy(talk).add_messages([ASK])
    tracemalloc.start()
    copies = [copy.copy(talk) for _ in range(20)]
    for each in copies:
        each.add_messages([ASK])
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held / len(copies) < 10_000  # the ids alone take 100,000 bytes


def test_a_pickle_goes_on_as_the_original_does(tmp_path):
    small, tokenizer = model_of(TEMPLATE, tmp_path)
    talk, answer = small.conversation([ASK]), tokenizer.encode("Hi<|im_end|>").ids
    for _ in range(300):
        talk.add_output(answer, logprobs=[-0.5] * 3)
        talk.add_messages([ASK])
    for token in tokenizer.encode("It is").ids:
        talk.add_output(token)
    other = pickle.loads(pickle.dumps(talk))
    for each in (talk, other):
        each.add_output(answer)
        each.add_messages([ASK])
    for member in ("ids", "logprobs", "turns", "messages"):
        assert getattr(other, member) == getattr(talk, member)


@pytest.mark.parametrize("before", [None, [WEATHER]])
def test_the_model_is_told_of_new_tools_and_the_ids_only_grow(model, before):
    talk = model.conversation([ASK], before)
    message = talk.add_output(encode(WEATHER_CALL + END))
    ids = talk.ids
    talk.add_messages([result(message), ASK], tools=[TIDE])
    seam = model.vocabulary.decode(talk.ids[len(ids) :], False)
    assert talk.ids[: len(ids)] == ids
    assert seam.index("Snow") < seam.index(json.dumps(TIDE)) < seam.index("<tool_call>") < seam.index("Weather?")
    assert talk.ids[len(ids) :].count(*encode(END)) == 3  # the description's is text

    assert [problem.kind for problem in talk.add_output(encode(WEATHER_CALL + END)).problems] == ["unknown_tool"]
    ids = talk.ids
    talk.add_messages([ASK], tools=[TIDE])
    assert "tide" not in model.vocabulary.decode(talk.ids[len(ids) :])
    talk.add_output(encode("Hi" + END))
    talk.add_messages([ASK], tools=[])
    assert "none can be called" in model.vocabulary.decode(talk.ids[len(ids) :])


@pytest.mark.slow
def test_a_result_names_the_id_that_the_model_wrote(tmp_path):
    (source,) = [source for source, name in package_templates("llama.cpp") if name == "moonshotai-Kimi-K2.jinja"]
    kimi, tokenizer = model_of(source, tmp_path)
    talk = kimi.conversation([ASK], [WEATHER])
    output = tokenizer.encode(write_turn(kimi.format, calls=[("weather", {})]) + "<|im_end|>").ids
    for _ in range(2):
        talk.add_messages([result(talk.add_output(output))])
    assert kimi.vocabulary.decode(talk.ids, False).count("weather:0") == 4
    assert len({turn.message.tool_calls[0].id for turn in talk.turns}) == 2


@pytest.mark.parametrize(
    ("reason", "pads", "kept"), [("length", 3, 0), ("abort", 2, 0), ("stop", 3, 1), (None, 3, 1), ("length", 1, 1)]
)
def test_a_cut_row_gains_no_end_from_a_pad_token_that_is_an_end_token(tmp_path, reason, pads, kept):
    model = unspool.load(write_chat_model(tmp_path))  # which pads with its end token
    talk, sampled = model.conversation([ASK]), [100, 200]
    message = talk.add_output(sampled + [END_ID] * pads, reason)
    assert list(compress(talk.ids, talk.mask())) == sampled + [END_ID] * kept
    assert message.finish_reason == ("stop" if kept else "length")
