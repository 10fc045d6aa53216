"""vLLM's gRPC servicer, as far as smg uses it."""

import grpc
from smg_grpc_proto import vllm_engine_pb2 as messages
from smg_grpc_proto import vllm_engine_pb2_grpc as service

from frontends.engines.batch import CONTEXT, NAME, Batch


class _Servicer(service.VllmEngineServicer):
    def __init__(self, batch: Batch, model: str) -> None:
        self._batch, self._model = batch, model

    async def Generate(self, request, context):
        sampling, prompt_tokens, written = request.sampling_params, len(request.tokenized.input_ids), 0
        async for ids, reason in self._batch.generate(sampling.seed, sampling.max_tokens or None):
            written += len(ids)
            counts = {"prompt_tokens": prompt_tokens, "completion_tokens": written}
            yield messages.GenerateResponse(chunk={"token_ids": ids, **counts})
            if reason:
                yield messages.GenerateResponse(complete={"finish_reason": reason, **counts})

    async def GetModelInfo(self, request, context):
        return messages.GetModelInfoResponse(
            model_path=self._model, served_model_name=NAME, is_generation=True, max_context_length=CONTEXT
        )

    async def HealthCheck(self, request, context):
        return messages.HealthCheckResponse(healthy=True)

    async def GetServerInfo(self, request, context):
        return messages.GetServerInfoResponse(server_type="vllm-grpc")

    async def GetLoads(self, request, context):
        return messages.GetLoadsResponse()

    async def Abort(self, request, context):
        return messages.AbortResponse()


async def serve(batch: Batch, port: int, model: str) -> None:
    server = grpc.aio.server()
    service.add_VllmEngineServicer_to_server(_Servicer(batch, model), server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print("Ready", flush=True)
    await server.wait_for_termination()
