from functools import cache

import numpy
from transformers import AutoTokenizer, TextStreamer
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import ResponseParser
from trial import TOOLS, Answer, Trial

from contenders import Reader

MODEL_TYPES = {"hermes": "qwen3", "qwen3_coder": "qwen3_5"}

_tokenizer = cache(AutoTokenizer.from_pretrained)


def decode(trial: Trial) -> Reader:
    texts: list[str] = []
    streamer = TextStreamer(_tokenizer(trial.workload.tokenizer), skip_special_tokens=True)
    streamer.on_finalized_text = lambda text, stream_end=False: texts.append(text)
    trial.run(streamer.put, [numpy.array(ids) for ids in trial.id_steps()], streamer.end)
    return lambda: "".join(texts)


def parse(trial: Trial) -> Reader:
    """With the templates that `transformers serve` has for Qwen."""
    model_type = MODEL_TYPES[trial.workload.calls]
    template = next(template for types, template in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    parser = ResponseParser(template, prefix=trial.workload.prompt, tools=TOOLS)
    trial.run(parser.feed, trial.text_steps(), parser.finalize)

    def read() -> Answer:
        message, _ = trial.outputs[-1]
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        return Answer(message.get("reasoning_content", "").strip(), message.get("content", "").strip(), calls)

    return read
