"""`model.episode`, on Granite's tokenizer and template."""

import base64
import copy
import gc
import json
import pickle
import random
import tracemalloc

import pytest

import unspool
from tests.support.chat_model import TEMPLATE, WEATHER, WEATHER_CALL
from tests.support.episodes import check_export
from tests.support.real_templates import model_of
from tests.support.vocabularies import GRANITE, hub_tokenizer, vocabulary_of
from unspool.episodes.export import export as export_turns
from unspool.episodes.turns import load_turn

END = "<|end_of_text|>"
ASK = {"role": "user", "content": "Weather?"}
AGAIN = {"role": "user", "content": "And now?"}
# The template would write neither the spacing nor the escape.
ODD_CALL = '<tool_call>{"name":"weather","arguments":{"city":"Troms\\u00f8","days":[1.0,true]}}</tool_call>'
TURN = f"<think>Hm.</think>Let me see. \n{ODD_CALL}{END}"


@pytest.fixture(scope="module")
def model():
    return unspool.load(vocabulary_of(GRANITE))


def encode(text):
    return hub_tokenizer(GRANITE).encode(text).ids


class Agent:
    """Keeps its history as JSON, and notes what the engine saw."""

    def __init__(self, model, history="sampled"):
        self.episode, self.generations = model.episode(history), []

    def ask(self, messages, output, tools=(WEATHER,), **options):
        prompt = self.episode.prompt(messages, list(tools), **options)
        ids = encode(output) if isinstance(output, str) else output
        logprobs = [-(len(self.generations) + 1) - index / 1000 for index in range(len(ids))]
        self.generations.append((prompt.ids, ids, logprobs))
        return json.loads(json.dumps(self.episode.add_output(prompt, ids, logprobs=logprobs).to_dict()))

    def export(self):
        export = self.episode.export()
        check_export(export, self.generations)
        assert json.loads(json.dumps(export)) == export
        return export

    def shape(self):
        return [(turn["parent"], turn["branch"]) for turn in self.export()["turns"]]


def results(reply):
    return [{"role": "tool", "tool_call_id": call["id"], "content": "Snow"} for call in reply["tool_calls"]]


def with_call(reply, **function):
    (call,) = reply["tool_calls"]
    return {**reply, "tool_calls": [{**call, "function": call["function"] | function}]}


def test_a_tool_loop_is_the_conversation_of_the_same_outputs(model):
    agent, talk, messages = Agent(model), model.conversation([ASK], [WEATHER]), [ASK]
    for _ in range(12):
        reply = agent.ask(messages, TURN)
        messages += [reply, *results(reply)]
        talk.add_messages(results(talk.add_output(encode(TURN)).to_dict()))
    agent.ask(messages, "Cold." + END)
    talk.add_output(encode("Cold." + END))
    (sequence,) = agent.export()["sequences"]
    assert (sequence["token_ids"], sequence["loss_mask"]) == (talk.ids, talk.mask())
    assert [range(each["start"], each["end"]) for each in sequence["turns"]] == [turn.tokens for turn in talk.turns]


TOLERATED = {
    "": lambda reply: [reply | {"refusal": None, "cache_control": {}}],
    "whitespace": lambda reply: [reply | {"content": [{"type": "text", "text": w} for w in ("Let me", "see.\n")]}],
    "reasoning": lambda reply: [reply | {"reasoning_content": None}],
    "arguments": lambda reply: [with_call(reply, arguments='{ "days": [1, true], "city": "Tromsø" }')],
    "added_keys": lambda reply: [with_call(reply, arguments={"days": [1, True], "city": "Tromsø", "unit": "C"})],
    "call_ids": lambda reply: [reply | {"tool_calls": [reply["tool_calls"][0] | {"id": "toolu_1"}]}],
    "split": lambda reply: [reply | {"tool_calls": None}, {"role": "assistant", "tool_calls": reply["tool_calls"]}],
}
EDITS = {
    "words": lambda reply: [reply | {"content": "Let me look."}],
    "inner whitespace": lambda reply: [reply | {"content": "Let  me see."}],
    "reasoning": lambda reply: [reply | {"reasoning_content": "Aha."}],
    "name": lambda reply: [with_call(reply, name="tide")],
    "value": lambda reply: [with_call(reply, arguments={"city": "Oslo", "days": [1, True]})],
    "type": lambda reply: [with_call(reply, arguments={"city": "Tromsø", "days": [1, 1]})],
    "key removed": lambda reply: [with_call(reply, arguments={"city": "Tromsø"})],
    "call added": lambda reply: [reply | {"tool_calls": reply["tool_calls"] * 2}],
}


