"""A worker on Dynamo's own runtime. The frontend finds it through the folder that the environment names."""

import asyncio

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

from frontends.engines.batch import CONTEXT, NAME, Batch


async def serve(batch: Batch, port: int, model: str) -> None:
    async def generate(request):
        seed, max_tokens = request["sampling_options"]["seed"], request["stop_conditions"]["max_tokens"]
        async for ids, reason in batch.generate(seed, max_tokens):
            yield {"token_ids": ids, "finish_reason": reason} if reason else {"token_ids": ids}

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint, config = runtime.endpoint("dynamo.backend.generate"), ModelRuntimeConfig()
    config.context_length, config.tool_call_parser = CONTEXT, "hermes"
    settings = {"worker_type": WorkerType.Aggregated, "runtime_config": config, "ignore_weights": True}
    await register_model(ModelInput.Tokens, ModelType.Chat, endpoint, model, NAME, **settings)
    print("Ready", flush=True)
    await endpoint.serve_endpoint(generate)
