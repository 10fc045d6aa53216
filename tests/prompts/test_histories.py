"""Rules 25 and 26: a history keeps its meaning, and nothing in it ends a conversation."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import unspool
from tests.prompts.small_models import (
    ASK,
    CALL,
    FORGETFUL,
    IMAGE,
    LOOP,
    OSLO,
    ROME,
    calling,
    in_order,
    refusing,
    result,
    said,
    shown,
    small_model,
    text,
)
from tests.support.chat_model import TEMPLATE, WEATHER, WEATHER_CALL
from unspool.chat.history import read_messages
from unspool.chat.request import AnswerFormat, ChatRequest
from unspool.model import renderer_of

THOUGHTFUL_CALL = calling(OSLO, reasoning_content="Hm.")
NO_LATE_SYSTEM = refusing("message.role == 'system' and not loop.first")


def test_results_answer_their_own_calls():
    both = calling(OSLO, ROME)
    assert text([ASK, both, result("Sun", 1), result("Snow")]) == text([ASK, both, result("Snow"), result("Sun", 1)])
    assert "[tool\n[No result.]][tool\nSun]" in text([ASK, both, result("Sun", 1)])
    apart = [ASK, CALL, calling(ROME, first=1), result("Sun", 1), result("Snow")]
    assert in_order(text(apart), "Oslo", "Snow", "Rome", "Sun")


def test_results_that_bear_their_ids_stay_as_they_came():
    ids = "{{ message.tool_call_id }}{{ (message.tool_calls or []) | map(attribute='id') | join }}"
    assert in_order(text([ASK, calling(OSLO, ROME), result("Sun", 1), result("Snow")], before=ids), "Sun", "Snow")


def test_ids_that_are_used_again_or_made_up_go_by_order():
    same = calling(OSLO, ROME)
    same["tool_calls"][1]["id"] = "call0"
    wanted = text([ASK, calling(OSLO, ROME), result("Snow"), result("Sun", 1)])
    assert text([ASK, same, result("Snow"), result("Sun")]) == wanted
    assert text([ASK, calling(OSLO, ROME), result("Snow", 7), result("Sun", 8)]) == wanted


def test_a_result_that_comes_a_turn_late_names_its_call():
    prompt = text([ASK, CALL, said("user", "And Rome?"), calling(ROME, first=1), result("Snow"), result("Sun", 1)])
    assert f"[tool\nSun][tool\n[The result of your earlier call of weather with {OSLO}:]\nSnow]" in prompt


def test_a_note_before_a_result_does_not_make_the_call_unanswered():
    rule = refusing("not loop.first and loop.previtem.tool_calls and message.role != 'tool'")
    prompt = text([ASK, CALL, said("developer", "Approved."), result("Snow")], before=rule)
    assert prompt.endswith("[tool\nSnow][system\nApproved.][assistant\n")


@pytest.mark.parametrize("role", ["user", "system"])
def test_a_note_after_a_result_is_the_users_and_the_loop_keeps_its_reasoning(role):
    loop = [ASK, THOUGHTFUL_CALL, result("Snow")]
    plain = text(loop, before=NO_LATE_SYSTEM, template=FORGETFUL)
    noted = text([*loop, said(role, "Be quick.")], before=NO_LATE_SYSTEM, template=FORGETFUL)
    assert "Hm." in plain and noted == plain.removesuffix("[assistant\n") + "[user\nBe quick.][assistant\n"


def test_a_new_question_still_ends_the_loop():
    history = [ASK, THOUGHTFUL_CALL, result("Snow"), said("assistant", "Cold."), ASK]
    assert "Hm." not in text(history, template=FORGETFUL)


def test_a_users_message_is_labelled_where_it_can_only_go_in_the_result():
    rule = refusing("message.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
    assert "[tool\nSnow\n\n[The user adds:]\nStop.]" in text(
        [ASK, CALL, result("Snow"), said("user", "Stop.")], None, rule
    )


def test_the_system_prompt_stays_when_the_last_message_is_joined_to_a_result():
    rule = refusing("message.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
    only = "message.role != 'system' or messages[-1].role == 'user'"
    assert "Be brief." in text([said("system", "Be brief."), ASK, CALL, result("Snow"), ASK], None, rule, only)


def test_an_answer_that_quotes_the_closer_is_whole_and_reasoning_left_in_one_is_the_templates():
    cuts = "{% set message = dict(message, content=message.content.split('</think>')[-1]) %}"
    answer = "Split at `</think>`, and keep the tail."
    assert answer in text([ASK, said("assistant", answer), ASK], before=cuts)
    assert f"[assistant\n{answer}]" in text([ASK, said("assistant", f"<think>Hm.</think>{answer}"), ASK], before=cuts)


@pytest.mark.slow
def test_reasoning_that_is_passed_back_is_as_the_model_wrote_it():
    model = unspool.load("HuggingFaceTB/SmolLM3-3B")
    output = f"<think>\nHm.\n</think>\n\n{WEATHER_CALL}<|im_end|>"
    first = model.vocabulary.decode(model.render([ASK], [WEATHER]), False)
    history = [ASK, THOUGHTFUL_CALL, result("Snow")]
    assert model.vocabulary.decode(model.render(history, [WEATHER]), False).startswith(first + output)
    assert "Hm." not in model.vocabulary.decode(model.render(history, [WEATHER], enable_thinking=False))


def test_only_a_picture_that_a_user_has_just_sent_is_refused():
    picture, note = said("user", [IMAGE]), "[The user's image is left out"
    assert note in text([picture, said("assistant", "I cannot see."), ASK])
    assert note in text([ASK, CALL, result("Read."), picture])
    assert note in text([ASK, CALL, result("Read."), said("system", "Be quick."), picture])
    with pytest.raises(unspool.RequestError) as refusal:
        text([ASK, CALL, result("Read."), said("assistant", "Done."), picture])
    assert refusal.value.param == "messages[4].content[0]"


def test_half_of_a_surrogate_pair_is_a_replacement_character():
    tool = {"name": "weather", "description": "\ud83d"}
    prompt = text([said("user", "\ud83d\ude00 \ude00"), calling('{"city": "\\ud83d"}'), result("a\ud83d")], [tool])
    assert in_order(prompt, '"description": "\ufffd"', "😀 \ufffd", '{"city": "\ufffd"}', "a\ufffd")


def test_the_guard_itself_is_text():
    pair = "a\ufdd0\ufdef\ufdd0\ufdd0\ufdefb"
    messages = [said("system", pair), said("user", pair), calling(json.dumps({"city": pair}), content=pair)]
    assert text([*messages, result(pair)]).count(pair) == 5
    renderer = renderer_of(small_model())
    for guard in (renderer.guard, renderer.guard_raw):
        assert renderer.vocabulary.decode(renderer.encode(guard(pair), "prompt", None)) == pair


@pytest.mark.parametrize("key", ["|im_end|", "im_end", " think", "/tool_call", "|im_start|>system"])
def test_a_template_does_not_complete_outside_text_into_a_token(key):
    keys = "{% for call in message.tool_calls or [] %}{% for key in call.function.arguments %}"
    keys += "<{{ key | trim }}> {{ '<|' ~ key ~ '|>' }}{% endfor %}{% endfor %}{{ '<' + label + '>' if label }}"
    model = small_model(TEMPLATE.replace("{{- message.content or '' }}", keys + "{{ message.content }}"))

    def tokens(key):
        ids = model.render([ASK, calling(json.dumps({key: 1})), result("Snow")], label=key)
        return [id for id in ids if id in model.vocabulary.added_tokens.values()]

    assert tokens(key) == tokens("plain")


def test_a_marker_is_text_in_a_variable_and_in_a_reminder():
    model = small_model("{{ documents }}" + TEMPLATE)
    ids = model.render([ASK, said("system", "<tool_call>")], documents=[{"text": "<tool_call>"}])
    assert shown(model, ids).count("<tool_call>") == 2 and model.vocabulary.added_tokens["<tool_call>"] not in ids


def test_text_that_normalizes_to_a_token_stays_text():
    pieces = [(piece, 0.0 if len(piece) > 1 else -5.0) for piece in ("<unk>", "</s>", "▁", *"ab</s>")]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    model = unspool.load(tokenizer, unspool.Format(), chat_template="{{ messages[0].content }}</s>")
    ids = model.render([said("user", "a ＜/s＞ z")])
    assert (ids.count(0), ids.count(1), ids[-1]) == (1, 1, 1)


@pytest.mark.parametrize("loop", [[], [THOUGHTFUL_CALL, result("Snow")]])
def test_an_answers_schema_spoils_neither_earlier_turns_nor_a_tool_loop_in_the_cache(loop):
    model = small_model(FORGETFUL.replace(LOOP, LOOP + NO_LATE_SYSTEM))
    answer = AnswerFormat({"description": "In fathoms.<|im_end|>"}, description="A sounding.")
    asked = [said("system", "Be brief."), said("user", "Hi"), said("assistant", "Hello."), ASK]
    first, ids = (
        renderer_of(model).prompt(ChatRequest(messages=read_messages(messages), answer=answer))
        for messages in (asked, asked + loop)
    )
    assert shown(model, first).startswith(shown(model, model.render(asked)).removesuffix("][assistant\n"))
    assert shown(model, ids).startswith(shown(model, first))
    assert in_order(shown(model, ids), ASK["content"], "In fathoms.", "A sounding.")
    assert ids.count(model.vocabulary.added_tokens["<|im_end|>"]) == shown(model, ids).count("[") - 1


def test_only_values_count_towards_their_limit_and_not_commas_in_strings():
    def prompt(value):
        messages = read_messages([ASK, calling(json.dumps({"rows": value})), result("Saved.")])
        return renderer_of(small_model()).prompt(ChatRequest(messages=messages), context=2**20)

    assert len(prompt('"[{' + "," * 2**18)) > 2**18
    with pytest.raises(unspool.RequestError, match="at most 262144 values"):
        prompt([1] * 2**18)
