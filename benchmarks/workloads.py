"""What the model is taken to have written. English and code come from Python's own manual and library."""

import inspect
import random
import re
import textwrap
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from tokenizers import Tokenizer
from trial import TOOL, Answer, Workload
from vocabularies import smollm2

import unspool
from unspool.formats.writing import write_turn

SIZES = {"1 KB": 1_000, "10 KB": 10_000, "100 KB": 100_000, "1 MB": 1_000_000}
CJK = [
    "今天早上河边起了大雾，渡船晚了半个小时才开。",
    "请先把土豆切成小块，再用中火炖二十分钟。",
    "这个函数每次只读取一个字符，所以内存占用很小。",
    "週末は友達と山に登って、頂上でおにぎりを食べました。",
    "次の電車は三番線から十時五分に発車します。",
    "設定を保存してから、もう一度お試しください。",
    "내일은 비가 온다고 하니 우산을 꼭 챙기세요.",
    "도서관은 평일 저녁 아홉 시까지 문을 엽니다.",
]
EMOJI = ["🙂", "🎉", "🚀", "🍜", "🌧️", "👍🏽", "🇯🇵", "👩‍💻"]

# Runs that make a careless parser hold text, or look at it again. Each is a text, and a token where none spells it.
RUNS = {
    "`<`": ("<", None),
    "spaces": (" ", None),
    "marker prefixes": ("<tool_call</think</parameter", None),
    "stop string prefixes": ("\nObservation", None),
    "invalid bytes": ("\ufffd", "ä"),  # ByteLevel's spelling of 0xE4, which opens a character of three bytes
    "skipped specials": ("", "<repo_name>"),
}
PLACES: dict[str, tuple[str, Callable[[str], Answer]]] = {
    "content": ("hermes", lambda text: Answer(content=text)),
    "reasoning": ("hermes", lambda text: Answer(reasoning=text, content="Done.")),
    "a JSON string": ("hermes", lambda text: _call(content=text)),
    "a tagged value": ("qwen3_coder", lambda text: _call(content=text)),
}


def english(name: str) -> Workload:
    return _workload(name, Answer(content=prose(0, 8_000)))


def cjk(name: str) -> Workload:
    choose = random.Random(0).choice
    lines = ["".join(choose(CJK) + choose(EMOJI) for _ in range(3)) for _ in range(12)]
    return _workload(name, Answer(content="\n\n".join(lines)))


def reasoning(name: str) -> Workload:
    return _workload(name, Answer(reasoning=prose(8_000, 14_000), content=prose(14_000, 16_000)))


def code_argument(name: str, calls: str, size: int) -> Workload:
    """Larger sizes repeat the first 10 KB, so that they differ in nothing but length."""
    code = inspect.getsource(textwrap)[:10_000]
    return _workload(name, _call(content=(code * (size // len(code) + 1))[:size].strip()), calls)


def rows_argument(name: str, calls: str, size: int) -> Workload:
    """A list of small objects, of about `size` bytes as JSON."""
    words = re.findall(r"[a-z]{6}", prose(0, 8_000))
    rows = [{"id": 100 + row % 100, "name": words[row % 100]} for row in range(size // 31)]
    return _workload(name, _call(rows=rows), calls)


def long_run(name: str, run: str, place: str, tokens: int) -> Workload:
    """Markers are spelled with ordinary tokens here, so that a prefix of one really has to be held."""
    (text, token), (calls, answer) = RUNS[run], PLACES[place]
    folder = smollm2(markers=False)
    tokenizer = _tokenizer(folder)
    unit = [tokenizer.token_to_id(token)] if token else tokenizer.encode(text).ids
    repeats = tokens // len(unit)
    frame = _workload(name, answer("a@z"), calls, folder)
    before, after = frame.text.split("@")
    ids = tokenizer.encode(before).ids + unit * repeats + tokenizer.encode(after).ids + frame.ids[-1:]
    return replace(frame, ids=ids, pieces=[], text="", answer=answer(f"a{text * repeats}z"))


def prose(start: int, end: int) -> str:
    return _manual()[start:end].strip()


@cache
def _manual() -> str:
    paragraphs = (part for _, topic in sorted(topics.items()) for part in topic.split("\n\n"))
    unindented = (" ".join(part.split()) for part in paragraphs if part[:1].isalpha() and part.endswith("."))
    return "\n\n".join(dict.fromkeys(unindented))


def _call(**arguments: Any) -> Answer:
    return Answer(calls=[(TOOL["name"], {"path": "out.txt", **arguments})])


def _workload(name: str, answer: Answer, calls: str = "hermes", folder: Path | None = None) -> Workload:
    folder = folder or smollm2()
    tokenizer = _tokenizer(folder)
    # As in Qwen's templates, the prompt opens the reasoning, and closes it too where there is to be none.
    prompt = "<|im_start|>user\nPlease go ahead.<|im_end|>\n<|im_start|>assistant\n<think>\n"
    text = write_turn(unspool.get_format(calls), content=answer.content, calls=answer.calls)
    if answer.reasoning:
        text = f"{answer.reasoning}\n</think>\n\n{text}"
    else:
        prompt += "\n</think>\n\n"
    ids = tokenizer.encode(text + "<|im_end|>").ids
    pieces = list(map(_vocabulary(folder).decoder().step, ids))
    return Workload(name, folder, calls, prompt, tokenizer.encode(prompt).ids, ids, pieces, text, answer)


@cache
def _tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


_vocabulary = cache(unspool.load_vocabulary)
