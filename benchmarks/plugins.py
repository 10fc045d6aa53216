"""vLLM with its own parsers and with unspool's: the canitoolcall fixtures, and the CPU time of a token.

Run it where vLLM, unspool and canitoolcall 0.1.1 are installed. It needs no GPU.

Each output goes through vLLM's detokenizer, and the code with which its chat server drives a parser. SmolLM2's
tokenizer stands in for each model's, with that model's markers as added tokens. Both sides are given the same
names of formats.
"""

import argparse
import inspect
import json
import logging
import os
import re
import tempfile
import textwrap
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from canitoolcall.adapters.base import ReplayInput
from canitoolcall.adapters.vllm import chat_template_kwargs_for, resolve_parsers
from canitoolcall.checks import case_status, run_checks
from canitoolcall.chunking import DEFAULT_STRATEGIES, split
from canitoolcall.fixtures import Family, Fixture, load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status, StreamAccumulator
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.parser import ParserManager
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

import unspool
from unspool.formats.writing import write_turn
from unspool.plugins.entry_points import register_in_vllm

SIDES = ("vLLM", "unspool")
CUTS = ("by token", "every cut")
FAMILIES, FIXTURES = load_families(), list(load_fixtures())
STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What real vocabularies have tokens for: whole tags, and the parts of tags that many markers share.
TOKEN = re.compile(r"｜DSML｜|<\|\"\|>|<[^<>{}\s=]+>|\[/?[A-Z_ ]{3,}\]")
ORDINARY_TAGS = {"</function>", "</parameter>"}
FOLDER = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Server:
    """One side's parser for one model."""

    tokenizer: Any
    parser: Any

    def request(self, tools: list[Any], thinking: bool | None, prompt: list[int]) -> tuple[Any, Any]:
        """The adjusted request, and a parser for its output."""
        variables = chat_template_kwargs_for(thinking)
        fields = {"tools": tools, "tool_choice": "auto"} if tools else {}
        request = ChatCompletionRequest(model="m", messages=[{"role": "user", "content": "Go."}], **fields)
        parsers = [self.parser(self.tokenizer, request.tools, chat_template_kwargs=variables) for _ in range(2)]
        for parser in parsers:
            parser.set_prompt_token_ids(prompt)
        return parsers[0].adjust_request(request), parsers[1]

    def texts(self, request: Any, prompt: list[int], steps: list[list[int]], reason: str) -> list[str]:
        parameters = request.to_sampling_params(1 << 20, {})
        started = SimpleNamespace(
            request_id="r", sampling_params=parameters, prompt_token_ids=prompt, prompt_embeds=None
        )
        detokenizer = IncrementalDetokenizer.from_new_request(self.tokenizer, started)
        texts = []
        for step in steps:
            is_last = step is steps[-1]
            detokenizer.update(list(step), is_last and reason == "stop")
            texts.append(detokenizer.get_next_output_text(is_last, True))
        return texts


@dataclass(frozen=True)
class Output:
    """What a model wrote, with its end token unless it was cut."""

    tools: list[Any]
    thinking: bool | None
    prompt: list[int]
    ids: list[int]
    reason: str

    def whole(self, server: Server) -> ParseResult:
        request, parser = server.request(self.tools, self.thinking, self.prompt)
        (text,) = server.texts(request, self.prompt, [self.ids], self.reason)
        try:
            reasoning, content, calls = parser.parse(text, request, True, self.ids)
        except Exception as error:
            return ParseResult(exception=f"{type(error).__name__}: {error}")
        parsed = tuple(ParsedToolCall(call.name, call.arguments) for call in calls or ())
        return ParseResult(content=content or None, reasoning_content=reasoning or None, tool_calls=parsed)

    def streamed(self, server: Server, steps: list[list[int]]) -> tuple[ParseResult, float]:
        """The result, and the CPU seconds that the steps took."""
        request, parser = server.request(self.tools, self.thinking, self.prompt)
        texts = server.texts(request, self.prompt, steps, self.reason)
        processor = ChatStreamProcessor(request, parser, enable_auto_tools=True, parser_cls=server.parser)
        reasons = [None] * (len(steps) - 1) + [self.reason]
        total, started = StreamAccumulator(), time.process_time()
        try:
            results = [processor.step(*step, self.prompt) for step in zip(texts, steps, reasons, strict=True)]
        except Exception as error:
            return ParseResult(exception=f"{type(error).__name__}: {error}"), 0.0
        seconds = time.process_time() - started
        for delta in filter(None, (result.delta for result in results)):
            total.add_reasoning(delta.reasoning)
            total.add_content(delta.content)
            for call in delta.tool_calls:
                total.add_tool_call(
                    call.index, call.function and call.function.name, call.function and call.function.arguments
                )
        return total.result(), seconds


@cache
def marker_tokens(model: str, family: str, calls: str, reasoning: str | None) -> tuple[str, ...]:
    spelled = [*FAMILIES[family].markers, *unspool.get_format(calls, reasoning).markers]
    tokens = {token for each in spelled for token in TOKEN.findall(each)} - ORDINARY_TAGS
    if family == "mistral":
        # vLLM tells the version by the tokens, so a model has only those that its own fixtures show.
        replays = [ReplayInput.from_fixture(each, FAMILIES[family]) for each in FIXTURES if each.family == family]
        tokens = {token for token in tokens if any(token in each.text for each in replays if each.model == model)}
        tokens.add("[TOOL_CALLS]")
    return tuple(sorted(tokens))


