"""`model.render`: rules 22 and 23, on small templates that each have one of the real ones' faults."""

import json
import pickle

import pytest

import unspool
from tests.prompts.small_models import ASK, CALL, IMAGE, calling, refusing, result, said, text
from tests.support.chat_model import WEATHER
from tests.support.needs import need
from tests.support.vocabularies import GRANITE, hub_tokenizer
from unspool.prompts.encoders.spellings import GUARD


@pytest.fixture(scope="module")
def granite():
    return unspool.load(GRANITE)


def test_the_ids_are_those_of_the_models_own_template(granite):
    from unspool.templates import ChatTemplate

    messages = [said("system", "Be brief."), ASK, CALL, result("Snow ❄")]
    whole = ChatTemplate.of(granite.vocabulary.checkpoint).render_request(messages, [WEATHER])
    assert granite.render(messages, [WEATHER]) == hub_tokenizer(GRANITE).encode(whole).ids
    assert pickle.loads(pickle.dumps(granite)).render(messages) == granite.render(messages)
    assert granite.stop_ids == [granite.vocabulary.added_tokens["<|end_of_text|>"]]


class Labelled(str):
    """It prints as something else, as a member of a `(str, Enum)` does."""

    def __str__(self):
        return "Label"


def test_a_subclass_of_str_is_its_text():
    def history(kind):
        call = {"id": kind("a"), "function": {"name": kind("weather"), "arguments": kind('{"city": "Oslo"}')}}
        turn = {"role": kind("assistant"), "content": kind("I will look."), "tool_calls": [call]}
        return [said("user", kind("Weather?")), turn, {"role": "tool", "content": kind("Snow")}]

    assert text(history(Labelled), [WEATHER]) == text(history(str), [WEATHER])


def test_the_arrays_that_pandas_makes_of_lists_are_refused_by_their_place(granite):
    array = need("numpy").array
    tool = {"name": "weather", "parameters": {"type": "object", "required": array(["city"])}}
    with pytest.raises(unspool.RequestError, match=r"tools\[1\].*ndarray"):
        granite.render([ASK], [WEATHER, tool])
    with pytest.raises(unspool.RequestError, match=r"messages\[1\].tool_calls: it must be a list"):
        granite.render([ASK, {**CALL, "tool_calls": array(CALL["tool_calls"] * 2)}])


@pytest.mark.parametrize("arguments", ['{"a": 1, "b', "[1]", "null x"])
def test_a_call_that_broke_off_is_history(arguments):
    assert json.dumps({"invalid_json": arguments}) in text([ASK, calling(arguments), result("Bad.")], [WEATHER])


def test_a_template_that_takes_a_history_gets_it_as_it_is():
    messages = [said("system", "A"), said("system", "B"), ASK, said("system", "C"), said("user", "D"), ASK]
    assert text(messages) == "[system\nA][system\nB][user\nWeather?][system\nC][user\nD][user\nWeather?][assistant\n"


@pytest.mark.parametrize(
    "fault",
    [
        {"before": refusing("message.role == 'system' and not loop.first")},
        {"only": "message.role != 'system' or message == messages[0]"},
    ],
)
def test_a_late_system_message_keeps_its_place(fault):
    messages = [said("system", "A"), said("developer", "B"), ASK, said("assistant", "Fine."), said("system", "C")]
    assert text(messages, **fault) == "[system\nA\n\nB][user\nWeather?][assistant\nFine.][user\nC][assistant\n"


def test_roles_that_must_alternate():
    rule = refusing("(message.role == 'user') != (loop.index0 % 2 == 0) or message.role == 'system'")
    messages = [said("system", "A"), ASK, said("user", "B"), said("assistant", "C"), said("assistant", "D"), ASK]
    assert text(messages, before=rule) == "[user\nA\n\nWeather?\n\nB][assistant\nC\n\nD][user\nWeather?][assistant\n"


def test_one_call_at_a_time_keeps_each_result_with_its_call():
    messages = [ASK, calling('{"city": "Oslo"}', '{"city": "Rome"}'), result("Sun", 1), result("Snow", 0)]
    prompt = text(messages, before=refusing("(message.tool_calls or []) | length > 1"))
    assert sorted(["Oslo", "Snow", "Rome", "Sun"], key=prompt.index) == ["Oslo", "Snow", "Rome", "Sun"]


def test_older_and_empty_shapes():
    old = [
        ASK,
        said("assistant", None, function_call=CALL["tool_calls"][0]["function"]),
        said("function", None, name="weather"),
    ]
    assert text(old) == text([ASK, CALL, result("")])
    assert text([ASK, said("assistant", None, refusal="No."), ASK]) == text([ASK, said("assistant", "No."), ASK])


def test_a_tool_may_leave_out_what_the_template_needs():
    needs = "{{ tools[0].function.description + tools[0].function.parameters.type }}"
    assert '"name": "now"' in text([ASK], [{"type": "function", "function": {"name": "now"}}], needs)


def test_a_picture_is_a_line_in_a_result_and_an_error_from_a_user():
    assert "Here\n[The tool's image is left out" in text([ASK, CALL, result([{"type": "text", "text": "Here"}, IMAGE])])
    with pytest.raises(unspool.RequestError, match=r"messages\[0\].content\[0\].*only text.*image"):
        text([said("user", [IMAGE])])