@pytest.mark.parametrize("difference", TOLERATED)
def test_a_turn_is_found_despite_what_clients_change(model, difference):
    agent, messages = Agent(model), [ASK]
    for _ in range(3):
        returned = TOLERATED[difference](agent.ask(messages, TURN))
        messages += [*returned, *results(returned[-1])]
    export = agent.export()
    assert len(export["sequences"]) == 1
    assert export["turns"][-1]["differences"] == ([difference] if difference else [])


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_branches_at_the_turn_before_and_the_model_sees_it(model, edit):
    agent = Agent(model)
    messages = [ASK, agent.ask([ASK], "Hm" + END), AGAIN]
    (edited,) = EDITS[edit](agent.ask(messages, TURN))
    messages += [edited, *results(edited)]
    messages += [agent.ask(messages, "Cold." + END), AGAIN]
    assert agent.generations[-1][0] == model.render(messages[:-2], [WEATHER])
    agent.ask(messages, "Colder." + END)
    assert agent.shape() == [(None, None), (0, None), (0, "edit"), (2, None)]


def test_a_cleared_result_a_sub_agent_and_other_tools(model):
    agent = Agent(model)
    reply = agent.ask([ASK], TURN)
    answer = agent.ask([ASK, reply, *results(reply)], "Cold." + END)
    agent.ask([{"role": "system", "content": "You help another agent."}, ASK], "Yes." + END)
    agent.ask([ASK, reply, results(reply)[0] | {"content": "[cleared]"}, answer, AGAIN], "Colder." + END)
    agent.ask([ASK, reply, *results(reply), answer, AGAIN], "Hot." + END, tools=())
    agent.ask([ASK, reply, *results(reply), answer, AGAIN], "Hotter." + END)
    assert agent.shape() == [(None, None), (0, None), (None, "history"), (0, "edit"), (None, "tools"), (1, None)]
    assert len(agent.export()["sequences"]) == 4


def test_of_retries_that_look_alike_the_one_whose_call_id_came_back_goes_on(model):
    agent = Agent(model)
    messages = [ASK, agent.ask([ASK], "Hm" + END), AGAIN]
    replies = [agent.ask(messages, f"<think>{thought}</think>{WEATHER_CALL}{END}") for thought in "ABC"]
    agent.ask([*messages, replies[1] | {"reasoning_content": None}, *results(replies[1])], "Cold." + END)
    assert agent.shape() == [(None, None), (0, None), (0, "retry"), (0, "retry"), (2, None)]
    kept, *replaced = agent.export()["sequences"]
    assert [each["replaced"] for each in (kept, *replaced)] == [False, True, True]
    assert kept["loss_mask"][kept["prompt_length"]] == 1  # the shared turn stays with the sequence that is kept


def test_several_outputs_for_one_prompt_do_not_replace_each_other(model):
    episode = model.episode()
    prompt = episode.prompt([ASK])
    for text in ("Snow", "Rain"):
        episode.add_output(prompt, encode(text + END + "<|pad|>"), weight_version=7)
    export = episode.export()
    assert [(each["replaced"], sum(each["loss_mask"])) for each in export["sequences"]] == [(False, 2), (False, 2)]
    assert export["turns"][0]["weight_versions"] == [{"version": "7", "start": 0, "end": 2}]


@pytest.mark.parametrize(
    ("returned", "difference"),
    [
        ([], "omitted"),
        ([{"role": "assistant", "content": None}], None),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"ci'}}]}], "cut_call"),
    ],
)
def test_a_cut_call_comes_back_as_nothing_or_as_its_start(model, returned, difference):
    agent = Agent(model)
    agent.ask([ASK], WEATHER_CALL[:50])
    agent.ask([ASK, *returned, AGAIN], "Sorry." + END)
    assert agent.shape() == [(None, None), (0, None)]
    assert agent.export()["turns"][1]["differences"] == ([difference] if difference else [])


