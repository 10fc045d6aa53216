import asyncio
from collections.abc import AsyncIterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from trial import REQUEST, TOOLS, Answer, Trial

import unspool
from contenders import Reader
from unspool.openai import BackendOutput, ChatStream, Postprocessor


def decode(trial: Trial) -> Reader:
    decoder = _model(trial).vocabulary.decoder()
    if trial.step == 1:
        trial.run(decoder.step, list(trial.workload.ids), decoder.finish)
    else:
        trial.run(decoder.feed, trial.id_steps(), decoder.finish)
    return lambda: "".join(trial.outputs)


def parse(trial: Trial) -> Reader:
    parser = unspool.MessageParser(_model(trial).format, TOOLS, trial.workload.prompt)
    trial.run(parser.feed, trial.text_steps(), lambda: parser.finish("stop"))
    return lambda: Answer.from_deltas(map(_delta, chain.from_iterable(trial.outputs)))


def chat_stream(trial: Trial) -> Reader:
    chat = ChatStream(_model(trial), REQUEST, trial.workload.prompt_ids)
    trial.run(chat.feed, trial.id_steps(), chat.finish)
    return lambda: Answer.from_frames(b"".join(trial.outputs).decode())


def postprocessor(trial: Trial) -> Reader:
    *steps, last = trial.id_steps()
    inputs = [*(BackendOutput(0, ids) for ids in steps), BackendOutput(0, last, finish_reason="stop")]

    async def engine() -> AsyncIterator[BackendOutput]:
        for output in trial.start(inputs):
            yield output

    async def client() -> None:
        keep = trial.keep
        async for frames in _postprocessor(_model(trial)).stream_chat(engine(), REQUEST, trial.workload.prompt_ids):
            keep(frames)
        trial.stop()

    asyncio.run(client())
    return lambda: Answer.from_frames(b"".join(trial.outputs).decode())


def _model(trial: Trial) -> unspool.Model:
    return _load(trial.workload.tokenizer, trial.workload.calls)


@cache
def _load(folder: Path, calls: str) -> unspool.Model:
    return unspool.load(folder, unspool.get_format(calls, "think"))


_postprocessor = cache(Postprocessor)


def _delta(event: unspool.Event) -> dict[str, Any]:
    match event:
        case unspool.Content():
            return {"content": event.text}
        case unspool.Reasoning():
            return {"reasoning": event.text}
        case unspool.CallStart():
            return {"tool_calls": [{"index": event.index, "function": {"name": event.name}}]}
        case unspool.CallArguments():
            return {"tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]}
    return {}
