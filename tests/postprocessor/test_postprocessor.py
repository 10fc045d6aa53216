import asyncio
import base64
import json
import pickle
import random
import struct
from contextlib import aclosing

import numpy
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

import unspool
from tests.support.chat_model import END_ID, WEATHER, WEATHER_CALL, encode, tokenizer_folder, write_chat_model
from unspool.openai import BackendError, BackendOutput, EmbeddingOutput, Postprocessor, TokenLogprobs

TURN = f"<think>\nCold? 🥶\n</think>\n\nOne moment.{WEATHER_CALL}"
HELLO = encode("Hello there")


@pytest.fixture(scope="module")
def model():
    return unspool.load(tokenizer_folder(), unspool.get_format("hermes", "think"))


@pytest.fixture(scope="module")
def post(model):
    return Postprocessor(model)


class Backend:
    """Plays outputs and raises errors. It is no generator, so nothing but its consumer can close it."""

    def __init__(self, *steps, hangs=False):
        self.steps, self.hangs, self.closed = list(steps), hangs, 0

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.steps:
            await asyncio.sleep(60 if self.hangs else 0)
            raise StopAsyncIteration
        if isinstance(step := self.steps.pop(0), Exception):
            raise step
        return step

    async def aclose(self):
        self.closed += 1


def steps(ids, index=0, reason="stop", logprob=None):
    outputs = [BackendOutput(index, [token], logprob and [logprob]) for token in ids]
    return [*outputs, BackendOutput(index, finish_reason=reason)] if reason else outputs


async def gather(results):
    return [item async for item in results] if hasattr(results, "__aiter__") else await results


def run(results):
    return asyncio.run(gather(results))


def frames(results):
    *lines, done, rest = b"".join(run(results)).decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def test_responses_add_up_to_the_turn(post):
    ids = [*encode(TURN), END_ID]
    responses = run(post.process(Backend(*steps(ids, logprob=-0.5)), tools=[WEATHER]))
    parts = [response.parsed_components for response in responses]
    assert [token for response in responses for token in response.token_ids] == ids
    assert "".join(response.text for response in responses) == TURN
    assert ("".join(p.reasoning for p in parts), "".join(p.text for p in parts)) == ("Cold? 🥶", "One moment.")
    (call,) = [call for part in parts for call in part.tool_calls]
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert [response.finish_reason for response in responses] == [None] * (len(ids) - 1) + ["tool_calls"]
    assert responses[-1].message.tool_calls == [call]
    assert responses[-1].tokens == ["<|im_end|>"]
    assert [response.cumulative_logprob for response in responses[:3]] == [-0.5, -1, -1.5]
    assert {response.checksum for response in responses} == {post.checksum}


def test_text_in_place_of_ids_and_the_backends_own_sum(post):
    outputs = [
        BackendOutput(0, numpy.array(HELLO), cumulative_logprob=-7),
        BackendOutput(numpy.int64(0), logprobs=[-1.0], text=" 🦩", text_tokens=3, finish_reason="length"),
    ]
    copies = pickle.loads(pickle.dumps(outputs[0])), outputs[1]
    first, second = run(post.process(Backend(*copies)))
    assert (first.tokens, first.cumulative_logprob) == (["Hello", " there"], -7)
    assert (second.text, second.parsed_components.text, second.cumulative_logprob) == (" 🦩", " 🦩", -8)
    assert run(post.chat(Backend(*outputs), {}))["usage"]["completion_tokens"] == 5
    assert run(post.completion(Backend(*outputs), {}, [HELLO]))["choices"][0]["text"] == "Hello there 🦩"


def test_no_part_of_a_stop_string_is_in_a_response(post):
    responses = run(post.process(Backend(*steps(encode("one, two, three, four"))), stop=["o, t", "ne, x"]))
    assert "".join(r.text for r in responses) == "".join(r.parsed_components.text for r in responses) == "one, tw"
    assert responses[-1].message.stop_string == "o, t"


@pytest.mark.parametrize(
    ("output", "stop", "text"),
    [
        ("Wait...", ".", "Wait"),
        ("<think>a.b</think>c. d.", ".", "<think>a.b</think>c"),
        ("a\n\n\nb", "\n\n", "a"),
        ("a x", "xy", "a x"),
    ],
)
def test_the_text_ends_where_the_stop_string_that_matched_starts(post, output, stop, text):
    assert "".join(r.text for r in run(post.process(Backend(*steps(encode(output))), stop=stop))) == text


