"""Stand-ins for vLLM, SGLang and llama-server that play a script in each one's wire format.

They are for quick tests of the server, and for faults that the real engines cannot be made to show. What an adapter
sends is tested on the real ones, in tests/engines.
"""

import asyncio
import json
import threading
from contextlib import suppress

from tests.support.needs import need

need("starlette")

from starlette.applications import Starlette  # noqa: E402
from starlette.responses import JSONResponse, StreamingResponse  # noqa: E402
from starlette.routing import Route  # noqa: E402

# Besides ids, a script may hold a float of seconds or a `threading.Event` to wait for, a frame's bytes, and these:
HANG = "hang"  # silence for ever
PING = "ping"  # comments for ever
DROP = "drop"  # the connection breaks
END = "end"  # the body ends properly, but with no finish reason
FAIL = "fail"  # the engine's own error frame
ABORT = "abort"  # the engine gives the request up
GARBAGE = "garbage"  # a frame that is not JSON

# Every position has these alternatives, and the chosen token is less likely than both.
ALTERNATIVES = [(100, -0.25), (101, -0.5)]
LOGPROB = -3.0


class ScriptedEngine:
    """Set `script` to the steps of every generation, or to a function from the request's body to them.

    `bodies` are the requests so far, `active` counts open generations and `sent` counts tokens.
    """

    name = path = prompt_field = None

    def __init__(self):
        self.reset()
        routes = [Route(self.path, self._generate, methods=["POST"]), Route("/v1/models", self._models)]
        routes += [Route(self.embed_path, self._embed, methods=["POST"]), Route("/health", self._health)]
        self.app = Starlette(routes=routes)

    def reset(self):
        self.script = []
        self.status = 200
        self.piece = None  # how many characters of a frame go into one write
        self.context = 8192
        self.models = None  # the entries of /v1/models, if not the one model's
        self.lookups = 0
        self.bodies = []
        self.headers = None
        self.active = self.sent = 0

    @property
    def prompts(self):
        return [body[self.prompt_field] for body in self.bodies]

    async def _health(self, request):
        return JSONResponse({}, self.status)

    async def _models(self, request):
        self.lookups += 1
        return JSONResponse({"object": "list", "data": self.models or [{"id": "upstream-name", **self.card()}]})

    def card(self):
        return {"max_model_len": self.context}

    async def _embed(self, request):
        body = await request.json()
        self.bodies.append(body)
        return JSONResponse(self.embeddings(body, lambda ids: [0.6, 0.0, 0.8] if len(ids) % 2 else [0.0, 1.0, 0.0]))

    async def _generate(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers = request.headers
        try:
            limit = self.limit(body)
        except ValueError as error:
            return self.refuse(str(error))
        if self.status != 200:
            return JSONResponse(self.error("scripted refusal", self.status), self.status)
        script = self.script(body) if callable(self.script) else self.script
        return StreamingResponse(self._play(body, script, limit), media_type="text/event-stream")

    async def _play(self, body, script, limit):
        self.active += 1
        ids = []
        try:
            for step in script:
                if len(ids) == limit:
                    break
                if isinstance(step, int):
                    ids.append(step)
                    self.sent += 1
                    text = frames(self.token(body, ids))
                    for start in range(0, len(text), self.piece or 2**30):
                        yield text[start : self.piece and start + self.piece]
                        await asyncio.sleep(0.001 if self.piece else 0)
                elif isinstance(step, bytes):
                    yield b"data: %b\n\n" % step
                elif isinstance(step, float):
                    await asyncio.sleep(step)
                elif isinstance(step, threading.Event):
                    while not step.is_set():
                        await asyncio.sleep(0.005)
                else:
                    async for data in self._fault(step, body, ids):
                        yield data
                    return
            yield frames(self.finish(body, ids, "length" if len(ids) == limit else "stop"))
        finally:
            self.active -= 1

    async def _fault(self, fault, body, ids):
        if fault == DROP:
            await asyncio.sleep(0.05)
            raise ConnectionAbortedError("scripted")
        while fault in (HANG, PING):
            await asyncio.sleep(0.02)
            yield ":\n\n" if fault == PING else ""
        if fault == FAIL:
            yield frames([self.error("scripted failure", 500), *self.closing])
        if fault == ABORT:
            yield frames(self.abort(body, ids))
        if fault == GARBAGE:
            yield "data: <html>\n\n"

    closing = ("[DONE]",)

    def error(self, message, status):
        return {"error": {"message": message, "type": "scripted", "code": status}}

    def refuse(self, message):
        return JSONResponse(self.error(message, 400), 400)

    def abort(self, body, ids):
        return self.finish(body, ids, "abort")


def frames(items):
    return "".join(f"data: {item if isinstance(item, str) else json.dumps(item)}\n\n" for item in items)


def require(condition, message):
    if not condition:
        raise ValueError(message)


class Vllm(ScriptedEngine):
    name, path, embed_path, prompt_field = "vllm", "/v1/completions", "/v1/embeddings", "prompt"

    def limit(self, body):
        limit = 16 if body.get("max_tokens") is None else body["max_tokens"]
        require(body.get("stream") is True, "this stand-in only streams")
        require(limit >= 1 and len(body["prompt"]) + limit <= (self.context or 8192), "max_tokens does not fit")
        require(0 < body.get("top_p", 1) <= 1, "top_p must be in (0, 1]")
        return limit

    def token(self, body, ids):
        choice = self._choice(body, ids[-1:], None)
        if len(ids) == 1 and body.get("return_token_ids"):
            choice["prompt_token_ids"] = body["prompt"]
        return [{"object": "text_completion", "choices": [choice]}]

    def finish(self, body, ids, reason):
        return [{"object": "text_completion", "choices": [self._choice(body, [], reason)]}, "[DONE]"]

    def _choice(self, body, ids, reason):
        token_ids = ids if body.get("return_token_ids") else None
        choice = {"index": 0, "text": "?", "logprobs": None, "finish_reason": reason, "token_ids": token_ids}
        if (count := body.get("logprobs")) is not None:
            spell = "token_id:{}".format if body.get("return_tokens_as_token_ids") else "text {}".format
            choice["logprobs"] = {
                "tokens": [spell(i) for i in ids],
                "token_logprobs": [LOGPROB for _ in ids],
                "top_logprobs": [{spell(t): p for t, p in [(i, LOGPROB), *ALTERNATIVES[:count]]} for i in ids],
                "text_offset": [0 for _ in ids],
            }
        return choice

    def embeddings(self, body, vector):
        return {"data": [{"index": i, "embedding": vector(ids)} for i, ids in enumerate(body["input"])]}


class Sglang(ScriptedEngine):
    name, path, embed_path, prompt_field = "sglang", "/generate", "/encode", "input_ids"
    incremental = False

    def limit(self, body):
        parameters = body["sampling_params"]
        limit = parameters.get("max_new_tokens", 128)
        room = self.context - 1 - len(body["input_ids"])
        require(limit is None or limit <= room, "Requested token count exceeds the model's maximum context length.")
        return room if limit is None else limit

    def refuse(self, message):
        """It has begun to stream by the time that it checks a request."""
        return StreamingResponse([frames([self.error(message, 400), "[DONE]"])], media_type="text/event-stream")

    def token(self, body, ids):
        return [self._frame(body, ids, ids[-1:] if self.incremental else ids, None)]

    def finish(self, body, ids, reason):
        return [self._frame(body, ids, [] if self.incremental else ids, {"type": reason}), "[DONE]"]

    def abort(self, body, ids):
        """In the incremental mode, this frame repeats the last id."""
        reason = {"type": "abort", "message": "Aborted", "status_code": None}
        return [self._frame(body, ids, ids[-1:] if self.incremental else ids, reason), "[DONE]"]

    def _frame(self, body, ids, shown, reason):
        meta = {"finish_reason": reason, "prompt_tokens": len(body["input_ids"]), "completion_tokens": len(ids)}
        if body.get("return_logprob"):
            meta["output_token_logprobs"] = [[LOGPROB, i, None] for i in shown]
            if count := body.get("top_logprobs_num"):
                meta["output_top_logprobs"] = [[[p, t, None] for t, p in ALTERNATIVES[:count]] for _ in shown]
        return {"text": "?", "output_ids": list(shown), "meta_info": meta}

    def embeddings(self, body, vector):
        return [{"embedding": vector(ids), "meta_info": {"prompt_tokens": len(ids)}} for ids in body["input_ids"]]


class IncrementalSglang(Sglang):
    incremental = True


class LlamaCpp(ScriptedEngine):
    """It needs the `vocabulary`, to drop the ids that end inside a character as the real one does."""

    name, path, embed_path, prompt_field = "llamacpp", "/completion", "/embedding", "prompt"
    closing = ()

    def __init__(self, vocabulary):
        super().__init__()
        self._vocabulary = vocabulary

    def card(self):
        return {"meta": {"n_ctx": self.context}}

    def limit(self, body):
        require(body.get("repeat_last_n", 0) >= 0, "repeat_last_n must be 0 or more")  # as in newer builds
        limit = body.get("n_predict", -1)
        return self.context - len(body["prompt"]) if limit == -1 else max(limit, 1)

    def token(self, body, ids):
        for start in range(len(ids) - 1, max(len(ids) - 5, -1), -1):
            with suppress(UnicodeDecodeError):
                text = b"".join(map(self._vocabulary.token_bytes, ids[start:])).decode()
                frame = {"content": text, "tokens": ids[-1:], "stop": False, "tokens_predicted": len(ids)}
                if count := body.get("n_probs"):
                    top = [{"id": t, "logprob": p} for t, p in ALTERNATIVES[:count]]
                    frame["completion_probabilities"] = [{"id": ids[-1], "logprob": LOGPROB, "top_logprobs": top}]
                return [frame]
        return []

    def finish(self, body, ids, reason):
        kind = "limit" if reason == "length" else "eos"
        return [{"content": "", "tokens": [], "stop": True, "stop_type": kind, "tokens_predicted": len(ids)}]

    def abort(self, body, ids):
        return []

    def embeddings(self, body, vector):
        return [{"index": i, "embedding": [vector(ids)]} for i, ids in enumerate(body["content"])]
