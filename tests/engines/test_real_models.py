"""The official client against `unspool serve`, in front of a real llama-server and of the embedded engine."""

import json
import os
import re
import shutil
import sys
from contextlib import ExitStack, contextmanager

import openai
import pytest

import unspool
from tests.support.chat_model import END_ID, WEATHER, WEATHER_CALL, encode, write_chat_model
from tests.support.gguf_models import MINILM, SMOLLM, checkpoint_folder, minilm_gguf, smollm_gguf
from tests.support.granite_gguf import granite_gguf
from tests.support.needs import lacking, need
from tests.support.serving import fetch, free_port, metric, running, serving, wait_for
from tests.support.vocabularies import GRANITE

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]
# Threads that spin while they wait for one another are very slow on shared cores.
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
EMOJI = "A 🦩 flew 🥶"


@contextmanager
def llama_server(*flags):
    """Its URL."""
    if not shutil.which("llama-server"):
        lacking("llama-server is not on PATH")
    port = free_port()
    command = ["llama-server", "--host", "127.0.0.1", "--port", port, "--no-webui", "--offline", "-t", 1, *flags]
    with running(command, port, env=ENVIRONMENT):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def serve(engine, source, gguf, *llama_flags):
    need("unspool.server")
    with ExitStack() as stack:
        flags = []
        if engine == "llamacpp":
            engine_url = stack.enter_context(llama_server("-m", gguf(), *llama_flags))
            flags = ["--engine", engine, "--engine-url", engine_url]
        else:
            engine_url = None
            for module in ("torch", "transformers", "llguidance"):
                need(module)
        port = free_port()
        command = [sys.executable, "-m", "unspool", "serve", source, "--port", port, "--served-model-name", "tiny"]
        stack.enter_context(running([*command, *flags], port, env=ENVIRONMENT))
        client = stack.enter_context(openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0))
        client.server_url, client.engine_url = f"http://127.0.0.1:{port}", engine_url
        yield client


