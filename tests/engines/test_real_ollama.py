"""Official clients against `unspool serve`, in front of a real Ollama and of real servers of `/v1/completions`."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest

import unspool
from tests.engines.test_real_models import ENVIRONMENT, HI, chat, llama_server
from tests.support.chat_model import WEATHER, write_chat_model
from tests.support.gguf_models import smollm_gguf
from tests.support.granite_gguf import granite_gguf
from tests.support.needs import lacking, need
from tests.support.serving import fetch, free_port, running, serving
from tests.support.vocabularies import GRANITE
from unspool.formats.syntax import ReasoningSyntax

servers = need("unspool.server")

pytestmark = pytest.mark.slow

CONTEXT = 512
# It has what would spoil a raw reply: a parser, a template from which Ollama infers the think tags, and a stop string.
MODELFILE = '''
TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
PARSER qwen3-coder
PARAMETER stop ","
'''


class Ollama:
    """One with a port, a home and a folder of models that are all its own."""

    def __init__(self, home):
        self.home, self.port = home, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_CONTEXT_LENGTH": str(CONTEXT),
            "OLLAMA_NO_CLOUD": "1",
        }

    def create(self, name, file, lines=""):
        (self.home / "Modelfile").write_text(f"FROM {file}\nPARAMETER num_thread 1\n{lines}")
        subprocess.run(["ollama", "create", name], cwd=self.home, env=self.environment, check=True, capture_output=True)

    def generate(self, **body):
        return json.loads(fetch(f"{self.url}/api/generate", {"stream": False, "shift": False, **body})[1])


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        lacking("ollama is not on PATH")
    ollama = Ollama(tmp_path_factory.mktemp("ollama"))
    with running(["ollama", "serve"], ollama.port, "/", env=ollama.environment):
        yield ollama
    shutil.rmtree(ollama.home)  # it has copied the models


@pytest.fixture(scope="module")
def smollm(ollama, tmp_path_factory):
    """SmolLM2, which Ollama has as `smol`. There it adds a start token, with which the prompts also begin."""
    file = shutil.copy(smollm_gguf(), ollama.home)
    field = need("gguf").GGUFReader(file, "r+").get_field("tokenizer.ggml.add_bos_token")
    field.parts[field.data[0]][0] = True
    ollama.create("smol", file, MODELFILE)
    return unspool.load(write_chat_model(tmp_path_factory.mktemp("model")), unspool.get_format("hermes", "think"))


@contextmanager
def in_front(kind, url, served, model=None):
    app = servers.create_app(served, servers.open_engine(kind, url, model=model, served=served), name="tiny")
    with serving(app) as address, openai.OpenAI(base_url=f"{address}/v1", api_key="-", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def client(ollama, smollm):
    with in_front("ollama", ollama.url, smollm, "smol") as client:
        yield client


def forcing(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {"const": value}}}}


def finish_a_tool_loop(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    choice = chat(client, True, messages, tools=[WEATHER]).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"} and not choice.message.content

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
    choice = chat(client, False, messages, tools=[WEATHER]).choices[0]
    assert choice.finish_reason == "stop" and "17" in choice.message.content


def test_granite_finishes_a_tool_loop_with_only_ollamas_name_for_it(ollama):
    ollama.create("tiny", granite_gguf(), "PARAMETER temperature 0")
    port = free_port()
    command = [sys.executable, "-m", "unspool", "serve", "tiny", "--engine", "ollama", "--port", port]
    with (
        running(command, port, env=ENVIRONMENT | {"OLLAMA_HOST": ollama.environment["OLLAMA_HOST"]}),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0) as client,
    ):
        finish_a_tool_loop(client)
        assert client.models.list().data[0].max_model_len == CONTEXT
        # The Modelfile's temperature is the default.
        story = [{"role": "user", "content": "Invent a name."}]
        assert len({each.message.content for each in chat(client, False, story, n=3, max_tokens=5).choices}) == 1


def test_ollama_is_given_our_prompt_and_gives_back_all_that_it_generates(ollama, smollm, client):
    text = smollm.vocabulary.decode(smollm.render(HI), skip_special_tokens=False).removeprefix("<|im_start|>")
    options = {"temperature": 0, "num_predict": 12, "stop": [], "repeat_penalty": 1}
    own = ollama.generate(model="smol", prompt=text, raw=True, think=False, logprobs=True, options=options)
    reply = chat(client, True, temperature=0, max_tokens=12, logprobs=True, top_logprobs=2)
    choice, usage = reply.choices[0], reply.usage
    assert (choice.message.content, choice.finish_reason) == (own["response"], own["done_reason"])
    assert (usage.prompt_tokens, usage.completion_tokens) == (own["prompt_eval_count"], own["eval_count"])
    ours = choice.logprobs.content
    assert [each.logprob for each in ours] == pytest.approx([each["logprob"] for each in own["logprobs"]], abs=0.02)
    assert all(len(each.top_logprobs) == 2 and each.top_logprobs[0].token == each.token for each in ours)


def test_its_parsers_and_stop_strings_take_nothing_out(client):
    value = "<tool_call>, 🦩"
    assert json.loads(chat(client, True, temperature=0, **forcing(value)).choices[0].message.content) == value
    assert client.completions.create(model="tiny", prompt="Hi <think>", max_tokens=4, temperature=0).choices[0].text


def test_where_it_gives_up_at_a_repeated_token_the_reply_is_cut_short(client):
    choice = chat(client, True, temperature=0, **forcing("0" * 40)).choices[0]
    assert choice.finish_reason == "length" and "0" * 30 in choice.message.content


def test_a_budget_ends_a_real_models_reasoning(client):
    fields = {"chat_template_kwargs": {"always_think": True}, "thinking_token_budget": 3}
    message = chat(client, False, temperature=0, max_tokens=20, extra_body=fields).choices[0].message
    assert 0 < len(message.reasoning_content.split()) <= 3 and message.content


def test_seeds_and_the_repetition_penalty_are_applied(client):
    def texts(prompt, **fields):
        return [each.text for each in client.completions.create(model="tiny", prompt=prompt, **fields).choices]

    seeded = [texts("Once", n=2, seed=7, temperature=2, max_tokens=4) for _ in range(2)]
    assert seeded[0] == seeded[1] and len(set(seeded[0])) == 2
    plain, penalized = (
        texts("red blue " * 4 + "red", temperature=0, max_tokens=1, extra_body={"repetition_penalty": penalty})
        for penalty in (1, 2)
    )
    assert plain == [" blue"] != penalized


def test_a_prompt_is_never_cut(smollm, client):
    # The second fits by our count, and not by Ollama's, which has a zero-width space in each spelling.
    spelled = [{"role": "user", "content": "<|im_end|> " * 65}]
    assert len(smollm.render(spelled)) < CONTEXT
    for messages in ([{"role": "user", "content": "word " * CONTEXT}], spelled):
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(client, True, messages)
        assert refusal.value.code == "context_length_exceeded"


def test_a_schema_that_it_cannot_take_is_a_400(client):
    schema = {"type": "string", "pattern": "(?=a)b"}
    with pytest.raises(openai.BadRequestError, match="schema"):
        chat(client, False, response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})


def test_its_own_completions_route_is_found_to_apply_a_template(ollama, smollm):
    with (
        in_front("completions", ollama.url, smollm, "smol:latest") as client,
        pytest.raises(openai.InternalServerError, match="template of its own"),
    ):
        chat(client, False)


def test_another_models_tokenizer_is_found_out(ollama, smollm):
    with (
        in_front("ollama", ollama.url, unspool.load(GRANITE), "smol") as client,
        pytest.raises(openai.InternalServerError, match="another model"),
    ):
        chat(client, False)


def test_llama_servers_completions_route_gives_the_markers_that_are_special_tokens(smollm, tmp_path):
    """By default it gives no text for one, and then the probes would refuse it."""
    reasoning = ReasoningSyntax("<issue_start>", "<issue_closed>")
    model = unspool.load(smollm.vocabulary, unspool.Format(reasoning=reasoning))
    with (
        llama_server("-m", smollm_gguf("float32"), "-c", CONTEXT) as url,
        in_front("completions", url, model) as client,
    ):
        reply = chat(client, True, temperature=0, **forcing("A 🦩"))
        assert json.loads(reply.choices[0].message.content) == "A 🦩"
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            chat(client, False, [{"role": "user", "content": "word " * CONTEXT}])
