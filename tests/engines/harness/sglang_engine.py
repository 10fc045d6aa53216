"""SGLang on a CPU, with a script in place of its scheduler's process.

    ENGINE_STAGE=FOLDER python -m tests.engines.harness.sglang_engine MODEL [the flags of `sglang.launch_server`]

Its HTTP server, tokenizer manager, detokenizer, watchdog and grammar backends are its own. Stopping, the limits of the
KV pool and the count of cached tokens are the scheduler's, and so are ours.
"""

# ruff: noqa: E402

import multiprocessing
import os
import sys
from array import array
from importlib.machinery import ModuleSpec
from itertools import takewhile
from operator import eq
from unittest.mock import MagicMock

os.environ.update(SGLANG_HOST_IP="127.0.0.1")

# These look for the libraries below, and must find that they are not there.
import torch._dynamo
import torch.utils.flop_counter
import transformers

# Only its samplers are compiled, and the compiler would trip over the mocks.
torch.compile = lambda function=None, **options: function or (lambda function: function)


class Absent:
    """Gives a mock for each GPU or media library that SGLang imports, and that nothing here calls."""

    names = ("triton", "torchvision", "torchaudio", "torchcodec", "sgl_kernel", "flashinfer", "IPython", "soundfile")
    names += ("scipy", "numba", "dill", "sglang.srt.multimodal.exact_gpu_image_preprocess")

    def find_spec(self, name, path=None, target=None):
        if name in self.names or name.partition(".")[0] in self.names:
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        module = MagicMock(name=spec.name, __version__="0")
        module.runtime.driver.active.get_current_target().backend = "cpu"
        return module

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Absent())

import msgspec
import zmq
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.constrained.base_grammar_backend import InvalidGrammarObject, create_grammar_backend
from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.managers import io_struct as messages
from sglang.srt.managers.incremental_detokenize import DetokenizeHeader
from sglang.srt.managers.utils import get_request_length_limits
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from tests.engines.harness.script import ALTERNATIVES, LOGPROB, VECTOR, Stage, take_a_step

SCHEDULING = ["cache_salt", "extra_key", "priority", "session_id", "return_logprob", "top_logprobs_num"]
GRAMMARS = {"json_schema": "json", "ebnf": "ebnf", "regex": "regex", "structural_tag": "structural_tag"}


class Generation:
    def __init__(self, request, player, grammar, limit, stop_ids):
        self.request = request
        self.player = player
        self.count = 0
        self._grammar = grammar
        self._limit = limit
        self._stop_ids = stop_ids

    def step(self, vocabulary_size):
        """The next token, and why it is the last, if it is."""
        mask = None
        if self._grammar:
            mask = self._grammar.allocate_vocab_mask(vocabulary_size, 1, "cpu")
            self._grammar.fill_vocab_mask(mask, 0)
        token = self.player.next(None if mask is None else mask[0].tolist())
        if self._grammar:
            self._grammar.accept_token(token)
        self.count += 1
        if token in self._stop_ids:
            return token, {"type": "stop", "matched": token}
        return token, {"type": "length", "length": self.count} if self.count == self._limit else None