@pytest.fixture(scope="module", params=["llamacpp", "transformers"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def client(engine, tmp_path_factory):
    need("torch" if engine == "transformers" else "gguf")
    folder = write_chat_model(tmp_path_factory.mktemp("model"), checkpoint_folder(SMOLLM) / "model.safetensors")
    # A llama.cpp that is built for any x86 processor has no instructions for float16.
    with serve(engine, folder, lambda: smollm_gguf("float32"), "-c", 4096, "-np", 2) as client:
        yield client


def forcing(text):
    """Greedy, since the tokens with which a grammar lets the model spell a text are its own choice."""
    return {"extra_body": {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}, "temperature": 0}


def chat(client, stream, messages=HI, **fields):
    """The completion, put together by the client's own code if it was streamed."""
    if not stream:
        return client.chat.completions.create(model="tiny", messages=messages, **fields)
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(model="tiny", messages=messages, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
def test_split_emoji_with_logprobs_and_two_choices(client, stream):
    assert len(encode("🦩")) > 1
    reply = chat(client, stream, n=2, logprobs=True, top_logprobs=2, **forcing(EMOJI))
    assert [choice.index for choice in reply.choices] == [0, 1]
    for choice in reply.choices:
        assert (choice.message.content, choice.finish_reason) == (EMOJI, "stop")
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == f"{EMOJI}<|im_end|>"
        assert all(entry.logprob < 0 and len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)
    assert reply.usage.completion_tokens >= 2 * len(encode(EMOJI))


@both_ways
def test_a_stop_string(client, stream):
    choice = chat(client, stream, stop="o, t", **forcing("One, two, three, four")).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("One, tw", "stop")


@both_ways
def test_a_tool_loop_with_reasoning(client, stream):
    question = [{"role": "user", "content": "Weather in Oslo?"}]
    first = chat(client, stream, question, tools=[WEATHER], **forcing(f"<think>\nAsk.\n</think>\n\n{WEATHER_CALL}"))
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (first.choices[0].finish_reason, message.reasoning_content) == ("tool_calls", "Ask.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})

    messages = [*question, message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
    second = chat(client, stream, messages, tools=[WEATHER], **forcing("<think>\nTell.\n</think>\n\nIt snows."))
    answer = second.choices[0].message
    assert (answer.reasoning_content, answer.content, answer.tool_calls) == ("Tell.", "It snows.", None)
    turns = f"<think>\nAsk.\n</think>\n\n{WEATHER_CALL}<|im_end|>\n"
    turns += "<|im_start|>tool\nSnow<|im_end|>\n<|im_start|>assistant\n"
    assert second.usage.prompt_tokens == first.usage.prompt_tokens + len(encode(turns))


def test_granite_makes_a_call_by_itself_and_reads_the_result():
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    options = {"tools": [WEATHER], "temperature": 0, "max_tokens": 40}
    with serve("transformers", GRANITE, None) as client:
        choice = chat(client, True, messages, **options).choices[0]
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
        called = {
            "id": call.id,
            "type": "function",
            "function": {"name": "weather", "arguments": call.function.arguments},
        }
        messages += [{"role": "assistant", "tool_calls": [called]}]
        messages += [{"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
        assert "17" in chat(client, False, messages, **options).choices[0].message.content


def test_a_strict_call_beside_a_response_format(client):
    """The model has never seen this format, so all of the call is the grammar's doing."""
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    schema |= {"additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema, "strict": True}}]
    fields = {"tools": tools, "parallel_tool_calls": False, "temperature": 0, "max_tokens": 60}
    fields |= {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}}
    # It could otherwise reason for ever.
    fields |= {"logit_bias": {str(token): -100 for word in ("th", "think", "thin") for token in encode(word)}}
    (call,) = chat(client, True, tool_choice="required", **fields).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    either = chat(client, False, **fields).choices[0].message
    assert json.loads(either.content or either.tool_calls[0].function.arguments) == {"city": "Oslo"}


def test_a_json_schema(client):
    properties = {"mood": {"enum": ["good", "bad"]}}
    schema = {"type": "object", "properties": properties, "required": ["mood"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "mood", "schema": schema}}
    # The format lets the model think first, which this one was never taught to end.
    no_thinking = {str(token): -100 for text in ("<", " <") for token in encode(text)}
    reply = chat(client, False, response_format=wanted, temperature=0, max_tokens=40, logit_bias=no_thinking)
    assert json.loads(reply.choices[0].message.content) in [{"mood": "good"}, {"mood": "bad"}]


@both_ways
def test_completions(client, stream):
    prompts = ["The capital of France is", "The capital of Italy is"]
    fields = {"model": "tiny", "prompt": prompts, "temperature": 0, "max_tokens": 4, "stop": [".", " of"]}

    def choices(**more):
        reply = client.completions.create(stream=stream, **fields, **more)
        return [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]

    echoed = choices(echo=True, n=2)
    texts = ["".join(choice.text for choice in echoed if choice.index == index) for index in range(4)]
    assert texts == [f"{prompts[0]} Paris"] * 2 + [f"{prompts[1]} the city"] * 2
    logprobs = next(choice.logprobs for choice in choices(logprobs=2) if choice.index == 0 and choice.logprobs)
    # The same on both engines, and what transformers gives for this model.
    assert (logprobs.tokens[0], logprobs.token_logprobs[0]) == (" Paris", pytest.approx(-0.76, abs=0.03))
    assert len(logprobs.top_logprobs[0]) == 2


def test_sampling_parameters_mean_the_same(client):
    def texts(prompt="The capital of France is", max_tokens=1, **fields):
        reply = client.completions.create(model="tiny", prompt=prompt, max_tokens=max_tokens, extra_body=fields)
        return [choice.text for choice in reply.choices]

    varied = texts(temperature=2, n=3, seed=1)
    assert len(set(varied)) == 3 and texts(temperature=2, n=3, seed=1) == varied
    for narrow in [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}]:
        assert texts(temperature=2, seed=1, **narrow) == [" Paris"]
    # Were the temperature applied after top_p, " Paris" with its 47% would be all that is left.
    assert set(texts(temperature=2, top_p=0.4, n=3, seed=1)) != {" Paris"}
    assert texts(logit_bias={str(encode(" cheese")[0]): 100}) == [" cheese"]
    assert texts("cat" + " cat" * 8, temperature=0) == [" cat"]
    assert texts("cat" + " cat" * 8, temperature=0, repetition_penalty=2) != [" cat"]
    assert texts(temperature=1e-40) == [" Paris"]
    # The prompt's cats do not count, and the output's do.
    cats = texts("cat" + " cat" * 8, 5, temperature=0, frequency_penalty=2)[0]
    assert cats.startswith(" cat") and cats != " cat" * 5
    assert texts("cat" + " cat" * 8, temperature=0, presence_penalty=-2) == [" cat"]


def test_a_regex_is_followed_or_refused(client, engine):
    fields = {"prompt": "Hi", "temperature": 0, "regex": "[xy]{3}"}
    status, text = fetch(f"{client.server_url}/v1/completions", fields)
    if engine == "llamacpp":
        assert (status, json.loads(text)["error"]["param"]) == (400, "regex")
    else:
        assert re.fullmatch("[xy]{3}", json.loads(text)["choices"][0]["text"])


def test_ignore_eos_runs_to_the_limit(client):
    fields = {"max_tokens": 6, "logit_bias": {str(END_ID): 100}}
    counts = [
        chat(client, False, extra_body={"ignore_eos": on}, **fields).usage.completion_tokens for on in (False, True)
    ]
    assert counts == [1, 6]


def test_ignore_eos_ends_where_a_grammar_does(client):
    reply = chat(client, False, max_tokens=6, extra_body={"ignore_eos": True, "grammar": 'root ::= "yes"'})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("yes", "stop")


def test_leaving_cancels_the_generation(client):
    before = metric(client.server_url, "completion_tokens_total")
    endless = {"max_tokens": 1500, "logit_bias": {str(encode(" la")[0]): 100}}
    with client.chat.completions.create(model="tiny", messages=HI, stream=True, **endless) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    wait_for(lambda: metric(client.server_url, "active_requests") == 0)
    assert 0 < metric(client.server_url, "completion_tokens_total") - before < 100
    if client.engine_url:
        slots = f"{client.engine_url}/slots"
        wait_for(lambda: not any(slot["is_processing"] for slot in json.loads(fetch(slots)[1])), 10)


def test_a_chat_model_makes_no_embeddings(client):
    with pytest.raises(openai.BadRequestError, match="embedding"):
        client.embeddings.create(model="tiny", input="Hi")


def test_embeddings_agree_with_transformers(engine):
    torch, transformers = need("torch"), need("transformers")
    texts = ["The cat sat on the mat.", "Café déjà vu 🦩", "A long one. " * 50]
    batch = transformers.AutoTokenizer.from_pretrained(MINILM)(texts, padding=True, return_tensors="pt")
    with torch.inference_mode():
        states = transformers.AutoModel.from_pretrained(MINILM)(**batch).last_hidden_state
    expected = (states * batch["attention_mask"][..., None]).sum(1)

    with serve(engine, MINILM, minilm_gguf, "--embeddings") as client:
        # Unless it is given a format, the client asks for base64.
        for fields in [{}, {"encoding_format": "float"}]:
            reply = client.embeddings.create(model="tiny", input=texts, **fields)
            vectors = torch.tensor([item.embedding for item in reply.data])
            assert torch.cosine_similarity(vectors, expected).min() > 0.999
            assert vectors.norm(dim=1).tolist() == pytest.approx([1] * 3, abs=1e-4)
            assert reply.usage.prompt_tokens == batch["attention_mask"].sum()
        with pytest.raises(openai.BadRequestError, match="512"):
            client.embeddings.create(model="tiny", input="word " * 600)


@contextmanager
def in_front_of(url, source=SMOLLM, **options):
    """A function from a completion's fields to its status and body, with the server in this process."""
    server = need("unspool.server")
    app = server.create_app(unspool.load(source), server.open_engine("llamacpp", url, **options), name="tiny")
    with serving(app) as address:

        def post(route="completions", **fields):
            status, text = fetch(f"{address}/v1/{route}", fields)
            return status, json.loads(text)

        yield post


def test_llamacpp_tells_its_cached_tokens_even_if_a_stop_string_ends_the_output():
    with llama_server("-m", smollm_gguf("float32"), "-np", 1) as url, in_front_of(url) as post:
        replies = [post(prompt=[*range(100, 120), last], stop="b", grammar='root ::= "abc"') for last in (5, 6)]
    assert [body["usage"]["prompt_tokens_details"]["cached_tokens"] for _, body in replies] == [0, 20]
    assert [body["choices"][0]["text"] for _, body in replies] == ["a", "a"]


def test_an_end_token_that_only_llamacpp_knows_is_not_printed():
    pad = unspool.load(GRANITE).vocabulary.added_tokens["<|fim_pad|>"]
    with llama_server("-m", granite_gguf(), "-c", 256) as url, in_front_of(url, GRANITE) as post:
        fields = {"max_tokens": 5, "logit_bias": {str(pad): 100}, "logprobs": 0}
        _, body = post(prompt="Hi", grammar='root ::= "A"', **fields)
    (choice,) = body["choices"]
    assert (choice["text"], choice["finish_reason"], body["usage"]["completion_tokens"]) == ("A", "stop", 2)


def test_a_llamacpp_that_runs_another_model_is_refused():
    granite = unspool.load(GRANITE)
    with (
        llama_server("-m", smollm_gguf("float32"), "-c", 256) as url,
        in_front_of(url, GRANITE, served=granite) as post,
    ):
        status, body = post(prompt="Hi")
    assert status == 503 and "runs another model" in body["error"]["message"]


# The first five are GBNF, and admit nothing but "§".
GRAMMARS = [
    'root ::= "§"\nunused ::= "(" (unused | root) ")"',
    '# A comment\r\nroot ::= a-1 # another\n\na-1 ::=\n  ("\\u00a7" |\n [\\xa7]\n) ""',
    'root ::= [§]{1} | "§"{1,1} |\n "\\U000000a7" ("")',
    'root ::= "§"\nunused ::= ("a"*)* <|im_end|> <[5]>',
    'root ::= "§"\nunused ::= ("a"{0,50}){0,39}',
    'root ::= "§"\nunused ::= ("a"{0,50}){0,40}',
    'root ::= "§" "a"{0,2000}',
    'root ::= "§" space*\nspace ::= | " "',
    'root ::= "§" <think>?',
    'root ::= "§" ""?',
    'root ::= a "§" | "§"\na ::= ("§" | root)',
    'root ::= "§',
    'root ::= ("§"',
    'root ::= "§")',
    'root ::= * "§"',
    'root ::= "§"\n| "§"',
    'root ::= "§" other',
    'root ::= "§" "\\d"?',
    'root ::= a_b\na_b ::= "§"',
    'root = "§"',
    'start ::= "§"',
    'root ::= "§" a ::= "§"',
]


def test_a_grammar_is_refused_just_if_llamacpp_cannot_follow_it():
    fields = {"prompt": "Hi", "temperature": 0, "max_tokens": 3}
    statuses = {}
    with llama_server("-m", smollm_gguf("float32"), "-c", 256) as url, in_front_of(url) as post:
        for grammar in GRAMMARS:
            follows = json.loads(fetch(f"{url}/completion", {"grammar": grammar, **fields})[1]).get("content") == "§"
            statuses[grammar] = (post(grammar=grammar, **fields)[0], follows)
    assert list(statuses.values()) == [(200, True)] * 5 + [(400, False)] * (len(GRAMMARS) - 5)


def test_a_grammar_that_leaves_no_token_does_not_reach_llamacpp():
    """It would abort on any of the fatal ones, and then serve nobody."""
    fatal = ["[z-a]", r"[\x00]", r'"a" "\x00"', r'"\UFFFFFFFF"', r"[^\x01-\xff\u0100-\U0010FFFF]"]
    fatal.append(r"[^\x00-\U0001F9A8\U0001F9AA-\U0010FFFF]")
    fine = ["[z-ab]", r"[\x00a]", "[a-]", r"[\]\n]", r"[^\x00-\x7f]", r"[^\x00-`b-\U0010FFFF]", r"[\U0001F9A9]"]
    with llama_server("-m", smollm_gguf("float32"), "-c", 256) as url, in_front_of(url) as post:
        statuses = [post(prompt="Hi", grammar=f"root ::= {each}", max_tokens=6)[0] for each in fatal + fine]
    assert statuses == [400] * len(fatal) + [200] * len(fine)


def test_a_model_of_llamacpps_router_can_be_chosen(tmp_path):
    (tmp_path / "a.gguf").symlink_to(minilm_gguf())
    (tmp_path / "b.gguf").symlink_to(smollm_gguf("float32"))
    with llama_server("--models-dir", tmp_path, "-c", 256) as url, in_front_of(url, model="b") as post:
        assert post(prompt="The capital of France is", temperature=0, max_tokens=1)[1]["choices"][0]["text"] == " Paris"
        # It did not tell the context length of a model that it had yet to load.
        assert post(prompt=[5] * 300)[1]["error"]["code"] == "context_length_exceeded"


def test_an_adapter_of_llamacpps_can_be_chosen(tmp_path):
    adapters = [smollm_lora(tmp_path / f"{name}.gguf", weight) for name, weight in [("idle", 0), ("loud", 9)]]
    fields = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 1}
    texts = []
    with llama_server("-m", smollm_gguf("float32"), "--lora", ",".join(map(str, adapters))) as url:
        for name in ("idle", "loud.gguf"):
            with in_front_of(url, model=name) as post:
                texts.append(post(**fields)[1]["choices"][0]["text"])
    assert texts[0] == " Paris" != texts[1]


def smollm_lora(path, weight):
    """An adapter of rank 1 for the last layer."""
    gguf, numpy = need("gguf"), need("numpy")
    writer, random = gguf.GGUFWriter(path, "llama"), numpy.random.default_rng(0)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 1)
    for half, shape in [("a", (1, 1536)), ("b", (576, 1))]:
        writer.add_tensor(f"blk.29.ffn_down.weight.lora_{half}", weight * random.standard_normal(shape, "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_what_llamacpps_embedding_server_cannot_do_is_the_clients_fault():
    with llama_server("-m", minilm_gguf(), "--embeddings", "-ub", 32) as url, in_front_of(url, MINILM) as post:
        status, body = post("embeddings", input="word " * 100)
        assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
        assert post(prompt="Hi")[0] == 400
