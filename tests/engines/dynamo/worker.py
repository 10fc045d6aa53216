"""A Dynamo worker on the real runtime, with a script for a model: `worker.py FOLDER MODEL_PATH NAME ENDPOINT KIND`.

For each request it reads `script.json` in the folder, and appends what happens to `events.jsonl`. A script has the
`ids` to write, and may have a `fault` that strikes after `at` of them. Its frames have the shape of a vLLM worker's.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.llm.exceptions import HttpError, InvalidArgument
from dynamo.runtime import DistributedRuntime

FOLDER, MODEL_PATH, NAME, ENDPOINT, KIND = sys.argv[1:]
ERRORS = {
    "invalid": InvalidArgument("That grammar is wrong."),
    "value": ValueError("That grammar is wrong."),
    "busy": HttpError(503, "At 10.0.0.7"),
    "limited": HttpError(429, "At 10.0.0.7"),
    "crash": RuntimeError("At 10.0.0.7"),
}


def note(event, **fields):
    with Path(FOLDER, "events.jsonl").open("a") as events:
        events.write(json.dumps({"event": event, "pid": os.getpid(), **fields}) + "\n")


async def generate(request, context):
    script = json.loads(Path(FOLDER, "script.json").read_text())
    ids, prompt = script["ids"], request["token_ids"]
    note("request", request=request)
    # A request that has migrated ends with what was written so far.
    start = max(count for count in range(len(ids)) if prompt[len(prompt) - count :] == ids[:count])
    end = min(len(ids), start + (request["stop_conditions"]["max_tokens"] or len(ids)))
    for position in range(start, end):
        if not start and position == script["at"] and (fault := script["fault"]):
            if fault in ERRORS:
                raise ERRORS[fault]
            if fault == "hang":
                await context.async_killed_or_stopped()
                note("cancelled")
            elif fault != "silence":
                yield {"token_ids": [], "finish_reason": fault}
            return
        frame = {"token_ids": [ids[position]]}
        if (alternatives := request["output_options"]["logprobs"]) is not None:
            top = [
                {"rank": 2, "token_id": ids[position], "logprob": -2.0},
                {"rank": 1, "token_id": 49, "logprob": -0.5},
            ]
            frame |= {"log_probs": [-2.0], "top_logprobs": [top[: alternatives + 1]]}
        if position in (start, end - 1):
            length = len(prompt) + 100 * len((request.get("multi_modal_data") or {}).get("image_url", ()))
            counts = {"prompt_tokens": length, "completion_tokens": 1, "total_tokens": length + 1}
            frame["completion_usage"] = {**counts, "prompt_tokens_details": {"cached_tokens": 4 + start}}
        if position == end - 1:
            frame["finish_reason"] = "stop" if end == len(ids) else "length"
        yield frame
        await asyncio.sleep(script["delay"])


async def main():
    runtime = DistributedRuntime(asyncio.get_running_loop(), os.environ["DYN_DISCOVERY_BACKEND"], "tcp")
    endpoint, config = runtime.endpoint(ENDPOINT), ModelRuntimeConfig()
    config.context_length = 512
    if KIND == "sglang":
        config.set_engine_specific("sglang_generate", "true")
        budget = {"combined_limit": 500, "reject_prompt_overflow": True, "reject_total_overflow": True}
        config.set_engine_specific("token_budget", json.dumps(budget))
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat | ModelType.Completions,
        endpoint,
        MODEL_PATH,
        NAME,
        worker_type=WorkerType.Aggregated,
        kv_cache_block_size=16,
        runtime_config=config,
    )
    await endpoint.serve_endpoint(generate)


asyncio.run(main())
