"""ChatStream's bytes, as the official client reads them."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import unspool
from tests.support.marked_models import END_ID, marked_model
from tests.support.turns import tool
from tests.support.vocabularies import SMOLLM, vocabulary_of
from unspool.openai import ChatStream, TokenLogprobs

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban \\"🌊\\""}}\n</tool_call>'
TURN = f'<think>\nHm 🦀\n</think>\n\nOn "it".\n{CALL}\n{CALL}'
REQUEST = {"model": "m", "tools": [tool("tide")], "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def special():
    return marked_model(unspool.get_format("hermes", "think"), "special")


def chunks_of(data):
    *frames, done, rest = data.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [json.loads(frame.removeprefix(b"data: ")) for frame in frames]


def accumulate(data):
    state = ChatCompletionStreamState()
    for chunk in chunks_of(data):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    return state.current_completion_snapshot


def generate(special, text, request=REQUEST, finish_reason="stop", **options):
    model, encode = special
    chat = ChatStream(model, request, **options)
    return chat, b"".join(chat.feed([token]) for token in encode(text)) + chat.finish(finish_reason)


def summary(choice):
    message = choice.message
    calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return message.role, getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("hold", [0, 512])
def test_the_stream_and_the_response_agree(special, hold):
    chat, data = generate(special, TURN + "<|im_end|>", prompt=[5, 6, 7], hold=hold)
    streamed, whole = accumulate(data), ChatCompletion.model_validate(chat.response())
    assert summary(streamed.choices[0]) == summary(whole.choices[0])
    role, reasoning, content, calls, finish_reason = summary(whole.choices[0])
    assert (role, reasoning, content, finish_reason) == ("assistant", "Hm 🦀", 'On "it".', "tool_calls")
    assert [json.loads(arguments) for _, _, arguments in calls] == [{"port": 'Oban "🌊"'}] * 2
    assert (streamed.id, streamed.model, streamed.usage) == (whole.id, "m", whole.usage)
    encode = special[1]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, len(encode(TURN)) + 1)
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(encode("Hm 🦀"))
    assert chunks_of(data)[-1]["choices"] == []


def test_usage_is_sent_only_on_request(special):
    assert all("usage" not in chunk for chunk in chunks_of(generate(special, "Hi", {})[1]))


def test_choices_appear_in_order_and_done_comes_once(special):
    model, encode = special
    chat = ChatStream(model, {"n": 3, "stop": "!"})
    data = chat.feed(encode("Two!"), index=2) + chat.finish("length", index=2) + chat.feed(encode("Zero"))
    data += chat.finish("length") + chat.finish("length")
    assert not chat.done and b"[DONE]" not in data
    data += chat.feed([END_ID], index=1)
    assert chat.done
    data += chat.finish(index=1)
    assert [chunk["choices"][0]["index"] for chunk in chunks_of(data)[:3]] == [0, 1, 2]
    ends = [(choice.message.content, choice.finish_reason) for choice in accumulate(data).choices]
    assert ends == [("Zero", "length"), ("", "stop"), ("Two", "stop")]


@pytest.mark.parametrize("request_body", [{}, {**REQUEST, "tool_choice": "none"}, {"tools": []}])
def test_with_no_tools_offered_a_call_is_text(special, request_body):
    choice = accumulate(generate(special, CALL, request_body)[1]).choices[0]
    assert summary(choice)[2:] == (CALL, [], "stop")


def test_without_parallel_calls_only_the_first_goes_out(special):
    chat, data = generate(special, TURN, {**REQUEST, "parallel_tool_calls": False}, hold=0)
    assert len(accumulate(data).choices[0].message.tool_calls) == 1
    assert [(problem.kind, problem.raw) for problem in chat.message().problems] == [("stray", CALL)]


@pytest.mark.parametrize(("ending", "finish_reason"), [("", "length"), ('"oops', "stop")])
def test_a_call_that_broke_off_never_ends_in_tool_calls(special, ending, finish_reason):
    chat, data = generate(special, CALL + CALL[:50] + ending, finish_reason=finish_reason, hold=0)
    assert accumulate(data).choices[0].finish_reason == finish_reason
    assert len(chat.response()["choices"][0]["message"]["tool_calls"]) == 1


@pytest.mark.parametrize(
    ("option", "keys"), [("reasoning", ["reasoning"]), ("both", ["reasoning_content", "reasoning"])]
)
def test_reasoning_goes_out_under_the_chosen_keys(special, option, keys):
    chat, data = generate(special, '<think>a "b"</think>c', reasoning_field=option)
    expected = dict.fromkeys(keys, 'a "b"')
    assert accumulate(data).choices[0].message.model_extra == expected
    assert chat.response()["choices"][0]["message"] == {"role": "assistant", "content": "c", **expected}


def test_logprobs_give_every_token_once_with_its_bytes(special):
    model, encode = special
    ids = encode(TURN + "<|im_end|>")
    chat = ChatStream(model, {**REQUEST, "logprobs": True, "top_logprobs": 1})
    data = b"".join(
        chat.feed(token, logprobs=[TokenLogprobs(-step, [(token, -0.5), (9, float("-inf"))])])
        for step, token in enumerate([*ids, END_ID])
    )
    entries = accumulate(data + chat.finish()).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == TURN + "<|im_end|>"
    assert [entry.logprob for entry in entries] == [-step for step in range(len(ids))]
    assert all([top.bytes for top in entry.top_logprobs] == [entry.bytes] for entry in entries)
    assert [entry.model_dump() for entry in entries] == chat.response()["choices"][0]["logprobs"]["content"]


def test_text_stands_for_tokens(special):
    chat = ChatStream(special[0], {**REQUEST, "logprobs": True})
    completion = accumulate(chat.feed_text("🦀\ud800\x00", tokens=3, logprobs=[float("-inf")]) + chat.finish())
    assert completion.choices[0].message.content == "🦀\ud800\x00"
    assert completion.choices[0].logprobs.content[0].logprob == -9999
    assert completion.usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("field", "value"),
    [("n", 0), ("n", "2"), ("stop", [1]), ("tools", {}), ("tool_choice", "any"), ("stream_options", True)],
)
def test_a_wrong_field_is_named(special, field, value):
    with pytest.raises(unspool.RequestError, match=field) as caught:
        ChatStream(special[0], {field: value})
    assert caught.value.param.startswith(field)


def test_mistakes_lose_nothing(special):
    model, encode = special
    chat = ChatStream(model, {"logprobs": True})
    with pytest.raises(unspool.InputError, match="index must be"):
        chat.feed(encode("a"), index=1)
    with pytest.raises(unspool.InputError, match="one item for each token"):
        chat.feed(encode("a"), logprobs=[-1.0, -2.0])
    with pytest.raises(unspool.InputError, match="has not ended"):
        chat.response()
    assert accumulate(chat.feed(encode("b")) + chat.finish()).choices[0].message.content == "b"


@pytest.mark.parametrize("written", ['{"city": "Oslo"}} or so', ""])
def test_a_call_that_broke_off_is_never_valid_json(written):
    """Some clients run such a call whatever the finish reason, and take no arguments for an empty object."""
    model = unspool.Model(vocabulary_of(SMOLLM), unspool.get_format("hermes"))
    chat, text = (
        ChatStream(model, {"tools": [tool("weather")]}, hold=0),
        '<tool_call>{"name": "weather", "arguments": ' + written,
    )
    wire = b"".join(map(chat.feed_text, text)) + chat.finish("length")
    deltas = [json.loads(frame[6:])["choices"][0]["delta"] for frame in wire.split(b"\n\n")[:-2]]
    arguments = "".join(call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ()))
    assert arguments == (written.partition("}")[0] or "{")


def test_a_response_format_of_the_callers_engine_is_passed_over(special):
    chat = ChatStream(special[0], {"response_format": {"type": "structural_tag", "format": {}}})
    assert accumulate(chat.feed_text("Hi") + chat.finish("stop")).choices[0].message.content == "Hi"
