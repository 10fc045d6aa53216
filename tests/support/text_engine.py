"""A stand-in for Ollama and for a server with `/v1/completions`, which tokenizes for real and plays a script.

It is for quick tests, and for faults that the real ones cannot be made to show. Those run in test_real_ollama.py.
"""

import json

from tests.support.needs import need

need("starlette")

from starlette.applications import Starlette  # noqa: E402
from starlette.responses import JSONResponse, StreamingResponse  # noqa: E402
from starlette.routing import Route  # noqa: E402

NAME = "tiny:latest"


class TextEngine:
    """Each of `scripts` is one generation's text, which goes out a token at a time, or a list of its pieces.

    `bodies` are the streamed requests so far, and `probes` the others. The remaining attributes are its faults.
    """

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.scripts, self.bodies, self.probes = [], [], []
        self.template = "{}"
        self.reads_special_tokens = self.keeps_special_tokens = self.obeys_bias = self.tells_usage = True
        self.context = 2048  # None if it does not tell
        self.cuts_at = None
        self.version = "0.24.0"
        self.shown = {"capabilities": ["completion"]}
        self.obeys_penalty = True
        self.loads = 0
        self.reason = "stop"  # None if a stream just ends
        routes = [Route(path, self._generate, methods=["POST"]) for path in ("/api/generate", "/v1/completions")]
        routes += [Route("/api/show", self._show, methods=["POST"]), Route("/{path:path}", self._describe)]
        self.app = Starlette(routes=routes)

    def ids(self, prompt):
        """The ids that the model would be given."""
        self.tokenizer.encode_special_tokens = not self.reads_special_tokens
        return self.tokenizer.encode(self.template.format(prompt)).ids[: self.cuts_at]

    async def _describe(self, request):
        models = [{"name": NAME, "digest": "d", "context_length": self.context}]
        cards = [{"id": NAME, "max_model_len": self.context}]
        return JSONResponse({"version": self.version, "models": models, "data": cards})

    async def _show(self, request):
        if (await request.json())["model"] in (NAME, "tiny"):
            return JSONResponse(self.shown)
        return JSONResponse({"error": "model not found"}, 404)

    async def _generate(self, request):
        body, is_ollama = await request.json(), "api" in request.url.path
        if "prompt" not in body:
            self.loads += 1
            return JSONResponse({"response": "", "done": True, "done_reason": "load"})
        prompt = self.ids(body["prompt"])
        limit = body["options"]["num_predict"] if is_ollama else body["max_tokens"]
        frame = _line if is_ollama else _chunk

        if not body.get("stream", is_ollama):
            self.probes.append(body)
            favoured = list(map(int, body.get("logit_bias", ()))) if self.obeys_bias else []
            ids = ((favoured or prompt[-2:]) * limit)[:limit]  # a model goes on with a pattern
            if is_ollama and body["options"]["repeat_penalty"] > 1 and not self.obeys_penalty:
                ids = prompt[-3:-2]
            usage = (len(prompt), limit) if self.tells_usage else None
            return JSONResponse(frame("".join(self._pieces(ids)), "length", usage))

        self.bodies.append(body)
        script = self.scripts.pop(0)
        ids = self.tokenizer.encode("".join(script)).ids
        pieces = self._pieces(ids[:limit] if limit > 0 else ids) if isinstance(script, str) else script
        frames = [frame(piece, None, None) for piece in pieces]
        if self.reason:
            reason, count = ("length", limit) if 0 < limit <= len(ids) else (self.reason, len(ids) + 1)
            frames.append(frame("", reason, (len(prompt), count)))
        lines = [f"{json.dumps(each)}\n" if is_ollama else f"data: {json.dumps(each)}\n\n" for each in frames]
        return StreamingResponse(_in_parts("".join(lines)))

    def _pieces(self, ids):
        pieces, held = [], []
        for token in ids:
            held.append(token)
            if "\ufffd" not in (text := self.tokenizer.decode(held, not self.keeps_special_tokens)):
                pieces.append(text)
                held = []
        return pieces


async def _in_parts(text):
    """Cut with no regard for its lines."""
    for start in range(0, len(text), 97):
        yield text[start : start + 97]


def _line(text, reason, usage):
    last = {"done_reason": reason} if reason else {}
    if usage:
        last |= {"prompt_eval_count": usage[0], "eval_count": usage[1]}
    return {"response": text, "done": bool(reason), **last}


def _chunk(text, reason, usage):
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return {"choices": [{"text": text, "finish_reason": reason}], "usage": counts}
