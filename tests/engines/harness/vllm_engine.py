"""vLLM on a CPU, with a script in place of its workers. All else is its own: frontends, scheduler, cache and grammars.

    ENGINE_STAGE=FOLDER python -m tests.engines.harness.vllm_engine MODEL [the flags of `vllm serve`]

With `--headless --data-parallel-rpc-port PORT` only the engine core runs, and with VLLM_USE_RUST_FRONTEND=1 the
frontend is the Rust one. `Stage(FOLDER).set` must have given a script before the first request.
"""

# ruff: noqa: E402

import os
import sys
from concurrent.futures import Future
from unittest.mock import MagicMock

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", VLLM_WORKER_MULTIPROC_METHOD="fork")

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The original sets up workers and kernels that this wheel lacks."""


vllm.platforms._current_platform = Platform()

import msgspec
import numpy
import torch
import vllm.entrypoints.cli.serve  # now, so that servers forked from this process need not
import vllm.model_executor.models.registry
from vllm.entrypoints.cli.main import main as vllm_main
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

from tests.engines.harness.script import ALTERNATIVES, LOGPROB, VECTOR, Stage, take_a_step

# A new interpreter would import everything again, and without our platform.
vllm.model_executor.models.registry._run_in_subprocess = lambda work: work()

# LLaVA's module imports this, which needs torchvision, and calls it only for another kind of model.
sys.modules["transformers.models.pixtral.image_processing_pixtral"] = MagicMock()

# What the scheduler is told of a request, and keeps from its workers.
SCHEDULING = ["cache_salt", "priority", "session_id"]
LAYER = AttentionSpec(block_size=16, num_kv_heads=1, head_size=8, dtype=torch.float16)
CACHE_TOKENS = 2**21

scheduling = {}


def add_request(scheduler, request, add=Scheduler.add_request):
    scheduling[request.request_id] = {name: getattr(request, name, None) for name in SCHEDULING}
    add(scheduler, request)


Scheduler.add_request = add_request


class ScriptedExecutor(Executor):
    def _init_executor(self):
        self._stage = Stage()
        self._requests = {}
        self._players = {}
        self._scheduled = []
        self._due = set()  # those of them whose prompts are all computed
        self._pools = self.model_config.runner_type == "pooling"

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def check_health(self):
        pass

    def compile_or_warm_up_model(self):
        return []

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        answers = {
            "get_supported_tasks": ("embed",) if self._pools else ("generate",),
            "get_supported_kv_cache_layouts": ["LBNHC"],
            "get_kv_cache_layer_configs": {"layer": FullAttentionManager.layer_config(LAYER)},
            "determine_available_memory": CACHE_TOKENS // LAYER.block_size * LAYER.page_size_bytes,
            "add_lora": True,
        }
        return _answer([answers.get(method)], non_block)

    def execute_model(self, scheduler_output, non_block=False):
        for name in scheduler_output.finished_req_ids & self._requests.keys():
            del self._requests[name], self._players[name]
            self._stage.end(name)
        cached = scheduler_output.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request in scheduler_output.scheduled_new_reqs:
            computed[request.req_id] = request.num_computed_tokens
            if request.req_id not in self._requests:  # else it was preempted, and goes on
                self._begin(request)
        counts = scheduler_output.num_scheduled_tokens
        self._scheduled = list(counts)
        self._due = {name for name in counts if computed[name] + counts[name] >= self._requests[name].prompt_len}
        if counts and not self._pools:
            return _answer(None, non_block)
        vectors = [torch.tensor(VECTOR) if name in self._due else None for name in counts]
        return _answer(ModelRunnerOutput(self._scheduled, pooler_output=vectors), non_block)

    def sample_tokens(self, grammar_output, non_block=False):
        masks = {}
        if grammar_output:
            masks = dict(zip(grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask, strict=True))
        take_a_step(self._players.values())
        names = self._scheduled
        tokens = [[self._players[name].next(masks.get(name))] if name in self._due else [] for name in names]
        counts = [count for name in names if (count := self._requests[name].sampling_params.logprobs) is not None]
        return _answer(ModelRunnerOutput(names, tokens, _logprobs(tokens, max(counts)) if counts else None), non_block)

    def _begin(self, request):
        parameters, lora = request.sampling_params, request.lora_request
        self._requests[request.req_id] = request
        self._players[request.req_id] = self._stage.begin(
            request.req_id,
            self.model_config.hf_config.eos_token_id,
            prompt=list(request.prompt_token_ids),
            lora=lora and lora.lora_name,
            **scheduling.pop(request.req_id),
            **(msgspec.structs.asdict(parameters) if parameters else {}),
        )


def _logprobs(tokens, count):
    """A row for each request: its token, then the likeliest."""
    rows = [[(each[0] if each else 0, LOGPROB), *ALTERNATIVES[:count]] for each in tokens]
    table = numpy.array(rows)
    ranks = numpy.full(len(rows), len(ALTERNATIVES) + 1, numpy.int32)
    return LogprobsLists(table[..., 0].astype(numpy.int32), table[..., 1].astype(numpy.float32), ranks)


def _answer(value, non_block):
    if not non_block:
        return value
    future = Future()
    future.set_result(value)
    return future


def main(arguments):
    executor = f"{__name__}.{ScriptedExecutor.__name__}"
    sys.argv = ["vllm", "serve", *arguments, "--host", "127.0.0.1", "--enforce-eager"]
    sys.argv += ["--distributed-executor-backend", executor]
    vllm_main()


if __name__ == "__main__":
    main(sys.argv[1:])