def test_a_message_that_was_continued_is_found_whole(model):
    agent = Agent(model)
    messages = [ASK, agent.ask([ASK], "Hm" + END), AGAIN]
    agent.ask([*messages, {"role": "assistant", "content": "It is"}], " cold." + END, continue_final_message=True)
    messages += [{"role": "assistant", "content": "It is cold."}, ASK]
    agent.ask(messages, "Yes." + END)
    assert agent.shape() == [(None, None), (0, None), (1, None)]
    assert agent.generations[-1][0] == model.render(messages, [WEATHER])


def test_served_keeps_other_ids_for_the_same_text_and_branches_at_other_text(model):
    agent, spelled_out = Agent(model, "served"), [token for letter in "Snow" for token in encode(letter)]
    messages = [ASK, agent.ask([ASK], spelled_out + encode(END)), AGAIN]
    reply = agent.ask(messages, TURN)
    messages += [reply, *results(reply)]
    messages += [agent.ask(messages, "Cold." + END), AGAIN]
    agent.ask(messages, "Colder." + END)
    assert agent.shape() == [(None, None), (0, None), (0, "rendering"), (2, None)]
    prompt, fresh = agent.generations[-1][0], model.render(messages, [WEATHER])
    assert prompt != fresh and model.vocabulary.decode(prompt, False) == model.vocabulary.decode(fresh, False)


@pytest.mark.slow
def test_a_template_that_cannot_be_extended_gives_a_sequence_for_each_turn(model):
    template = f"{{% for m in messages[-1:] %}}{{{{ m.content }}}}{END}{{% endfor %}}"
    agent = Agent(unspool.load(model, unspool.Format(), chat_template=template))
    agent.ask([ASK, agent.ask([ASK], "Hi" + END, tools=()), AGAIN], "Ho" + END, tools=())
    assert agent.shape() == [(None, None), (None, "template")]


@pytest.mark.parametrize("history", ["sampled", "served"])
def test_whatever_a_model_writes_and_a_client_sends_no_turn_is_lost(model, history):
    chance = random.Random(3)
    agent, histories = Agent(model, history), [[ASK]]
    outputs = [TURN, WEATHER_CALL * 2 + END, "Hi" + END, END, "<think>Hm", "<|start_of_role|>x", "<tool_call>{" + END]
    for _ in range(80):
        messages = chance.choice(histories[-4:]).copy()
        if len(messages) > 2 and chance.random() < 0.2:
            del messages[chance.randrange(len(messages))]
        ids = encode(chance.choice(outputs))
        reply = agent.ask(messages, ids[: chance.choice([None, None, 7])])
        histories.append([*messages, reply, *(results(reply) if "tool_calls" in reply else [AGAIN])])
    assert len(agent.export()["turns"]) == 80


def test_the_trainers_shapes_only_rename_and_slice(model):
    agent = Agent(model)
    reply = agent.ask([ASK], TURN)
    agent.ask([ASK, reply, *results(reply)], "It is")
    (plain,), (trl,), (verl,), (slime,) = (agent.episode.export(s)["sequences"] for s in (None, "trl", "verl", "slime"))
    prompt = agent.generations[0][0]
    ids, mask, logprobs = (plain[key][len(prompt) :] for key in ("token_ids", "loss_mask", "logprobs"))
    assert trl == {
        "prompt_ids": prompt,
        "completion_ids": ids,
        "env_mask": mask,
        "logprobs": logprobs,
        "replaced": False,
    }
    assert [verl[f"response_{key}"] for key in ("ids", "mask", "logprobs")] == [ids, mask, logprobs]
    assert (slime["tokens"], slime["response_length"], slime["status"]) == (prompt + ids, len(ids), "truncated")
    assert (slime["loss_mask"], slime["rollout_log_probs"]) == (mask, logprobs)