class Scheduler:
    def __init__(self, arguments, ports):
        self._stage = Stage()
        self._model = model = ModelConfig.from_server_args(arguments)
        self._end_ids = set(model.hf_eos_token_id or ())
        pool = arguments.max_total_tokens or model.context_len
        limits = get_request_length_limits(model.context_len, pool, dllm_block_size=0, num_reserved_tokens=0)
        self.info = {"status": "ready", "max_req_len": limits[0], "max_req_input_len": limits[1]}
        if model.is_generation:
            tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model_path)
            self._grammars = create_grammar_backend(arguments, tokenizer, model.vocab_size, self._end_ids)
        self._generations = {}
        self._prompts = []
        context = zmq.Context()
        self._inputs, self._replies, self._outputs = map(context.socket, [zmq.PULL, zmq.PUSH, zmq.PUSH])
        self._inputs.connect(ports.scheduler_input_ipc_name)
        self._replies.connect(ports.tokenizer_ipc_name)
        self._outputs.connect(ports.detokenizer_ipc_name)

    def run(self):
        while True:
            while not self._generations or self._inputs.poll(0):
                self._receive(messages.sock_recv(self._inputs))
            take_a_step(each.player for each in self._generations.values())
            for generation in list(self._generations.values()):
                self._step(generation)

    def _receive(self, message):
        match message:
            case messages.TokenizedGenerateReqInput():
                self._begin(message)
            case messages.TokenizedEmbeddingReqInput():
                fields = {"embeddings": [VECTOR], "finished_reasons": [{"type": "length", "length": 0}]}
                self._send(messages.BatchEmbeddingOutput, message, **fields)
            case messages.BatchTokenizedEmbeddingReqInput():
                for each in message.batch:
                    self._receive(each)
            case messages.AbortReq():
                for name in list(filter(message.matches, self._generations)):
                    self._end(name)
                    messages.sock_send(self._replies, messages.AbortReq(rid=name))
            case messages.GetInternalStateReq():
                messages.sock_send(self._replies, messages.GetInternalStateReqOutput(internal_state={}))

    def _begin(self, request):
        parameters, prompt, grammar = request.sampling_params, list(request.input_ids), None
        for field, kind in GRAMMARS.items():
            if text := getattr(parameters, field):
                grammar = self._grammars._init_value_dispatch((kind, text), request.require_reasoning)
        if isinstance(grammar, InvalidGrammarObject):
            reason = {"type": "abort", "message": grammar.error_message, "status_code": 400}
            messages.sock_send(self._replies, messages.AbortReq(rid=request.rid, finished_reason=reason))
            return
        stop_ids = sorted(parameters.stop_token_ids or ())
        noted = msgspec.structs.asdict(parameters) | {name: getattr(request, name) for name in SCHEDULING}
        noted["stop_token_ids"] = stop_ids
        player = self._stage.begin(request.rid, min(self._end_ids), prompt=prompt, lora=request.lora_name, **noted)
        limit = min(parameters.max_new_tokens or sys.maxsize, self.info["max_req_len"] - len(prompt))
        self._generations[request.rid] = Generation(request, player, grammar, limit, {*self._end_ids, *stop_ids})

    def _step(self, generation):
        request = generation.request
        token, reason = generation.step(self._model.vocab_size)
        top = ALTERNATIVES[: request.top_logprobs_num]
        header = DetokenizeHeader(
            prompt_tail_ids=request.input_ids[-5:],
            skip_special_tokens=True,
            spaces_between_special_tokens=True,
            no_stop_trim=False,
            http_worker_ipc=None,
        )
        self._send(
            messages.BatchTokenIDOutput,
            request,
            is_first=generation.count == 1,
            detokenize_headers=[header if generation.count == 1 else None],
            finished_reasons=[reason],
            output_ids_flat=array("q", [token]),
            output_ids_offsets=[0, 1],
            completion_tokens=[generation.count],
            reasoning_tokens=[0],
            output_token_logprobs_val=[[LOGPROB]],
            output_token_logprobs_idx=[[token]],
            output_top_logprobs_val=[[[logprob for _, logprob in top]]],
            output_top_logprobs_idx=[[[other for other, _ in top]]],
        )
        if reason:
            self._end(request.rid)

    def _end(self, name):
        del self._generations[name]
        self._stage.end(name)

    def _send(self, kind, request, is_first=True, **fields):
        stats = None
        if is_first:
            prompt = list(request.input_ids)
            cached = max((_shared(prompt[:-1], other) for other in self._prompts), default=0)
            self._prompts = [*self._prompts[-15:], prompt]
            counts = dict.fromkeys(["retraction_count", "image_tokens", "audio_tokens", "video_tokens"], 0)
            stats = _filled(messages.RequestOutputStats, prompt_tokens=len(prompt), cached_tokens=cached, **counts)
        messages.sock_send(self._outputs, _filled(kind, rids=[request.rid], request_stats=[stats], **fields))


def _shared(one, other):
    """The length of their common prefix."""
    return sum(takewhile(bool, map(eq, one, other)))


def _filled(kind, **fields):
    """A message with None in each field that is required and not given."""
    return kind(**{field.name: None for field in msgspec.structs.fields(kind) if field.required} | fields)


def run_scheduler(arguments, ports, gpu, tp_rank, pp_rank, dp_rank, pipe):
    scheduler = Scheduler(arguments, ports)
    pipe.send(scheduler.info)
    scheduler.run()


def main(arguments):
    # It would spawn new interpreters, which import everything again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *arguments, **options: None
    flags = ["--model-path", *arguments, "--host", "127.0.0.1", "--device", "cpu", "--skip-server-warmup"]
    sys.argv[1:] = flags
    load_plugins()
    launch_server(prepare_server_args(flags), run_scheduler_process_func=run_scheduler)


if __name__ == "__main__":
    main(sys.argv[1:])
