"""A tool loop on a real model, ids in and ids out, with the loss mask that a trainer needs.

pip install torch transformers
python examples/tool_loop.py
"""

import json
from itertools import groupby

import torch
from transformers import AutoModelForCausalLM

import unspool

NAME = "ibm-granite/granite-4.0-350m"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Get the weather", "parameters": CITY}}
FORECASTS = {"Oslo": "-3 C, snow", "Rome": "14 C, sun"}

llm = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
model = unspool.load(NAME)


def generate(ids):
    """The engine: the ids that follow these."""
    prompt = torch.tensor([ids])
    options = {"attention_mask": torch.ones_like(prompt), "eos_token_id": model.stop_ids, "max_new_tokens": 40}
    return llm.generate(prompt, **options)[0, len(ids) :]


def run(call):
    forecast = FORECASTS.get(json.loads(call.arguments).get("city"), "No such city.")
    return {"role": "tool", "tool_call_id": call.id, "content": forecast}


questions = [{"role": "user", "content": f"What is the weather in {city}?"} for city in FORECASTS]
talk = model.conversation([questions.pop(0)], [WEATHER])
for _ in range(8):
    message = talk.add_output(generate(talk.ids))
    if not (message.tool_calls or questions):
        break
    talk.add_messages([run(call) for call in message.tool_calls] or [questions.pop(0)])

for sampled, pairs in groupby(zip(talk.mask(), talk.ids, strict=True), key=lambda pair: pair[0]):
    ids = [token for _, token in pairs]
    text = model.vocabulary.decode(ids, skip_special_tokens=False)
    print(f"{sampled:d} x {len(ids):3}  {text if len(text) < 160 else '...' + text[-110:]!r}")
