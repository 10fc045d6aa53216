"""A real model's token ids in; a message out of the official `openai` client.

    pip install torch transformers openai
    python examples/generate.py

Granite answers one question and calls a tool for another. Nothing listens on a port: the client's HTTP transport hands
it unspool's bytes.
"""

import json

import httpx2
import openai
from transformers import AutoModelForCausalLM, AutoTokenizer

import unspool

NAME = "ibm-granite/granite-4.0-350m"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Get the weather", "parameters": CITY}}

tokenizer = AutoTokenizer.from_pretrained(NAME)
llm = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
model = unspool.load(NAME)


def generate(prompt):
    """The engine: the ids that follow the prompt's."""
    return llm.generate(prompt, attention_mask=prompt.new_ones(prompt.shape), max_new_tokens=40)[0, prompt.shape[1] :]


def respond(request):
    """The server: a Chat Completions request in, server-sent events out."""
    prompt = tokenizer.apply_chat_template(
        request["messages"], request.get("tools"), add_generation_prompt=True, return_tensors="pt"
    )
    chat = unspool.openai.ChatStream(model, request, prompt.input_ids)
    for token in generate(prompt.input_ids):
        yield chat.feed(token)
    yield chat.finish("stop" if chat.done else "length")


def ask(question, tools=openai.omit):
    """The client: the choice that it puts together from the stream."""

    def handle(request):
        events = respond(json.loads(request.content))
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=events)

    transport = httpx2.Client(transport=httpx2.MockTransport(handle))
    client = openai.OpenAI(base_url="http://localhost/v1", api_key="unused", http_client=transport)
    messages = [{"role": "user", "content": question}]
    with client.chat.completions.stream(model=NAME, messages=messages, tools=tools) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


if __name__ == "__main__":
    for choice in (ask("What is the capital of France?"), ask("What is the weather in Oslo?", [WEATHER])):
        print(json.dumps(choice.model_dump(exclude_none=True), ensure_ascii=False, indent=2))
