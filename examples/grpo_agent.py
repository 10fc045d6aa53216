"""GRPO in TRL, on episodes that an unchanged openai-agents makes through unspool.

    pip install torch trl openai-agents
    python examples/grpo_agent.py

It takes one step, in a few minutes on a CPU. The engine here samples from the very weights that are trained. At
scale it is vLLM or SGLang, behind `unspool serve --episodes`, and all else stays as it is.
"""

import asyncio
import json
import socket
import tempfile
import threading
import urllib.request
import uuid
from contextlib import suppress

import torch
import uvicorn
from agents import Agent, AgentsException, ModelSettings, OpenAIResponsesModel, RunConfig, Runner, function_tool
from datasets import Dataset
from openai import AsyncOpenAI
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import unspool
from unspool.openai import BackendOutput
from unspool.server import create_app

NAME = "ibm-granite/granite-4.0-350m"
STOCK = {"rope": 12, "tar": 7}

torch.manual_seed(0)
llm = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


class Engine:
    """Samples from `llm` at temperature 1."""

    async def generate(self, prompt, sampling, index):
        result = llm.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            max_new_tokens=sampling.max_tokens,
            eos_token_id=list(sampling.stop_token_ids),
            do_sample=True,
            top_k=0,
            return_dict_in_generate=True,
            output_logits=True,
        )
        ids = result.sequences[0, len(prompt) :].tolist()
        logprobs = [logits[0].log_softmax(-1)[token].item() for token, logits in zip(ids, result.logits, strict=True)]
        yield BackendOutput(
            index, ids, logprobs, finish_reason="stop" if ids[-1] in sampling.stop_token_ids else "length"
        )

    async def context_length(self):
        return 4096

    async def check_health(self):
        pass

    async def aclose(self):
        pass


listener = socket.create_server(("127.0.0.1", 0))
URL = f"http://127.0.0.1:{listener.getsockname()[1]}"
app = create_app(unspool.load(NAME), Engine(), name="policy", episodes=True)
threading.Thread(
    target=uvicorn.Server(uvicorn.Config(app, log_level="error")).run, args=[[listener]], daemon=True
).start()


@function_tool
def stock(item: str) -> int:
    """How many of an item are in stock."""
    return STOCK.get(item.lower(), 0)


async def run_agent(question, base_url):
    """The harness. All that it knows of training is a base URL."""
    async with AsyncOpenAI(base_url=base_url, api_key="none") as client:
        model = OpenAIResponsesModel("policy", client)
        agent = Agent("clerk", model=model, tools=[stock], model_settings=ModelSettings(max_tokens=40))
        with suppress(AgentsException):  # a bad rollout is still one to learn from
            await Runner.run(agent, question, max_turns=3, run_config=RunConfig(tracing_disabled=True))


def ask_server(method, url):
    with urllib.request.urlopen(urllib.request.Request(url, method=method)) as response:
        return json.load(response)


def rollout(question):
    """One row for TRL, and what the reward needs."""
    episode = f"{URL}/episodes/{uuid.uuid4()}"
    asyncio.run(run_agent(question, f"{episode}/v1"))
    export = ask_server("GET", f"{episode}?shape=trl")
    ask_server("DELETE", episode)
    (row,) = export["sequences"]  # a harness that edits its history would give several
    print(f"{len(export['turns'])} turns, {sum(row['env_mask'])} ids sampled, logprobs within {drift(row):.1e}")
    return row | {"turns": export["turns"]}


def drift(row):
    """How far the exported logprobs are from those of one pass of transformers over the exported ids."""
    completion = torch.tensor(row["completion_ids"])
    with torch.no_grad():
        ids = torch.tensor([row["prompt_ids"] + row["completion_ids"]])
        logits = llm(ids, logits_to_keep=len(completion) + 1).logits[0, :-1]
    logprobs = logits.log_softmax(-1).gather(1, completion[:, None])[:, 0]
    return ((logprobs - torch.tensor(row["logprobs"])) * torch.tensor(row["env_mask"])).abs().max().item()


def rollout_func(prompts, trainer):
    llm.eval()
    rows = [rollout(question) for question in prompts]
    llm.train()
    return {key: [row[key] for row in rows] for key in rows[0]}


def reward(turns, item, **others):
    """For the right number, in few tokens, and with no slip in the format."""
    return [
        (str(STOCK[asked]) in (episode[-1]["message"]["content"] or ""))
        - sum(len(turn["token_ids"]) / 200 + len(turn["problems"]) / 2 for turn in episode)
        for episode, asked in zip(turns, item, strict=True)
    ]


with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        max_steps=1,
        num_generations=4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        optim="sgd",
        learning_rate=1e-4,
        activation_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tasks = Dataset.from_list([{"prompt": f"How much {item} is in stock?", "item": item} for item in STOCK])
    trainer = GRPOTrainer(llm, reward, config, tasks, rollout_func=rollout_func)
    before = llm.lm_head.weight.detach().clone()
    trainer.train()

step = trainer.state.log_history[0]
moved = (llm.lm_head.weight.detach() - before).abs().max().item()
print(f"reward {step['reward']:.2f}, gradient norm {step['grad_norm']:.2f}, weights moved by {moved:.1e}")