def test_a_final_message_can_be_continued():
    expected = "[user\nWeather?][assistant\nIt is "
    assert text([ASK, said("assistant", "It is ")], continue_final_message=True) == expected
    assert text([ASK, said("assistant", "It is ", prefix=True)]) == expected
    no_last_turn = refusing("loop.last and message.role == 'assistant'")
    assert text([ASK, said("assistant", "It is ")], before=no_last_turn, continue_final_message=True) == expected


@pytest.mark.parametrize("marker", ["</tool_call>", "<|end_of_text|>"])
@pytest.mark.parametrize("sequence", [list, tuple])
def test_a_marker_in_a_call_or_a_tool_stays_text(granite, marker, sequence):
    def count(word):
        schema = {"type": "object", "properties": {"city": {"enum": sequence([word])}}}
        tools = [{"type": "function", "function": {"name": word, "description": word, "parameters": schema}}]
        turn = calling(json.dumps({word: word}), json.dumps({"city": word}).replace("<", "\\u003c"), '{"a": "' + word)
        turn["tool_calls"][0]["function"]["name"] = word
        return granite.render(sequence([ASK, turn]), sequence(tools)).count(granite.vocabulary.added_tokens[marker])

    assert count(marker) == count("plain")


def test_messages_may_be_our_own_or_the_openai_clients(granite):
    from openai.types.chat import ChatCompletionMessage

    ours = unspool.Message(tool_calls=[unspool.ToolCall("call0", "weather", '{"city": "Oslo"}')])
    for turn in (ours, ChatCompletionMessage(**CALL)):
        assert granite.render([ASK, turn, result("Snow")]) == granite.render([ASK, CALL, result("Snow")])


def test_a_key_is_not_completed_into_a_token(granite):
    keys = "{% for key in call.function.arguments %}<parameter={{ key }}>{% endfor %}"
    calls = f"{{% for call in m.tool_calls or [] %}}{keys}{{{{ call.function.arguments | tojson }}}}{{% endfor %}}"
    template = f"{{% for m in messages %}}{{{{ m.name }}}}{{{{ m.content }}}}{calls}{{% endfor %}}"
    model = unspool.load(granite, unspool.get_format("hermes"), chat_template=template)
    ids = model.render([ASK, {**calling('{"<|end_of_text|": 1}'), "name": "<tool_call>"}, result("Snow")])
    assert "<tool_call><parameter=<|end_of_text|>" in model.vocabulary.decode(ids, False)
    assert not set(ids) & set(model.vocabulary.added_tokens.values())


def test_the_guards_own_escape_is_text():
    escape = ascii(GUARD)[1:-1]
    prompt = text([said("user", escape), calling(json.dumps({"city": escape})), result(escape)])
    assert (prompt.count(escape), prompt.count(json.dumps(escape))) == (2, 1)


def test_a_greeting_gets_no_user_before_it_where_only_some_user_is_needed():
    rule = refusing("messages | selectattr('role', 'eq', 'user') | list | length == 0")
    assert text([said("assistant", "Hi"), ASK], before=rule) == "[assistant\nHi][user\nWeather?][assistant\n"
    assert text([said("system", "A")], before=rule) == "[system\nA][user\n][assistant\n"


def test_a_system_prompt_is_recast_only_where_it_would_be_lost():
    only, messages = "message.role != 'system' or messages[-1].role == 'user'", [said("system", "A"), ASK]
    assert text(messages, only=only).startswith("[system\nA]")
    assert text([*messages, CALL, result("Snow")], only=only).startswith("[user\nA]")


def test_words_beside_a_last_call_arrive():
    rule = refusing("not loop.first and message.role == 'assistant' == loop.previtem.role")
    rule += "{% set message = dict(message, content='') if message.tool_calls else message %}"
    prompt = text([ASK, calling('{"city": "Oslo"}', content="Let me look.")], before=rule, add_generation_prompt=False)
    assert "Let me look." in prompt and "Oslo" in prompt


def test_a_result_without_an_id_answers_the_first_call_that_has_none():
    messages = [ASK, calling("{}", "{}"), result("Snow"), said("tool", "Sun")]
    assert "call1[tool\nSun" in text(messages, before="{{ message.tool_call_id }}")


@pytest.mark.parametrize(
    ("message", "cause"), [(calling({"city": b"Oslo"}), "JSON can hold"), ({**CALL, **ASK}, "only an assistant")]
)
def test_a_call_that_cannot_be_shown_is_refused(message, cause):
    with pytest.raises(unspool.RequestError, match=cause):
        text([ASK, message])


def test_words_beside_a_call_stay_there_until_an_answer_would_drop_them():
    later = "messages[loop.index :] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list"
    rule = f"{{% set message = dict(message, content='') if message.tool_calls and {later} else message %}}"
    messages = [ASK, calling("{}", content="Look."), result("Snow")]
    assert "Look.<tool_call>" in text(messages, before=rule)
    assert "Look.][assistant\n<tool_call>" in text([*messages, said("assistant", "Cold."), ASK], before=rule)


def test_tools_that_go_in_the_system_message_go_in_a_developers(granite):
    template = "{% for m in messages if m.role in ('system', 'developer', 'user') %}"
    template += "[{{ m.content }}{{ m.tools }}]{% endfor %}"
    ids = unspool.load(granite, unspool.Format(), chat_template=template).render(
        [said("developer", "A"), ASK], [WEATHER]
    )
    assert granite.vocabulary.decode(ids).startswith('[A[{"name": "weather"')


def test_a_value_that_holds_itself_is_an_error(granite):
    schema = {}
    schema["items"] = schema
    with pytest.raises(unspool.RequestError, match="nested too deeply"):
        granite.render([ASK], [{"name": "loop", "parameters": schema}])