def test_a_cut_call_is_no_component(model):
    outputs = steps(encode(WEATHER_CALL)[:-9], reason="length")
    responses = run(Postprocessor(model, hold=0).process(Backend(*outputs)))
    assert any(isinstance(event, unspool.CallStart) for response in responses for event in response.events)
    assert not any(response.parsed_components.tool_calls for response in responses)


def test_the_checksum_follows_vocabulary_template_and_format(post, model, tmp_path):
    others = [
        unspool.load(tokenizer_folder(), unspool.get_format("hermes")),
        unspool.load(write_chat_model(tmp_path), model.format),
        unspool.load(tokenizer_folder("sentence-transformers/all-MiniLM-L6-v2"), model.format),
    ]
    assert len({post.checksum, *(Postprocessor(other).checksum for other in others)}) == 4
    assert Postprocessor(pickle.loads(pickle.dumps(model)), hold=0).checksum == post.checksum


def test_chat_streamed_and_whole(post):
    request = {"model": "m", "n": 2, "tools": [WEATHER], "stream_options": {"include_usage": True}}
    outputs = [*steps(HELLO, 1, "length"), *steps(encode(TURN))]
    ended = []
    whole = run(post.chat(Backend(*outputs), request, HELLO, on_end=lambda i, message: ended.append((i, message))))
    *chunks, usage = frames(post.stream_chat(Backend(*outputs), request, HELLO))
    for choice in ChatCompletion.model_validate(whole).choices:
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice.index]
        assert "".join(part["delta"].get("content", "") for part in own) == choice.message.content
        assert own[-1]["finish_reason"] == choice.finish_reason == ["tool_calls", "length"][choice.index]
    assert usage["usage"] == whole["usage"]
    assert whole["system_fingerprint"] == usage["system_fingerprint"] == post.checksum
    assert [(index, message.content) for index, message in ended] == [(1, "Hello there"), (0, "One moment.")]


