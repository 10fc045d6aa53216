import asyncio
from collections.abc import AsyncIterator
from functools import cache
from pathlib import Path
from typing import Any

from trial import REQUEST, STOP, Answer, Trial
from vllm.entrypoints.generate.base.protocol import RequestResponseMetadata
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.parser import ParserManager
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor

from contenders import Reader


def parse(trial: Trial) -> Reader:
    workload, keep = trial.workload, trial.keep
    request, tokenizer = _request(trial)
    parser = _parser_class(workload.calls)(tokenizer, request.tools)
    steps = trial.id_steps()
    for text, ids in trial.start(list(zip(trial.text_steps(), steps, strict=True))):
        keep(parser.parse_delta(text, ids, request, prompt_token_ids=workload.prompt_ids, finished=ids is steps[-1]))
    trial.stop()
    return lambda: Answer.from_deltas(delta.model_dump() for delta in trial.outputs if delta)


def whole(trial: Trial) -> Reader:
    """The real output processor feeds the real chunk generator. The queue between them, and all stats, are left out."""
    request, tokenizer = _request(trial)
    processor = OutputProcessor(tokenizer, collect_stats=False)
    processor.add_request(_engine_request(trial.workload.prompt_ids, request), None)
    inputs = [[EngineCoreOutput("bench", ids)] for ids in trial.id_steps()]
    inputs[-1][0].finish_reason = FinishReason.STOP

    async def engine() -> AsyncIterator[Any]:
        for outputs in trial.start(inputs):
            for result in processor.process_outputs(outputs).request_outputs:
                yield result

    async def client() -> None:
        keep, metadata = trial.keep, RequestResponseMetadata(request_id="bench")
        generate = _serving(trial.workload.calls).chat_completion_stream_generator
        async for frame in generate(request, engine(), "chatcmpl-bench", "bench", [], tokenizer, metadata):
            keep(frame)
        trial.stop()

    asyncio.run(client())
    return lambda: Answer.from_frames("".join(trial.outputs))


def _request(trial: Trial) -> tuple[ChatCompletionRequest, Any]:
    request, tokenizer = ChatCompletionRequest(**REQUEST), _tokenizer(trial.workload.tokenizer)
    return _parser_class(trial.workload.calls)(tokenizer, request.tools).adjust_request(request), tokenizer


def _engine_request(prompt_ids: list[int], request: ChatCompletionRequest) -> EngineCoreRequest:
    sampling = SamplingParams(
        max_tokens=None,
        stop=[STOP],
        output_kind=RequestOutputKind.DELTA,
        skip_special_tokens=request.skip_special_tokens,
    )
    unused = dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"])
    return EngineCoreRequest(
        "bench", prompt_ids, sampling_params=sampling, arrival_time=0.0, external_req_id="bench", **unused
    )


def _serving(calls: str) -> OpenAIServingChat:
    """`__init__` wants an engine. These are the attributes that streaming reads."""
    serving = object.__new__(OpenAIServingChat)
    vars(serving).update(
        parser_cls=_parser_class(calls),
        response_role="assistant",
        enable_auto_tools=True,
        _include_reasoning_tokens_details=True,
        enable_force_include_usage=False,
        enable_log_outputs=False,
        enable_per_request_metrics=False,
        enable_prompt_tokens_details=False,
        model_config=None,
        system_fingerprint=None,
    )
    return serving


@cache
def _parser_class(calls: str) -> Any:
    return ParserManager.get_parser(calls, "qwen3", True)


@cache
def _tokenizer(folder: Path) -> Any:
    return get_tokenizer(str(folder))