def test_mistakes_are_named(model):
    agent = Agent(model)
    later = agent.episode.prompt([ASK, agent.ask([ASK], "Hi" + END), AGAIN], [WEATHER])
    for mistake, cause in [
        (lambda: model.episode("kept"), "sampled, served"),
        (lambda: agent.episode.export("areal"), "trl, verl, slime"),
        (lambda: agent.episode.add_output(later.ids, [1]), "what episode.prompt returns"),
        (lambda: agent.episode.add_output(later, [1], logprobs=[]), "one item for each token"),
        (lambda: model.episode().add_output(later, [1]), "another episode"),
    ]:
        with pytest.raises(unspool.InputError, match=cause):
            mistake()
    assert len(agent.export()["turns"]) == 1


@pytest.mark.parametrize("duplicate", [copy.copy, lambda episode: pickle.loads(pickle.dumps(episode))])
def test_a_copy_or_a_pickle_goes_its_own_way(duplicate, tmp_path):
    small, tokenizer = model_of(TEMPLATE, tmp_path)
    episode, ids = small.episode(), tokenizer.encode("Hi<|im_end|>").ids
    reply = episode.add_output(episode.prompt([ASK]), ids)
    other = duplicate(episode)
    assert other.export() == episode.export()
    other.add_output(other.prompt([ASK, reply, AGAIN]), ids)
    assert [len(each.export()["sequences"][0]["turns"]) for each in (episode, other)] == [1, 2]


# A turn as version 1 saves it. Never change this: stores hold such turns.
SAVED = (
    "kgGLpXBsYWNllMAFAcQQZGRkZGRkZGRkZGRkZGRkZKZwcm9tcHTECAcAAABwEQEApm91dHB1dMQMAQAAAAIAAAADAAAAqGxvZ3Byb2JzxBgA"
    "AAAAAADgvwAAAAAAAAAAAAAAAAAA0L+nY29udGVudKJIaalyZWFzb25pbmejSG0upWNhbGxzkZOiYzGibHOie32qaGFzX3BpZWNlc8KsYnJv"
    "a2VuX2NhbGxzAKlkZWxpdmVyZWTDrnBhY2tlZF9kZXRhaWxzxIOXCadoaXN0b3J5kalyZWFzb25pbmeqdG9vbF9jYWxsc5GUp2NvbnRlbnQA"
    "AsCRlKhyZXBhaXJlZKF4o3doeZIAAYSoc2FtcGxpbmeBpXRvcF9rBatjb25zdHJhaW5lZMOoaW5zZXJ0ZWSRkgECr3dlaWdodF92ZXJzaW9u"
    "c5GSAKJ2MQ=="
)


def test_a_turn_of_version_1_opens_and_any_other_says_why_not():
    saved = base64.b64decode(SAVED)
    (turn,), (sequence,) = export_turns([load_turn(saved)]).values()
    assert (sequence["token_ids"], sequence["loss_mask"]) == ([7, 70000, 1, 2, 3], [0, 0, 1, 0, 1])
    assert sequence["logprobs"] == [0.0, 0.0, -0.5, 0.0, -0.25]
    assert turn["message"] == unspool.Message("Hi", "Hm.", [unspool.ToolCall("c1", "ls", "{}")]).to_dict()
    assert turn["problems"] == [{"kind": "repaired", "raw": "x", "detail": "why", "tokens": [0, 1]}]
    assert (turn["sampling"], turn["weight_versions"][0]["version"]) == ({"top_k": 5}, "v1")
    for data, cause in [(saved[:1] + b"\x02" + saved[2:], "version 2"), (saved[:-9], "damaged")]:
        with pytest.raises(unspool.InputError, match=cause):
            load_turn(data)


@pytest.mark.slow
def test_an_episode_holds_at_most_16_bytes_a_token_beside_its_text(model):
    output = encode(f"<think>{'Hm, well. ' * 20}</think>{WEATHER_CALL}{END}")

    def play(turns):
        episode, messages = model.episode(), [ASK]
        for _ in range(turns):
            reply = episode.add_output(episode.prompt(messages, [WEATHER]), output).to_dict()
            messages += [reply, results(reply)[0] | {"content": "Snow again. " * 20}]
        return episode

    play(10)
    tracemalloc.start()
    episode = play(30)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    export = episode.export()
    text = sum(len(turn["message"]["reasoning_content"]) for turn in export["turns"])
    assert (held - text) / len(export["sequences"][0]["token_ids"]) <= 16