@cache
def stand_in(formats: tuple[str, str | None], markers: tuple[str, ...], ends: tuple[str, ...]) -> Any:
    """The plug-in keeps one format for a tokenizer, so each pair of `formats` has its own."""
    tokenizer = AutoTokenizer.from_pretrained(STAND_IN)
    tokenizer.add_tokens([marker for marker in markers if marker not in ends])
    tokenizer.add_special_tokens({"eos_token": ends[0]})
    tokenizer.add_tokens(list(ends), special_tokens=True)
    folder = tempfile.mkdtemp(dir=FOLDER.name)
    tokenizer.save_pretrained(folder)
    Path(folder, "config.json").write_text('{"model_type": "llama"}')
    return get_tokenizer(folder)


def server_of(side: str, tokenizer: Any, calls: str, reasoning: str | None) -> Server:
    is_harmony = calls == "openai"
    if side == "unspool":
        os.environ.update(UNSPOOL_TOOL_CALL_PARSER=calls, UNSPOOL_REASONING_PARSER=reasoning or "none")
        calls = reasoning = "unspool"
    return Server(
        tokenizer, ParserManager.get_parser(calls, reasoning, True, is_harmony=is_harmony, tokenizer=tokenizer)
    )


def observe(side: str, fixture: Fixture, family: Family) -> Observation | None:
    """What a side makes of a fixture, whole and in each of the suite's cuts."""
    replay = ReplayInput.from_fixture(fixture, family)
    choice = resolve_parsers(replay.family, replay.model).choice
    calls, reasoning = choice.tool_parser, choice.reasoning_parser
    if side == "vLLM" and calls == "openai":
        return None  # it takes only the ids of gpt-oss's real vocabulary
    markers = marker_tokens(replay.model, replay.family, calls, reasoning)
    tokenizer = stand_in((calls, reasoning), markers, replay.stop_tokens)
    server = server_of(side, tokenizer, calls, reasoning)
    prompt = tokenizer.encode(f"Go.{tokenizer.eos_token}{replay.generation_prompt or ''}", add_special_tokens=False)
    ids = tokenizer.encode(replay.text + ("" if replay.truncated else tokenizer.eos_token), add_special_tokens=False)
    tools = json.loads(json.dumps(list(fixture.tools)))
    output = Output(tools, replay.thinking, prompt, ids, "length" if replay.truncated else "stop")
    added = frozenset(tokenizer.added_tokens_decoder)
    streams = {each.id: output.streamed(server, split(ids, each, special=added))[0] for each in DEFAULT_STRATEGIES}
    return Observation(nonstream=output.whole(server), streams=streams)


def print_fixtures(*, with_failures: bool) -> None:
    counts: defaultdict[tuple[str, str, str], Counter[Status]] = defaultdict(Counter)
    for fixture, side in product(FIXTURES, SIDES):
        family = FAMILIES[fixture.family]
        if (seen := observe(side, fixture, family)) is None:
            continue
        by_token = Observation(nonstream=seen.nonstream, streams={"token": seen.streams["token"]})
        for cut, observation in zip(CUTS, (by_token, seen), strict=True):
            checks = run_checks(fixture, family, observation)
            counts[fixture.family, cut, side][case_status(checks)] += 1
        if with_failures and (failed := [check for check in checks if check.status is Status.FAIL]):
            print(side, fixture.id, failed[0].check, failed[0].strategy, f"{failed[0].detail!s:.300}")
    columns = list(product(CUTS, SIDES))
    print("| Pass / soft pass / fail |", " | ".join(f"{side}, {cut}" for cut, side in columns), "|")
    for name in sorted(FAMILIES):
        cells = [counts[name, cut, side] for cut, side in columns]
        texts = [f"{each[Status.PASS]} / {each[Status.SOFT_PASS]} / {each[Status.FAIL]}" for each in cells]
        print(f"| {name} |", " | ".join(texts), "|")


def print_costs(rounds: int) -> None:
    code, prose = inspect.getsource(textwrap)[:10_000].strip(), " ".join(argparse.__doc__.split() * 3)
    parameters = {"type": "object", "properties": {"content": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "write", "parameters": parameters}}]
    workloads = {
        "Reasoning and an answer": ("hermes", {"content": prose}),
        "A JSON argument of 10 KB": ("hermes", {"calls": [("write", {"content": code})]}),
        "An XML argument of 10 KB": ("qwen3_coder", {"calls": [("write", {"content": code})]}),
    }
    print("| CPU µs a token |", " | ".join(SIDES), "|")
    for name, (calls, turn) in workloads.items():
        tokenizer = stand_in((calls, "qwen3"), ("<think>", "</think>", "<tool_call>", "</tool_call>"), ("<|im_end|>",))
        reasoning = "Hm." if "calls" in turn else prose
        text = f"{reasoning}\n</think>\n\n{write_turn(unspool.get_format(calls), **turn)}<|im_end|>"
        output = Output(
            tools, True, tokenizer.encode("<|im_start|>assistant\n<think>\n"), tokenizer.encode(text), "stop"
        )
        servers = [server_of(side, tokenizer, calls, "qwen3") for side in SIDES]
        steps = [[token] for token in output.ids]
        runs = [[output.streamed(server, steps) for server in servers] for _ in range(rounds)]
        for result, _ in runs[0]:
            arguments = [json.loads(call.arguments_raw) for call in result.tool_calls]
            assert arguments == [each for _, each in turn.get("calls", ())], result
            assert (result.content or "").strip() == turn.get("content", ""), result
        best = [min(run[index][1] for run in runs) / len(steps) * 1e6 for index in range(len(SIDES))]
        print(f"| {name} |", " | ".join(f"{each:.1f}" for each in best), "|")


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--failures", action="store_true", help="name each fixture that fails")
    flags.add_argument("--rounds", type=int, default=7, help="the best of these is a token's cost")
    options = flags.parse_args()
    logging.disable()  # some parsers log a traceback for each malformed call
    register_in_vllm()
    print_costs(options.rounds)
    print_fixtures(with_failures=options.failures)