@pytest.mark.parametrize("seed", range(10))
def test_completions_do_not_depend_on_the_cuts(post, seed):
    """Markers and padding are plain text here, and a stop string counts anywhere."""
    rng = random.Random(seed)
    prompts, text = ['Say "🦩"', "Two"], ' <think> "é\\" 🥶\n<tool_call> END more'
    request = {"prompt": prompts, "n": 2, "echo": seed % 2 == 0, "stop": " END", "logprobs": 1}
    request["stream_options"] = {"include_usage": True}
    left, outputs = {index: encode(text) for index in range(4)}, []
    while left:
        index, size = rng.choice(list(left)), rng.randint(1, 5)
        ids, left[index] = left[index][:size], left[index][size:]
        outputs.append(BackendOutput(index, ids, [-1.0] * len(ids), None, None if left[index] else "length"))
        left = {index: ids for index, ids in left.items() if ids}

    ids = [encode(prompt) for prompt in prompts]
    whole = run(post.completion(Backend(*outputs), request, ids))
    *chunks, usage = frames(post.stream_completion(Backend(*outputs), request, ids))
    for index, choice in enumerate(whole["choices"]):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        expected = prompts[index // 2] * request["echo"] + text.removesuffix(" END more")
        assert choice["text"] == "".join(part["text"] for part in own) == expected
        assert [part["finish_reason"] for part in own] == [None] * (len(own) - 1) + ["stop"]
        for name, column in choice["logprobs"].items():
            assert [item for part in own for item in part["logprobs"][name]] == column
        for token, offset in zip(choice["logprobs"]["tokens"][:-1], choice["logprobs"]["text_offset"], strict=False):
            assert token.startswith("bytes:") or expected.startswith(token, offset)
    assert usage["usage"] == whole["usage"]
    assert whole["usage"]["prompt_tokens"] == sum(map(len, ids))
    assert whole["usage"]["completion_tokens"] == 4 * len(encode(text.removesuffix(" more")))


def test_the_shape_of_completion_logprobs(post):
    hello, there = HELLO
    ids = [hello, *encode("🦩"), there]
    logprobs = [TokenLogprobs(-2.0, [(there, -1.0), (hello, -2.0)])] + [float("-inf")] * 4
    outputs = Backend(BackendOutput(0, ids, logprobs, None, "length"))
    reply = Completion.model_validate(run(post.completion(outputs, {"model": "m", "logprobs": 1}, [HELLO])))
    got = reply.choices[0].logprobs
    assert got.tokens == ["Hello", "bytes:\\xf0\\x9f", "bytes:\\xa6", "bytes:\\xa9", " there"]
    assert (got.text_offset, got.token_logprobs) == ([0, 5, 5, 5, 6], [-2] + [-9999] * 4)
    assert (got.top_logprobs[0], got.top_logprobs[-1]) == ({" there": -1, "Hello": -2}, {" there": -9999})


def test_embeddings(post):
    def embed(**request):
        outputs = Backend(EmbeddingOutput(1, numpy.array([0, 0, 1], "float32")), EmbeddingOutput(0, (0.3, 0.4, 0.5)))
        reply = run(post.embeddings(outputs, {"model": "m", **request}, [[1, 2], [3]]))
        assert outputs.closed == 1 and reply["usage"] == {"prompt_tokens": 3, "total_tokens": 3}
        return reply

    assert [item.embedding for item in CreateEmbeddingResponse.model_validate(embed()).data] == [
        [0.3, 0.4, 0.5],
        [0, 0, 1],
    ]
    short = [base64.b64decode(item["embedding"]) for item in embed(dimensions=2, encoding_format="base64")["data"]]
    assert [struct.unpack("<2f", data) for data in short] == [pytest.approx((0.6, 0.8)), (0, 0)]
    with pytest.raises(unspool.RequestError, match="at most 3"):
        embed(dimensions=4)


@pytest.mark.parametrize("outputs", [[], [(0, [float("nan")])], [(0, [[1.0]])], [(1, [1.0])]])
def test_a_missing_or_broken_embedding_is_an_error(post, outputs):
    with pytest.raises(BackendError):
        run(post.embeddings(Backend(*(EmbeddingOutput(*output) for output in outputs)), {}, [[1]]))


STREAMED = {
    "process": lambda post, outputs, **fields: post.process(outputs, **fields),
    "stream_chat": lambda post, outputs, **fields: post.stream_chat(outputs, fields),
    "stream_completion": lambda post, outputs, **fields: post.stream_completion(outputs, fields, [HELLO]),
}
METHODS = {
    **STREAMED,
    "chat": lambda post, outputs, **fields: post.chat(outputs, fields),
    "completion": lambda post, outputs, **fields: post.completion(outputs, fields, [HELLO]),
}
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@every_method
@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ([ConnectionError()], ConnectionError),
        ([], BackendError),
        ([BackendOutput(finish_reason="abort")], BackendError),
        ([BackendOutput(1, HELLO)], unspool.InputError),
        ([BackendOutput(0, HELLO, text="both")], unspool.InputError),
        ([HELLO], unspool.InputError),
    ],
)
def test_a_failure_comes_out_as_an_error(post, method, ending, error):
    backend = Backend(*steps(HELLO, reason=None), *ending)
    with pytest.raises(error):
        run(method(post, backend))
    assert backend.closed == 1


@every_method
def test_stop_strings_close_the_input_once_every_choice_is_done(post, method):
    late = [BackendOutput(0, HELLO), BackendOutput(0, finish_reason="abort")]
    backend = Backend(*steps(HELLO, 0, None), *late, *steps(HELLO, 1, None), AssertionError("read too far"))
    run(method(post, backend, n=2, stop=" there"))
    assert (backend.closed, len(backend.steps)) == (1, 1)


@pytest.mark.parametrize("method", STREAMED.values(), ids=STREAMED)
@pytest.mark.parametrize("taken", [0, 1])
def test_closing_the_output_closes_the_input(post, method, taken):
    backend = Backend(*steps(HELLO))

    async def main():
        async with aclosing(method(post, backend)) as results:
            for _ in range(taken):
                await anext(results)
        assert (backend.closed, len(backend.steps)) == (1, 3 - taken)

    asyncio.run(main())


@every_method
def test_cancelling_closes_the_input(post, method):
    backend = Backend(hangs=True)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(gather(method(post, backend)), 0.01))
    assert backend.closed == 1


@pytest.mark.parametrize("field", [{"n": 0}, {"stop": [""]}, {"echo": "yes"}, {"logprobs": -1}, {"logprobs": True}])
def test_a_wrong_field_is_named_before_any_output_is_read(post, field):
    backend = Backend(*steps(HELLO))
    with pytest.raises(unspool.RequestError) as caught:
        post.stream_completion(backend, field, [HELLO])
    assert [caught.value.param] == list(field) and len(backend.steps) == 3


def test_one_prompt_is_no_batch(post):
    with pytest.raises(unspool.InputError, match="one sequence of token ids for each"):
        post.stream_completion(Backend(), {}, HELLO)
