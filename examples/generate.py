"""A real model's token ids in; a message out of the official `openai` client.

    pip install torch transformers openai
    python examples/generate.py

SmolLM2-135M-Instruct answers once freely. It is too small to reason or to call tools, so the second time its
choice of tokens is steered. Nothing listens on a port: the client's HTTP transport hands it unspool's bytes.
"""

import json

import httpx2
import openai
from transformers import AutoModelForCausalLM, AutoTokenizer

import unspool

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEERED_TURN = """<think>
Check the weather ⛅ first, then tell Ada.
</think>
<tool_call>
{"name": "weather", "arguments": {"city": "Tromsø 🇳🇴"}}
</tool_call>
<tool_call>
{"name": "notify", "arguments": {"text": "Bring skis 🎿"}}
</tool_call><|im_end|>"""

tokenizer = AutoTokenizer.from_pretrained(NAME)
llm = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
model = unspool.load(NAME, format=unspool.get_format(calls="hermes", reasoning="think"))


def generate(prompt, steer_to):
    """The engine: the ids that follow the prompt's."""
    options = {"max_new_tokens": 40}
    if steer_to:
        wanted = tokenizer.encode(steer_to)
        options["max_new_tokens"] = len(wanted)
        options["prefix_allowed_tokens_fn"] = lambda _, ids: [wanted[len(ids) - prompt.shape[1]]]
    return llm.generate(prompt, attention_mask=prompt.new_ones(prompt.shape), **options)[0, prompt.shape[1] :]


def respond(request, steer_to):
    """The server: a Chat Completions request in, server-sent events out."""
    prompt = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_tensors="pt")
    chat = unspool.openai.ChatStream(model, request, prompt.input_ids)
    for token in generate(prompt.input_ids, steer_to):
        yield chat.feed(token)
    yield chat.finish("stop" if chat.done else "length")


def ask(question, tools=openai.omit, steer_to=None):
    """The client: the choice that it puts together from the stream."""

    def handle(request):
        events = respond(json.loads(request.content), steer_to)
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=events)

    transport = httpx2.Client(transport=httpx2.MockTransport(handle))
    client = openai.OpenAI(base_url="http://localhost/v1", api_key="unused", http_client=transport)
    messages = [{"role": "user", "content": question}]
    with client.chat.completions.stream(model=NAME, messages=messages, tools=tools) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


def tool(name, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


if __name__ == "__main__":
    free = ask("What is the capital of France?")
    steered = ask("Can Ada ski in Tromsø today?", [tool("weather", "city"), tool("notify", "text")], STEERED_TURN)
    for choice in (free, steered):
        print(json.dumps(choice.model_dump(exclude_none=True), ensure_ascii=False, indent=2))
